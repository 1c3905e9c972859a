"""Dry CuPy sees what it claims to. Each test's body runs in a dry process of its own."""

import ctypes
import threading

import numpy as np
import pytest

from tests.doubles import dry_cupy

pytestmark = [pytest.mark.not_core, pytest.mark.sampled(3)]

SOURCE = """
extern "C" __global__ void rt_kernel(float *x) { x[blockIdx.x * blockDim.x + threadIdx.x] += threadIdx.x + 1; }
"""


def dry(body):
    """Turn `body(log, cupy)` into a test."""

    def test():
        dry_cupy.run(f"{__name__}:call", body.__name__)

    test.body = body
    return test


def call(log, name):
    import cupy

    globals()[name].body(log, cupy)


def raises_status(status):
    return pytest.raises(RuntimeError, check=lambda error: error.status == status)


def compile_cubin(source):
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    nvrtc.compileProgram(program, ["-arch=sm_90"])
    return nvrtc.getCUBIN(program) + b"\0"


def load(cupy, cubin):
    module = cupy.cuda.Module()
    module.load(cubin)
    return module


def describe(log, *args):
    import cupy

    return [cupy.cuda.runtime.getDeviceCount(), cupy.cuda.Device().compute_capability, *args]


def test_arguments_and_results_travel():
    assert dry_cupy.run(f"{__name__}:describe", {"a": [1]}, None, devices=3) == [3, "90", {"a": [1]}, None]


def divide(log):
    return 1 / 0


def test_a_failure_comes_back_with_its_traceback():
    with pytest.raises(AssertionError, match=r"(?s)in divide.*ZeroDivisionError"):
        dry_cupy.run(f"{__name__}:divide")


@dry
def test_copies_happen_and_are_logged(log, cupy):
    stream, host = cupy.cuda.Stream(non_blocking=True), np.arange(6, dtype=np.float32)
    with stream:
        x = cupy.asarray(host)
        y = cupy.zeros_like(x)
        y.data.copy_from_device_async(x.data, 16)
        y.data.memset_async(0, 8)
        assert y.get().tolist() == [0, 0, 2, 3, 0, 0]
    copies = [(copy["direction"], copy["bytes"], copy["pinned"]) for copy in log.copies]
    assert copies == [("h2d", 24, True), ("d2d", 16, True), ("d2h", 24, False)]
    assert [memset["bytes"] for memset in log.memsets] == [24, 8]
    assert {entry["stream"] for entry in log.copies + log.syncs} == {stream.ptr}
    with cupy.cuda.Device(1):
        z = cupy.empty_like(x)
        cupy.cuda.runtime.memcpyPeerAsync(z.data.ptr, 1, x.data.ptr, 0, 24, 0)
        assert log.copies[-1]["direction"] == "peer"
        assert z.get().tolist() == host.tolist()
        with pytest.raises(ValueError, match="device"):
            z + x
    with raises_status(1):
        y.data.memset_async(0, 2**20)
    with raises_status(1):
        cupy.cuda.runtime.memcpyAsync(y.data.ptr, x.data.ptr, 4, cupy.cuda.runtime.memcpyHostToDevice, 0)


@dry
def test_cupys_own_kernels_and_hidden_syncs_are_logged(log, cupy):
    x = cupy.empty(300, np.float16)
    log.clear()
    y = x + x
    assert log.kinds == ["malloc", "launch"]
    assert log.launches[0]["name"].startswith("cupy_add")
    assert (log.launches[0]["grid"], log.launches[0]["block"]) == ([3, 1, 1], [128, 1, 1])
    log.clear()
    float(y.sum())
    assert log.kinds[-3:] == ["launch", "copy", "sync"]


