"""`save` and `load` of our own files."""

import collections
import dataclasses
import math
import os
import random
import threading
import tracemalloc

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import tensorrt_lite as rt
from tensorrt_lite._base import dtypes
from tensorrt_lite._checkpoints import document
from tensorrt_lite._saving import chunks
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError, StateError, TracingError
from tests.checkpoints.support import Tied, bits, noise
from tests.support import ROOT

Pair = collections.namedtuple("Pair", "left right")
PLAIN = [None, True, 0, -(2**64), 7**9000, 0.1, -0.0, math.nan, -math.inf, complex(math.nan, -0.0), np.float32(0.1)]
PLAIN += ["", 'é\0"', "\ud83d\ude00", "😀", b"", bytes(range(256))]


@dataclasses.dataclass
class Record:
    loss: object
    name: object = ""


def test_every_dtype_and_shape_keeps_its_bits(path, mode, small_pieces):
    shapes = [(), (0, 3), (7,), (3, 2, 21)]
    pytree = {name: [rt.asarray(noise(shape, name)) for shape in shapes] for name in dtypes.NAMES}
    rt.save(path, pytree)
    loaded = rt.load(path)
    assert bits(loaded) == bits(pytree) and loaded["int8"][3].device is pytree["int8"][3].device


def test_the_reference_library_reads_every_dtype(path):
    arrays = {name: noise((3, 5), name) for name in dtypes.NAMES}
    rt.save(path, arrays | {"step": 3})
    theirs = safetensors.torch.load_file(path)
    assert theirs.keys() == arrays.keys()
    for name, array in arrays.items():
        tensor = torch.view_as_complex(theirs[name]) if name == "complex128" else theirs[name]
        assert tensor.dtype == getattr(torch, name) and tensor.shape == (3, 5)
        assert tensor.view(torch.uint8).numpy().tobytes() == array.tobytes()


def test_a_saved_module_loads_into_pytorch(path):
    ours = rt.nn.Sequential(rt.nn.Linear(3, 4), rt.nn.relu, rt.nn.BatchNorm1d(4))
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.BatchNorm1d(4))
    x = np.random.default_rng(0).random((6, 3), np.float32)
    ours(x)
    rt.save(path, ours)
    theirs.load_state_dict(safetensors.torch.load_file(path))
    np.testing.assert_allclose(theirs.eval()(torch.from_numpy(x)).detach(), ours.eval()(x).numpy(), atol=1e-6)


