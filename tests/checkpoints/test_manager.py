"""`CheckpointManager`, within one process."""

import dataclasses
import os
import signal
import threading

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._checkpoints.snapshot import Snapshot
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, FormatError, ShapeError
from tests.checkpoints.support import bits, flip, resealed
from tests.checkpoints.test_files import Record, make_state


@dataclasses.dataclass(frozen=True)
class Frozen:
    rate: float


@pytest.fixture
def manager(tmp_path):
    yield (manager := rt.CheckpointManager(tmp_path))
    manager.wait()


@pytest.fixture
def gate(monkeypatch):
    """Writes wait until this is set."""
    gate, write = threading.Event(), Snapshot.write
    monkeypatch.setattr(Snapshot, "write", lambda *args: gate.wait(60) and write(*args))
    yield gate
    gate.set()


def file_of(folder, step):
    return folder / f"checkpoint-{step:08}.safetensors"


def steps_in(folder):
    return sorted(int(file.stem.partition("-")[2]) for file in folder.glob("checkpoint-*.safetensors"))


def save_steps(manager, *steps):
    for step in steps:
        manager.save(step, {"x": rt.full(2, step)})
    manager.wait()


def restored(manager):
    step = manager.restore({"x": (x := rt.full(2, -1))})
    assert x.tolist() == [-1 if step is None else step] * 2
    return step


def test_it_keeps_the_newest_and_resumes_from_the_last(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manager, folder = rt.CheckpointManager("a/b", keep=2), tmp_path / "a" / "b"
    monkeypatch.chdir(tmp_path.parent)
    assert restored(manager) is None and not folder.exists()
    save_steps(manager, 0)
    assert restored(manager) == 0
    save_steps(manager, 9, 10, 10**8 - 1, 10**8)
    assert steps_in(folder) == [10**8 - 1, 10**8] and restored(rt.CheckpointManager(folder)) == 10**8
    assert rt.load(file_of(folder, 10**8))["x"].tolist() == [10**8] * 2
    save_steps(rt.CheckpointManager(folder, keep=1), 10**9)
    assert steps_in(folder) == [10**9]


def test_all_of_a_pytree_is_restored_in_place(manager, mode):
    saved = make_state(1) | {"best": 0.5, "size": (1, Frozen(0.5)), "u": rt.arange(6).reshape(2, 3)}
    manager.save(7, saved)
    draw = rt.nn.dropout(rt.ones(64), 0.5)
    state = make_state(2) | {"best": None, "size": (2, Frozen(0.1)), "u": rt.zeros(6, dtype=int).reshape(2, 3)}
    (records, rest), row = state[3], state["u"][1]
    held = [records[0], records[0].loss, rest.left, rest.right["losses"]]
    assert manager.restore(state) == 7 and bits(state) == bits(saved)
    assert bits(held) == bits([Record(rt.full(2, 1), "1"), rt.full(2, 1), np.full(2, 1), [0.5]])
    assert row.tolist() == [3, 4, 5] and bits(rt.nn.dropout(rt.ones(64), 0.5)) == bits(draw)


def test_cupy_arrays_are_copied_and_restored_in_place(manager, gpu, gate):
    manager.save(1, [x := gpu.ones(3)])
    x += 1
    gate.set()
    assert manager.restore([x]) == 1 and x.get().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("saved", "make", "text"),
    [
        (1, lambda: 2, "'1' cannot be changed in place"),
        (Frozen(0.0), lambda: Frozen(-0.0), "'1.rate' cannot be changed in place"),
        (np.ones(2), lambda: np.broadcast_to(0.0, 2), "'1' is read-only"),
        (np.ones(2), lambda: rt.broadcast_to(rt.zeros(1), (2,)), "'1' is read-only"),
        ([np.ones(2), np.zeros(2)], lambda: [rt.zeros(2)] * 2, "'1.0' and '1.1' are one object"),
        ([np.ones(2), np.zeros(1)], lambda: [x := rt.zeros(2), x[1:]], "views of one array"),
        ([np.ones(2), np.zeros(1)], lambda: [x := np.zeros(2), x[1:]], "views of one array"),
        (({"n": 1}, {"n": 2}), lambda: ({"n": 0},) * 2, "'1.1.n' lies in a container that is in the pytree twice"),
        ([Record(1)], list, "lacks '1', and should not have '1.0.loss'"),
    ],
)
def test_what_cannot_be_restored_in_place_is_an_error(manager, saved, make, text):
    manager.save(1, ({"v": rt.Variable(1), "n": 1}, saved))
    rt.random.seed(3)
    state = ({"v": rt.Variable(0), "n": 0}, make())
    before = bits([state, rt.random._default_generator()])
    with pytest.raises(ArgumentError, match=text):
        manager.restore(state)
    assert bits([state, rt.random._default_generator()]) == before


