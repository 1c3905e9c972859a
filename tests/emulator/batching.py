"""Joins CUDA translation units into one C++ unit that exports an `EmuKernel` for each."""

import re

from .toolchain import BuildError

_HEAD = re.compile(r'extern\s+"C"\s+__global__\s+void\s+(?:__launch_bounds__\(\s*(\d+)[^)]*\)\s*)?(\w+)\s*\(')
_MACRO = re.compile(r"^\s*#\s*define\s+(\w+)", re.MULTILINE)


def declaration(source):
    """The name of the source's kernel, and the most threads that its blocks may have."""
    found = _HEAD.findall(source)
    if len(found) != 1:
        raise BuildError(f'A source must hold one `extern "C" __global__ void` function, not {len(found)}.')
    bound, name = found[0]
    return name, int(bound or 1024)


def _unit(key, source):
    name, _ = declaration(source)
    # C linkage ignores namespaces, and so do macros: the kernel is renamed, and the macros are forgotten.
    macros = sorted({name, "EMU_FP16_H", *_MACRO.findall(source)})
    return "\n".join(
        [
            f"namespace unit_{key} {{",
            f"#define {name} {name}_{key}",
            f'#line 1 "{key}.cu"',
            source,
            f"EMU_EXPORT(emu_{key}, {name})",
            *(f"#undef {macro}" for macro in macros),
            "}\n",
        ]
    )


def join(sources_by_key):
    return '#include "device.h"\n' + "".join(_unit(key, source) for key, source in sources_by_key.items())
