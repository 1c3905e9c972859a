"""What simplification, fusion and memory planning make of a graph."""

import random
import threading
import weakref

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._compiler import memory
from tensorrt_lite._compiler.loops.ir import MemRef
from tests.compiler.support import steps
from tests.support import assert_close, assert_equal
from tests.support.programs import pointwise, rows


def ops(f, *args):
    return [node.op for node in rt.function(f).lower(*args).graph.nodes]


def kernels(f, *args):
    return rt.function(f).lower(*args).kernels("c")


def test_equal_expressions_are_computed_once():
    assert ops(lambda x: rt.exp(x * 2) + rt.exp(x * 2), rt.ones(3)) == ["multiply", "exp", "add"]


def test_constants_that_only_compare_equal_stay_apart():
    plus, minus = rt.function(lambda x: (1 / (x * 0.0), 1 / (x * -0.0)))(rt.ones(1))
    assert (plus.item(), minus.item()) == (np.inf, -np.inf)


def test_dead_code_goes_unless_it_can_fail():
    def f(x, index):
        rt.exp(x) @ x
        x[index]
        return -x

    assert ops(f, rt.ones(3), rt.asarray([1])) == ["check_index", "negative"]


def test_a_chain_with_broadcasts_and_a_reduction_is_one_kernel():
    def f(x, row, column):
        return rt.sum(rt.tanh(x * row + column) ** 2)

    assert len(kernels(f, rt.ones((64, 48)), rt.ones(48), rt.ones((64, 1)))) == 1


def test_the_gradients_of_the_pointwise_and_row_workloads_are_one_kernel_each():
    x, weight = rt.ones((50, 70), dtype=rt.float32), rt.ones(70, dtype=rt.float32)
    assert len(kernels(rt.grad(pointwise), x)) == 1
    assert len(kernels(rt.grad(rows, (0, 1, 2)), x, weight, weight + 1, x + 1)) == 1


def test_views_cost_no_kernel():
    assert len(kernels(lambda x: rt.roll(x, 1, axis=1)[::2] + x.T[1::2], rt.ones((8, 8)))) == 1


def test_a_square_does_not_confuse_rows_with_columns():
    array = np.random.default_rng(0).standard_normal((9, 9))
    results = rt.function(lambda x: (x - x.sum(axis=1), x - x.sum(axis=1, keepdims=True), x.T * (x + 1)))(array)
    expected = array - array.sum(axis=1), array - array.sum(axis=1, keepdims=True), array.T * (array + 1)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (33, 17), (5, 1031), (2, 20_000), (700, 130)])
def test_a_row_kernel_gives_the_eager_gradients(shape):
    generator = np.random.default_rng(0)
    tensors = [rt.asarray(generator.standard_normal(each)) for each in (shape, shape[1:], shape[1:], shape)]
    gradient = rt.grad(rows, (0, 1, 2))
    for fused, eager in zip(rt.function(gradient)(*tensors), gradient(*tensors), strict=True):
        assert_close(fused, eager, ulps=256)


def test_a_chain_longer_than_one_kernel():
    def chain(x):
        for step in range(200):
            x = x * 0.5 + step
        return x

    assert len(kernels(chain, rt.ones(5))) > 1
    assert_equal(rt.function(chain)(rt.ones(5)), chain(np.ones(5)))


def test_work_on_column_totals_does_not_split_their_kernel():
    def f(x, weight):
        weights = rt.nn.softmax(x)
        return weight - 0.1 * rt.sum(weights, axis=0), weights * x

    assert [len(step.members) > 2 for step in steps(f, rt.ones((50, 70)), rt.ones(70))] == [True, False]


def test_cheap_values_are_computed_again_and_costly_ones_stored():
    def f(x, bias):
        shifted = x + bias
        doubled, curved = 2 * shifted, rt.tanh(shifted)
        return ((shifted + doubled + curved) @ x - shifted) * doubled * curved

    x, bias = rt.reshape(rt.arange(36.0), (6, 6)) / 36, rt.arange(6.0)
    assert [len(step.results) for step in steps(f, x, bias)] == [2, 1, 1]
    assert_close(rt.function(f)(x, bias), f(x, bias))


