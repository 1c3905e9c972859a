"""The CuPy double has to bite: each rule and hazard here would otherwise show only on a GPU."""

import contextlib
import ctypes
import importlib.machinery
import inspect
import operator
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.doubles import cupy_double, emulator
from tests.doubles.cupy_double.queues import BACKLOG

pytestmark = pytest.mark.not_core


@pytest.fixture
def modules():
    return cupy_double.modules()


@pytest.fixture
def cp(modules):
    return modules["cupy"]


@pytest.fixture
def streams(cp):
    return cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)


def run_python(code):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def evaluate(expression, xp):
    x = xp.asarray(np.arange(12, dtype=np.float32).reshape(3, 4) - 3)
    return eval(expression, {"np": np, "xp": xp, "x": x, "i": xp.asarray([2, 0]), "operator": operator})


@pytest.mark.parametrize(
    "expressions",
    [
        "x + 1.0; x + np.float64(1); np.float32(2) * x; np.float32(2) < x; 2**x; -x // 2; ~(x > 0); i << 1",
        "xp.add(1, 2.0); xp.add(i, 1, dtype='f4'); xp.add(x, 1, out=x); np.exp(x); np.sum(x, axis=0); i**i",
        "xp.where(x > 0, x, 0); xp.where(x)[1]; xp.nonzero(x)[0]; x.imag; xp.imag(x * 1j); (x * 1j).conj()",
        "x.sum(); xp.prod(x, 1, keepdims=True); xp.max(x, (0, 1)); xp.argmin(x, 0); xp.any(x); xp.cumsum(x)",
        "x @ x.T; x[0] @ x.T; x @ x[0]; x[0] @ x[1]; x[None] @ x.T; x[0] @ xp.stack([x.T, x.T]); i @ i",
        "x[1, 2]; x[::-1, None]; x[i]; x[..., i]; x[i, i]; x[i[0]]; x[[]]; x[x > 0]; x[x[:, 0] > 0, 1:]",
        "x[True]; x[[0, 1]]; xp.take(x, i, -1); xp.take(x, 5); xp.roll(x, 1, 0)",
        "xp.flip(x); xp.flip(x[0, 0]); xp.eye(2, 3); x.view(); x.view('i4'); xp.moveaxis(x, 0, 1)",
        "x.T.reshape(-1); x[:, ::2].ravel(); xp.concatenate([x, x], 1); xp.broadcast_arrays(x, x[0])[1]",
        "xp.zeros(2, 'i1'); xp.ones_like(x); xp.full((2,), 3); xp.full_like(i, 7); xp.arange(3)",
        "xp.array([x, x]); xp.asarray(x, 'f8'); xp.ascontiguousarray(x.T); xp.copy(x); x.astype(bool)",
        "xp.sort(-x, 0); xp.sort(x % 3, None); xp.argsort(x % 2, 1, 'stable'); (-x).argsort(None); x.T.flatten()",
        "xp.searchsorted(x[0], x); xp.searchsorted(x[1], 2, 'right'); xp.searchsorted(i, i, 'left', xp.argsort(i))",
        "xp.tril(x, 1); xp.triu(x[None], -1); xp.tri(2, 3); xp.diagonal(x, 1); xp.take_along_axis(x, i[None], -1)",
        "xp.linspace(0, 1, 4, False); xp.outer(x, i); xp.isclose(x, 1); xp.tile(x, 2); xp.count_nonzero(x, 0)",
    ],
)
def test_agrees_with_numpy(cp, expressions):
    for expression in expressions.split("; "):
        result = evaluate(expression, cp)
        assert type(result) is cp.ndarray, expression
        assert_array_equal(result.get(), evaluate(expression, np), expression, strict=True)


