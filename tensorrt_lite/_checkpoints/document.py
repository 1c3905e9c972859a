"""Our own files: a pytree as JSON, and the metadata that seals it."""

import base64
import hashlib
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._checkpoints.pytrees import Path, check_key, is_key, is_plain, is_scalar, name_of, parts_of
from tensorrt_lite._core.schema import require_alike
from tensorrt_lite._core.tensor import is_tensor
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import acts_as_scalar
from tensorrt_lite._saving import fields, tensor_file
from tensorrt_lite._saving.chunks import StoredArray
from tensorrt_lite._saving.fields import items, need, within
from tensorrt_lite._saving.literals import read_literal, write_literal
from tensorrt_lite._saving.validation import GENERATOR_STATE
from tensorrt_lite.random import Generator

VERSION = 1

_VERSION_KEY, _DOCUMENT_KEY, _DIGEST_KEY = _KEYS = [f"tensorrt_lite.{key}" for key in ("version", "nest", "sha256")]
_ATTRIBUTES_KEY = "tensorrt_lite.attributes"
_BLANK = "0" * 64
_ARRAYS = ("tensor", "scalar_tensor", "array", "variable", "frozen_variable", "generator")


class Progress(NamedTuple):
    """What a checkpoint holds beside its pytree."""

    step: int
    generator: list[int]


class ArraySlot(NamedTuple):
    """The place of an array in a pytree that was read, and the kind of thing that held it."""

    kind: str
    array: StoredArray
    # Whether it was a plain tensor or array in a module.
    is_attribute: bool = False


@final
class Parts(list[Any]):
    """A list that was saved with more than plain values in it, even if it now seems to hold only those."""


_SEQUENCES = {"tuple": tuple, "list": Parts, "values": list}


def write_pytree(caller: str, node: Any, path: Path, stored_names: dict[str, str]) -> Any:
    """`stored_names` tells under which name each leaf's array is stored."""
    if is_scalar(node):
        return _write_scalar(node)
    if isinstance(node, Generator):
        return ["generator", stored_names[name_of((*path, *node._cells()))]]
    if (parts := parts_of(node)) is None:
        return [_kind_of(node), stored_names[name_of(path)]]
    for key in parts:
        check_key(caller, key, path)
    children = [write_pytree(caller, child, (*path, key), stored_names) for key, child in parts.items()]
    if type(node) is list and is_plain(node, len(path)):
        return ["values", children]
    if type(node) in (tuple, list):
        return [type(node).__name__, children]
    keys = [key if type(key) is int else str(key) for key in parts]
    return ["dict", [[_write_scalar(key), child] for key, child in zip(keys, children, strict=True)]]


def _kind_of(leaf: Any) -> str:
    if type(leaf) is Variable:
        return "variable" if leaf.trainable else "frozen_variable"
    if is_tensor(leaf) and acts_as_scalar(leaf):
        return "scalar_tensor"
    return "array" if isinstance(leaf, np.ndarray) else "tensor"


def _write_scalar(value: Any) -> Any:
    if type(value) is bytes:
        return ["bytes", base64.b64encode(value).decode()]
    if type(value) is int and value.bit_length() > 64:
        return ["int", f"{value:x}"]
    # JSON would join a pair of surrogates into one character.
    if type(value) is str and not is_unicode(value):
        return ["str", base64.b64encode(value.encode(errors="surrogatepass")).decode()]
    return value if type(value) is float and math.isfinite(value) else write_literal(value, "a value")


def is_unicode(text: str) -> bool:
    return text.encode(errors="ignore").decode() == text


_DECODERS: dict[str, Callable[[str], Any]] = {
    "bytes": lambda text: base64.b64decode(text, validate=True),
    "str": lambda text: base64.b64decode(text, validate=True).decode(errors="surrogatepass"),
    "int": lambda text: int(text, 16),
}


def _read_pytree(thing: Any, slot: Callable[[str, Any], ArraySlot], depth: int) -> Any:
    if type(thing) is not list:
        need(type(thing) is not dict, "expected a value or a tagged list, got an object")
        return thing
    tag, payload = fields.tagged(thing, ("dict", "float", "complex", "scalar", *_SEQUENCES, *_DECODERS, *_ARRAYS))
    if tag in _ARRAYS:
        return slot(tag, payload)
    if tag in _DECODERS:
        try:
            return _DECODERS[tag](payload)
        except (TypeError, ValueError):
            raise fields.unexpected(f"an encoded {tag}", payload) from None
    if tag not in ("dict", *_SEQUENCES):
        return read_literal(thing)
    within("the depth of the pytree", depth + 1, fields.MAX_PYTREE_DEPTH)
    need(type(payload) is list, f"a {tag} has no list of parts")
    if tag != "dict":
        return _SEQUENCES[tag](_read_pytree(child, slot, depth + 1) for child in payload)
    pairs = [[_read_pytree(part, slot, depth + 1) for part in items(pair, 2)] for pair in payload]
    need(all(is_key(key) for key, _ in pairs), "a key is not an integer or a string")
    need(len(table := dict(pairs)) == len(pairs), "a dict has a key twice")
    return table


