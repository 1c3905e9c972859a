"""The safetensors layout. The reference library cannot serve here: it takes only local paths and whole files."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tensorrt_lite import io
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec, count_bytes
from tensorrt_lite._saving import fields
from tensorrt_lite._saving.chunks import File, StoredArray
from tensorrt_lite._saving.fields import need, within
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, FormatError
from tensorrt_lite.io._local import Local
from tensorrt_lite.io._paths import locate

METADATA = "__metadata__"

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype.name for dtype in dtypes.ALL if dtype.kind in "iuf"}
_CODES = {name: code for code, name in _DTYPES.items()}


class NewerVersionError(FormatError):
    """A file that this release cannot read, though nothing is wrong with it."""


class Header(NamedTuple):
    text: bytes
    metadata: dict[str, str]
    arrays: dict[str, StoredArray]


def as_path(caller: str, path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"{caller}: expected a path as the first argument, got {type(path).__name__}.")
    return os.fsdecode(path)


def _is_special(path: str) -> bool:
    place = locate("open", path)
    return isinstance(place, Local) and os.path.exists(place.path) and not os.path.isfile(place.path)


def open_to_write(caller: str, path: str) -> File:
    if _is_special(path):
        raise ArgumentError(f"{caller}: {path!r} is a folder or a device. Give the name of a file.")
    return io.open(path, "wb")


def open_to_read(path: str) -> File:
    # Opening a pipe would wait for a writer.
    need(not _is_special(path), "it is not a file")
    return io.open(path, "rb")


@contextlib.contextmanager
def loading(caller: str, path: str) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise type(error)(f"{caller}: cannot load {path!r}: {error}.") from None


def size_of(file: File) -> int:
    size: int = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def stored_as(like: Shaped) -> Spec:
    """Safetensors has no complex128."""
    dtype = dtypes.as_dtype(like.dtype)
    return Spec((*like.shape, 2), dtypes.float64) if dtype == dtypes.complex128 else Spec(like.shape, dtype)


def lay_out(metadata: dict[str, str], specs: Mapping[str, Spec]) -> tuple[bytes, list[str]]:
    """All of a file up to its arrays, and the order in which those must follow."""
    within("the number of arrays", len(specs), fields.MAX_ITEMS)
    # With the widest first, each is aligned for a reader that maps the file.
    order = sorted(specs, key=lambda name: -specs[name].dtype.itemsize)
    entries: dict[str, Any] = {METADATA: metadata} | dict.fromkeys(specs)
    end = 0
    for name in order:
        spec = specs[name]
        start, end = end, end + count_bytes(spec)
        entries[name] = {"dtype": _CODES[spec.dtype.name], "shape": spec.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    within("the size of the header in bytes", len(text), fields.MAX_HEADER_BYTES)
    return len(text).to_bytes(8, "little") + text, order


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    need(len(table := dict(pairs)) == len(pairs), "it is damaged: a name occurs twice")
    return table


def parse_json(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_twins)
    except FormatError:
        raise
    except (ValueError, RecursionError):
        raise FormatError(f"it is damaged: its {what} is not JSON, or is nested too deeply") from None


def read_header(file: File, kind: str) -> Header:
    """The arrays that it gives fill the rest of the file exactly. `kind` is what the file is meant to be."""
    size, length = size_of(file), int.from_bytes(file.read(8), "little")
    need(8 + length <= size, f"it is cut short, or is not {kind}")
    within("the size of the header in bytes", length, fields.MAX_HEADER_BYTES)
    text = file.read(length)
    entries = parse_json(text, "header")
    need(type(entries) is dict, f"it is damaged, or is not {kind}")
    metadata = entries.pop(METADATA, None) or {}
    is_text = type(metadata) is dict and all(type(value) is str for value in metadata.values())
    need(is_text, "it is damaged: its metadata is not text")
    within("the number of arrays", len(entries), fields.MAX_ITEMS)
    arrays = {name: _read_entry(name, entry, file, 8 + length) for name, entry in entries.items()}
    end = 8 + length
    for array in sorted(arrays.values(), key=lambda array: (array.start, count_bytes(array))):
        need(array.start == end, f"it is damaged: {array.name!r} does not start where the array before it ends")
        end += count_bytes(array)
    need(end <= size, f"it is cut short: it has {size:,} of its {end:,} bytes")
    need(end == size, f"it is damaged: {size - end:,} bytes follow its last array")
    return Header(text, metadata, arrays)


def _read_entry(name: str, entry: Any, file: File, origin: int) -> StoredArray:
    with fields.inside(f"the entry {name!r:.200} is damaged or unsupported"):
        need(type(entry) is dict, "it is not an object")
        code, shape, offsets = map(entry.get, ("dtype", "shape", "data_offsets"))
        dtype = dtypes.as_dtype(_DTYPES[fields.choice(code, _DTYPES)])
        # A complex128 has one axis more.
        is_complex = fields.items(shape)[-1:] == [2] and type(shape[-1]) is int
        fields.check_shape(shape[:-1] if is_complex else shape)
        start, end = (fields.integer(offset, 0, 1 << 62) for offset in fields.items(offsets, 2))
        array = StoredArray(name, tuple(shape), dtype, lambda: contextlib.nullcontext(file), origin + start)
        need(end - start == count_bytes(array), "its offsets do not fit its shape and dtype")
        return array


def check_version(version: str, newest: int) -> None:
    need(version.isascii() and version.isdecimal() and version[0] != "0", "it is damaged: it has no version")
    if version != str(newest):
        raise NewerVersionError(
            f"its format has version {version:.20}, which is newer than the {newest} that this release reads. "
            "Upgrade tensorrt_lite"
        )
