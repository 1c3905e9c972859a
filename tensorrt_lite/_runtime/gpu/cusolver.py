"""LU factors of stacks of matrices, through cuSOLVER. CuPy's own functions wait on the host after each matrix."""

import importlib
from typing import Any

import numpy as np

from tensorrt_lite._runtime.backend import Array

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_AS_IT_IS, _ADJOINT = 0, 2


def _routine(xp: Any, name: str, like: Array) -> Any:
    function = getattr(importlib.import_module("cupy_backends.cuda.libs.cusolver"), _PREFIXES[like.dtype.char] + name)
    return lambda *args: function(xp.cuda.Device().cusolver_handle, *args)


def _addresses(stack: Array, rank: int) -> range:
    """Of the members of a dense stack, which have `rank` axes each."""
    size = int(np.prod(stack.shape[-rank:])) * stack.itemsize
    return range(stack.data.ptr, stack.data.ptr + stack.nbytes, size or 1)


def lu_factor(xp: Any, a: Array) -> tuple[Array, Array]:
    """As SciPy's, for each matrix. A singular one has a zero on its diagonal."""
    # cuSOLVER reads columns.
    columns, pivots, n = a.swapaxes(-2, -1).copy(), xp.empty(a.shape[:-1], np.int32), a.shape[-1]
    if a.size:
        work = xp.empty(_routine(xp, "getrf_bufferSize", a)(n, n, columns.data.ptr, n), a.dtype)
        factor, status = _routine(xp, "getrf", a), xp.empty(1, np.int32)
        for matrix, rows in zip(_addresses(columns, 2), _addresses(pivots, 1), strict=True):
            factor(n, n, matrix, n, work.data.ptr, rows, status.data.ptr)
    return columns.swapaxes(-2, -1), pivots - 1


def lu_solve(xp: Any, lu: Array, pivots: Array, b: Array, of_adjoint: bool) -> Array:
    """All three have the same leading axes, and `b` is not empty."""
    columns, pivots = xp.ascontiguousarray(lu.swapaxes(-2, -1)), xp.ascontiguousarray(pivots + 1)
    x, (n, count) = b.swapaxes(-2, -1).copy(), b.shape[-2:]
    solve, status = _routine(xp, "getrs", lu), xp.empty(1, np.int32)
    for matrix, rows, sides in zip(_addresses(columns, 2), _addresses(pivots, 1), _addresses(x, 2), strict=True):
        solve(_ADJOINT if of_adjoint else _AS_IT_IS, n, count, matrix, n, rows, sides, n, status.data.ptr)
    return x.swapaxes(-2, -1)