@pytest.mark.parametrize(
    ("error", "expressions"),
    [
        (TypeError, "x + np.ones(4); np.ones(4) + x; x * np.array(2.0); xp.exp([1.0]); x @ np.ones(4)"),
        (TypeError, "np.asarray(x); operator.index(i[0]); float(x[0, :1]); xp.concatenate([x, np.ones(4)])"),
        (TypeError, "xp.add(x, x, where=True); xp.exp(x, order='C'); x.astype('f8', casting='safe')"),
        (TypeError, "xp.sum(x, initial=0); x.max(where=True); xp.take(x, i, mode='clip')"),
        (TypeError, "xp.zeros(1, device=0); xp.add(i, 0.5, out=i); xp.logical_not(x * 1j)"),
        (TypeError, "xp.sort(x, stable=True); xp.count_nonzero(x, keepdims=True); xp.take_along_axis(x, i[None])"),
        (NotImplementedError, "x.T.sort(); xp.searchsorted(x[0], np.ones(2))"),
        (ValueError, "xp.argsort(x, kind='quicksort'); xp.searchsorted(x, 1)"),
        (TypeError, "xp.add.at(i.astype('i1'), i, 1); xp.maximum.at(x.astype('f2'), i, 1)"),
        (NotImplementedError, "xp.multiply.at(x, i, 2); xp.maximum.reduce(x)"),
        (AttributeError, "xp.errstate; xp.vecdot; xp.unstack; x.setflags"),
        (ValueError, "operator.setitem(x, ..., np.ones(4)); xp.asarray(['a']); x + x.T; x @ x; bool(x)"),
        (IndexError, "x[3]; x[x]; x[i, i, i]; x[i > 0]"),
        (OverflowError, "i.astype('i1') + 300"),
    ],
)
def test_refuses_at_the_call(cp, error, expressions):
    for expression in expressions.split("; "):
        with pytest.raises(error):
            evaluate(expression, cp)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("xp.arange(3)[xp.asarray([4, -5])]", [1, 1]),
        ("xp.take(xp.arange(3), [7])", [1]),
        ("xp.asarray([2, 1, -1, -1]) ** xp.asarray([-1, -2, -3, -2])", [0, 1, -1, 1]),
        ("xp.asarray([2, -1]) ** -1", [0, -1]),
        ("xp.asarray([2, -1], 'i1') ** np.int8(-128)", [0, 1]),
        ("xp.asarray([np.inf, -np.inf, -1.5]).astype('i8')", [2**63 - 1, -(2**63), -1]),
        ("xp.asarray([-1.0, 1e20]).astype('u4')", [0, 2**32 - 1]),
        ("xp.asarray([1.0, np.nan, -np.nan]).argsort()", [2, 0, 1]),
        ("xp.asarray([-np.inf]) ** 0.5", [np.inf]),
        ("xp.expm1(xp.asarray([1e-30 + 0j]))", [0]),
        ("xp.log(xp.zeros(1)) / 0", [-np.inf]),
        ("xp.ones((4096, 2), 'f2').sum(0)", [4096, 4096]),
    ],
)
def test_differs_from_numpy_as_cupy_does(cp, expression, expected):
    assert evaluate(expression, cp).tolist() == expected


def test_special_functions_widen_halves(cp):
    special = cp.double.cupyx.scipy.special
    assert special.erf(cp.zeros(1, "f2")).dtype == np.float64
    assert_array_equal(special.expit(cp.zeros(1, "f4")).get(), np.float32([0.5]), strict=True)


def test_scatter_wraps_and_keeps_the_first_writer(cp):
    x, index = cp.zeros(3), cp.asarray([1, 4, 2])
    x[index] = cp.asarray([5.0, 6.0, 7.0])
    assert x.tolist() == [0, 5, 7]
    cp.add.at(x, index, 1)
    x[x == 0] = -1
    assert x.tolist() == [-1, 7, 8]


def test_nothing_is_read_only(cp):
    x = cp.zeros(2)
    x.flags.writeable = False
    x[0] = 1
    cp.broadcast_to(x, (3, 2))[2, 1] = 2
    assert x.tolist() == [1, 2]


def test_upload_is_staged(cp):
    host = np.ones(2)
    x = cp.asarray(host)
    host[:] = 0
    assert x.tolist() == [1, 1]


def test_counters(cp):
    x = cp.asarray([1.0, 2.0])
    y = cp.where(x > 1, x, 0)[::-1]
    double = cp.double
    assert (double.uploads, double.launches, double.allocations) == ([1, 0], [2, 0], [3, 0])
    assert double.syncs == [0, 0]
    for hidden in (lambda: y[y > 0], lambda: cp.nonzero(y), lambda: float(y[0]), lambda: f"{y}"):
        double.reset_counters()
        hidden()
        assert double.syncs == [1, 0]


@pytest.mark.parametrize("wait", [False, True])
def test_reading_on_another_stream_needs_a_wait(cp, streams, wait):
    a, b = streams
    with a:
        x = cp.ones(2)
    if wait:
        b.wait_event(a.record())
    with b:
        assert_array_equal((x + 1).get(), 2 if wait else np.nan)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_only_blocking_streams_follow_the_null_stream(cp, non_blocking):
    x = cp.ones(2)
    with cp.cuda.Stream(non_blocking=non_blocking):
        assert_array_equal(x.get(), np.nan if non_blocking else 1)


@pytest.mark.parametrize("guard", [None, "owner waits", "host waits"])
def test_freeing_under_a_reader_needs_a_wait(cp, streams, guard):
    a, b = streams
    with a:
        x = cp.ones(2)
    b.wait_event(a.record())
    with b:
        y = x[:] + 1
    if guard == "owner waits":
        a.wait_event(b.record())
    elif guard == "host waits":
        b.record().synchronize()
    del x
    assert_array_equal(y.get(b), 2 if guard else np.nan)
    assert cp.double.early_frees == [0 if guard else 1, 0]


