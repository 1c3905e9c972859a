"""The C matrix product on its own: each operand lies against a page that cannot be touched."""

import ctypes
import itertools
import mmap
import platform
import shlex

import numpy as np
import pytest

from tensorrt_lite._base.layout import Axis, Layout
from tensorrt_lite._compiler.cpu import matmul, toolchain
from tensorrt_lite._compiler.loops.ir import Access, Matmul, MemRef

KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
LIBC = ctypes.CDLL(None)


@pytest.fixture(autouse=True)
def widest_vectors(monkeypatch):
    monkeypatch.setattr(matmul, "BRIEF_COST", 0)


def fenced(array, at_end=True):
    """A copy of `array`, which a read or write past its end (or else before its start) would crash on."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + size):
        assert LIBC.mprotect(ctypes.c_void_p(pages.ctypes.data + start), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, pages, mmap.PAGESIZE + at_end * (size - array.nbytes))
    copy[...] = array
    return copy


def multiply(left, right, at_end=True):
    def access(x):
        return Access(MemRef(0, x.dtype), Layout(tuple(map(Axis, x.shape, [n // x.itemsize for n in x.strides]))))

    out = fenced(np.full((*left.shape[:-1], right.shape[-1]), np.nan, left.dtype), at_end)
    factors, result = [access(left), access(right)], MemRef(out.size, out.dtype)
    launch = matmul.generate(Matmul(factors, [result], False))
    arrays = {factors[0].buffer: left, factors[1].buffer: right, result: out}
    args = np.array([arrays.get(buffer, buffer.constant).ctypes.data for buffer, _ in launch.args])
    scratch = fenced(np.full(launch.scratch_bytes, 255, np.uint8), at_end)
    kernel = KERNEL(toolchain.load([], [launch.source])[launch.source])
    for chunk in range(launch.chunks):
        assert kernel(args.ctypes.data, chunk, scratch.ctypes.data) == 0
    return out


def layouts(x, at_end):
    return fenced(x, at_end), fenced(x.mT, at_end).mT, fenced(x[..., ::-1, ::-1], at_end)[..., ::-1, ::-1]


def check_exactly(dtype, sizes):
    random = np.random.default_rng(0)
    for number, (*batch, rows, depth, columns) in enumerate(sizes):
        # Whole numbers make every sum exact, in whatever order it is taken.
        left, right = (random.integers(-8, 9, (*batch, *x)).astype(dtype) for x in ((rows, depth), (depth, columns)))
        at_end, expected = number % 3 > 0, left @ right
        for a, b in itertools.product(layouts(left, at_end), layouts(right, at_end)):
            assert np.array_equal(multiply(a, b, at_end), expected), (a.shape, a.strides, b.shape, b.strides)


# Every shape of tile with every number of rows left over; then packed left factors, slices and the widest blocks.
TILES = [(6 + n % 7, 1 + n % 19, 2 + 3 * n) for n in range(44)]
BLOCKS = [(139, 17, 65), (149, 259, 288), (7, 512, 160), (5, 513, 545), (2, 3, 13, 33, 37), (200, 9, 5, 6)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_tile_and_edge(dtype):
    check_exactly(dtype, [*TILES, *BLOCKS, (1, 300, 2079), (3, 47, 33), (4, 263, 64), (37, 41, 1)])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("processor", ["x86-64", "sandybridge"])
def test_narrower_vectors(monkeypatch, processor):
    monkeypatch.setenv("CC", shlex.join([*toolchain.find_compiler(), f"-march={processor}"]))
    check_exactly("float32", [*TILES[:14], *BLOCKS])


@pytest.mark.parametrize("sizes", [(131, 601, 259), (3, 601, 2100), (3, 67, 300, 130)])
def test_no_number_of_threads_changes_a_bit(monkeypatch, sizes):
    *batch, rows, depth, columns = sizes
    random = np.random.default_rng(0)
    left, right = (random.standard_normal((*batch, *x), np.float32) for x in ((rows, depth), (depth, columns)))
    results = set()
    for threads in (1, 2, 3, 7, 64):
        monkeypatch.setenv(toolchain.THREADS_VARIABLE, str(threads))
        results.add(multiply(left, right).tobytes())
    assert len(results) == 1


def test_nan_and_infinity_stay_in_their_rows_and_columns():
    left, right = np.ones((139, 261), np.float32), np.ones((261, 70), np.float32)
    left[-1, -1], left[5, 0], right[0, 3], right[-1, -1], right[7, 63] = np.inf, -np.inf, 0, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = (left[:, :, None] * right).sum(1)
    for a, b in itertools.product(layouts(left, True), layouts(right, True)):
        np.testing.assert_array_equal(multiply(a, b), expected)
