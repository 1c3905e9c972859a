"""The plain functions of `cupy`. Each takes CuPy's parameters or fewer, and never one of NumPy's extras."""

from functools import partial

import numpy as np

from . import dlpack, indexing, kernels


def _array(gpu, a):
    if not isinstance(a, gpu.ndarray):
        raise TypeError(f"Unsupported type {type(a)}")
    return a


def _view(gpu, function, a, *args):
    return _array(gpu, a)._view(function(a._host, *args))


def _empty(gpu, shape, dtype=float, order="C"):
    return gpu.ndarray(shape, dtype, order=order)


def _empty_like(gpu, prototype, dtype=None, order="K", *, shape=None):
    return gpu.ndarray._like(np.empty_like(_array(gpu, prototype)._host, dtype, order, shape=shape))


def _zero(gpu, a):
    return kernels.store(gpu, a, np.asarray, [0], [], "memset")


def _full(gpu, shape, fill_value, dtype=None, order="C"):
    if dtype is None:
        dtype = fill_value.dtype if isinstance(fill_value, gpu.ndarray) else np.asarray(fill_value).dtype
    return indexing.fill(_empty(gpu, shape, dtype, order), fill_value)


def _generated(gpu, values):
    return kernels.store(gpu, gpu.ndarray._like(np.empty_like(values)), np.asarray, [values], [])


def _convert(gpu, obj, dtype=None, copy=True, order="K", *, blocking=False):
    order = order or "K"
    if hasattr(obj, "__cupy_get_ndarray__"):
        obj = obj.__cupy_get_ndarray__()
    if isinstance(obj, gpu.ndarray):
        local = obj if obj.device.id == gpu.thread.device else obj.copy(order)
        out = local.astype(obj.dtype if dtype is None else dtype, order, copy=bool(copy) and local is obj)
    elif isinstance(obj, list | tuple) and obj and all(isinstance(x, gpu.ndarray) for x in obj):
        out = _convert(gpu, _join(np.stack, gpu, obj), dtype, None, order)
    else:
        out = kernels.upload(gpu, obj, dtype, order)
        if blocking:
            gpu.synchronize(gpu.current_queue())
    if copy is False and out is not obj:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return out


def _asarray(gpu, a, dtype=None, order=None, *, copy=None, blocking=False):
    return _convert(gpu, a, dtype, copy, order, blocking=blocking)


def _ascontiguousarray(gpu, a, dtype=None):
    out = _array(gpu, a).astype(a.dtype if dtype is None else dtype, "C", copy=False)
    return out if out.ndim else out.reshape(1)


def _asnumpy(gpu, a, stream=None, order="C"):
    return a.get(stream, order) if isinstance(a, gpu.ndarray) else np.asarray(a, order=order)


def _join(function, gpu, tup, axis=0, out=None, *, dtype=None, casting="same_kind"):
    arrays = list(tup)
    if len(arrays) > 8:
        kernels.upload(gpu, np.zeros(len(arrays), np.uint64))  # CuPy sends a table of their addresses.
    return kernels.compute(gpu, lambda *xs: function(xs, axis, dtype=dtype, casting=casting), *arrays, out=out)


def _broadcast_arrays(gpu, *args):
    shape = np.broadcast_shapes(*(_array(gpu, a).shape for a in args))
    return [_view(gpu, np.broadcast_to, a, shape) for a in args]


def _take(gpu, a, indices, axis=None):
    if axis is None:
        a, axis = _array(gpu, a).ravel(), 0
    indices = _asarray(gpu, indices)
    if indices.dtype.kind == "b":
        indices = indices.astype(np.intp)
    axis = np.lib.array_utils.normalize_axis_index(axis, a.ndim)
    return _array(gpu, a)[(slice(None),) * axis + (indices,)]


def _nonzero(gpu, a):
    kernels.unwrap(gpu, a)
    return tuple(_generated(gpu, places) for places in np.nonzero(a.get()))