def test_an_event_covers_only_earlier_work_and_polling_ends(cp, streams):
    a, b = streams
    with a:
        x = cp.ones(1)
        event = a.record()
        x += 1
    assert [event.done, event.done] == [False, True]
    assert x.get(b) == 1
    cp.cuda.Device(0).synchronize()
    assert a.done
    assert x.get(b) == 2


def test_backlog_is_bounded(cp):
    x = cp.zeros(1)
    first = weakref.ref(x._host)
    for _ in range(2 * BACKLOG):
        x = x + 1
    assert first() is None
    assert cp.double.used_bytes == [512, 0]
    assert x.item() == 2 * BACKLOG


def test_devices_are_kept_apart(cp, streams):
    x = cp.ones(2)
    cp.cuda.Device(0).synchronize()
    with cp.cuda.Device(1):
        with pytest.raises(ValueError, match="current device"):
            x + 1
        with pytest.raises(RuntimeError, match="not created on device 1"):
            streams[0].use()
        with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="InvalidResourceHandle"):
            streams[0].record()
        with pytest.raises(NotImplementedError, match="non-contiguous"):
            cp.asarray(x[::-1])
        moved = cp.asarray(x)
        assert (moved.device.id, moved.tolist()) == (1, [1, 1])
    assert cp.cuda.Device().id == 0
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="InvalidDevice"):
        cp.cuda.Device(2).use()


def test_threads_start_afresh_and_can_run_at_once(cp):
    def count(device):
        start = cp.cuda.Device().id, cp.cuda.get_current_stream().ptr
        with cp.cuda.Device(device):
            x = cp.zeros(1)
            for _ in range(500):
                x = x + 1
            return start, x.item()

    with cp.cuda.Device(1), cp.cuda.Stream(non_blocking=True), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, [0, 1, 0, 1])) == [((0, 0), 500)] * 4
    assert cp.double.launches == [1002, 1002]
    assert cp.double.used_bytes == [0, 0]


def test_memory_limit(cp):
    cp.double.memory_limit = 1024
    x = cp.zeros(128)
    with pytest.raises(cp.cuda.memory.OutOfMemoryError, match="allocating 512 bytes"):
        cp.zeros(1)
    del x
    assert cp.zeros(1).item() == 0


def test_a_fault_sticks_to_its_device(cp):
    x = cp.ones(1)
    event = cp.cuda.Stream.null.record()
    cp.double.inject_fault(0)
    for call in (x.get, event.synchronize, lambda: x + 1):
        with pytest.raises(cp.cuda.runtime.CUDARuntimeError) as caught:
            call()
        assert caught.value.status == 700
        assert not event.done
    with cp.cuda.Device(1):
        assert cp.ones(1).item() == 1


@pytest.mark.parametrize("status", [35, 100])
def test_no_driver_or_no_device(status):
    cp = cupy_double.build(device_count_error=status)
    for call in (cp.cuda.runtime.getDeviceCount, cp.cuda.Stream, cp.cuda.Event, lambda: cp.zeros(1)):
        with pytest.raises(cp.cuda.runtime.CUDARuntimeError) as caught:
            call()
        assert caught.value.status == status


def test_missing_libraries_show_at_first_use():
    cp = cupy_double.build(broken="nvrtc")
    x = cp.zeros(2)
    with pytest.raises(RuntimeError, match="nvrtc"):
        x + 1
    cp = cupy_double.build(broken="cublas")
    assert (cp.arange(3) @ cp.arange(3)).item() == 5
    with pytest.raises(ImportError, match="cublas"):
        cp.ones(2) @ cp.ones(2)


def test_install_serves_imports():
    code = """
from tests.doubles import cupy_double
fake = cupy_double.install(devices=3)
import cupy.cuda.runtime
from cupyx.scipy.special import erf
from cupy_backends.cuda.libs import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib
print(cupy is fake, cupy.cuda.runtime.getDeviceCount(), erf(cupy.zeros(1)))
"""
    assert run_python(code) == "True 3 [0.]"


def test_arrays_over_raw_memory(cp):
    x = cp.arange(6, dtype="f4")
    assert (x.data.ptr % 512, x.data.mem.size, x[2:].data.ptr - x.data.mem.ptr, cp.empty(0).data.ptr) == (0, 512, 8, 0)
    assert cp.ndarray((2, 3), "f4", x.data + 20, (0, -8)).tolist() == [[5, 3, 1]] * 2
    assert cp.ndarray((2, 3), "f4", x.data, order="F").tolist() == [[0, 2, 4], [1, 3, 5]]
    for shape, pointer, strides in [(129, x.data, None), (2, x.data, (-4,)), (1, x.data + 2, None)]:
        with pytest.raises(ValueError, match=r"one allocation|misaligned"):
            cp.ndarray(shape, "f4", pointer, strides)