def random_pytree(rng, depth):
    if not depth or rng.random() < 0.2:
        array = noise([rng.randrange(3) for _ in range(rng.randrange(3))], rng.choice(dtypes.NAMES), rng.randrange(99))
        return rng.choice([array, rt.asarray(array), rt.Variable(array), *rng.sample(PLAIN, 3)])
    children = [random_pytree(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = rng.sample([0, -1, 2**70, "", "a", "é/b", "__x"], len(children))
    return rng.choice([children, tuple(children), dict(zip(keys, children, strict=True))])


def test_random_pytrees_come_back_as_they_were(path):
    for pytree in [PLAIN, tuple(PLAIN), *(random_pytree(random.Random(seed), 4) for seed in range(60))]:
        rt.save(path, pytree)
        assert bits(rt.load(path)) == bits(rt.load(path, like=pytree)) == bits(pytree)


def test_any_layout_is_stored_in_c_order(path, mode, small_pieces):
    x = np.arange(120.0).reshape(4, 5, 6)
    arrays = [x.T, x[::-1, ::2], np.broadcast_to(x[0, 0], (9, 6)), x.astype(">f8"), rt.asarray(x).mT]
    rt.save(path, [*arrays, np.array([0, 2], np.uint8).view(bool)])
    for got, expected in zip(rt.load(path), [*arrays, [False, True]], strict=True):
        assert got.tolist() == np.asarray(expected).tolist()


def test_what_objects_become_without_like(path):
    model, rng, frozen = rt.nn.Linear(2, 1), rt.random.default_rng(4), rt.Variable(1, trainable=False)
    rng.random(3)
    rt.save(path, [Pair(1, Record(2.0)), collections.OrderedDict(a=1), model, rng, frozen, frozen, rt.ones(2).sum()])
    pair, ordered, state, twin, one, other, total = rt.load(path)
    assert bits([pair, ordered]) == bits([{"left": 1, "right": {"loss": 2.0, "name": ""}}, {"a": 1}])
    assert bits(state) == bits(model.state_dict()) and bits(twin.random(3)) == bits(rng.random(3))
    assert one is other and type(one) is rt.Variable and not one.trainable
    before = total
    total += 1
    assert before == 2


def test_tied_weights_are_stored_once_and_fill_untied_ones(path):
    rt.save(path, model := Tied())
    with safetensors.safe_open(path, "numpy") as file:
        assert file.keys() == ["embed.weight", "head.bias"]
    assert bits(rt.load(path)) == bits(model.state_dict()) and bits(rt.load(path, Tied())) == bits(model)
    untied = Tied()
    untied.head = rt.nn.Linear(3, 5)
    assert bits(rt.load(path, untied)) == bits(model)


def make_state(seed):
    rt.random.seed(seed)
    model = rt.nn.Linear(2, 3)
    optimizer = rt.optim.AdamW(model, lr=0.1 * seed)
    optimizer.update({name: rt.ones_like(x) * seed for name, x in model.parameters().items()})
    records = [Record(rt.full(2, seed), str(seed)), Record(seed)]
    rest = Pair(np.full(2, seed), collections.defaultdict(list, losses=[0.5] * seed))
    far = rt.Variable([seed], device="cpu:1")
    return {"model": model, "opt": optimizer, "rng": rt.random.default_rng(seed), "far": far, 3: (records, rest)}


def test_like_restores_state_in_place_and_returns_the_rest(path, mode):
    saved, like = make_state(1), make_state(2)
    rt.save(path, saved)
    untouched = bits(like[3])
    loaded = rt.load(path, like=like)
    assert bits(loaded) == bits(saved) and bits(like[3]) == untouched
    assert all(loaded[key] is like[key] for key in ("model", "opt", "rng", "far"))
    assert str(rt.asarray(like["far"]).device) == "cpu:1" and loaded[3][1].right.default_factory is list


def test_where_new_tensors_go(path, mode):
    rt.save(path, [rt.ones(2), rt.Variable(1.0)])
    like = [rt.zeros(2, device="cpu:1"), rt.Variable(0.0, device="cpu:1")]
    with rt.device("cpu:1"):
        results = [rt.load(path)]
    results += [rt.load(path, device="cpu:1"), rt.load(path, like), rt.load(path, like, "cpu:0")]
    assert [[x.device.index for x in result] for result in results] == [[1, 1], [1, 1], [1, 1], [0, 1]]


def test_cupy_arrays(path, gpu, small_pieces):
    rt.save(path, {"x": gpu.asarray(x := np.arange(40.0).reshape(5, 8)).T})
    assert bits(rt.load(path)["x"]) == bits(rt.asarray(x.T))
    loaded = rt.load(path, {"x": gpu.zeros((8, 5))})["x"]
    assert isinstance(loaded, gpu.ndarray) and loaded.get().tolist() == x.T.tolist()


def test_one_tensor_may_show_the_shape_of_several(path):
    rt.save(path, pytree := [rt.ones(2), rt.zeros(2)])
    assert bits(rt.load(path, [rt.empty(2)] * 2)) == bits(pytree)
    with pytest.raises(ArgumentError, match="lacks '2'"):
        rt.load(path, [rt.empty(2)] * 3)


@pytest.mark.parametrize(
    ("inner", "error", "text"),
    [
        ({}, ArgumentError, "should not have 'b.x'"),
        ({"x": np.ones(2), "y": 1}, ArgumentError, "lacks 'b.y'"),
        ({"x": np.ones(3)}, ShapeError, r"'b.x' is float64\[2\] in the file, but float64\[3\] in the pytree"),
        ({"x": np.ones(2, np.float32)}, DTypeError, r"'b.x' is float64\[2\] in the file, but float32\[2\]"),
        ({"x": None}, ArgumentError, r"'b.x' is float64\[2\] in the file, but None"),
    ],
)
def test_a_mismatch_names_the_leaf_and_changes_nothing(path, inner, error, text):
    rt.save(path, {"a": rt.Variable(1.0), "b": {"x": rt.ones(2)}})
    with pytest.raises(error, match=text):
        rt.load(path, {"a": (a := rt.Variable(5.0)), "b": inner})
    assert a == 5


def cycle():
    pytree = []
    pytree.append(pytree)
    return pytree


@pytest.mark.parametrize(
    ("pytree", "error", "text"),
    [
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, ArgumentError, r"\['a.b'\] and \['a'\]\['b'\] would both"),
        ({1: 0, "1": 0}, ArgumentError, "would both have the name '1'"),
        ({"__metadata__": np.ones(1)}, ArgumentError, "does not allow the name"),
        ({"\ud800": np.ones(1)}, ArgumentError, "does not allow the name"),
        ({"a": {1.5: 0}}, ArgumentTypeError, "the dict 'a' has the key 1.5"),
        ({"a": [{True: 0}]}, ArgumentTypeError, "the dict 'a.0' has the key True"),
        ({"a": [0, {1}]}, ArgumentTypeError, "'a.1' is a set"),
        ({"a": np.array(["x"])}, DTypeError, "'a' is an array of <U1"),
        ({"a": np.ma.masked_array([1])}, DTypeError, "'a' is a masked array"),
        ({"a" * 2000: 0}, ArgumentError, "length of a leaf's name"),
        (np.ones((1,) * 33), ArgumentError, "number of axes is 33"),
        (cycle(), ArgumentError, "depth of the pytree is 33"),
    ],
)
def test_what_cannot_be_saved_leaves_the_earlier_file(path, pytree, error, text):
    rt.save(path, 1)
    with pytest.raises(error, match=text):
        rt.save(path, pytree)
    assert rt.load(path) == 1 and os.listdir(path.parent) == [path.name]


def test_the_deepest_pytree_that_saves_also_loads(path):
    for pytree in (1, np.ones(1)):
        for _ in range(32):
            pytree = [pytree]
        rt.save(path, pytree)
        assert bits(rt.load(path)) == bits(rt.load(path, pytree)) == bits(pytree)


def test_bad_paths(path):
    with pytest.raises(ArgumentTypeError, match="expected a path"):
        rt.save({"x": 1}, path)
    with pytest.raises(ArgumentError, match="is a folder"):
        rt.save(path.parent, 1)
    with pytest.raises(FileNotFoundError):
        rt.load(path)


def test_a_failed_update_is_raised_once_and_nothing_is_written(path, mode):
    v = rt.Variable([1.0])
    with pytest.raises(IndexError):
        v.assign(rt.ones(2)[rt.asarray([5])])
        rt.save(path, v)
    assert not path.exists()
    rt.save(path, v)
    assert rt.load(path).tolist() == [1]


def test_strict_traces_are_refused_and_tapes_are_left_alone(path):
    rt.save(path, v := rt.Variable(2.0))
    for f in (lambda x: rt.save(path, x), lambda x: rt.load(path), rt.CheckpointManager(path.parent).restore):
        with pytest.raises(TracingError, match="cannot be part of a graph"):
            rt.function(lambda x, f=f: f(x), strict=True)(rt.ones(1))
    with pytest.raises(TracingError):
        rt.vmap(lambda x: rt.save(path, x))(rt.ones(2))
    with rt.GradientTape() as tape:
        rt.save(path, y := v * v)
    assert tape.gradient(y, v) == 4 == rt.load(path)


def test_a_snapshot_never_falls_inside_another_threads_step(path, monkeypatch):
    variables = [rt.Variable(0.0) for _ in range(3)]
    step = threading.Thread(target=rt.optim.SGD(variables, lr=1.0).update, args=[[-1.0] * 3])
    kind, read = type(variables[0]._cell), type(variables[0]._cell).snapshot

    def interrupted(cell):
        value = read(cell)
        if step.ident is None:
            step.start()
            step.join(0.2)
        return value

    monkeypatch.setattr(kind, "snapshot", interrupted)
    rt.save(path, variables)
    step.join()
    assert [x.item() for x in rt.load(path) + variables] == [0, 0, 0, 1, 1, 1]


def test_an_array_that_changes_during_a_save_does_not_spoil_the_file(path, monkeypatch):
    rt.save(path, x := np.zeros(3))
    lay_out = document.lay_out
    monkeypatch.setattr(document, "lay_out", lambda *args: x.fill(1) or lay_out(*args))
    with pytest.raises(StateError, match="changed while it was being saved"):
        rt.save(path, x)
    assert rt.load(path).tolist() == [0, 0, 0]


def test_a_later_change_of_the_file_leaves_a_tensor_alone(path):
    rt.save(path, rt.ones(5000))
    x = rt.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
        file.truncate(0)
    assert x.sum() == 5000


def test_no_second_copy_is_held(path, monkeypatch):
    monkeypatch.setattr(chunks, "PIECE_BYTES", 1 << 16)
    pytree = [rt.asarray(x := np.ones((1024, 512))).T, x.T]
    rt.save(path, pytree)
    tracemalloc.start()
    try:
        rt.save(path, pytree)
        saving = tracemalloc.get_traced_memory()[1]
        rt.load(path)
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < x.nbytes / 4 and 2 * x.nbytes < loading < 2.25 * x.nbytes


def version_1():
    """What the fixtures hold. Never write them again."""
    weight, rng = rt.Variable([1.0, 2.0]), rt.random.default_rng(7)
    return {
        "tensors": [rt.asarray([0.5, 3.0], dtype="bfloat16"), rt.asarray([1j, 2]), rt.zeros((0, 2)), rt.ones(2).sum()],
        "state": {"weight": weight, "tied": weight, "calls": rt.Variable(3, trainable=False), "rng": rng},
        7: (np.array([True, False]), None, -(2**80), -0.0, math.inf, 1j, "é", "\ud800", b"\0\xff", np.int8(3)),
        "losses": [0.5, {"at": 2}],
    }


def test_files_of_version_1_load():
    fixtures = ROOT / "tests" / "fixtures"
    loaded = rt.load(fixtures / "nest-v1.safetensors")
    assert bits(loaded) == bits(version_1()) and loaded["state"]["tied"] is loaded["state"]["weight"]
    state = version_1() | {"losses": []}
    state["state"]["weight"].assign(0)
    assert rt.CheckpointManager(fixtures / "checkpoints-v1").restore(state) == 12 and bits(state) == bits(loaded)
    assert bits(rt.random._default_generator()) == bits(rt.random.default_rng(5))
