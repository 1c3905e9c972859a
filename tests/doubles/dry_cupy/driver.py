"""The stubs of `cupy_backends.cuda.api.driver`: modules, and launches of their kernels."""

import ctypes
import functools
import hashlib
import math
from pathlib import Path
from typing import NamedTuple

from tests.doubles.dry_cupy import scratch, status
from tests.doubles.dry_cupy.runtime import MAX_BLOCK, MAX_GRID

EMULATED = "rt_kernel"  # It takes one pointer.
_MAX_THREADS = 1024


class _Module(NamedTuple):
    image: bytes
    device: int


def _source_file(image):
    # On disk, since a cached cubin is loaded by processes that never compiled it. CuPy drops its last zero.
    return scratch.folder() / (hashlib.sha256(image.rstrip(b"\0")).hexdigest() + ".cu")


def _watch_nvrtc():
    from cupy_backends.cuda.libs import nvrtc

    create, sources = nvrtc.createProgram, {}

    def create_program(source, *args):
        program = create(source, *args)
        sources[program] = source
        return program

    def get_image(get, program):
        image = get(program)
        if EMULATED in sources[program]:
            scratch.store(_source_file(image), sources[program].encode())
        return image

    nvrtc.createProgram = create_program
    nvrtc.getCUBIN = functools.partial(get_image, nvrtc.getCUBIN)
    nvrtc.getPTX = functools.partial(get_image, nvrtc.getPTX)


@functools.cache
def _emulate(image):
    from tests.doubles import emulator

    if not _source_file(image).exists():
        raise LookupError(f"this {EMULATED} was not compiled on dry CuPy, so its source is unknown")
    return emulator.build([_source_file(image).read_text()])[0]


class Driver:
    def __init__(self, streams):
        self._streams = streams
        self.moduleUnload = streams.destroy
        _watch_nvrtc()

    def moduleLoadData(self, image):
        if not image.startswith(b"\x7fELF") and b".target sm_" not in image:
            raise status.driver_error(status.INVALID_IMAGE)
        return self._streams.register(_Module(image, self._streams.current.device))

    def moduleLoad(self, path):
        return self.moduleLoadData(Path(path).read_bytes())

    def moduleGetFunction(self, module, name):
        image = self._streams.look_up(module).image
        if f".text.{name}\0".encode() not in image and f".entry {name}(".encode() not in image:
            raise status.driver_error(status.NOT_FOUND)
        return self._streams.register((module, name))

    def funcGetAttribute(self, attribute, function):
        return _MAX_THREADS if attribute == 0 else 0

    def launchKernel(self, function, gx, gy, gz, bx, by, bz, shared_bytes, stream, parameters, extra):
        streams, grid, block = self._streams, (gx, gy, gz), (bx, by, bz)
        module, name = streams.look_up(function)
        if not streams.look_up(module).device == streams.stream(stream).device == streams.current.device:
            raise status.driver_error(status.INVALID_HANDLE)
        fits = all(0 < size <= most for size, most in zip(grid + block, MAX_GRID + MAX_BLOCK, strict=True))
        if not fits or math.prod(block) > _MAX_THREADS:
            raise status.driver_error(status.INVALID_VALUE)
        # Arguments are copied now, which is what freezes them in a graph.
        argument = name == EMULATED and ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, 8)

        def run():
            image = streams.look_up(module).image  # Raises if a graph has outlived the module.
            if argument:
                _emulate(image).launch(grid, block, [argument])

        streams.submit(stream, "launch", run, name=name, grid=list(grid), block=list(block))