@dry
def test_events_and_waits_are_logged(log, cupy):
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    event = first.record()
    second.wait_event(event)
    event.synchronize()
    assert cupy.cuda.runtime.eventQuery(event.ptr) == 0
    cupy.cuda.runtime.deviceSynchronize()
    assert log.entries == [
        {"kind": "event_record", "event": event.ptr, "stream": first.ptr},
        {"kind": "stream_wait", "event": event.ptr, "stream": second.ptr},
        {"kind": "host_wait", "event": event.ptr},
        {"kind": "sync", "stream": None, "device": 0},
    ]
    with first:
        x = cupy.arange(4)
        log.clear()
        x.__dlpack__(stream=second.ptr)
        assert [wait["stream"] for wait in log.stream_waits] == [second.ptr]
        assert cupy.from_dlpack(x).data.ptr == x.data.ptr
    seen = []
    with cupy.cuda.Device(1):
        thread = threading.Thread(target=lambda: seen.append(cupy.cuda.runtime.getDevice()))
        thread.start()
        thread.join()
        with raises_status(400):
            cupy.cuda.Stream().record(event)
    assert seen == [0]


@dry
def test_memory_is_counted_and_runs_out(log, cupy):
    pool, (free, total) = cupy.cuda.MemoryPool(), cupy.cuda.Device().mem_info
    block = pool.malloc(1024)
    assert cupy.cuda.Device().mem_info == (free - 1024, total)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        pool.malloc(total)
    pool.set_limit(2048)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        pool.malloc(2048)
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.ptr, 1024, None), 0)
    cupy.ndarray((2, 2), np.int8, pointer).set(np.int8([[1, 2], [3, 4]]))
    assert cupy.ndarray((2, 2), np.int8, pointer, (1, 2)).get(order="F").tolist() == [[1, 3], [2, 4]]
    del block
    pool.free_all_blocks()
    assert [(entry["kind"], entry["bytes"]) for entry in log.mallocs + log.frees] == [("malloc", 1024), ("free", 1024)]
    cupy.cuda.alloc_pinned_memory(100)
    assert log.mallocs[-1]["device"] is None
    with pytest.raises(NotImplementedError, match="mallocManaged"):
        cupy.cuda.malloc_managed(8)


@dry
def test_a_capture_records_and_a_launch_replays(log, cupy):
    stream, side = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    x, y = cupy.asarray(np.int8([1, 2])), cupy.zeros(2, np.int8)
    log.clear()
    with stream:
        stream.begin_capture()
        side.wait_event(stream.record())
        y.data.copy_from_device_async(x.data, 2, side)
        stream.wait_event(side.record())
        cupy.negative(x, out=x)
        graph = stream.end_capture()
    assert log.kinds == ["capture"]
    nodes = log.captures[0]["nodes"]
    assert [node["kind"] for node in nodes if "event" not in node] == ["copy", "launch"]
    assert y.get().tolist() == [0, 0]
    graph.launch(side)
    assert [(launch["nodes"], launch["stream"]) for launch in log.graph_launches] == [(nodes, side.ptr)]
    assert y.get().tolist() == [1, 2]


@dry
def test_a_capture_refuses_what_cuda_refuses(log, cupy):
    stream, side, x = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True), cupy.zeros((2, 2))
    runtime, earlier = cupy.cuda.runtime, side.record()
    for mode, forbidden, status in [
        (None, stream.synchronize, 900),
        (None, runtime.deviceSynchronize, 900),
        (None, lambda: stream.record().synchronize(), 907),
        (None, lambda: stream.wait_event(earlier), 905),
        (runtime.streamCaptureModeGlobal, lambda: runtime.malloc(8), 900),
    ]:
        stream.begin_capture(mode)
        with raises_status(status):
            forbidden()
        with raises_status(901):
            stream.end_capture()
    stream.begin_capture()
    assert not stream.done
    with raises_status(901):
        stream.end_capture()
    stream.begin_capture()
    side.wait_event(stream.record())
    x.data.memset_async(0, 8, side)
    with raises_status(904):
        stream.end_capture()
    assert [capture["graph"] for capture in log.captures] == [None] * 7
    with stream:
        stream.begin_capture()
        with pytest.raises(NotImplementedError, match="cuBLAS"):
            x @ x
        with pytest.raises(RuntimeError, match="capturing"):
            x.get()
        stream.end_capture()


