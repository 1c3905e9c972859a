"""The CUDA emulator has to compute what a GPU would, and to catch each fault planted here."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.doubles import emulator
from tests.doubles.emulator import KernelError, LaunchError, pointer, toolchain

pytestmark = pytest.mark.not_core

PRELUDE = """
#define FULL 0xffffffffu
struct __align__(16) Four { float v[4]; };
template <class T> __device__ __forceinline__ T warp_sum(T x) {
    #pragma unroll
    for (int lanes = 16; lanes; lanes /= 2) x += __shfl_xor_sync(FULL, x, lanes);
    return x;
}
template <class T> __device__ T block_sum(T x, bool barrier) {
    __shared__ T parts[8];
    x = warp_sum(x);
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = x;
    if (barrier) __syncthreads();
    return warp_sum(threadIdx.x % 32 < 8 ? parts[threadIdx.x % 32] : T(0));
}
"""
ORDERS = pytest.mark.parametrize("order", ["forward", "reverse"])


def source(body, x="float", y=None, head=""):
    return f"""{PRELUDE}{head}
extern "C" __global__ void __launch_bounds__(256) rt_kernel(char *const *args) {{
    __builtin_assume(__isGlobal(args));
    {x} *__restrict__ x = ({x} *)args[0];
    {y or x} *__restrict__ y = ({y or x} *)args[1];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    {body}
}}"""


def run(text, x, y=None, *, blocks=1, threads=256, order="forward", sanitize=None):
    y = np.zeros_like(x) if y is None else y
    table = np.array([x.ctypes.data, y.ctypes.data], np.uint64)
    (kernel,) = emulator.build([text], sanitize)
    kernel.launch((blocks,), (threads,), [pointer(table)], order)
    return y


@ORDERS
@pytest.mark.parametrize("threads", [1, 48, 256])
def test_a_grid_stride_loop_visits_each_element_once(order, threads):
    x = np.arange(1001, dtype=np.float32)
    text = source("for (; i < 1001; i += gridDim.x * blockDim.x) y[i] += x[i];")
    assert_array_equal(run(text, x, blocks=3, threads=threads, order=order), x)


def test_the_order_covers_blocks_warps_and_lanes():
    text = source("y[x[0]++] = i;", "int")
    for order, step in [("forward", 1), ("reverse", -1)]:
        assert_array_equal(run(text, np.zeros(512, np.int32), blocks=2, order=order), np.arange(512)[::step])


@ORDERS
@pytest.mark.parametrize(
    ("ctype", "dtype"),
    {
        "int": "i4",
        "unsigned": "u4",
        "long long": "i8",
        "unsigned long long": "u8",
        "float": "f4",
        "double": "f8",
    }.items(),
)
def test_shuffles_and_barriers_reduce(ctype, dtype, order):
    x = np.arange(768).astype(dtype) * (2**33 + 1 if dtype[1] == "8" else 1)
    y = run(source("y[i] = block_sum(x[i], true);", ctype), x, blocks=3, order=order)
    assert_array_equal(y, x.reshape(3, 256).sum(1).repeat(256))


@ORDERS
def test_a_missing_barrier_reads_junk_in_every_block(order):
    y = run(source("y[i] = block_sum(x[i], false);"), np.ones(512, np.float32), blocks=2, order=order)
    assert np.isnan(y.reshape(2, 256)).any(1).all()


@ORDERS
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (i < 100) __syncthreads();", "a barrier"),
        ("if (i < 128) __syncthreads(); else __syncthreads();", "a barrier"),
        ("if (i % 32 > 20) return; y[i] = warp_sum(x[i]);", "full-mask shuffle"),
        ("y[i] = __shfl_xor_sync(0xffffu, x[i], 1);", "full warp"),
        ("y[i] = *(float *)(long long)x[i];", "illegal"),
        ("y[i] = i / (int)x[i];", "division by zero"),
    ],
)
def test_a_fault_raises_and_spares_the_next_launch(body, message, order):
    with pytest.raises(KernelError, match=message):
        run(source(body), np.zeros(256, np.float32), order=order)
    assert_array_equal(run(source("y[i] = block_sum(x[i], true);"), np.ones(256, np.float32)), 256)


def test_a_partial_warp_cannot_shuffle():
    with pytest.raises(KernelError, match="full-mask shuffle"):
        run(source("y[i] = warp_sum(x[i]);"), np.ones(48, np.float32), threads=48)


def test_arguments_and_sizes_are_checked():
    text = 'extern "C" __global__ void __launch_bounds__(64) fill(float *y, float a, char b) { *y = a + b; }'
    (kernel,) = emulator.build([text])
    y = np.zeros(1, np.float32)
    args = [pointer(y), np.float32(2).tobytes(), b"\3"]
    kernel.launch((1,), (64,), args)
    assert y == 5
    for wrong in ([args[0], np.float64(2).tobytes(), args[2]], args[:2]):
        with pytest.raises(LaunchError, match=r"\[8, 4, 1\] bytes"):
            kernel.launch((1,), (64,), wrong)
    for grid, block in [((0,), (1,)), ((2**31,), (1,)), ((1, 65536), (1,)), ((1,), (65,)), ((1,), (9, 9)), (1, (1,))]:
        with pytest.raises(LaunchError):
            kernel.launch(grid, block, args)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("*(Four *)y = *(Four *)(x + (int)x[0]);", "misaligned address"),
        ("*(Four *)(y + (int)x[0]) = *(Four *)x;", "misaligned address"),
        ("__shared__ float s[256]; s[i + (int)x[0]] = 1; y[i] = s[i];", "out of bounds"),
        ("y[i] = 2147483647 + (int)x[0];", "signed overflow"),
        ("y[i] = 1u << (31 + (int)x[0]);", "shift count"),
    ],
)
def test_undefined_behaviour_is_caught(body, message):
    run(source(body), np.zeros(256, np.float32), sanitize="undefined")
    with pytest.raises(KernelError, match=rf"{message}.*line 22"):
        run(source(body), np.ones(256, np.float32), sanitize="undefined")


def test_an_overrun_by_one_element_is_caught():
    code = """
