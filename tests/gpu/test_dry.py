"""The real backend on real CuPy, over a stubbed CUDA runtime.

CuPy's own kernels are compiled and do not run, so eager ops are held to shapes, dtypes and what they ask of
CUDA. Generated kernels and direct products do run. The functions that take `log` are called in a child.
"""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite._runtime.gpu.streams import MIN_OVERLAPPED_BYTES
from tests.doubles import dry_cupy
from tests.doubles.cupy_double import fft, linalg
from tests.gpu.programs import OPS
from tests.gpu.training import Trainer, on_the_cpu
from tests.support import assert_close, assert_equal
from tests.support.examples import CASES, as_list, is_drawn, outputs, sample

pytestmark = pytest.mark.not_core

DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64", "complex64"]
# These libraries go round the stubs.
NEEDS_A_LIBRARY = getattr(fft, "NEEDS_CUFFT", set()) | getattr(linalg, "NEEDS_CUSOLVER", set())


def in_child(function, *args):
    return dry_cupy.run(f"{__name__}:{function.__name__}", *args, timeout=900)


def check_a_cleared_flag(backend, flag, error):
    """A kernel of CuPy's should have written the flag, which would otherwise hold whatever was there before."""
    backend.xp.cuda.runtime.memsetAsync(flag.data.ptr, 0, 8, backend.streams.compute.ptr)
    backend.watch_flags(flag.data.ptr, [error])


def use_gpu():
    # Plain CuPy computes nothing here, so NumPy is what the self-checks are compared with.
    CuPyBackend.plain_result = lambda self, function, *arrays: function(np, *arrays)
    CuPyBackend._check_later = check_a_cleared_flag
    assert manager.find_gpus().problem is None
    rt.set_default_context(rt.Context("gpu:0"))
    rt.synchronize(rt.function(lambda x: x @ x)(rt.asarray(np.eye(2))))


def waits(log):
    return len(log.syncs) + len(log.host_waits)


def eager_ops(log, dtype):
    use_gpu()
    dtype, problems = getattr(rt, dtype), []
    for case in (case for case in CASES if case.op.name not in NEEDS_A_LIBRARY):
        case = case.as_dtype(dtype)
        with np.errstate(all="ignore"):
            drawn = zip(sample(case, np.complex128 if dtype.kind == "c" else np.float64), case.inputs, strict=True)
            arrays = [array.astype(dtype) if is_drawn(given) else array for array, given in drawn]
        try:
            expected = [tuple(spec) for spec in as_list(case, case.op.infer(*arrays, **case.params))]
        except TypeError:
            continue
        if case.op.name == "astype" and dtype.kind == "c":
            continue  # No public function reaches this.
        tensors = [rt.asarray(array) for array in arrays]
        log.clear()
        try:
            made = outputs(case, *tensors)
            stalls = waits(log)
            found = [(array.shape, array.dtype) for array in (result._value.result() for result in made)]
            if found != expected or (stalls and not case.op.fails_at_call):
                problems.append(f"{case.name}: {found} with {stalls} waits, not {expected}")
        except Exception as error:
            problems.append(f"{case.name}: {error!r}"[:300])
    return problems


@pytest.mark.sampled(only={"float32", "bfloat16"})
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_has_its_shape_and_dtype_and_never_waits(dtype):
    assert in_child(eager_ops, dtype) == []


def traced_ops(log):
    use_gpu()
    for program in (program for program in OPS if program.name.rpartition("-")[0] not in NEEDS_A_LIBRARY):
        traced, tensors, expected = rt.function(program.function), program.tensors(), program.expected()
        traced(*tensors), traced(*tensors)
        log.clear()
        results = traced(*tensors)
        assert waits(log) == 0, program.name
        assert all(capture["graph"] is not None for capture in log.captures), program.name
        is_computed = all(launch["name"] == "rt_kernel" for launch in log.launches)
        for result, wanted in zip(results, expected, strict=True):
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), program.name
            if is_computed:
                assert_close(result, wanted, program.ulps)


@pytest.mark.sampled(0)
def test_every_op_traces_with_its_gradient_and_never_waits():
    in_child(traced_ops)