@dry
def test_generated_kernels_give_true_values(log, cupy):
    module, stream = load(cupy, compile_cubin(SOURCE)), cupy.cuda.Stream(non_blocking=True)
    kernel, x = module.get_function("rt_kernel"), cupy.zeros(4, np.float32)
    kernel((2,), (2,), (x,), stream=stream)
    assert log.launches == [
        {"kind": "launch", "name": "rt_kernel", "grid": [2, 1, 1], "block": [2, 1, 1], "stream": stream.ptr}
    ]
    stream.begin_capture()
    kernel((1,), (3,), (np.uint64(x.data.ptr),), stream=stream)
    graph = stream.end_capture()
    assert x.get().tolist() == [1, 2, 1, 2]
    graph.launch(stream)
    graph.launch(stream)
    assert x.get().tolist() == [3, 6, 7, 2]
    with raises_status(1):
        kernel((1,), (1024, 2), (x,))
    with raises_status(400), cupy.cuda.Device(1):
        kernel((1,), (1,), (x,))
    with raises_status(500):
        module.get_function("kernel")
    del kernel, module
    with raises_status(400):
        graph.launch(stream)


def compile_only(log):
    return compile_cubin(SOURCE.replace("+ 1", "+ 5")).hex()


def run_only(log, cubin):
    import cupy

    x = cupy.zeros(2, np.float32)
    load(cupy, bytes.fromhex(cubin)).get_function("rt_kernel")((1,), (2,), (x,))
    return x.get().tolist()


def test_a_cubin_from_an_earlier_process_runs():
    assert dry_cupy.run(f"{__name__}:run_only", dry_cupy.run(f"{__name__}:compile_only")) == [5, 6]


@dry
def test_cupys_products_reach_cublas(log, cupy):
    for dtype, batch in [("f4", ()), ("f8", ()), ("f2", ()), ("c8", ()), ("f4", (2,))]:
        a, b = (np.arange(24 * len(batch) or 12).reshape(*batch, *shape).astype(dtype) for shape in [(3, 4), (4, 3)])
        np.testing.assert_array_equal((cupy.asarray(a) @ cupy.asarray(b)).get(), a @ b, strict=True)
    cupy.asarray(a) @ cupy.asarray(b[0])
    names = ["cublasGemmEx"] * 4 + ["cublasGemmStridedBatchedEx", "cublasSgemmBatched"]
    assert [gemm["name"] for gemm in log.gemms] == names


@dry
def test_direct_cublas_calls_compute_and_can_be_captured(log, cupy):
    from cuda import pathfinder

    library, pointer = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path), ctypes.c_void_p
    handle, stream, workspace = pointer(), cupy.cuda.Stream(non_blocking=True), cupy.empty(4096, np.uint8)
    assert library.cublasCreate_v2(ctypes.byref(handle)) == 0
    assert library.cublasSetStream_v2(handle, pointer(stream.ptr)) == 0
    assert library.cublasSetWorkspace_v2(handle, pointer(workspace.data.ptr), ctypes.c_size_t(4096)) == 0
    assert library.cublasSetMathMode(handle, 16) == 0
    hosts = [np.arange(rows * columns, dtype="f4").reshape(rows, columns) for rows, columns in [(2, 3), (4, 3), (4, 2)]]
    a, b, c = map(cupy.asarray, hosts)
    alpha, beta = ctypes.byref(ctypes.c_float(2)), ctypes.byref(ctypes.c_float(1))

    def gemm(lda=3, compute_type=68):
        operands = [pointer(a.data.ptr), 0, lda, pointer(b.data.ptr), 0, 3]
        result = [pointer(c.data.ptr), 0, 2]
        return library.cublasGemmEx(handle, 1, 0, 2, 4, 3, alpha, *operands, beta, *result, compute_type, -1)

    assert (gemm(lda=2), gemm(compute_type=70)) == (7, 15)
    stream.begin_capture()
    assert gemm() == 0
    graph = stream.end_capture()
    (node,) = log.captures[0]["nodes"]
    assert (node["name"], node["workspace"], node["math_mode"]) == ("cublasGemmEx", 4096, 16)
    np.testing.assert_array_equal(c.get(), hosts[2])
    graph.launch(stream)
    np.testing.assert_array_equal(c.get(), 2 * hosts[1] @ hosts[0].T + hosts[2])
    library.cublasSetStream_v2(handle, pointer(stream.ptr))
    assert gemm() == 0
    assert [entry["workspace"] for entry in log.gemms] == [0]