from tests.doubles.test_emulator import np, run, source
text = source("float total = block_sum(1.0f, true); if (i < x[0]) y[i] = total;")
for count in (101, 102):
    print(run(text, np.float32([count]), np.zeros(101, np.float32), sanitize="address")[-1], flush=True)
"""
    options = {"cwd": Path(__file__).parents[2], "capture_output": True, "text": True, "timeout": 120}
    done = subprocess.run([sys.executable, "-c", code], env=emulator.address_environment(), **options)
    assert done.stdout == "256.0\n", done.stderr
    assert "heap-buffer-overflow" in done.stderr
    with pytest.raises(RuntimeError, match="address_environment"):
        emulator.build([source("")], "address")


def test_half_conversions_match_numpy():
    head = "#include <cuda_fp16.h>"
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    text = source("y[i] = __half2float(x[i]);", "__half", "float", head)
    floats = run(text, halves, np.zeros(2**16, np.float32), blocks=256)
    assert_array_equal(floats, halves)
    with np.errstate(all="ignore"):
        ties = (floats + np.roll(floats, 1)) / 2
        ties[0] = 65520
        x = np.concatenate([floats, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        expected = np.where(np.isnan(x), 0x7FFF, x.astype(np.float16).view(np.uint16))
    text = source("y[i] = __half_as_ushort(__float2half_rn(x[i]));", "float", "unsigned short", head)
    assert_array_equal(run(text, x, np.zeros(x.size, np.uint16), blocks=1024), expected)


def test_math_keeps_the_precision_of_its_argument():
    x = np.linspace(0.1, 3, 256)
    body = "static_assert(sizeof(exp(1.0f)) == 4); y[i] = atan2(exp(x[i]), sqrt(x[i])) + floorf(x[i]);"
    assert_allclose(run(source(body, "double"), x), np.arctan2(np.exp(x), np.sqrt(x)) + np.floor(x), rtol=1e-14)


@pytest.mark.parametrize("head", ["#include <math.h>", "__half h;", 'extern "C" __global__ void second() {}'])
def test_what_the_source_lacks_is_not_supplied(head):
    with pytest.raises(emulator.BuildError):
        emulator.build([source("", head="#include <cuda_fp16.h>"), source("", head=head)])


def test_a_batch_takes_one_run_and_its_kernels_are_cached_singly(monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "CACHE", tmp_path)
    texts = [source("y[i] = N;", head=f"#ifndef N\n#define N {n}\n#endif\n#include <cuda_fp16.h>") for n in range(5)]
    emulator.build(texts)
    assert len({file.stat().st_ino for file in tmp_path.iterdir()}) == 2  # The other is the scheduler.
    monkeypatch.delattr(toolchain, "compile_library")
    assert [run(text, np.ones(256, np.float32))[0] for text in texts] == list(range(5))


def test_threads_may_launch_at_once():
    def total(n):
        return set(run(source("y[i] = block_sum(x[i], true);"), np.full(25600, n, np.float32), blocks=100))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(8))) == [{256 * n} for n in range(8)]
