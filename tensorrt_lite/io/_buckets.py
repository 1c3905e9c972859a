"""S3 and Google Cloud Storage: reads that keep to one version of an object, and uploads that wait for a commit."""

import contextlib
import errno
import importlib
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from io import BufferedReader
from typing import Any, ClassVar

from tensorrt_lite.errors import FileChangedError, LibraryError
from tensorrt_lite.io._caches import CacheKey, caches
from tensorrt_lite.io._files import RangedReader
from tensorrt_lite.io._place import Draft, Place, failure
from tensorrt_lite.io._progress import ProgressBar
from tensorrt_lite.io._stores import Details, FsspecPlace

_READ_AHEAD = 4 << 20

# A forked child must not collect its parent's clients: closing them would also take their sockets from the parent's
# event loop.
_clients: set[Any] = set()


class _LastingPool(ThreadPoolExecutor):
    """Python shuts all pools when the main thread ends. Clients look up hosts in one, so a save would then fail."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        with contextlib.suppress(RuntimeError):
            return super().submit(function, *args, **kwargs)
        done: Future[Any] = Future()
        done.set_result(function(*args, **kwargs))
        return done


class Bucketed(FsspecPlace):
    package: ClassVar[str]
    extra: ClassVar[str]
    # The detail that differs between two contents of one name.
    version_field: ClassVar[str]

    @abstractmethod
    def get_range(self, version: str, start: int, stop: int) -> bytes | None:
        """These bytes of that version, or None if the object has another."""

    def objection(self) -> str:
        return "" if self.name else f"names no bucket. Write {self.scheme}://bucket/name"

    def filesystem(self) -> Any:
        try:
            importlib.import_module(self.package)
        except ImportError as error:
            raise LibraryError(
                f"io: {self.path!r} needs {self.package}, which cannot be imported ({error}). "
                f'Install it with: pip install "tensorrt-lite[{self.extra}]"'
            ) from error
        import fsspec

        # fsspec adds the user's options, and keeps one client for each set of them in each process.
        client = fsspec.filesystem(self.scheme, use_listings_cache=False, version_aware=False)
        if client not in _clients:
            client.loop.set_default_executor(_LastingPool())
            _clients.add(client)
        return client

    @contextlib.contextmanager
    def client(self) -> Iterator[Any]:
        try:
            yield self.filesystem()
        except OSError as error:
            if str(error).startswith("Forbidden"):
                # So gcsfs words a refusal.
                raise PermissionError(errno.EACCES, str(error)) from error
            raise

    @contextlib.contextmanager
    def changing(self) -> Iterator[Any]:
        """A request that failed may have taken effect, so the caches forget in any case."""
        name = self.cache_name()
        try:
            with self.client() as client:
                yield client
        finally:
            caches().forget(name)

    def cache_name(self) -> Hashable:
        # With other options, the same path may be on another server.
        return self.filesystem(), self.key

    def details(self, *, cached: bool = False) -> Details:
        if not cached:
            caches().stats.forget(self.cache_name())
        # A folder can vanish with any file below it, so only files are kept.
        found: Details = caches().stats.get(CacheKey(self.cache_name()), super().details, lambda x: x["type"] == "file")
        return found

    def has_version(self, version: str) -> bool:
        try:
            return self.details().get(self.version_field) == version
        except FileNotFoundError:
            return False

    def reader(self) -> BufferedReader:
        details = self.details()
        if details["type"] == "directory":
            raise failure(errno.EISDIR)
        version, size = details[self.version_field], details["size"]
        caches().blocks.forget(self.cache_name(), but=version)

        def fetch(start: int, stop: int) -> bytes:
            try:
                data = self.get_range(version, start, stop)
            except Exception:
                if self.has_version(version):
                    raise
                data = None
            if data is None:
                caches().forget(self.cache_name())
                raise FileChangedError(f"io.read: {self.path!r} was replaced or removed while open. Open it again.")
            if len(data) != stop - start:
                raise OSError(errno.EIO, f"the store sent {len(data)} bytes for a range of {stop - start}")
            return data

        def pieces(start: int, stop: int) -> Iterator[memoryview]:
            return caches().blocks.read(self.cache_name(), version, size, start, stop, fetch)

        ahead = min(_READ_AHEAD, caches().blocks.block_bytes or _READ_AHEAD, size + 1)
        return BufferedReader(RangedReader(self, size, pieces), ahead)

    def check_target(self, *, exclusive: bool) -> None:
        # Credentials may allow a write and no listing.
        with contextlib.suppress(PermissionError):
            super().check_target(exclusive=exclusive)

    def draft(self, *, exclusive: bool, like: Place | None = None) -> Draft:
        self.check_target(exclusive=exclusive)
        if "/" not in self.name:
            raise failure(errno.ENOENT)
        return _Upload(self, exclusive)

    def put_folder(self) -> None:
        if "/" not in self.name:
            raise failure(errno.ENOENT)
        with self.client() as client:
            client.pipe_file(self.key + "/", b"")

    def remove_file(self) -> None:
        if objection := self.objection():
            raise OSError(errno.EINVAL, f"it {objection}")
        with self.changing() as client:
            client.rm_file(self.key)

    def copied_directly(self, target: Place) -> bool:
        if not isinstance(target, type(self)):
            return False
        with target.changing() as client:
            client.cp_file(self.key, target.key)
        return True


class S3(Bucketed):
    scheme, package, extra, time_field, version_field = "s3", "s3fs", "s3", "LastModified", "ETag"

    def objection(self) -> str:
        if "?versionId=" in self.name:
            return "holds '?versionId=', where s3fs would cut the name short"
        return super().objection()

    def get_range(self, version: str, start: int, stop: int) -> bytes | None:
        # An open file of s3fs makes its requests on condition of the ETag that it saw.
        with self.client() as client, client.open(self.key, cache_type="none") as file:
            file.seek(start)
            return file.read(stop - start) if file.details.get("ETag") == version else None


class Gcs(Bucketed):
    scheme, package, extra, time_field, version_field = "gs", "gcsfs", "gcs", "mtime", "generation"

    def get_range(self, version: str, start: int, stop: int) -> bytes | None:
        with self.client() as client:
            data: bytes = client.cat_file(self.key, start=start, end=stop)
        # A generation never comes back, so if it is still there, it is the one that was read.
        return data if self.has_version(version) else None


class _Upload:
    def __init__(self, place: Bucketed, exclusive: bool) -> None:
        self.place, self.exclusive, self.progress = place, exclusive, ProgressBar(place.path)
        with place.client() as client:
            # Or else fsspec would publish a part of the file when it is collected.
            self.file = client.open(place.key, "xb" if exclusive else "wb", autocommit=False)

    def write(self, data: memoryview) -> None:
        with self.place.client(), self.progress:
            self.file.write(data)
        self.progress.advance(len(data))

    def commit(self) -> None:
        with contextlib.closing(self.progress), self.place.changing() as client:
            if self.exclusive:
                # Not every server honours the condition on the request.
                self.place.check_target(exclusive=True)
            if self.file.tell():
                # Unlike a close and a commit, this sends a small file in one piece.
                self.file.autocommit = True
                self.file.close()
            else:
                # s3fs's files drop the condition when they are empty.
                self.file.closed = True
                client.pipe_file(self.place.key, b"", mode="create" if self.exclusive else "overwrite")

    def discard(self) -> None:
        self.progress.close()
        self.file.closed = True
        # GCS's is invisible and expires, and to cancel it can take half a minute of retries.
        if isinstance(self.place, S3):
            self.file.discard()

    def __del__(self) -> None:
        # A forked child's copy of an open file would try to send its buffer.
        if hasattr(self, "file"):
            self.file.closed = True