def borrow(cp, x, owner):
    memory = cp.cuda.UnownedMemory(x.data.ptr, x.nbytes, owner, 0)
    return cp.ndarray(x.shape, x.dtype, cp.cuda.MemoryPointer(memory, 0))


def test_queued_work_does_not_keep_an_owner_alive(cp):
    x = cp.ones(2)
    owner, view = weakref.ref(x), borrow(cp, x, x)[:]
    del x
    y = view + 1
    assert owner() is not None
    del view
    assert owner() is None
    assert y.tolist() == [2, 2]


def test_use_after_free_is_counted(cp):
    x = cp.ones(2)
    dangling = borrow(cp, x, None)
    del x
    assert_array_equal(dangling.get(), np.nan)
    assert cp.double.early_frees == [1, 0]


def test_a_freed_block_goes_to_the_next_allocation_of_its_stream(cp, streams):
    a, b = streams
    with a:
        x = cp.ones(2)
        y, address = x + 1, x.data.ptr
        del x
    with b:
        assert cp.empty(2).data.ptr != address
    with a:
        cp.empty(1)  # A tenant that queues nothing must not cut short the reader before it.
        z = cp.empty(3)
        assert z.data.ptr == address
        assert y.tolist() == [2, 2]
        assert_array_equal(z.get(), np.nan)


def test_a_private_pool_holds_its_blocks_until_told(cp):
    cp.double.memory_limit = 2048
    pool = cp.cuda.MemoryPool()
    kept = pool.malloc(1)
    pool.malloc(513)
    assert (pool.used_bytes(), pool.total_bytes(), cp.get_default_memory_pool().total_bytes()) == (512, 1536, 0)
    assert cp.cuda.Device(0).mem_info == (512, 2048)
    with pytest.raises(MemoryError, match=r"^Out of memory allocating 1,024 bytes \(allocated so far: 0 bytes\)\.$"):
        cp.empty(128)
    pool.free_all_blocks()
    assert (cp.empty(128).data.mem.size, pool.total_bytes(), cp.double.syncs) == (1024, kept.mem.size, [1, 0])


@pytest.mark.parametrize(("mistake", "expected"), [(None, 1), ("overwrite", 2), ("free", np.nan)])
def test_pinned_memory_is_read_when_the_copy_runs(cp, mistake, expected):
    runtime, x, pinned = cp.cuda.runtime, cp.empty(2), cp.cuda.alloc_pinned_memory(16)
    np.frombuffer(pinned)[:] = 1
    runtime.memcpyAsync(x.data.ptr, pinned.ptr, 16, runtime.memcpyHostToDevice, 0)
    if mistake == "overwrite":
        np.frombuffer(pinned)[:] = 2
    elif mistake == "free":
        del pinned
    assert_array_equal(x.get(), expected)
    assert cp.double.early_frees == [mistake == "free", 0]


def test_asarray_does_not_stage_pinned_memory(cp):
    host = np.frombuffer(cp.cuda.alloc_pinned_memory(600))
    x = cp.asarray(host)
    host[:] = 3
    assert x.tolist() == [3] * 128


def test_only_a_pinned_download_is_asynchronous(cp):
    runtime, x, pinned, pageable = cp.cuda.runtime, cp.ones(2), cp.cuda.alloc_pinned_memory(16), np.zeros(2)
    runtime.memcpyAsync(pinned.ptr, x.data.ptr, 16, runtime.memcpyDeviceToHost, 0)
    event = cp.cuda.Stream.null.record()
    assert runtime.eventQuery(event.ptr) == 600
    assert_array_equal(np.frombuffer(pinned, count=2), np.nan)
    event.synchronize()
    assert_array_equal(np.frombuffer(pinned, count=2), 1)
    assert (runtime.eventQuery(event.ptr), cp.double.event_waits, cp.double.syncs) == (0, [1, 0], [0, 0])
    runtime.memcpyAsync(pageable.ctypes.data, x.data.ptr, 16, runtime.memcpyDeviceToHost, 0)
    assert (pageable.tolist(), cp.double.syncs) == ([1, 1], [1, 0])
    cp.double.inject_fault(0)
    assert runtime.eventQuery(event.ptr) == 700


@pytest.mark.parametrize("wait", [False, True])
def test_a_peer_copy_needs_a_wait(cp, wait):
    runtime, x = cp.cuda.runtime, cp.ones(2)
    runtime.memsetAsync(x.data.ptr, 0, 8, 0)
    written = cp.cuda.Stream.null.record()
    with cp.cuda.Device(1), cp.cuda.Stream(non_blocking=True) as stream:
        y = cp.empty(2)
        if wait:
            stream.wait_event(written)
        runtime.memcpyPeerAsync(y.data.ptr, 1, x.data.ptr, 0, 16, stream.ptr)
        assert_array_equal(y.get(), [0, 1] if wait else np.nan)


