"""Which names users' ops have taken, and from which modules.

They are apart from the primitives' names, which later releases add to. So no code may know a primitive by name alone.
"""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from tensorrt_lite._base.blocks import block_variable
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._core.op import CATALOGUES
from tensorrt_lite.errors import ArgumentError


class Definition(NamedTuple):
    op: Any
    module: str


DEFINED: dict[str, Definition] = {}
CATALOGUES.append(lambda: list(DEFINED))

_lock = new_lock()
# The ops of the library that is being loaded.
_staged: ContextVar[dict[str, Definition] | None] = block_variable("staged", None)


def _check_free(name: str, module: str) -> None:
    # A module that runs again, as a notebook's cell does, replaces its own ops.
    if name in DEFINED and DEFINED[name].module != module:
        raise ArgumentError(f"define_op: {DEFINED[name].module} has an op named {name!r} already. Choose another name.")


def register(name: str, entry: Definition) -> None:
    staged = _staged.get()
    if staged is not None and name in staged:
        raise ArgumentError(f"define_op: this library defines {name!r} twice.")
    with _lock:
        _check_free(name, entry.module)
        (DEFINED if staged is None else staged)[name] = entry


@contextlib.contextmanager
def all_or_none() -> Iterator[dict[str, Definition]]:
    """Hold back the ops that a block defines, and register them if it ends well."""
    staged: dict[str, Definition] = {}
    token, known = _staged.set(staged), set(sys.modules)
    try:
        yield staged
        with _lock:
            for name, entry in staged.items():
                _check_free(name, entry.module)
            DEFINED.update(staged)
    except BaseException:
        # These modules, and those that import them, must run again next time, or their ops would be missing.
        packages = {entry.module.partition(".")[0] for entry in staged.values()}
        for name in set(sys.modules) - known:
            if name.partition(".")[0] in packages:
                parent, _, child = name.rpartition(".")
                getattr(sys.modules.get(parent), "__dict__", {}).pop(child, None)
                del sys.modules[name]
        raise
    finally:
        _staged.reset(token)
