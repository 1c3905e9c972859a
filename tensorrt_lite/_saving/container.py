"""A saved function's file: safetensors, with a version, a JSON document and a checksum as its metadata."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._core.schema import require_alike
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite._saving import fields, tensor_file
from tensorrt_lite._saving.chunks import bytes_of
from tensorrt_lite._saving.fields import need, within

FORMAT = "tensorrt_lite.function"
VERSION = 1


def _stored_as(like: Shaped) -> Spec:
    return Spec(like.shape, dtypes.uint16) if like.dtype.kind == "V" else tensor_file.stored_as(like)


def checksum(document: str, arrays: Sequence[HostArray]) -> str:
    digest = hashlib.sha256(document.encode(errors="surrogatepass"))
    for array in arrays:
        for piece in bytes_of(array):
            digest.update(piece)
    return digest.hexdigest()


def write_file(path: str, document: dict[str, Any], arrays: Sequence[HostArray]) -> None:
    text = json.dumps(document | {"arrays": list(map(fields.write_spec, arrays))}, separators=(",", ":"))
    metadata = {"format": FORMAT, "version": str(VERSION), "function": text, "sha256": checksum(text, arrays)}
    header, order = tensor_file.lay_out(metadata, {str(n): _stored_as(array) for n, array in enumerate(arrays)})
    within("the size of the file in bytes", len(header) + sum(array.nbytes for array in arrays), fields.MAX_FILE_BYTES)
    with tensor_file.open_to_write("save_function", path) as file:
        file.write(header)
        for name in order:
            file.writelines(bytes_of(arrays[int(name)]))


def read_file(path: str) -> tuple[dict[str, Any], list[HostArray]]:
    """The document, of which only the arrays have been checked, and those arrays."""
    with tensor_file.open_to_read(path) as file:
        within("the size of the file in bytes", tensor_file.size_of(file), fields.MAX_FILE_BYTES)
        _, metadata, arrays = tensor_file.read_header(file, "a saved function")
        need(metadata.get("format") == FORMAT, "it is a safetensors file, but not a saved function")
        tensor_file.check_version(metadata.get("version", ""), VERSION)
        names = list(map(str, range(len(arrays))))
        need(arrays.keys() == set(names), "it is damaged: its arrays are not numbered")
        stored = [arrays[name].read() for name in names]
    text = metadata.get("function", "")
    need(checksum(text, stored) == metadata.get("sha256"), "it is damaged: its checksum does not match")
    document = tensor_file.parse_json(text, "description")
    need(type(document) is dict and "arrays" in document, "its description does not list its arrays")
    with fields.inside("arrays"):
        specs = list(map(fields.read_spec, fields.items(document.pop("arrays"))))
        require_alike("stored arrays", stored, list(map(_stored_as, specs)))
    pairs = zip(stored, specs, strict=True)
    return document, [array.reshape(-1).view(spec.dtype).reshape(spec.shape) for array, spec in pairs]
