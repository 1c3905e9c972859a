"""Finding out what a path holds, without reading its numbers."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorrt_lite import io
from tensorrt_lite._checkpoints import document, numpy_files
from tensorrt_lite._checkpoints.document import ArraySlot, Progress
from tensorrt_lite._checkpoints.pytrees import name_of
from tensorrt_lite._saving import container, fields, tensor_file
from tensorrt_lite._saving.chunks import File, StoredArray
from tensorrt_lite._saving.fields import need, within

_INDEX_ENDING, _SINGLE_FILE = ".safetensors.index.json", "model.safetensors"


class Contents(NamedTuple):
    # With a `ArraySlot` for each array.
    pytree: Any
    arrays: list[StoredArray]
    progress: Progress | None = None
    may_lack_layers: bool = False


@contextlib.contextmanager
def opened(path: str) -> Iterator[Contents]:
    """The kind of a file is told by its first bytes, whatever its name."""
    if io.isdir(path):
        path = _model_in(path)
    with contextlib.ExitStack() as files:
        file = files.enter_context(tensor_file.open_to_read(path))
        size, start = tensor_file.size_of(file), file.read(8)
        file.seek(0)
        if start.startswith(numpy_files.NPY_START):
            array = numpy_files.read_npy(name_of(()), lambda: contextlib.nullcontext(file), size)
            yield Contents(ArraySlot("tensor", array), [array])
        elif start.startswith(numpy_files.NPZ_STARTS):
            yield _flat(numpy_files.read_npz(file))
        # The length of a safetensors header can look like a brace, but has zeros after it.
        elif start.lstrip().startswith(b"{") and b"\0" not in start:
            within("the size of the index in bytes", size, fields.MAX_HEADER_BYTES)
            yield _flat(_read_shards(os.path.dirname(path), tensor_file.parse_json(file.read(size), "index"), files))
        else:
            yield read_safetensors(file)


def _flat(arrays: dict[str, StoredArray]) -> Contents:
    return Contents({name: ArraySlot("tensor", array) for name, array in arrays.items()}, list(arrays.values()))


def read_safetensors(file: File) -> Contents:
    header = tensor_file.read_header(file, "a safetensors or NumPy file")
    need(header.metadata.get("format") != container.FORMAT, "it is a saved function. Use load_function")
    if not document.is_ours(header):
        return _flat(header.arrays)
    pytree, progress = document.read(header)
    return Contents(pytree, list(header.arrays.values()), progress, document.may_lack_layers(header))


def _model_in(folder: str) -> str:
    names = io.listdir(folder)
    found = [name for name in names if name.endswith(_INDEX_ENDING) or name == _SINGLE_FILE]
    need(found, f"it is a folder with no {_SINGLE_FILE} and no *{_INDEX_ENDING}. Give the name of a file")
    need(len(found) == 1, f"it is a folder with {' and '.join(found)}. Give the name of one")
    return os.path.join(folder, found[0])


def _read_shards(folder: str, index: Any, files: contextlib.ExitStack) -> dict[str, StoredArray]:
    homes = index.get("weight_map")
    need(type(homes) is dict, "it is JSON, but not an index with a weight_map")
    within("the number of arrays", len(homes), fields.MAX_ITEMS)
    shards: dict[str, dict[str, StoredArray]] = {}
    for shard in dict.fromkeys(map(fields.text, homes.values())):
        # Only the name is judged. The files of the Hugging Face cache are links that do lead elsewhere.
        is_inside = shard.isprintable() and not {"", ".."} & set(shard.split("/")) and not {":", "\\"} & set(shard)
        need(is_inside, f"the shard {shard!r} does not lie in the folder of its index")
        with fields.inside(f"the shard {shard!r}"):
            file = files.enter_context(tensor_file.open_to_read(os.path.join(folder or os.curdir, shard)))
            shards[shard] = {array.name: array for array in read_safetensors(file).arrays}
        for name in shards[shard]:
            need(name in homes, f"the shard {shard!r} holds {name!r:.200}, which the index does not list")
    for name, shard in homes.items():
        need(name in shards[shard], f"the shard {shard!r} lacks {name!r:.200}, which the index puts there")
    return {name: shards[shard][name] for name, shard in homes.items()}
