"""Saved pytrees, checkpoints and saved functions in each kind of storage."""

import json
from io import BytesIO

import fsspec
import numpy as np
import pytest
import safetensors.numpy

import tensorrt_lite as rt
from tensorrt_lite import io
from tensorrt_lite.errors import FormatError
from tests.checkpoints.support import bits, flip, noise
from tests.support import run_python

pytestmark = pytest.mark.not_core


def test_a_pytree_of_several_pieces(folder):
    pytree = {"large": rt.asarray(noise((1500, 1000), "float32")), "small": [rt.Variable(1j), "text"]}
    rt.save(path := f"{folder}/pytree", pytree)
    assert bits(rt.load(path)) == bits(pytree)
    io.write(path, io.read(path)[:5000])
    with pytest.raises(FormatError, match="cut short"):
        rt.load(path)


def test_shards_and_archives(folder):
    for name in "ab":
        io.write(f"{folder}/{name}.safetensors", safetensors.numpy.save({name: np.full(2, ord(name))}))
    index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
    io.write(f"{folder}/model.safetensors.index.json", json.dumps(index))
    np.savez_compressed(archive := BytesIO(), a=[97, 97], b=[98, 98])
    io.write(f"{folder}/x.npz", archive.getvalue())
    expected = {"a": rt.full(2, 97), "b": rt.full(2, 98)}
    assert bits(rt.load(folder)) == bits(rt.load(f"{folder}/x.npz")) == bits(expected)


def test_a_manager_prunes_skips_damage_and_never_renames(folder, monkeypatch):
    monkeypatch.delattr(io, "rename")
    manager, state = rt.CheckpointManager(f"{folder}/run/", keep=2), {"x": rt.Variable(0)}
    assert manager.restore(state) is None
    for step in range(1, 4):
        manager.save(step, {"x": rt.Variable(step)})
    manager.wait()
    assert io.listdir(f"{folder}/run") == [f"checkpoint-0000000{step}.safetensors" for step in (2, 3)]
    flip(f"{folder}/run/checkpoint-00000003.safetensors")
    with pytest.warns(RuntimeWarning, match="00000003"):
        assert manager.restore(state) == 2 == state["x"]


def test_exit_finishes_a_pending_upload(stores, tmp_path):
    folders = [f"{scheme}://bkt/{tmp_path.name}" for scheme in ("s3", "gs")]
    done = run_python(f"import tensorrt_lite as rt\nfor f in {folders}: rt.CheckpointManager(f).save(4, [1])")
    assert (done.returncode, done.stderr) == (0, "")
    assert [rt.CheckpointManager(folder).restore([]) for folder in folders] == [4, 4]


def test_a_saved_function(folder):
    weight = rt.Variable([1.0, 2.0])
    rt.save_function(f"{folder}/f", rt.function(lambda x: x * weight).lower(rt.ones(2)))
    assert rt.load_function(f"{folder}/f").variables["weight"].tolist() == [1, 2]


def test_gcs_is_tested_with_the_class_that_users_get(stores):
    # It asks for a bucket's layout by gRPC, but not of an endpoint with plain HTTP, such as the emulator's.
    assert type(fsspec.filesystem("gs")).__name__ == "ExtendedGcsFileSystem"