def _where(gpu, condition, x=None, y=None):
    if (x is None) != (y is None):
        raise ValueError("Must provide both 'x' and 'y' or neither.")
    if x is None:
        return _nonzero(gpu, condition)
    return kernels.elementwise(gpu, np.where, _array(gpu, condition), x, y)


def _search(name, gpu, a, axis=None, dtype=None, out=None, keepdims=False):
    return getattr(_array(gpu, a), name)(axis, out, dtype, keepdims)


def _sort(gpu, a, axis=-1, kind=None):
    out = a.flatten() if axis is None else a.copy()
    out.sort(axis=-1 if axis is None else axis, kind=kind)
    return out


def _searchsorted(gpu, a, v, side="left", sorter=None):
    if not isinstance(a, gpu.ndarray) or not isinstance(v, gpu.ndarray | int | float | complex):
        raise NotImplementedError("Only python scalars or ndarrays are supported")
    if a.ndim != 1:
        raise ValueError("object too deep, or of too small depth, for desired array")
    a = a if sorter is None else _take(gpu, a, _array(gpu, sorter))
    # Any other word means "left".
    search = partial(np.searchsorted, side="right" if side == "right" else "left")
    return kernels.compute(gpu, search, a, _asarray(gpu, v))


def _triangle(function, gpu, m, k=0):
    return kernels.compute(gpu, lambda x: function(x, k), _asarray(gpu, m))


def _take_along_axis(gpu, a, indices, axis):
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    if a.ndim != indices.ndim:
        raise ValueError("`indices` and `a` must have the same number of dimensions")
    key = [_generated(gpu, grid) for grid in np.indices(a.shape, sparse=True)]
    key[np.lib.array_utils.normalize_axis_index(axis, a.ndim)] = indices
    return a[tuple(key)]


def _linspace(gpu, start, stop, num=50, endpoint=True, *, dtype=None):
    if not (np.isscalar(start) and np.isscalar(stop)):
        raise NotImplementedError("The double takes no arrays as ends. CuPy does, and waits for the device.")
    return _generated(gpu, np.linspace(start, stop, num, endpoint, dtype=dtype))


def _isclose(gpu, a, b, rtol=1e-05, atol=1e-08, equal_nan=False):
    close = partial(np.isclose, rtol=rtol, atol=atol, equal_nan=equal_nan)
    return kernels.compute(gpu, close, _asarray(gpu, a), _asarray(gpu, b))