def lay_out(
    pytree: Any, arrays: dict[str, tuple[Any, int]], attributes: list[str], progress: Progress | None
) -> tuple[bytes, list[str]]:
    """`tensor_file.lay_out` for a written pytree, its arrays with their CRCs, and those that modules held plain."""
    listed = {name: [array.dtype.name, crc] for name, (array, crc) in arrays.items()}
    text = json.dumps({"nest": pytree, "arrays": listed, "progress": progress}, separators=(",", ":"))
    # Other tools refuse a `format` that they do not know. The names and layouts of modules are PyTorch's.
    metadata = {_DIGEST_KEY: _BLANK, _VERSION_KEY: str(VERSION), "format": "pt", _DOCUMENT_KEY: text}
    metadata[_ATTRIBUTES_KEY] = json.dumps({"arrays": attributes})
    header, order = tensor_file.lay_out(metadata, {name: tensor_file.stored_as(x) for name, (x, _) in arrays.items()})
    return header.replace(_BLANK.encode(), hashlib.sha256(header[8:]).hexdigest().encode(), 1), order


def is_ours(header: tensor_file.Header) -> bool:
    # Any one is enough, so that damage to another does not pass the file off as one with no checksums.
    return any(key in header.metadata for key in _KEYS)


def may_lack_layers(header: tensor_file.Header) -> bool:
    """The first release listed no attributes, and saved no layer that a function or a plain object held."""
    return _ATTRIBUTES_KEY not in header.metadata


def read(header: tensor_file.Header) -> tuple[Any, Progress | None]:
    """The pytree, with a `ArraySlot` for each array. This gives the header's arrays their CRCs and true dtypes."""
    digest = header.metadata.get(_DIGEST_KEY, "")
    blanked = header.text.replace(digest.encode(errors="replace"), _BLANK.encode(), 1)
    # This comes first, and so must stay as it is in every version, to tell a newer file from a damaged one.
    need(hashlib.sha256(blanked).hexdigest() == digest, "it is damaged: the checksum of its header does not match")
    tensor_file.check_version(header.metadata.get(_VERSION_KEY, ""), VERSION)
    document = tensor_file.parse_json(header.metadata.get(_DOCUMENT_KEY, ""), "description")
    unused = set(header.arrays)
    with fields.inside("its list of attributes is wrong"):
        marked = tensor_file.parse_json(header.metadata.get(_ATTRIBUTES_KEY, "{}"), "list of attributes")
        attributes = set(map(fields.text, items(marked.get("arrays", []))))

    def slot(kind: str, name: Any) -> ArraySlot:
        if type(name) is not str or name not in header.arrays:
            raise fields.unexpected("the name of an array", name)
        if kind == "generator":
            require_alike("generators' states", [header.arrays[name]], [GENERATOR_STATE])
        unused.discard(name)
        return ArraySlot(kind, header.arrays[name], name in attributes)

    with fields.inside("its description is wrong"):
        pytree, listed, progress = fields.record(document, "nest", "arrays", "progress")
        need(type(listed) is dict and listed.keys() == header.arrays.keys(), "it lists other arrays than there are")
        for name, array in header.arrays.items():
            _complete(array, *items(listed[name], 2))
        pytree = _read_pytree(pytree, slot, 0)
        need(not unused, "an array has no place in the pytree")
        return pytree, None if progress is None else _read_progress(*items(progress, 2))


def _complete(array: StoredArray, dtype: Any, crc: Any) -> None:
    dtype = fields.read_dtype(dtype)
    spec = Spec(array.shape[:-1] if dtype == dtypes.complex128 else array.shape, dtype)
    require_alike("arrays", [array], [tensor_file.stored_as(spec)])
    array.shape, array.dtype, array.crc = spec.shape, spec.dtype, fields.integer(crc, 0, 2**32 - 1)


def _read_progress(step: Any, generator: Any) -> Progress:
    words = [fields.integer(word, 0, 2**64 - 1) for word in items(generator, 2)]
    return Progress(fields.integer(step, 0, 2**63 - 1), words)
