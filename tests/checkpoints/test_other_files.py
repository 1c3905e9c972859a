"""Files that other libraries wrote."""

import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import tensorrt_lite as rt
from tensorrt_lite._base import dtypes
from tensorrt_lite.errors import ArgumentError, FormatError
from tests.checkpoints.support import Tied, bits, joined, noise

NUMPYS = [dtype.name for dtype in dtypes.ALL]


def tensors(arrays):
    return {name: rt.asarray(array) for name, array in sorted(arrays.items())}


def test_safetensors_give_a_flat_dict(path, mode, small_pieces):
    arrays = {f"a.{name}": noise((5, 7), name) for name in NUMPYS[:-1]} | {"none": np.ones((0, 2)), "": np.ones(())}
    half = torch.tensor([1.5, -3.0], dtype=torch.bfloat16)
    safetensors.torch.save_file({name: torch.from_numpy(x) for name, x in arrays.items()} | {"half": half}, path)
    expected = tensors(arrays | {"half": np.array([1.5, -3.0], rt.bfloat16)})
    assert bits(dict(sorted(rt.load(path).items()))) == bits(expected)


@pytest.mark.parametrize("start", [b"{", b" {", b"PK"])
def test_a_length_that_looks_like_the_start_of_another_format(path, start):
    path.write_bytes(joined(b"{}".ljust(int.from_bytes(start, "little"))))
    assert rt.load(path) == {}


def test_a_dtype_that_we_lack_is_named(path):
    safetensors.torch.save_file({"w": torch.zeros(2, dtype=torch.float8_e4m3fn)}, path)
    with pytest.raises(FormatError, match=r"'w' .* got 'F8_E4M3'"):
        rt.load(path)


@pytest.mark.parametrize("names", [["embed.weight"], ["head.weight"], ["embed.weight", "head.weight"]])
def test_tied_weights_may_have_any_of_their_names(path, names, small_pieces):
    weight, bias = noise((5, 3), "float32"), noise((5,), "float32")
    safetensors.numpy.save_file(dict.fromkeys(names, weight) | {"head.bias": bias}, path)
    model = rt.load(path, like=Tied())
    assert bits(model.head.weight.numpy()) == bits(weight) and bits(model.head.bias.numpy()) == bits(bias)


@pytest.mark.parametrize("order", "CF")
def test_tied_weights_that_differ_are_refused(tmp_path, order):
    weight, model = np.arange(15, dtype=np.float32).reshape(5, 3), Tied()
    arrays = {"embed.weight": weight, "head.weight": weight.copy(order), "head.bias": weight[:, 0]}
    np.savez(tmp_path / "same.npz", **arrays)
    before = bits(rt.load(tmp_path / "same.npz", model))
    arrays["head.weight"][4, 1] = arrays["head.bias"][0] = -1
    np.savez(tmp_path / "other.npz", **arrays)
    with pytest.raises(ArgumentError, match=r"'embed.weight' and 'head.weight' are one object .* differ"):
        rt.load(tmp_path / "other.npz", model)
    assert bits(model) == before


@pytest.fixture
def index(tmp_path):
    """As in the Hugging Face cache, each shard is a link to a file outside the folder."""
    (folder := tmp_path / "snapshot").mkdir()
    for shard, names in (("one", "ac"), ("two", "b")):
        safetensors.numpy.save_file({name: np.full(2, ord(name)) for name in names}, tmp_path / shard)
        (folder / f"{shard}.safetensors").symlink_to(f"../{shard}")
    homes = {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}
    (folder / "index").write_text(json.dumps({"metadata": {"total_size": 48}, "weight_map": homes}, indent=2))
    return (folder / "index").rename(folder / "model.safetensors.index.json")


def test_shards(index, monkeypatch):
    expected = bits(tensors({name: np.full(2, ord(name)) for name in "abc"}))
    monkeypatch.chdir(index.parent)
    assert bits(rt.load(index)) == bits(rt.load(index.parent)) == bits(rt.load(index.name)) == expected
    assert bits(rt.load(index, dict.fromkeys("abc", rt.zeros(2, dtype=int)))) == expected


def test_a_folder_needs_one_model(index):
    rt.save(index.with_name("model.safetensors"), {"x": 1})
    with pytest.raises(FormatError, match=r"with model\.safetensors and model\.safetensors\.index\.json"):
        rt.load(index.parent)
    index.unlink()
    assert rt.load(index.parent) == {"x": 1}
    with pytest.raises(FormatError, match=r"no model\.safetensors"):
        rt.load(index.parent.parent)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        *[
            ({"b": name}, "does not lie in the folder")
            for name in ("../two", "/two", "a/../../two", "memory://two", "")
        ],
        ({"b": "..\\two"}, "does not lie in the folder"),
        ({"b": 2}, "expected a string"),
        ({"b": "one.safetensors"}, "'one.safetensors' lacks 'b'"),
        ({"c": None}, "holds 'c', which the index does not list"),
        ({"b": "model.safetensors.index.json"}, "the shard .* is not a safetensors"),
    ],
)
def test_a_wrong_index_is_refused(index, change, text):
    homes = json.loads(index.read_text())["weight_map"] | change
    index.write_text(json.dumps({"weight_map": {name: home for name, home in homes.items() if home is not None}}))
    with pytest.raises(FormatError, match=text):
        rt.load(index)


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
def test_numpys_files(tmp_path, writer, mode, small_pieces):
    arrays = {"scalar": np.array(2.5), "empty": np.ones((2, 0), order="F")}
    for name in NUMPYS:
        x = noise((3, 4, 5), name)
        arrays |= {name: x, f"{name}/swapped": np.asfortranarray(x.byteswap().view(x.dtype.newbyteorder(">")))}
    writer(tmp_path / "a.npz", **arrays)
    assert bits(rt.load(tmp_path / "a.npz")) == bits({name: rt.asarray(x) for name, x in arrays.items()})
    writer(tmp_path / "a.npz")
    assert rt.load(tmp_path / "a.npz") == {}


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_each_version_of_npy(path, version):
    with path.open("wb") as file:
        np.lib.format.write_array(file, x := np.arange(6.0).reshape(2, 3).T, version)
    assert rt.load(path).tolist() == rt.load(path, rt.Variable(np.zeros((3, 2)))).tolist() == x.tolist()


def test_pickles_and_other_kinds_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    np.savez(tmp_path / "b.npz", x=np.array([{}]))
    np.save(tmp_path / "c.npy", np.array(["text"]))
    torch.save({"x": torch.ones(1)}, tmp_path / "d.pt")
    (tmp_path / "e.json").write_text('{"hidden_size": 8}')
    rt.save_function(tmp_path / "f", rt.function(rt.sin).lower(rt.ones(1)))
    texts = ["pickled", "pickled", "the dtype <U4", "PyTorch's archives", "not an index", "Use load_function"]
    for file, text in zip(sorted(tmp_path.iterdir()), texts, strict=True):
        with pytest.raises(FormatError, match=text):
            rt.load(file)
