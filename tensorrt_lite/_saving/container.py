"""The file itself: safetensors, with a version, a JSON document and a checksum as its metadata."""

import contextlib
import hashlib
import json
import os
import secrets
import stat
from collections.abc import Sequence
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite._saving import fields
from tensorrt_lite._saving.fields import need, within
from tensorrt_lite.errors import ArgumentError, FormatError

FORMAT = "tensorrt_lite.function"
VERSION = 1

_STORED_DTYPES = {
    "BOOL",
    "F16",
    "F32",
    "F64",
    "C64",
    *(kind + bits for kind in "IU" for bits in ("8", "16", "32", "64")),
}


def _stored_as(like: Spec) -> Spec:
    """Safetensors has no complex128, and for NumPy no bfloat16."""
    if like.dtype == dtypes.complex128:
        return Spec((*like.shape, 2), dtypes.float64)
    return Spec(like.shape, dtypes.uint16) if like.dtype.kind == "V" else like


def _viewed(array: HostArray, like: Spec) -> HostArray:
    return np.require(array, requirements=("C", "A")).reshape(-1).view(like.dtype).reshape(like.shape)


def checksum(document: str, stored: Sequence[HostArray]) -> str:
    digest = hashlib.sha256(document.encode())
    for array in stored:
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def pack(document: dict[str, Any], arrays: Sequence[HostArray]) -> bytes:
    stored = [_viewed(array, _stored_as(Spec(array.shape, array.dtype))) for array in arrays]
    text = json.dumps(document | {"arrays": list(map(fields.write_spec, arrays))}, separators=(",", ":"))
    within("the size of the header in bytes", len(text), fields.MAX_HEADER_BYTES)
    metadata = {"format": FORMAT, "version": str(VERSION), "function": text, "sha256": checksum(text, stored)}
    content: bytes = safetensors.numpy.save({str(number): array for number, array in enumerate(stored)}, metadata)
    _check_sizes(len(content), content[:8])
    return content


def _check_sizes(size: int, start: bytes) -> None:
    within("the size of the file in bytes", size, fields.MAX_FILE_BYTES)
    header = int.from_bytes(start, "little")
    need(header + 8 <= size, "it is cut short, or is not a saved function")
    within("the size of the header in bytes", header, fields.MAX_HEADER_BYTES)


def replace_file(path: str, content: bytes) -> None:
    """At every moment `path` is the earlier file or the new one, whole."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ArgumentError(f"save_function: {path!r} is a folder or a device. Give the name of a file.")
    folder = os.path.dirname(target)
    temporary = os.path.join(folder, f".{secrets.token_hex(8)}.partial")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):
                os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.filename == temporary:
            error.filename = path
        raise
    # The new name is durable once its folder is, which not every system can be asked for.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_file(path: str) -> tuple[dict[str, Any], list[HostArray]]:
    """The document, of which only the arrays have been checked, and those arrays."""
    text, stored = _read_intact(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise FormatError("its description is not JSON, or is nested too deeply") from None
    need(type(document) is dict and "arrays" in document, "its description does not list its arrays")
    with fields.inside("arrays"):
        specs = list(map(fields.read_spec, fields.items(document.pop("arrays"))))
        fields.need_alike("stored arrays", stored, list(map(_stored_as, specs)))
        is_sound = all(array.dtype != bool or array.view(np.uint8).max(initial=0) <= 1 for array in stored)
        need(is_sound, "a bool is neither 0 nor 1")
    return document, list(map(_viewed, stored, specs))


def _read_intact(path: str) -> tuple[str, list[HostArray]]:
    status = os.stat(path)
    # Opening a pipe would wait for a writer.
    need(stat.S_ISREG(status.st_mode), "it is not a file")
    with open(path, "rb") as start:
        _check_sizes(status.st_size, start.read(8))
    try:
        # A mapped file would crash the process if another one shortened it.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            metadata, names = file.metadata() or {}, file.keys()
            _check_version(metadata)
            within("the number of arrays", len(names), fields.MAX_ITEMS)
            need(set(names) == set(map(str, range(len(names)))), "it is damaged: its arrays are not numbered")
            for part in map(file.get_slice, names):
                need(part.get_dtype() in _STORED_DTYPES, "it is damaged: an array has an unknown dtype")
                # A complex128 has one axis more.
                shape = part.get_shape()
                fields.check_shape(shape[:-1] if shape[-1:] == [2] else shape)
            stored = [file.get_tensor(str(number)) for number in range(len(names))]
    except safetensors.SafetensorError as error:
        raise FormatError(f"it is damaged, or is not a saved function ({error!s:.200})") from None
    text = metadata.get("function", "")
    need(checksum(text, stored) == metadata.get("sha256"), "it is damaged: its checksum does not match")
    return text, stored


def _check_version(metadata: dict[str, str]) -> None:
    need(metadata.get("format") == FORMAT, "it is a safetensors file, but not a saved function")
    version = metadata.get("version", "")
    need(version.isascii() and version.isdecimal() and version[0] != "0", "it is damaged: it has no version")
    need(
        version == str(VERSION),
        f"its format has version {version:.20}, which is newer than the {VERSION} that this release reads. "
        "Upgrade tensorrt_lite",
    )
