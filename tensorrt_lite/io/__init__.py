"""Files on the local disk, in `memory://`, on `s3://` and on `gs://`. A write is whole or does not happen."""

import contextlib
import errno
from io import BytesIO, TextIOWrapper
from typing import IO, Any, cast

from tensorrt_lite._base.arguments import choices
from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite.errors import ArgumentError, FileChangedError, PathKindError
from tensorrt_lite.io import _caches, _trees
from tensorrt_lite.io._buckets import Bucketed
from tensorrt_lite.io._files import AtomicWriter, TextWriter, as_bytes
from tensorrt_lite.io._paths import Path, locate, split
from tensorrt_lite.io._place import Stat, failure, reporting

__all__ = [
    "Stat",
    "clear_cache",
    "copy",
    "exists",
    "glob",
    "isdir",
    "listdir",
    "makedirs",
    "open",
    "read",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "write",
]

_MODES = [action + kind for action in "rwx" for kind in ("b", "", "t")]
_READ_ATTEMPTS = 3


def open(path: Path, mode: str = "rb", *, encoding: str = "utf-8", newline: str | None = None) -> IO[Any]:
    """A file object. A reader sees one version of the file. What is written appears, whole, on a clean close."""
    place = locate("open", path)
    if mode not in _MODES:
        raise ArgumentError(f"io.open: there is no mode {mode!r}. {choices(mode, _MODES)}")
    try:
        TextIOWrapper(BytesIO(), encoding, newline=newline)
    except (LookupError, TypeError, ValueError) as error:
        raise ArgumentError(f"io.open: {error}.") from None
    with reporting("open", place):
        if mode[0] == "r":
            return place.reader() if "b" in mode else TextIOWrapper(place.reader(), encoding, newline=newline)
        writer = AtomicWriter(place, place.draft(exclusive=mode[0] == "x"))
        return cast(IO[bytes], writer) if "b" in mode else TextWriter(writer, encoding, newline)


def read(path: Path) -> bytes:
    """The whole content. If the file is replaced meanwhile, the read starts again."""
    place = locate("read", path)
    with reporting("read", place):
        for _ in range(_READ_ATTEMPTS - 1):
            with contextlib.suppress(FileChangedError), place.reader() as file:
                return file.read()
        with place.reader() as file:
            return file.read()


def write(path: Path, data: Any) -> None:
    """Create or replace a file with bytes, any contiguous buffer, or a str as UTF-8."""
    place, content = locate("write", path), as_bytes(data.encode() if isinstance(data, str) else data)
    with reporting("write", place), AtomicWriter(place, place.draft(exclusive=False)) as file:
        file.write(content)


def stat(path: Path) -> Stat:
    """The size, time and kind of what `path` names, or links to."""
    with reporting("stat", place := locate("stat", path)):
        return place.stat(cached=True)


def exists(path: Path) -> bool:
    """Whether there is a file or a folder. If that cannot be found out, this raises."""
    with reporting("exists", place := locate("exists", path)):
        return place.find(cached=True) is not None


def isdir(path: Path) -> bool:
    """Whether there is a folder, or a link to one."""
    with reporting("isdir", place := locate("isdir", path)):
        return (found := place.find(cached=True)) is not None and found.is_directory


def listdir(path: Path) -> list[str]:
    """The names in a folder, sorted."""
    with reporting("listdir", place := locate("listdir", path)):
        return sorted({entry.name for entry in place.entries()})


def glob(pattern: Path) -> list[str]:
    """The paths that match, sorted. `*`, `?` and `[...]` match within a name, and `**` any number of folders."""
    scheme, rest = split("glob", pattern)
    wildcard = _trees.WILDCARD.search(rest)
    cut = rest.rfind("/", 0, wildcard.start()) + 1 if wildcard else len(rest)
    start = (f"{scheme}://" if scheme else "") + rest[:cut]
    with reporting("glob", place := locate("glob", start or ".")):
        found = _trees.matches(place, [part for part in rest[cut:].split("/") if part])
        paths = sorted({start + "/".join(names) for names in found})
    return [path for path in paths if isdir(path)] if rest.endswith("/") else paths


def makedirs(path: Path) -> None:
    """Make a folder and its parents, unless they exist."""
    with reporting("makedirs", place := locate("makedirs", path)):
        place.make_folders()


def copy(src: Path, dst: Path, *, overwrite: bool = False) -> None:
    """Copy a file, within a kind of storage or between two."""
    source, target = locate("copy", src), locate("copy", dst)
    with reporting("copy", source):
        if source.stat().is_directory:
            raise failure(errno.EISDIR)
    _trees.check_transfer("copy", source, target, overwrite=overwrite)
    _trees.copy_file("copy", source, target, overwrite=overwrite)


def rename(src: Path, dst: Path, *, overwrite: bool = False) -> None:
    """Move a file, or a local folder. Only within one local file system is it one step, not a copy and a removal."""
    source, target = locate("rename", src), locate("rename", dst)
    with reporting("rename", source):
        is_folder = _trees.is_real_folder(source)
    if is_folder and overwrite:
        raise PathKindError(f"io.rename: {source.path!r} is a folder, which cannot overwrite. Give it a free name.")
    _trees.check_transfer("rename", source, target, overwrite=overwrite)
    with reporting("rename", target):
        if source.moved_directly(target, overwrite=overwrite):
            return
    if is_folder:
        raise PathKindError(
            f"io.rename: {source.path!r} is a folder, which can move only within one local file system. "
            "Rename its files one by one."
        )
    _trees.copy_file("rename", source, target, overwrite=overwrite)
    with reporting("rename", source):
        source.remove_file()


def remove(path: Path) -> None:
    """Remove a file or a link."""
    with reporting("remove", place := locate("remove", path)):
        if _trees.is_real_folder(place):
            raise PathKindError(f"io.remove: {place.path!r} is a folder. Use io.rmtree.")
        place.remove_file()


def rmtree(path: Path) -> None:
    """Remove a file, or a folder with all in it. A link is removed, never followed.

    It goes on after a failure, and then raises `RemovalError`, whose `remaining` says what is left and why.
    """
    _trees.remove_tree(locate("rmtree", path))


def clear_cache(path: Path | None = None) -> None:
    """Forget the cached blocks and details of one remote file, or of all."""
    if path is None:
        _caches.forget_all()
    elif isinstance(place := locate("clear_cache", path), Bucketed):
        with reporting("clear_cache", place):
            _caches.caches().forget(place.cache_name())


expose(globals())
