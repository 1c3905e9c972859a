"""The file objects that `open` returns."""

import contextlib
import errno
import io
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

from tensorrt_lite._base import exiting
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, StateError
from tensorrt_lite.io._place import Draft, Place, failure, reporting
from tensorrt_lite.io._progress import ProgressBar

# Large writes go in pieces, since an upload copies what it is given. Small ones are gathered.
PIECE_BYTES = 8 << 20
_GATHER_BYTES = 1 << 16


class RangedReader(io.RawIOBase):
    mode = "rb"

    def __init__(self, place: Place, size: int, pieces: Callable[[int, int], Iterator[memoryview]]) -> None:
        self.name = place.path
        self._place, self._size, self._pieces, self._position = place, size, pieces, 0
        self._progress = ProgressBar(place.path, size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}.get(whence)
        if origin is None or origin + operator.index(offset) < 0:
            raise failure(errno.EINVAL)
        self._position = origin + operator.index(offset)
        return self._position

    def _read(self, count: int) -> Iterator[memoryview]:
        with reporting("read", self._place):
            pieces = self._pieces(self._position, self._position + count)
            while True:
                with self._progress:
                    piece = next(pieces, None)
                if piece is None:
                    return
                self._progress.advance(len(piece))
                yield piece

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer).cast("B"), 0
        for piece in self._read(len(view)):
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
        self._position += filled
        return filled

    def readall(self) -> bytes:
        # Unlike a join, this does not hold the content twice.
        content = io.BytesIO()
        content.writelines(self._read(self._size))
        self._position += content.tell()
        return content.getvalue()

    def close(self) -> None:
        self._progress.close()
        super().close()


def as_bytes(data: Any) -> memoryview:
    try:
        view = memoryview(data)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"io.write: expected bytes or a buffer, got {type(data).__name__}.") from error
    if not view.c_contiguous:
        raise ArgumentError("io.write: the buffer is not contiguous. Copy it with np.ascontiguousarray.")
    return view.cast("B") if view.nbytes else memoryview(b"")


class AtomicWriter(io.BufferedIOBase):
    """Publishes its draft on a clean close, and in no other way."""

    mode = "wb"

    def __init__(self, place: Place, draft: Draft) -> None:
        self.name = place.path
        self._place, self._process = place, os.getpid()
        self._identity = place.identity()
        self._draft: Draft | None = draft
        self._gathered, self._count = bytearray(), 0
        self._lock = new_lock()
        self._unclosed = f"{self.name!r} was not written, because its file was never closed."
        exiting.unfinished[id(self)] = self._unclosed

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._count

    def write(self, data: Any) -> int:
        view = as_bytes(data)
        with self._lock:
            if self.closed:
                raise ArgumentError(f"io.write: {self.name!r} is closed.")
            if self._draft is not None and len(self._gathered) + len(view) <= _GATHER_BYTES:
                self._gathered += view
            else:
                with self._sending() as draft:
                    for start in range(0, len(view), PIECE_BYTES):
                        draft.write(view[start : start + PIECE_BYTES])
            self._count += len(view)
        return len(view)

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            try:
                with self._sending() as draft:
                    draft.commit()
                self._draft = None
                exiting.unfinished.pop(id(self), None)
                exiting.made_good(self._identity)
            finally:
                super().close()

    @contextlib.contextmanager
    def _sending(self) -> Iterator[Draft]:
        if self._process != os.getpid():
            raise StateError(f"io.write: {self.name!r} was opened before a fork. Only the parent can write to it.")
        if self._draft is None:
            raise StateError(f"io.write: {self.name!r} was left as it was, because an earlier write to it failed.")
        try:
            with reporting("write", self._place):
                gathered, self._gathered = self._gathered, bytearray()
                self._draft.write(memoryview(gathered))
                yield self._draft
        except BaseException:
            self._discard()
            raise

    def _discard(self) -> None:
        draft, self._draft = self._draft, None
        exiting.unfinished.pop(id(self), None)
        if draft is not None and self._process == os.getpid():
            # The error that led here is the one to report.
            with contextlib.suppress(Exception):
                draft.discard()

    def abandon(self) -> None:
        with self._lock:
            self._discard()
            super().close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close() if kind is None else self.abandon()

    def __del__(self) -> None:
        if not self.closed:
            # A write that failed has raised its error.
            if self._draft is not None and self._process == os.getpid():
                exiting.note_loss(self._identity)
            self.abandon()
            if self._process == os.getpid():
                warn(self._unclosed, RuntimeWarning)


class TextWriter(io.TextIOWrapper):
    """A plain wrapper would close its writer, and so publish it, after an exception and when it is collected."""

    def __init__(self, writer: AtomicWriter, encoding: str, newline: str | None) -> None:
        self._writer = writer
        super().__init__(writer, encoding, newline=newline, write_through=True)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close() if kind is None else self._writer.abandon()

    def __del__(self) -> None:
        pass