def test_raw_copies_check_their_addresses(cp):
    runtime, x = cp.cuda.runtime, cp.ones(2)
    ptr = x.data.ptr
    for call in (
        lambda: runtime.memsetAsync(ptr + 8, 0, 512, 0),
        lambda: runtime.memcpyAsync(ptr, ptr, 8, runtime.memcpyHostToDevice, 0),
        lambda: runtime.memcpyAsync(ptr, ptr, 8, runtime.memcpyDeviceToDevice, 12345),
        lambda: runtime.memcpyPeerAsync(ptr, 1, ptr, 0, 8, 0),
    ):
        with pytest.raises(runtime.CUDARuntimeError, match="Invalid"):
            call()


ADD_ONE = """extern "C" __global__ void __launch_bounds__(256) rt_kernel(char *const *args) {
    ((double *)args[1])[threadIdx.x] = ((double *)args[0])[threadIdx.x] + 1;
}"""


def compile_cubin(modules, source=ADD_ONE, arch="sm_90"):
    nvrtc = modules["cupy_backends.cuda.libs"].nvrtc
    program = nvrtc.createProgram(source, "k.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={arch}"])
        return nvrtc.getCUBIN(program) + b"\0"
    except nvrtc.NVRTCError as error:
        error.add_note(nvrtc.getProgramLog(program))
        raise
    finally:
        nvrtc.destroyProgram(program)


def load(modules, cubin=None):
    module = modules["cupy"].cuda.Module()
    module.load(cubin or compile_cubin(modules))
    return module.get_function("rt_kernel")


def add_one(modules, x, y):
    """A function that launches `y = x + 1`, and holds neither array."""
    function, table = load(modules), modules["cupy"].asarray(np.uint64([x.data.ptr, y.data.ptr]))
    return lambda: function((1,), (2,), (np.uint64(table.data.ptr),))


def test_bad_sources_and_images_are_refused(modules, cp):
    for source, log in [
        (ADD_ONE.replace("+ 1", "+ one"), "one"),
        (f"#include <cuda_fp16.h>\n{ADD_ONE}", "cannot open"),
    ]:
        with pytest.raises(RuntimeError, match=rf"(?s)NVRTC_ERROR_COMPILATION.*{log}"):
            compile_cubin(modules, source)
    with pytest.raises(RuntimeError, match="real arch"):
        compile_cubin(modules, arch="compute_90")
    for cubin, status in [
        (compile_cubin(modules)[:-9], "INVALID_IMAGE"),
        (compile_cubin(modules, arch="sm_80"), "NO_"),
    ]:
        with pytest.raises(cp.cuda.driver.CUDADriverError, match=status):
            load(modules, cubin)
    function = load(modules)
    with pytest.raises(emulator.LaunchError, match="bytes"):
        function((1,), (2,), (np.uint32(0),))
    with cp.cuda.Device(1), pytest.raises(cp.cuda.driver.CUDADriverError, match="INVALID_HANDLE"):
        function((1,), (2,), (np.uint64(0),))


@pytest.mark.parametrize("mistake", [None, "no wait", "early free"])
def test_a_kernel_reaches_memory_through_its_table_in_stream_order(modules, cp, streams, mistake):
    a, b = streams
    with a:
        x = cp.ones(2)
    with b:
        y = cp.zeros(2)
        launch = add_one(modules, x, y)
        if mistake != "no wait":
            b.wait_event(a.record())
        launch()
        if mistake is None:
            a.wait_event(b.record())
        del x
        assert_array_equal(y.get(), np.nan if mistake else 2)
    assert cp.double.kernel_launches == [1, 0]


def test_freeing_behind_a_kernel_on_its_own_stream_is_safe(modules, cp):
    x, y = cp.ones(2), cp.zeros(2)
    add_one(modules, x, y)()
    del x
    cp.zeros(2)
    assert (y.tolist(), cp.double.early_frees) == ([2, 2], [0, 0])


def test_a_kernels_fault_surfaces_later(modules, cp):
    table = cp.empty(2, "u8")
    load(modules)((1,), (2,), (table,))
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match=r"IllegalAddress.*rt_kernel"):
        cp.cuda.runtime.deviceSynchronize()


@pytest.mark.parametrize(("order", "expected"), [("forward", [0, 1, 2]), ("reverse", [0, 1, 1])])
def test_the_order_reaches_the_emulator(modules, cp, order, expected):
    cp.double.order, x = order, cp.zeros(3)
    add_one(modules, x, x[1:])()
    assert x.tolist() == expected


def capture(stream, body):
    with stream:
        stream.begin_capture()
        try:
            body()
        finally:
            graph = stream.end_capture()
    return graph


