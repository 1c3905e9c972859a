"""The functions of `cupy.linalg` and its companions. They fail in silence unless `cupyx.errstate` says otherwise."""

import contextlib
import threading
from functools import partial

import numpy as np

from . import kernels

NEEDS_CUSOLVER = {
    *("solve", "solve_or_nan", "lu_factor", "inv", "det", "cofactors", "slogdet", "cholesky", "qr"),
    *("eigh", "eigvalsh", "eig", "svd", "svdvals", "pinv", "solve_stein"),
}
_state = threading.local()


@contextlib.contextmanager
def _errstate(*, linalg=None):
    before = getattr(_state, "linalg", "ignore")
    _state.linalg = linalg or before
    try:
        yield
    finally:
        _state.linalg = before


def _as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def _routine(gpu, function, a, *others, junk=1.0):
    """Queue `function` of each matrix. The results of one that fails are all `junk`."""
    views = [kernels.unwrap(gpu, x) for x in (a, *others)]
    harmless = np.broadcast_to(np.eye(*a.shape[-2:], dtype=a.dtype), a.shape)
    models = _as_list(function(harmless, *map(np.zeros_like, views[1:])))
    outputs, info = [gpu.ndarray(np.shape(x), x.dtype) for x in models], gpu.ndarray(a.shape[:-2], np.int32)
    *targets, flags = [x._host for x in (*outputs, info)]

    def work():
        for member in np.ndindex(flags.shape):
            try:
                with np.errstate(all="ignore"):
                    results, flags[member] = _as_list(function(*[view[member] for view in views])), 0
            except np.linalg.LinAlgError:
                results, flags[member] = [junk] * len(targets), 1
            for target, result in zip(targets, results, strict=True):
                target[member] = result

    gpu.submit(work, [*outputs, info, a, *others], "cusolver")
    if getattr(_state, "linalg", "ignore") == "raise" and info.get().any():
        raise np.linalg.LinAlgError("Error reported by cuSOLVER.")
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _solve(gpu, a, b):
    if a.shape[:-1] != b.shape[:-1]:
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K) for multidimensional b")
    return _routine(gpu, np.linalg.solve, a, b, junk=np.nan)


def _hermitian(function):
    """It is not known what cuSOLVER makes of a diagonal that is not real."""

    def strict(a):
        if np.diagonal(a, 0, -2, -1).imag.any():
            raise np.linalg.LinAlgError
        return function(a)

    return strict


def _at(gpu, address, shape, dtype):
    """The block that holds a column-major array, and a view of that."""
    chunk, size = gpu.heap.find(address), np.dtype(dtype).itemsize
    return chunk, chunk.view(address, shape, np.dtype(dtype), (size, size * shape[0])[: len(shape)])


def _getrf(gpu, dtype, handle, m, n, a, lda, work, ipiv, info, /):
    import scipy.linalg

    assert m == n == lda and gpu.heap.find(work) and gpu.heap.find(info)
    chunks, (matrix, pivots) = zip(_at(gpu, a, (n, n), dtype), _at(gpu, ipiv, (n,), np.int32), strict=True)

    def run():
        lu, rows, _ = scipy.linalg.get_lapack_funcs("getrf", [matrix])(matrix)
        matrix[...], pivots[...] = lu, rows + 1

    with gpu:
        gpu.enqueue(gpu.current_queue(), run, list(chunks))


def _getrs(gpu, dtype, handle, trans, n, count, a, lda, ipiv, b, ldb, info, /):
    import scipy.linalg

    assert n == lda == ldb and gpu.heap.find(info)
    arrays = _at(gpu, a, (n, n), dtype), _at(gpu, ipiv, (n,), np.int32), _at(gpu, b, (n, count), dtype)
    chunks, (lu, pivots, sides) = zip(*arrays, strict=True)

    def run():
        sides[...] = scipy.linalg.lu_solve((lu, pivots - 1), sides, trans, check_finite=False)

    with gpu:
        gpu.enqueue(gpu.current_queue(), run, list(chunks))


def _cusolver(gpu):
    routines = {"getrf": _getrf, "getrs": _getrs, "getrf_bufferSize": lambda gpu, dtype, handle, m, n, a, lda, /: m}
    kinds = {"s": np.float32, "d": np.float64, "c": np.complex64, "z": np.complex128}
    return {prefix + name: partial(f, gpu, dtype) for prefix, dtype in kinds.items() for name, f in routines.items()}


def _svd(gpu, a, full_matrices=True, compute_uv=True):
    return _routine(gpu, lambda x: np.linalg.svd(x, full_matrices, compute_uv), a)


def _diagonal(gpu, a, offset=0, axis1=0, axis2=1):
    return a._view(np.diagonal(kernels.unwrap(gpu, a), offset, axis1, axis2))


def modules(gpu):
    """Members by module name. They are added to what those modules have already."""

    def of_one(function):
        return lambda a: _routine(gpu, function, a)

    return {
        "cupy": {"diagonal": partial(_diagonal, gpu)},
        "cupy.linalg": {
            **{name: of_one(getattr(np.linalg, name)) for name in ("inv", "det", "slogdet")},
            **{name: of_one(_hermitian(getattr(np.linalg, name))) for name in ("cholesky", "eigh", "eigvalsh")},
            "qr": lambda a, mode="reduced": _routine(gpu, partial(np.linalg.qr, mode=mode), a),
            "solve": partial(_solve, gpu),
            "svd": partial(_svd, gpu),
        },
        "cupyx": {"errstate": _errstate},
        "cupy_backends.cuda.libs.cusolver": _cusolver(gpu),
    }
