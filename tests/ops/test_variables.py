import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.support import assert_equal

pytestmark = pytest.mark.usefixtures("mode")


def test_updates_keep_the_object_and_its_dtype():
    v = same = rt.Variable(np.zeros(3, np.float32))
    assert v.assign(1).assign_add([1, 2, 3]).assign_sub(np.float64(0.5)) is v
    v *= 2
    v[0] = 9
    v[1:] += 1
    v[v > 8] = -1
    assert v is same
    assert_equal(v, np.float32([-1, 6, 8]))


def test_a_variable_with_no_axes_is_updated_in_place():
    v = same = rt.Variable(1.0)
    v += 1
    v[...] = v * 3
    assert same.item() == 6


def test_a_read_is_a_snapshot():
    source = rt.zeros(2)
    v = rt.Variable(source)
    reads = [source, v[:], rt.asarray(v), v.T, v.copy(), v.real, copy.copy(v), copy.deepcopy(v), v.to_device(v.device)]
    v.assign(1)
    assert not any(read.any() for read in reads)


def test_a_write_to_a_copy_stays_there():
    v = rt.Variable([1.0, 1.0])
    for read in (rt.asarray(v), v.copy(), copy.copy(v), copy.deepcopy(v), v.to_device(v.device), v[[0]], v[0]):
        read += 5
    assert v.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("update", "kind"),
    [
        (lambda v: v.assign([1, 2, 3]), ValueError),
        (lambda v: v.assign_add([[1, 2], [3, 4]]), ValueError),
        (lambda v: v.assign(0.5), TypeError),
        (lambda v: v.assign_sub(np.ones(2)), TypeError),
        (lambda v: v.assign(300), OverflowError),
        (lambda v: v.__setitem__(2, 1), IndexError),
    ],
)
def test_a_refused_update_changes_nothing(update, kind):
    v = rt.Variable([1, 2], dtype=rt.int8)
    with pytest.raises(kind):
        update(v)
    assert_equal(v, np.int8([1, 2]))


def test_a_failed_update_leaves_the_last_good_value():
    v = rt.Variable([1.0, 2.0])
    with pytest.raises(IndexError):
        v.assign(v[[0, 5]])
        v.numpy()
    assert v.assign_add(1).tolist() == [2, 3]


def test_a_variable_stays_on_its_device():
    v = rt.Variable([1.0], device="cpu:1")
    with rt.device("cpu:0"):
        v.assign(rt.ones(1)).assign_add(rt.ones(1))
    assert (v.tolist(), str(v.device), str((v + 1).device)) == ([2], "cpu:1", "cpu:1")


def test_threads_lose_no_update():
    v = rt.Variable(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: v.assign_add(1), range(400)))
    assert v.item() == 400


def test_each_read_is_differentiated_at_its_own_value():
    v, w = rt.Variable(3.0), rt.Variable(5.0)
    with rt.GradientTape() as tape:
        total = v * v
        v.assign(2 * w)
        total = total + v * v
    v.assign(0)
    by_v, by_w = tape.gradient(total, [v, w], unconnected_gradients="none")
    assert (by_v.item(), by_w) == (6 + 20, 40)
