"""NumPy's `.npy` and `.npz`. `np.load` would allocate whatever a header claims."""

import contextlib
import functools
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from io import BytesIO

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import count_bytes, describe
from tensorrt_lite._saving import fields
from tensorrt_lite._saving.chunks import File, StoredArray
from tensorrt_lite._saving.fields import need, within
from tensorrt_lite._saving.tensor_file import size_of
from tensorrt_lite.errors import FormatError

NPY_START = np.lib.format.MAGIC_PREFIX
_END_OF_ARCHIVE, _END_BYTES = b"PK\x05\x06", 22
NPZ_STARTS = (b"PK\x03\x04", _END_OF_ARCHIVE)

# NumPy's own limit.
MAX_HEADER_BYTES = 10_000
# An archive may expand by this factor, or to this size.
MAX_EXPANSION, MAX_BYTES_OF_ANY_ARCHIVE = 100, 1 << 28


def read_npy(name: str, opener: Callable[[], AbstractContextManager[File]], size: int) -> StoredArray:
    with opener() as file:
        magic = file.read(8)
        is_known = magic[:6] == NPY_START and magic[6:] in (b"\1\0", b"\2\0", b"\3\0")
        need(is_known, f"{name!r:.200} is damaged, or is not an array of version 1, 2 or 3 of NumPy's format")
        length = int.from_bytes(field := file.read(2 if magic[6] == 1 else 4), "little")
        within("the size of the header in bytes", length, MAX_HEADER_BYTES)
        header = length.to_bytes(4, "little") + file.read(length)
    try:
        # The versions differ in the width of the length, and in the encoding of a structured dtype's names.
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(BytesIO(header))
    except Exception:
        # Python's parser has many errors to choose from.
        raise FormatError(f"the header of {name!r:.200} is damaged or cut short") from None
    need(not dtype.hasobject, f"{name!r:.200} holds pickled objects, which are never loaded")
    need(dtype.name in dtypes.NAMES, f"{name!r:.200} has the dtype {dtype}, which no tensor can have")
    fields.check_shape(shape)
    start = len(magic) + len(field) + length
    array = StoredArray(name, shape, dtypes.as_dtype(dtype), opener, start, None, not dtype.isnative, is_fortran)
    problem = f"it is damaged or cut short: {name!r:.200} is {describe(array)}, but has {size - start:,} bytes"
    need(count_bytes(array) == size - start, problem)
    return array


@contextlib.contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise FormatError(f"it is damaged or cut short ({error!s:.200})") from None


@contextlib.contextmanager
def _member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[File]:
    with _unzipping(), archive.open(info) as file:
        yield file


def read_npz(file: File) -> dict[str, StoredArray]:
    size = size_of(file)
    with _unzipping():
        archive = zipfile.ZipFile(file)
    members = archive.infolist()
    within("the number of arrays", len(members), fields.MAX_ITEMS)
    # zipfile does not notice a directory that has been emptied, or an entry of it that swallows those after it.
    file.seek(size - _END_BYTES)
    end = file.read(_END_BYTES)
    is_counted = not end.startswith(_END_OF_ARCHIVE) or int.from_bytes(end[10:12], "little") in (len(members), 0xFFFF)
    need(is_counted and (members or size == _END_BYTES), "it is damaged: arrays are missing")
    limit = max(MAX_EXPANSION * size, MAX_BYTES_OF_ANY_ARCHIVE)
    within("its size in bytes once it is expanded", sum(info.file_size for info in members), limit)
    arrays: dict[str, StoredArray] = {}
    for info in members:
        name = info.filename.removesuffix(".npy")
        need(name != info.filename, f"{name!r:.200} is not an array. PyTorch's archives are pickles, and are not read")
        need(name not in arrays, f"it holds {name!r:.200} twice")
        is_usual = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        need(is_usual, f"{name!r:.200} is not compressed as NumPy does it")
        need(0 <= info.header_offset < size - info.compress_size, f"it is damaged: {name!r:.200} lies outside it")
        arrays[name] = read_npy(name, functools.partial(_member, archive, info), info.file_size)
    return arrays