def test_a_graph_runs_only_when_launched(modules, cp, streams):
    with streams[0] as stream:
        x = cp.zeros(2)
        launch = add_one(modules, x, x)
        graph = capture(stream, lambda: (launch(), cp.multiply(x, 2, out=x)))
        assert x.tolist() == [0, 0]
        graph.launch()
        graph.launch(stream)
        assert (x.get(streams[1]).tolist(), x.tolist()) == ([0, 0], [6, 6])
    double = cp.double
    assert (double.captures, double.graph_launches, double.kernel_launches) == ([1, 0], [2, 0], [1, 0])


@pytest.mark.parametrize("private", [False, True])
def test_a_replay_overwrites_whoever_got_its_temporary(cp, streams, private):
    with streams[0] as stream:
        x, pool = cp.ones(2), cp.cuda.MemoryPool() if private else cp.get_default_memory_pool()
        with cp.cuda.using_allocator(pool.malloc):
            graph = capture(stream, lambda: cp.add(x + 1, 1, out=x))
        bystander = cp.zeros(2)
        graph.launch()
        assert (x.tolist(), bystander.tolist()) == ([3, 3], [0, 0] if private else [2, 2])
    assert cp.double.early_frees == [not private, 0]


def test_a_captured_kernel_that_writes_to_released_memory_is_counted(modules, cp, streams):
    with streams[0] as stream:
        x, pool = cp.ones(2), cp.cuda.MemoryPool()
        launch = add_one(modules, x, cp.ndarray(2, float, pool.malloc(16)))
        graph, unrelated = capture(stream, launch), capture(stream, lambda: x.fill(0))
        graph.launch()
        pool.free_all_blocks()
        for replayed, expected in [(unrelated, 0), (graph, 1)]:
            replayed.launch()
            stream.synchronize()
            assert cp.double.early_frees == [expected, 0]


def test_cupys_own_refusals_leave_a_capture_valid(cp, streams):
    with streams[0] as stream:
        x = cp.ones(2)
        stream.begin_capture()
        for call in (x.get, lambda: cp.asarray([2.0]), lambda: x[[0]], lambda: cp.stack([x] * 9), lambda: x @ x):
            with pytest.raises(RuntimeError, match="captur"):
                call()
        x += cp.asarray(2.0)
        assert stream.is_capturing()
        stream.end_capture().launch()
        assert x.tolist() == [3, 3]


@pytest.mark.parametrize(
    "expression",
    ["a.synchronize()", "a.done", "a.record().done", "a.record().synchronize()", "a.wait_event(b.record())", "sync()"],
)
def test_waits_and_queries_invalidate_a_capture(cp, streams, expression):
    a, b = streams
    a.begin_capture()
    with contextlib.suppress(cp.cuda.runtime.CUDARuntimeError):
        eval(expression, {"a": a, "b": b, "sync": cp.cuda.runtime.deviceSynchronize})
    with pytest.raises(RuntimeError, match="invalidated"):
        a.is_capturing()
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="CaptureInvalidated"):
        a.end_capture()
    assert not a.is_capturing()


def test_a_side_stream_must_be_joined_back(cp, streams):
    (a, b), x = streams, cp.zeros(1)
    cp.cuda.Device().synchronize()

    def fork():
        b.wait_event(a.record())
        with b:
            x.fill(1)

    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="Unjoined"):
        capture(a, fork)
    capture(a, lambda: (fork(), a.wait_event(b.record()))).launch()
    assert x.item() == 1


class Blas:
    def __init__(self, modules, stream=0):
        self.library = ctypes.CDLL(modules["cuda.pathfinder"].load_nvidia_dynamic_lib("cublas").abs_path)
        self.handle = ctypes.c_void_p()
        assert self.library.cublasCreate_v2(ctypes.byref(self.handle)) == 0
        assert self.library.cublasSetStream_v2(self.handle, ctypes.c_void_p(stream)) == 0

    def multiply(self, x, y, out, *, compute=68, alpha=1, beta=0, transposed=False, ldc=None):
        """Row-major `out = alpha * x @ y + beta * out`, as the column-major product of `y` and `x`."""
        scalar = ctypes.c_double if compute == 70 else ctypes.c_float

        def matrix(a, ld=None):
            kind = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}[a.dtype.name]
            stride = [ctypes.c_longlong(a[0].size if a.ndim == 3 else 0)] * (out.ndim == 3)
            return ctypes.c_void_p(a.data.ptr), kind, ld or a.shape[-1], *stride

        function = self.library.cublasGemmStridedBatchedEx if out.ndim == 3 else self.library.cublasGemmEx
        sizes = out.shape[-1], out.shape[-2], x.shape[-1]
        product = ctypes.byref(scalar(alpha)), *matrix(y), *matrix(x), ctypes.byref(scalar(beta)), *matrix(out, ldc)
        return function(self.handle, int(transposed), 0, *sizes, *product, *out.shape[:-2], compute, -1)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "bfloat16"])