def test_constants_in_a_tuple_are_fine(manager):
    manager.save(1, (rt.Variable(1), "adam", float("nan")))
    assert manager.restore((v := rt.Variable(0), "adam", float("nan"))) == 1 == v


def test_the_snapshot_is_of_the_moment_of_the_call(manager, mode, gate):
    size = 1 << 14
    state = {"t": rt.zeros(size) + 0, "v": rt.Variable(rt.zeros(size)), "a": np.zeros(size), "log": [[1]], "n": 1}
    state["t"][0] = 1
    expected = bits(state)
    manager.save(1, state)
    for key in "tva":
        state[key][1:3] = 2
        state[key] += 1
    state["log"][0].append(2)
    state["n"] = 2
    gate.set()
    assert manager.restore(state) == 1 and bits(state) == expected


def test_one_save_is_pending_at_most(manager, gate, tmp_path):
    manager.save(1, {})
    (second := threading.Thread(target=manager.save, args=(2, {}))).start()
    second.join(0.1)
    assert second.is_alive() and steps_in(tmp_path) == []
    gate.set()
    second.join()
    assert rt.CheckpointManager(tmp_path).restore({}) == 2


def test_a_save_from_a_signal_handler_is_waited_for(manager, gate, tmp_path):
    def handler(*_):
        gate.set()
        manager.wait()
        gate.clear()
        manager.save(2, {})
        threading.Timer(0.1, gate.set).start()

    manager.save(1, {})
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        manager.wait()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert steps_in(tmp_path) == [1, 2]


def test_a_failed_update_is_raised_by_the_call(manager, mode, tmp_path):
    v = rt.Variable([1.0])
    with pytest.raises(IndexError):
        v.assign(rt.ones(2)[rt.asarray([5])])
        manager.save(1, v)
    manager.wait()
    assert steps_in(tmp_path) == []


@pytest.mark.parametrize("then", [rt.CheckpointManager.wait, lambda manager: manager.save(9, {}), restored])
def test_a_background_failure_is_raised_once_and_removes_nothing(manager, tmp_path, monkeypatch, then):
    save_steps(manager, 1, 2, 3)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Bad file descriptor") as caught:
        patch.setattr(os, "fsync", lambda _: os.close(-1))
        manager.save(4, {})
        then(manager)
    assert "while saving step 4" in caught.value.__notes__[0]
    assert restored(manager) == 3 and len(os.listdir(tmp_path)) == 3


def test_damaged_checkpoints_are_named_and_skipped(manager, tmp_path):
    save_steps(manager, 1, 2, 3)
    flip(file_of(tmp_path, 3))
    os.truncate(file_of(tmp_path, 2), 100)
    with pytest.warns(RuntimeWarning) as caught:
        assert restored(manager) == 1
    third, second = (str(warning.message) for warning in caught)
    assert "00003.safetensors': it is damaged: the checksum of 'x'" in third and "02.safetensors': it is cut" in second
    file_of(tmp_path, 1).rename(file_of(tmp_path, 4))
    with pytest.warns(RuntimeWarning), pytest.raises(FormatError, match=r"every checkpoint .* \(steps 4, 3, 2\)"):
        restored(manager)