_ROUTINES = {
    "empty": _empty,
    "zeros": lambda gpu, shape, dtype=float, order="C": _zero(gpu, _empty(gpu, shape, dtype, order)),
    "ones": lambda gpu, shape, dtype=float, order="C": indexing.fill(_empty(gpu, shape, dtype, order), 1),
    "full": _full,
    "empty_like": _empty_like,
    "zeros_like": lambda gpu, a, dtype=None, order="K", *, shape=None: _zero(
        gpu, _empty_like(gpu, a, dtype, order, shape=shape)
    ),
    "ones_like": lambda gpu, a, dtype=None, order="K", *, shape=None: indexing.fill(
        _empty_like(gpu, a, dtype, order, shape=shape), 1
    ),
    "full_like": lambda gpu, a, fill_value, dtype=None, order="K", *, shape=None: indexing.fill(
        _empty_like(gpu, a, dtype, order, shape=shape), fill_value
    ),
    "arange": lambda gpu, start, stop=None, step=1, dtype=None: _generated(gpu, np.arange(start, stop, step, dtype)),
    "eye": lambda gpu, N, M=None, k=0, dtype=float, order="C": _generated(gpu, np.eye(N, M, k, dtype, order)),
    "array": _convert,
    "asarray": _asarray,
    "ascontiguousarray": _ascontiguousarray,
    "asnumpy": _asnumpy,
    "from_dlpack": dlpack.from_dlpack,
    "get_default_memory_pool": lambda gpu: gpu.default_pool,
    "copy": lambda gpu, a, order="K": _array(gpu, a).copy(order),
    "real": lambda gpu, val: _array(gpu, val).real,
    "imag": lambda gpu, val: _array(gpu, val).imag,
    "reshape": lambda gpu, a, newshape, order="C": _array(gpu, a).reshape(newshape, order=order),
    "ravel": lambda gpu, a, order="C": _array(gpu, a).ravel(order),
    "transpose": lambda gpu, a, axes=None: _view(gpu, np.transpose, a, axes),
    "swapaxes": lambda gpu, a, axis1, axis2: _view(gpu, np.swapaxes, a, axis1, axis2),
    "moveaxis": lambda gpu, a, source, destination: _view(gpu, np.moveaxis, a, source, destination),
    "squeeze": lambda gpu, a, axis=None: _view(gpu, np.squeeze, a, axis),
    "expand_dims": lambda gpu, a, axis: _view(gpu, np.expand_dims, a, axis),
    "broadcast_to": lambda gpu, array, shape: _view(gpu, np.broadcast_to, array, shape),
    "broadcast_arrays": _broadcast_arrays,
    "flip": lambda gpu, a, axis=None: _view(gpu, np.flip, a, axis) if _array(gpu, a).ndim else a[...],
    "roll": lambda gpu, a, shift, axis=None: kernels.compute(gpu, lambda x: np.roll(x, shift, axis), a),
    "concatenate": partial(_join, np.concatenate),
    "stack": partial(_join, np.stack),
    "take": _take,
    "take_along_axis": _take_along_axis,
    "diagonal": lambda gpu, a, offset=0, axis1=0, axis2=1: a.diagonal(offset, axis1, axis2),
    "tri": lambda gpu, N, M=None, k=0, dtype=float: _generated(gpu, np.tri(N, M, k, dtype)),
    "tril": partial(_triangle, np.tril),
    "triu": partial(_triangle, np.triu),
    "tile": lambda gpu, A, reps: kernels.compute(gpu, lambda x: np.tile(x, reps), A),
    "linspace": _linspace,
    "outer": lambda gpu, a, b, out=None: gpu.cupy.multiply(a.ravel()[:, None], b.ravel()[None, :], out=out),
    "isclose": _isclose,
    "sort": _sort,
    "argsort": lambda gpu, a, axis=-1, kind=None: a.argsort(axis=axis, kind=kind),
    "searchsorted": _searchsorted,
    "count_nonzero": lambda gpu, a, axis=None: kernels.compute(gpu, lambda x: np.count_nonzero(x, axis), a),
    "nonzero": _nonzero,
    "where": _where,
    "matmul": lambda gpu, a, b, /, *, out=None: kernels.matmul(gpu, a, b, out),
    # These four just call the method, as CuPy's do, so a host array quietly gives a host result.
    "sum": lambda gpu, a, axis=None, dtype=None, out=None, keepdims=False: a.sum(axis, dtype, out, keepdims),
    "prod": lambda gpu, a, axis=None, dtype=None, out=None, keepdims=False: a.prod(axis, dtype, out, keepdims),
    "max": lambda gpu, a, axis=None, out=None, keepdims=False: a.max(axis, out, keepdims),
    "min": lambda gpu, a, axis=None, out=None, keepdims=False: a.min(axis, out, keepdims),
    "any": lambda gpu, a, axis=None, out=None, keepdims=False: _array(gpu, a).any(axis, out, keepdims),
    "all": lambda gpu, a, axis=None, out=None, keepdims=False: _array(gpu, a).all(axis, out, keepdims),
    "argmax": partial(_search, "argmax"),
    "argmin": partial(_search, "argmin"),
    "cumsum": lambda gpu, a, axis=None, dtype=None, out=None: _array(gpu, a).cumsum(axis, dtype, out),
    "cumprod": lambda gpu, a, axis=None, dtype=None, out=None: _array(gpu, a).cumprod(axis, dtype, out),
}


def bind(gpu):
    return {name: partial(function, gpu) for name, function in _ROUTINES.items()}