def test_direct_products_are_column_major_and_can_be_captured(modules, cp, streams, dtype):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    x, y = np.arange(12).reshape(2, 2, 3) - 5, np.arange(12).reshape(3, 4) - 4
    blas, compute = Blas(modules, streams[0].ptr), 70 if dtype == "float64" else 68
    Blas(cupy_double.modules())  # A later machine's handle must not divert the first.
    with streams[0] as stream:
        a, b, b_t = (cp.asarray(np.ascontiguousarray(host, dtype)) for host in (x, y, y.T))
        out = cp.empty((2, 2, 4), dtype)
        assert blas.multiply(a, b, out, compute=compute) == 0
        assert_array_equal(out.get(), x @ y)
        options = {"compute": compute, "alpha": 2, "beta": -1, "transposed": True}
        capture(stream, lambda: blas.multiply(a[0], b_t, out[1], **options)).launch()
        assert_array_equal(out[1].get(), 2 * x[0] @ y - x[1] @ y)
    assert [(call.batch, call.m, call.alpha, call.transa) for call in cp.double.gemms] == [(2, 4, 1, 0), (1, 4, 2, 1)]


@pytest.mark.parametrize(
    ("compute", "mode", "expected"), [(68, 0, 1 + 3 / 4096), (77, 0, 1 + 1 / 1024), (68, 3, 1 + 1 / 1024)]
)
def test_tf32_keeps_ten_bits(modules, cp, compute, mode, expected):
    blas, out = Blas(modules), cp.empty((1, 1), "f4")
    blas.library.cublasSetMathMode(blas.handle, mode)
    blas.multiply(cp.full((1, 1), 1 + 3 / 4096, "f4"), cp.ones((1, 1), "f4"), out, compute=compute)
    assert out.item() == expected


def test_bad_products_are_refused_or_fault(modules, cp):
    blas, x = Blas(modules), cp.ones((2, 2), "f4")
    assert [blas.multiply(x, x, x, ldc=1), blas.multiply(x, x, x, compute=70)] == [7, 15]
    with cp.cuda.Device(1):
        assert blas.multiply(x, x, x) == 13
    assert blas.multiply(x, x, x, ldc=127) == 0
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="IllegalAddress"):
        x.get()


@pytest.mark.parametrize("broken", [None, *cupy_double.machine.BREAKAGES[2:]])
def test_each_piece_can_be_broken_alone(broken):
    modules = cupy_double.modules(broken=broken)
    cp = modules["cupy"]
    pieces = {
        "module": lambda out: add_one(modules, x, out)(),
        "gemm": lambda out: Blas(modules, stream.ptr).multiply(x, x, out, compute=70),
        "graph": lambda out: capture(stream, lambda: cp.add(x, 1, out=out)).launch(),
    }
    with cp.cuda.Stream() as stream:
        x = cp.ones((2, 2))
        for name, piece in pieces.items():
            out = cp.zeros((2, 2))
            try:
                failed = bool(piece(out))
            except RuntimeError:
                failed = True
            assert failed == (broken == name)
            assert (out[0].tolist() == [2, 2]) == (broken not in (name, f"{name}-wrong"))


@pytest.mark.parametrize("exporter", ["writer", "reader", "unordered"])
def test_dlpack_orders_after_the_exporting_threads_stream(cp, streams, exporter):
    a, b = streams
    with a:
        x = cp.arange(3.0)[::-1]
    with b if exporter == "reader" else a:
        capsule = x.__dlpack__(stream=-1 if exporter == "unordered" else b.ptr)
    y = cp.from_dlpack(capsule)
    assert y.data.ptr == x.data.ptr
    del x
    assert_array_equal(y.get(b), [2, 1, 0] if exporter == "writer" else np.nan)
    with pytest.raises(ValueError, match="multiple times"):
        cp.from_dlpack(capsule)


def test_foreign_arrays(cp, streams):
    x, asked = cp.ones(2), []

    class Foreign:
        __dlpack_device__ = x.__dlpack_device__

        def __dlpack__(self, *, stream):
            asked.append(stream)
            return x.__dlpack__(stream=stream)

        def __cupy_get_ndarray__(self):
            return x

    assert cp.asarray(Foreign()) is x
    assert cp.from_dlpack(Foreign()).tolist() == [1, 1]
    with streams[0]:
        cp.from_dlpack(Foreign())
    assert asked == [1, streams[0].ptr]
    with pytest.raises(TypeError, match="CPU arrays"):
        cp.from_dlpack(np.ones(2))
    with pytest.raises(BufferError):
        x.__dlpack__(copy=True)