@pytest.mark.parametrize("step", [lambda x, w: rt.roll(x, 1, axis=0) * w, rt.matmul], ids=["kernels", "products"])
def test_the_gradient_of_what_each_step_reads_is_added_up_as_it_comes(step):
    def loss(w, x):
        for _ in range(24):
            x = step(x, w)
        return rt.sum(x * x)

    w, x = map(rt.asarray, np.random.default_rng(0).uniform(0, 1 / 32, (2, 64, 64)))
    assert max(len(step.operands) for step in steps(rt.grad(loss), w, x)) <= 10
    assert_close(rt.function(rt.grad(loss))(w, x), rt.grad(loss)(w, x), ulps=64)


def test_no_text_of_the_user_reaches_the_source():
    def f(inputs):
        return inputs["*/ #error"] * 1234.5

    (source,) = rt.function(f, name='"; quoted_name').lower({"*/ #error": rt.ones(3)}).kernels("c")
    assert not any(text in source for text in ("#error", "quoted_name", "1234.5", __file__))


@pytest.mark.parametrize("seed", range(20))
def test_planned_buffers_never_overlap_while_they_live(seed):
    choose = random.Random(seed)
    lives = {MemRef(choose.randint(1, 500), rt.float32): sorted(choose.choices(range(30), k=2)) for _ in range(60)}
    uses = [[buffer for buffer, life in lives.items() if step in life] for step in range(30)]
    offsets, end = memory.plan_offsets(uses, 128)
    for step in range(30):
        spans = sorted(
            (offsets[b], offsets[b] + b.nbytes) for b, (first, last) in lives.items() if first <= step <= last
        )
        edges = [128, *(edge for span in spans for edge in span), end]
        assert edges == sorted(edges)


def test_a_chain_of_buffers_needs_room_for_two():
    buffers = [MemRef(1024, rt.float32) for _ in range(50)]
    assert memory.plan_offsets([buffers[i : i + 2] for i in range(49)], 0)[1] == 2 * 4096


def test_a_kernel_overwrites_an_operand_only_if_nothing_else_reads_it():
    def f(x):
        first, second = x @ x, x.T @ x
        return (first + 1) @ (second + second.T), x + 1

    x = rt.reshape(rt.arange(1600.0), (40, 40)) % 5
    assert sum(len(getattr(step, "reused", ())) for step in steps(f, x)) == 1
    for result, expected in zip(rt.function(f)(x), f(x), strict=True):
        assert_equal(result, expected)


def test_a_large_result_is_reused_only_once_every_view_of_it_is_gone():
    add, x = rt.function(lambda x, n: x + n), rt.zeros(50_001)
    view = add(x, 1.0)[5:].numpy(copy=False)
    address = view.ctypes.data - 5 * 8
    others = [add(x, 2.0).numpy(copy=False) for _ in range(3)]
    assert (view == 1).all()
    assert address not in [other.ctypes.data for other in others]
    del view
    assert add(x, 3.0).numpy(copy=False).ctypes.data == address


def test_more_memory_is_kept_only_while_a_program_with_large_results_lives(monkeypatch):
    monkeypatch.setattr(memory, "MAX_RECYCLED_BYTES", 1000)
    recycler, program = memory._Recycler(), threading.Event()
    recycler.expect(program, 4000)
    block = weakref.ref(recycler.empty(MemRef(1000, rt.float32)).base)
    assert recycler.empty(MemRef(1000, rt.float32)).base is block()
    del program
    assert block() is None


def test_threads_share_a_program_and_no_buffer():
    f = rt.function(lambda x: rt.roll(x * 2, 1, axis=0) @ x.T + x[:, :1])
    arrays = [np.full((150, 200), float(number)) for number in range(6)]
    wrong = []

    def work(array):
        for _ in range(40):
            if not (f(array).numpy() == 400 * array[0, 0] ** 2 + array[0, 0]).all():
                wrong.append(array[0, 0])

    threads = [threading.Thread(target=work, args=(array,)) for array in arrays]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
