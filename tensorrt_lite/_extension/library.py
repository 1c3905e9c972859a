"""Which names users' ops have taken, and loading a module of them from a file or an installed plug-in."""

import contextlib
import functools
import importlib.util
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from tensorrt_lite._base.arguments import choices
from tensorrt_lite._base.blocks import block_variable
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._core.op import CATALOGUES
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, LibraryError

ENTRY_POINTS = "tensorrt_lite.ops"

# By the name of the module.
_loaded: dict[str, SimpleNamespace] = {}
_loading: set[str] = set()
_loading_lock = new_lock()


class Definition(NamedTuple):
    op: Any
    module: str


# Apart from the primitives' names, which later releases add to. So no code may know a primitive by name alone.
DEFINED: dict[str, Definition] = {}
CATALOGUES.append(lambda: list(DEFINED))
_names_lock = new_lock()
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
    with _names_lock:
        _check_free(name, entry.module)
        (DEFINED if staged is None else staged)[name] = entry


@contextlib.contextmanager
def all_or_none() -> Iterator[dict[str, Definition]]:
    """Hold back the ops that a block defines, and register them if it ends well."""
    staged: dict[str, Definition] = {}
    token, known = _staged.set(staged), set(sys.modules)
    try:
        yield staged
        with _names_lock:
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


def _run_file(file: Path, name: str) -> None:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise


def _from_path(path: Path) -> tuple[str, Callable[[], object]]:
    file = (path / "__init__.py" if path.is_dir() else path).resolve()
    if not file.is_file():
        raise LibraryError(f"load_library: there is no file {str(file)!r}.")
    if file.suffix != ".py":
        raise LibraryError(
            f"load_library: {str(file)!r} is not a .py file. Load compiled code from a module with ctypes."
        )
    # Two files may have one name.
    stem = file.parent.name if file.name == "__init__.py" else file.stem
    name = f"{stem.replace('.', '_')}_{zlib.crc32(os.fsencode(file)):08x}"
    return name, functools.partial(_run_file, file, name)


def _from_entry_point(name: str) -> tuple[str, Callable[[], object]]:
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINTS)
    modules = sorted({entry.module for entry in installed if entry.name == name})
    if len(modules) > 1:
        raise LibraryError(f"load_library: several plug-ins are named {name!r}: {', '.join(modules)}. Uninstall one.")
    if not modules:
        known = choices(name, sorted(installed.names)) if installed.names else "None is installed."
        raise LibraryError(f"load_library: {name!r} is neither a path to a .py file nor a plug-in. {known}")
    return modules[0], functools.partial(importlib.import_module, modules[0])


def load_library(path: str | os.PathLike[str]) -> SimpleNamespace:
    """Run a Python module that calls `define_op`, and return its ops as attributes.

    `path` is a file or a package's folder, or the name of a plug-in in the entry point group "tensorrt_lite.ops".
    A library runs once, however it is spelled. If it fails, or a name of its is taken, none of its ops is defined.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"load_library: expected a path or a plug-in's name, got {type(path).__name__}.")
    is_name = isinstance(path, str) and Path(path).name == path and Path(path).suffix not in (".py", ".so")
    module, run = _from_entry_point(os.fspath(path)) if is_name else _from_path(Path(path))
    with _loading_lock:
        if module in _loading:
            raise LibraryError(f"load_library: {os.fspath(path)!r} loads itself.")
        if module not in _loaded:
            _loading.add(module)
            try:
                with all_or_none() as new:
                    run()
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
                raise LibraryError(f"load_library: none of {os.fspath(path)!r} was loaded. {problem}") from error
            finally:
                _loading.discard(module)
            # A plug-in may have been imported before.
            own = {name: entry for name, entry in DEFINED.items() if f"{entry.module}.".startswith(f"{module}.")}
            _loaded[module] = SimpleNamespace(**{name: entry.op for name, entry in (own | new).items()})
        return _loaded[module]