def test_a_mismatch_or_a_newer_format_is_not_taken_for_damage(manager, tmp_path):
    save_steps(manager, 1)
    manager.save(2, {"x": rt.full(3, 2)})
    with pytest.raises(ShapeError, match="'x' is int64"):
        restored(manager)
    with pytest.raises(ArgumentError, match="length of a leaf's name"):
        manager.restore({"x" * 2000: 0})
    file_of(tmp_path, 2).write_bytes(resealed(file_of(tmp_path, 2).read_bytes(), version="2"))
    with pytest.raises(FormatError, match="Upgrade"):
        restored(manager)


def test_damaged_checkpoints_do_not_count_toward_keep(tmp_path):
    save_steps(manager := rt.CheckpointManager(tmp_path, keep=4), 1, 2, 3, 4, 5)
    assert steps_in(tmp_path) == [2, 3, 4, 5]
    # The first has been read through before, and the second has not.
    for step in (4, 5):
        flip(file_of(tmp_path, step))
        os.utime(file_of(tmp_path, step), (1, 1))
    save_steps(manager, 6, 7)
    assert steps_in(tmp_path) == [2, 3, 4, 5, 6, 7]
    save_steps(manager, 8, 9)
    assert steps_in(tmp_path) == [6, 7, 8, 9]


def test_a_step_may_be_repeated_but_not_precede_a_whole_checkpoint(manager, tmp_path):
    manager.save(20, {"x": rt.full(2, 0)})
    save_steps(manager, 20)
    with pytest.raises(ArgumentError, match=r"step 15 is before .*00020.safetensors"):
        save_steps(manager, 15)
    assert restored(manager) == 20
    os.truncate(file_of(tmp_path, 20), 100)
    save_steps(manager, 15)
    with pytest.warns(RuntimeWarning, match="00020"):
        assert restored(manager) == 15


def test_it_sweeps_its_temporary_files_and_leaves_all_others(manager, tmp_path):
    others = ["notes", "checkpoint-1.safetensors", "checkpoint-00000001.safetensors.bak", ".model.safetensors.0f.tmp"]
    for name in [*others, ".checkpoint-00000008.safetensors.0f.tmp"]:
        (tmp_path / name).touch()
    file_of(tmp_path, 0).mkdir()
    save_steps(manager, 2, 3, 4, 5)
    assert set(os.listdir(tmp_path)) == {*others, *(file_of(tmp_path, step).name for step in (0, 3, 4, 5))}


def test_bad_arguments(manager, tmp_path):
    for call, error in [
        (lambda: rt.CheckpointManager(tmp_path, keep=0), ArgumentError),
        (lambda: rt.CheckpointManager(None), ArgumentTypeError),
        (lambda: manager.save(-1, {}), ArgumentError),
        (lambda: manager.save(1.5, {}), ArgumentTypeError),
        (lambda: manager.save(1, {"f": print}), ArgumentTypeError),
    ]:
        with pytest.raises(error, match="CheckpointManager"):
            call()
    assert os.listdir(tmp_path) == []


def test_a_pytree_that_does_not_fit_is_told_the_way_out(tmp_path):
    manager, weight = rt.CheckpointManager(tmp_path), rt.Variable(1.0)
    manager.save(1, {"losses": [rt.asarray(1.0)]})
    with pytest.raises(rt.errors.ArgumentError, match=r"plain values, such as loss.item\(\)"):
        manager.restore({"losses": []})
    manager.save(2, rt.optim.SGD(weight, 0.1))
    with pytest.raises(rt.errors.ArgumentError, match="set its lr afterwards"):
        manager.restore(rt.optim.SGD(weight, rt.optim.linear_decay(0.1, 5)))
