"""Moving an array between a file and a device a piece at a time, so that no second copy of it is ever held."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias, final

import numpy as np

from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import Shape, Shaped, Spec, count_bytes
from tensorrt_lite._runtime.backend import Array, HostArray
from tensorrt_lite._runtime.device import Device, transfer
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite._runtime.gpu.streams import as_bytes
from tensorrt_lite._saving.fields import need

PIECE_BYTES = 1 << 22

# Binary and seekable, with `readinto`.
File: TypeAlias = Any


def _windows(like: Shaped) -> Iterator[tuple[Any, Shape]]:
    """Indices that cover an array in C's order, with the shapes that they give."""
    shape, size = like.shape, count_bytes(like)
    if size <= PIECE_BYTES:
        yield (...,), shape
        return
    axis = next(axis for axis, length in enumerate(shape) if (size := size // length) <= PIECE_BYTES)
    step = PIECE_BYTES // size
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step)), (min(step, shape[axis] - start), *shape[axis + 1 :])


def bytes_of(array: Array, device: Device | None = None) -> Iterator[memoryview]:
    """The elements of an array, little-endian and in C's order. With no device it is NumPy's."""
    for window, _ in _windows(array):
        if device is None:
            piece = array[window]
        else:
            piece = device._backend.download(device._backend.run(array.__getitem__, window))
        data = as_bytes(piece if piece.dtype.isnative else piece.astype(piece.dtype.newbyteorder("=")))
        # A view of other bytes can hold any number, which no reader would accept.
        yield (np.minimum(data, 1) if array.dtype == bool else data).data


@final
@dataclass(eq=False)
class StoredArray:
    """An array that lies in a file, from `start` on."""

    name: str
    shape: Shape
    dtype: DType
    open: Callable[[], AbstractContextManager[File]]
    start: int
    crc: int | None = None
    is_big_endian: bool = False
    is_fortran: bool = False

    def pieces(self, whole: HostArray | None = None) -> Iterator[HostArray]:
        """Its parts, or those of its transpose if it is in Fortran's order. They are read into `whole`, if given.

        They are known to be sound only after the last.
        """
        position, crc = self.start, 0
        with self.open() as file:
            for window, shape in _windows(Spec(self._order, self.dtype)):
                piece = np.empty(shape, self.dtype) if whole is None else whole[window]
                data = as_bytes(piece)
                file.seek(position)
                position += data.size
                rest = data.data
                while rest:
                    need(count := file.readinto(rest), f"it is cut short in {self.name!r}")
                    rest = rest[count:]
                if self.crc is not None:
                    crc = zlib.crc32(data.data, crc)
                is_sound = self.dtype != bool or data.max(initial=0) <= 1
                need(is_sound, f"it is damaged: a bool of {self.name!r} is neither 0 nor 1")
                yield piece.byteswap(inplace=True) if self.is_big_endian else piece
        need(self.crc in (None, crc), f"it is damaged: the checksum of {self.name!r} does not match")

    def check(self, whole: HostArray | None = None) -> None:
        """Read it through."""
        for _ in self.pieces(whole):
            pass

    @property
    def _order(self) -> Shape:
        return self.shape[::-1] if self.is_fortran else self.shape

    def read(self, device: Device | None = None) -> Array:
        """An array that nothing else holds. With no device it is NumPy's."""
        if device is None or not isinstance(backend := device._backend, CuPyBackend):
            self.check(host := np.empty(self._order, self.dtype))
            host = host.T if self.is_fortran else host
            return host if device is None else transfer(host, None, device)
        array, sent = backend.run(backend.xp.empty, self._order, self.dtype), 0
        for piece in self.pieces():
            backend.run(backend.streams.send, array.data.ptr + sent, as_bytes(piece))
            sent += piece.nbytes
        return backend.run(array.transpose) if self.is_fortran else array

    def equals(self, other: "StoredArray") -> bool:
        """Whether another of the same shape and dtype has the same bits."""
        if self.is_fortran != other.is_fortran:
            return bool(self.read().tobytes() == other.read().tobytes())
        pairs = zip(self.pieces(), other.pieces(), strict=True)
        # Going on to the end tells a difference from damage.
        return all([mine.tobytes() == theirs.tobytes() for mine, theirs in pairs])  # noqa: C419
