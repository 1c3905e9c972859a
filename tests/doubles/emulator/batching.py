"""Joins CUDA translation units into one C++ unit that exports an `EmuKernel` for each."""

import re
from collections import defaultdict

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


def _kernel(key, preamble, rest):
    name, _ = declaration(rest)
    # C linkage ignores namespaces, so the kernel is renamed.
    head = [f"#define {name} {name}_{key}", f'#line {len(preamble.splitlines()) + 1} "{key}.cu"']
    return _within(f"unit_{key}", "\n".join([*head, rest, f"EMU_EXPORT(emu_{key}, {name})"]))


def _within(namespace, text):
    # Macros ignore namespaces too.
    macros = sorted({"EMU_FP16_H", *_MACRO.findall(text)})
    return "\n".join([f"namespace {namespace} {{", text, *(f"#undef {macro}" for macro in macros), "}\n"])


def join(sources_by_key):
    """Sources that are the same up to their kernel's line share that part, which is most of each."""
    kernels = defaultdict(list)
    for key, source in sources_by_key.items():
        declaration(source)
        start = source.rfind("\n", 0, _HEAD.search(source).start()) + 1
        kernels[source[:start]].append(_kernel(key, source[:start], source[start:]))
    groups = [f'#line 1 "preamble.cu"\n{preamble}{"".join(texts)}' for preamble, texts in kernels.items()]
    return '#include "device.h"\n' + "".join(_within(f"group_{i}", text) for i, text in enumerate(groups))
