"""Storage behind fsspec, and the store in memory.

Only fsspec's calls for single paths are used. The others, and `fsspec.open`, read names as patterns or as chains.
"""

import contextlib
import datetime
import errno
from abc import abstractmethod
from collections.abc import Iterator
from io import BufferedReader, BytesIO
from typing import Any, ClassVar, Self

from tensorrt_lite._base.locks import new_lock
from tensorrt_lite.io._place import Draft, FolderEntry, Place, Stat, failure, translated

Details = dict[str, Any]


class FsspecPlace(Place):
    scheme: ClassVar[str]
    # What fsspec's names start with, and which of its details is the time of the last write.
    root: ClassVar[str] = ""
    time_field: ClassVar[str]

    def __init__(self, name: str) -> None:
        self.name, self.key, self.path = name, self.root + name, f"{self.scheme}://{name}"

    def objection(self) -> str:
        """Why the store cannot take this name, if it cannot."""
        return ""

    @abstractmethod
    def client(self) -> contextlib.AbstractContextManager[Any]: ...

    @abstractmethod
    def put_folder(self) -> None: ...

    def child(self, name: str) -> Self:
        return type(self)(f"{self.name}/{name}" if self.name else name)

    def identity(self) -> str:
        return self.path

    def details(self, *, cached: bool = False) -> Details:
        with self.client() as client:
            return dict(client.info(self.key))

    def stat(self, *, cached: bool = False) -> Stat:
        details = self.details(cached=cached)
        if details["type"] == "directory":
            return Stat(0, 0.0, True)
        written = details.get(self.time_field)
        return Stat(details["size"], written.timestamp() if isinstance(written, datetime.datetime) else 0.0, False)

    def entries(self) -> list[FolderEntry]:
        with self.client() as client:
            listing = client.ls(self.key, detail=True)
        if any(each["name"] == self.key and each["type"] == "file" for each in listing):
            raise failure(errno.ENOTDIR)
        # A folder's marker is listed under the folder's own name.
        start = len(self.child("").key)
        return [FolderEntry(name, each["type"] == "directory") for each in listing if (name := each["name"][start:])]

    def make_folders(self) -> None:
        if not self.has_folder():
            self.check_parents()
            self.put_folder()

    def check_parents(self) -> None:
        parent = type(self)(self.name.rpartition("/")[0])
        if parent.name and not parent.has_folder():
            parent.check_parents()

    def remove_file(self) -> None:
        with self.client() as client:
            client.rm_file(self.key)

    def remove_folder(self) -> dict[str, OSError]:
        # A flat listing also finds markers, and keys such as "a//b" that no walk would.
        with self.client() as client:
            keys = client.find(self.key)
        remaining: dict[str, OSError] = {}
        for key in sorted(keys, reverse=True):
            place = type(self)(key.removeprefix(self.root))
            try:
                place.remove_file()
            except FileNotFoundError:
                pass
            except Exception as error:
                remaining[place.path] = translated(error, "rmtree", place.path)
        return remaining


_memory_lock = new_lock()


class Memory(FsspecPlace):
    scheme, root, time_field = "memory", "/", "created"

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        from fsspec.implementations.memory import MemoryFileSystem

        with _memory_lock:
            yield MemoryFileSystem()

    def reader(self) -> BufferedReader:
        with self.client() as client:
            if self.stat().is_directory:
                raise failure(errno.EISDIR)
            # fsspec gives all readers one object, and so one position.
            return BufferedReader(BytesIO(client.open(self.key).getvalue()))

    def draft(self, *, exclusive: bool, like: Place | None = None) -> Draft:
        self.check_target(exclusive=exclusive)
        return _MemoryDraft(self, exclusive)

    def put_folder(self) -> None:
        with self.client() as client:
            client.makedirs(self.key, exist_ok=True)

    def remove_folder(self) -> dict[str, OSError]:
        with self.client() as client:
            remaining = super().remove_folder()
            with contextlib.suppress(FileNotFoundError):
                for key in reversed(client.find(self.key, withdirs=True)):
                    # One that is not empty holds a file that is reported.
                    with contextlib.suppress(OSError):
                        client.rmdir(key)
        return remaining


class _MemoryDraft:
    def __init__(self, place: Memory, exclusive: bool) -> None:
        self.place, self.exclusive, self.content = place, exclusive, BytesIO()

    def write(self, data: memoryview) -> None:
        self.content.write(data)

    def commit(self) -> None:
        with self.place.client() as client:
            self.place.check_target(exclusive=self.exclusive)
            self.place.check_parents()
            client.pipe_file(self.place.key, self.content.getvalue())

    def discard(self) -> None:
        self.content.close()
