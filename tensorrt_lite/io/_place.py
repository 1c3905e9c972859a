"""What each kind of storage provides, and how its failures become our errors."""

import contextlib
import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader
from typing import NamedTuple, Protocol, Self

from tensorrt_lite.errors import (
    Error,
    PathExistsError,
    PathKindError,
    PathNotFoundError,
    PathPermissionError,
    StorageError,
)


@dataclass(frozen=True)
class Stat:
    """`mtime` is in seconds since 1970. A folder's size is 0, and so is its `mtime` unless it is local."""

    size: int
    mtime: float
    is_directory: bool


class FolderEntry(NamedTuple):
    name: str
    # A link to a folder is a link, and not a folder.
    is_folder: bool
    is_link: bool = False


class Draft(Protocol):
    """The content of a file, which nobody sees until `commit`."""

    def write(self, data: memoryview) -> None: ...

    def commit(self) -> None: ...

    def discard(self) -> None: ...


class Place(ABC):
    """A path in one kind of storage. Its methods raise what the system or the client raises."""

    path: str

    @abstractmethod
    def child(self, name: str) -> Self: ...

    @abstractmethod
    def identity(self) -> str:
        """The one spelling that all paths to this place share."""

    @abstractmethod
    def stat(self, *, cached: bool = False) -> Stat: ...

    @abstractmethod
    def entries(self) -> list[FolderEntry]: ...

    @abstractmethod
    def reader(self) -> BufferedReader: ...

    @abstractmethod
    def draft(self, *, exclusive: bool, like: "Place | None" = None) -> Draft:
        """`like` is the source of a copy."""

    @abstractmethod
    def make_folders(self) -> None: ...

    @abstractmethod
    def remove_file(self) -> None: ...

    @abstractmethod
    def remove_folder(self) -> dict[str, OSError]:
        """Remove all that can be, and return what is left."""

    def find(self, *, cached: bool = False) -> Stat | None:
        try:
            return self.stat(cached=cached)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def has_folder(self) -> bool:
        """False if there is nothing here. A file is an error."""
        found = self.find()
        if found and not found.is_directory:
            raise failure(errno.ENOTDIR)
        return found is not None

    def is_link(self) -> bool:
        return False

    def copied_directly(self, target: "Place") -> bool:
        """Copy this file without the data passing through the process, if that can be done."""
        return False

    def moved_directly(self, target: "Place", *, overwrite: bool) -> bool:
        """Rename in one step, if that can be done."""
        return False

    def check_target(self, *, exclusive: bool) -> None:
        """Raise unless a file may be written here."""
        found = self.find()
        if exclusive and (found or self.is_link()):
            raise failure(errno.EEXIST)
        if found and found.is_directory:
            raise failure(errno.EISDIR)


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


_MEANINGS: list[tuple[type[OSError], type[StorageError], int, str]] = [
    (FileNotFoundError, PathNotFoundError, errno.ENOENT, "it does not exist, or the folder or bucket for it does not"),
    (FileExistsError, PathExistsError, errno.EEXIST, "it exists already. Choose another name, or ask to overwrite it"),
    (IsADirectoryError, PathKindError, errno.EISDIR, "it is a folder, and a file is needed"),
    (NotADirectoryError, PathKindError, errno.ENOTDIR, "it or one of its parents is a file, and a folder is needed"),
    (PermissionError, PathPermissionError, errno.EACCES, ""),
]


def translated(error: Exception, function: str, path: str) -> StorageError:
    kind, code, reason = next(
        (meaning[1:] for meaning in _MEANINGS if isinstance(error, meaning[0])), (StorageError, None, "")
    )
    reason = reason or getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
    ours = kind(f"io.{function}: {path!r}: {reason.rstrip('.')}.")
    ours.errno, ours.__cause__ = getattr(error, "errno", None) or code, error
    return ours


@contextlib.contextmanager
def reporting(function: str, place: Place) -> Iterator[None]:
    """The clients of the stores raise many classes of their own, so all are caught."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise translated(error, function, place.path) from error