def replayed_training(log):
    use_gpu()
    expected_losses, expected_params = on_the_cpu(6, gathers=False)
    trainer = Trainer(gathers=False)
    # These were made by kernels of CuPy's.
    for variable in [
        *(slot for slots in trainer.optimizer._slots for slot in slots.values()),
        trainer.optimizer._steps,
    ]:
        variable.assign(np.zeros(variable.shape, variable.dtype))
    trainer.optimizer._rate.assign(np.array(0.01))
    step = rt.function(trainer.step)
    losses = [step(*trainer.batch(number)) for number in range(5)]
    batch = trainer.batch(5)
    rt.synchronize()
    log.clear()
    losses.append(step(*batch))
    work = [kind for kind in log.kinds if kind not in ("event_record", "malloc")]
    workspace = losses[0].device._backend.workspace(0)
    fresh = [rt.asarray(np.zeros(size, np.uint8))._value.result().data.ptr for size in range(1, 20_000, 400)]
    for actual, expected in zip([*losses, *trainer.params], [*expected_losses, *expected_params], strict=True):
        assert_close(actual, expected, ulps=64)
    return work, [address for address in fresh if 0 <= address - workspace.ptr < workspace.mem.size]


def test_a_training_step_is_captured_whole_and_no_tensor_gets_its_memory():
    assert in_child(replayed_training) == [["copy", "graph_launch", "copy"], []]


def eager_training(log):
    use_gpu()
    trainer = Trainer(gathers=True)
    log.clear()
    trainer.step(*trainer.batch(0))
    return waits(log), {copy["pinned"] for copy in log.copies if copy["direction"] in ("h2d", "d2h")} == {True}


def test_an_eager_step_never_waits_and_copies_through_pinned_memory_only():
    assert in_child(eager_training) == [0, True]


def copies_and_sharing(log):
    import cupy

    use_gpu()
    numbers = np.arange(float(MIN_OVERLAPPED_BYTES // 8))
    compute = rt.current_context().device._backend.streams.compute.ptr
    log.clear()
    x = rt.asarray(numbers)
    assert_equal(x.to_device("gpu:1").to_device("gpu:0"), numbers)
    routes = [[copy["direction"], copy["stream"] == compute] for copy in log.copies]
    shared = x[::-2].cupy(copy=False)
    assert shared.data.ptr == x.cupy(copy=False).data.ptr + numbers.nbytes - 8
    with cupy.cuda.Stream(non_blocking=True) as stream:
        log.clear()
        exported = cupy.from_dlpack(x)
        assert [wait["stream"] for wait in log.stream_waits] == [stream.ptr]
        for back in (rt.from_dlpack(exported), rt.asarray(exported, copy=False), rt.asarray(cupy.asarray(x))):
            assert_equal(back, numbers)
    cupy.get_default_memory_pool().set_limit(rt.memory_stats()["bytes_reserved"])
    with pytest.raises(rt.errors.OutOfMemoryError, match="allocating 80,000,000 bytes"):
        rt.synchronize(rt.zeros(10_000_000))
    assert_equal(x, numbers)
    return routes


def test_copies_overlap_and_sharing_is_ordered():
    routes = [["h2d", False], ["d2d", True], ["peer", False], ["peer", True], ["d2h", False]]
    assert in_child(copies_and_sharing) == routes


def writes(log):
    use_gpu()
    x, row = rt.zeros((64, 256)), rt.ones(256)

    def moves():
        before = x._value.result().data.ptr
        x[1], x[2:4, ::2], x[np.array([5, 6])] = row, 2.0, row
        return x._value.result().data.ptr != before

    def moves_once(holder):
        before = x._value.result().data.ptr
        x[1] = row
        return x._value.result().data.ptr != before

    inner = x[1:-1].T
    shared = [moves_once(hold()) for hold in (x.copy, inner.copy, lambda: x.cupy(copy=False), x.__dlpack__)]
    return moves(), shared


def test_a_write_reuses_the_buffer_unless_it_is_shared():
    assert in_child(writes) == [False, [True] * 4]
