"""`cupy_backends.cuda.libs.nvrtc`. Its "cubin" is the source, which the emulator builds."""

import itertools
import re
import zlib
from pathlib import Path
from types import SimpleNamespace

from tests.doubles import emulator

from .errors import CUDADriverError, NVRTCError

VERSION = (999, 0)  # No real one, so that a cache on disk keeps these cubins apart from real ones.
_MAGIC = b"\x7fELF double "


def unpack(cubin):
    """The architecture and the source. Like the driver, it ignores whatever follows the image."""
    try:
        if cubin.startswith(_MAGIC):
            arch, source = zlib.decompress(cubin.removeprefix(_MAGIC)).decode().split("\n", 1)
            return int(arch), source
    except zlib.error:
        pass
    raise CUDADriverError(200)


def _values(options, *flags):
    return [option.removeprefix(flag) for option in options for flag in flags if option.startswith(flag)]


def _compile(gpu, program, options):
    defines = [f"#define {name.replace('=', ' ', 1)}\n" for name in _values(options, "-D")]
    source = "".join(defines) + program.source
    folders = _values(options, "-I", "--include-path=")
    for header in re.findall(r"^#include <(.+)>", source, re.MULTILINE):
        if not any(Path(folder, header).exists() for folder in folders):
            raise emulator.BuildError(f'catastrophic error: cannot open source file "{header}"')
    emulator.build([source], gpu.sanitize)
    for arch in _values(options, "-arch=sm_", "--gpu-architecture=sm_"):
        program.cubin = _MAGIC + zlib.compress(f"{arch}\n{source}".encode())


def bind(gpu):
    programs, numbers = {}, itertools.count(1)

    def find(prog):
        if prog not in programs:
            raise NVRTCError(4)
        return programs[prog]

    def getVersion():
        gpu.require_nvrtc()
        return VERSION

    def createProgram(src, name, headers, include_names):
        gpu.require_nvrtc()
        if headers or include_names:
            raise NotImplementedError("The double takes no headers in memory.")
        programs[prog := next(numbers)] = SimpleNamespace(source=src, log="", cubin=None)
        return prog

    def compileProgram(prog, options):
        program = find(prog)
        gpu.compilations.append(program.source)
        try:
            _compile(gpu, program, options)
        except emulator.BuildError as error:
            program.log = str(error)
            raise NVRTCError(6) from None

    def getProgramLog(prog):
        return find(prog).log

    def getCUBIN(prog):
        if (cubin := find(prog).cubin) is None:
            raise RuntimeError("cubin is requested, but the real arch (sm_XX) is not provided")
        return cubin

    def destroyProgram(prog):
        find(prog)
        del programs[prog]

    functions = (getVersion, createProgram, compileProgram, getProgramLog, getCUBIN, destroyProgram)
    return {"NVRTCError": NVRTCError, **{f.__name__: f for f in functions}}