def test_bfloat16(cp):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x = cp.ones((2, 512), bfloat16)
    for result, expected in [(x.sum(), 1024), (x @ x.T, 512), (x * bfloat16(3), 3), (x.max(0), 1)]:
        assert (result.dtype, result.get().max()) == (bfloat16, expected)
    assert (x * np.inf).astype("i1").get().max() == 127
    for call in (lambda: x[None] @ x.T, lambda: cp.add.at(x, cp.arange(1), 1)):
        with pytest.raises(TypeError):
            call()
    with pytest.raises(cp.cuda.compiler.CompileException):
        x.cumsum(1)


def parameters(function):
    """Names of the positional parameters and of all that a keyword can reach."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        # Cython leaves the signature in the first line of the docstring, with C types before the names.
        inside = (function.__doc__ or "").partition("(")[2].partition(")")[0]
        names = [part.partition("=")[0].split()[-1] for part in inside.split(",") if part.strip()]
        return [name for name in names if name.isidentifier()], set(names)
    positional = [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]
    return positional, {*positional, *(p.name for p in found if p.kind is p.KEYWORD_ONLY)}


def inventions(path, fake, real):
    """Whatever `fake` offers that `real` does not."""
    if isinstance(fake, cupy_double.ufuncs.Ufunc):
        # Real ufuncs parse their keywords by hand, so there is no signature to compare.
        if fake.nin != real.nin:
            yield path
    elif isinstance(fake, int) and fake != real:
        yield path
    elif callable(fake) and fake is not real and not path.endswith(".ndarray"):
        (order, keywords), (real_order, real_keywords) = parameters(fake), parameters(real)
        order, real_order = ([name for name in names if name != "self"] for names in (order, real_order))
        if order != real_order[: len(order)] or keywords - real_keywords - {"self"}:
            yield f"{path}{order}"
    if fake is not real and (inspect.ismodule(fake) or hasattr(fake, "_gpu")):
        for name in dir(fake):
            if name.startswith("_") or f"{path}.{name}" == "cupy.double":
                continue
            if not hasattr(real, name):
                yield f"{path}.{name}"
            elif name != "null":
                yield from inventions(f"{path}.{name}", getattr(fake, name), getattr(real, name))


def all_inventions(modules):
    cp, real = modules["cupy"], {name: importlib.import_module(name) for name in modules}
    for name in modules:
        if "." not in name:
            yield from inventions(name, modules[name], real[name])
    # What only a call returns has no path from a module.
    stream, cuda = cp.cuda.Stream(), real["cupy.cuda"]
    loaded = modules["cuda.pathfinder"].load_nvidia_dynamic_lib("cublas")
    for fake, model in [
        (cp.zeros(1).data, cuda.MemoryPointer),
        (cp.zeros(1).data.mem, cuda.memory.PooledMemory),
        (cp.cuda.alloc_pinned_memory(1), cuda.PinnedMemoryPointer),
        (capture(stream, lambda: None), cuda.Graph),
        (load(modules), cuda.Function),
        (loaded, real["cuda.pathfinder"].LoadedDL),
    ]:
        for name in dir(fake):
            if not name.startswith("_") and name not in (*dir(model), *getattr(model, "__annotations__", ())):
                yield f"{model.__name__}.{name}"
            elif not name.startswith("_") and callable(getattr(fake, name)):
                yield from inventions(f"{model.__name__}.{name}", getattr(fake, name), getattr(model, name))


def test_offers_nothing_that_cupy_lacks():
    # A subprocess, because the double may stand in for CuPy in this one.
    if importlib.machinery.PathFinder.find_spec("cupy") is None:
        pytest.skip("CuPy is not installed")
    code = """
import importlib.util, pathlib, re, sys, types, cupy.cuda
cupy.cuda.cublas = types.ModuleType("cublas")  # cupyx.scipy.linalg imports it, and it needs the library.
# So does this one, whose names can be read from its file.
name = "cupy_backends.cuda.libs.cusolver"
binary = pathlib.Path(importlib.util.find_spec(name).origin).read_bytes()
names = re.findall(rb"libs.cusolver.([a-z]+(?:_bufferSize)?)", binary)
sys.modules[name] = sys.modules["cupy_backends.cuda.libs"].cusolver = types.ModuleType(name)
vars(sys.modules[name]).update({found.decode(): lambda *args, **kwargs: None for found in names})
from tests.doubles.test_cupy_double import all_inventions, cupy_double
fake = cupy_double.modules()
fake["cupy"].invented = fake["cupy_backends.cuda.libs.nvrtc"].invented = cupy_double.graphs.Graph.invented = 1
fake["cupy.cuda.runtime"].memcpyHostToDevice = 2
print(*all_inventions(fake))
"""
    planted = "cupy.cuda.runtime.memcpyHostToDevice cupy.invented cupy_backends.cuda.libs.nvrtc.invented Graph.invented"
    assert run_python(code) == planted
