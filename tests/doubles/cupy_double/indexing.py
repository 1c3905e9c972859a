"""Reading and writing through an index, with CuPy's wrapping and hidden syncs."""

import numpy as np

from . import kernels


class Index:
    """An index checked against an array. `arrays` is empty when it selects a view."""

    def __init__(self, array, key):
        gpu = array._gpu
        self.arrays, self.parts = [], []
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, list | tuple | np.ndarray | bool | np.bool_):
                empty_list = isinstance(part, list | tuple) and not part
                part = kernels.upload(gpu, part, np.intp if empty_list else None)
            if isinstance(part, gpu.ndarray):
                self.arrays.append(part)
                if part.dtype.kind not in "biu":
                    raise IndexError("arrays used as indices must be of integer or boolean type")
                view = kernels.unwrap(gpu, part)
                # The host has to count a mask's hits before it can size anything.
                part = part.get() if part.dtype.kind == "b" else view
            self.parts.append(part)
        if not any(part is ... for part in self.parts):
            self.parts.append(...)  # Keeps NumPy from returning a scalar.


def _width(part):
    if part is None or part is ...:
        return 0
    return part.ndim if isinstance(part, np.ndarray) and part.dtype.kind == "b" else 1


def _wrap(parts, shape):
    """The index with its integer arrays, as they stand now, wrapped into range."""
    spare = len(shape) - sum(map(_width, parts))
    if spare < 0:
        raise IndexError("too many indices for array")
    key, axis = [], 0
    for part in parts:
        wraps = isinstance(part, np.ndarray) and part.dtype.kind != "b"
        key.append(np.asarray(part.astype(np.intp) % max(shape[axis], 1)) if wraps else part)
        axis += spare if part is ... else _width(part)
    return tuple(key)


def _fit(values, shape):
    extra = max(values.ndim - len(shape), 0)
    if all(n == 1 for n in values.shape[:extra]):
        values = values[(0,) * extra + (...,)]
    return np.broadcast_to(values, shape)


def read(array, key):
    index = Index(array, key)
    gpu, parts = array._gpu, index.parts
    if not index.arrays:
        return array._view(array._host[tuple(parts)])

    def gather(source, *_):
        return source[_wrap(parts, source.shape)]

    return kernels.compute(gpu, gather, array, *index.arrays)


def fill(array, value):
    gpu = array._gpu
    if isinstance(value, gpu.ndarray):
        kernels.warn_if_complex_is_lost(value.dtype, array.dtype)
        source = _fit(kernels.unwrap(gpu, value), array.shape)
    elif np.ndim(value):
        raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
    else:
        with np.errstate(all="ignore"):
            # CuPy writes a zero with a memset, so -0.0 loses its sign.
            source = np.array(0 if value == 0 else value, array.dtype)
    return kernels.store(gpu, array, np.asarray, [source], [value])


def write(array, key, value, combine=None):
    """`array[key] = value`, or `combine.at(array, key, value)` for a NumPy ufunc."""
    index = Index(array, key)
    gpu, parts = array._gpu, index.parts
    if not index.arrays and combine is None:
        fill(array._view(array._host[tuple(parts)]), value)
        return
    target = kernels.unwrap(gpu, array)
    if not isinstance(value, gpu.ndarray):
        value = kernels.upload(gpu, value, array.dtype)
    kernels.warn_if_complex_is_lost(value.dtype, array.dtype)
    source = _fit(kernels.unwrap(gpu, value), target[_wrap(parts, target.shape)].shape)

    def scatter():
        key, values = _wrap(parts, target.shape), kernels.cast(source, target.dtype)
        if combine is not None:
            combine.at(target, key, values)
        else:
            # NumPy keeps the last writer and a GPU any: going backwards exposes code that counts on it.
            places = np.arange(target.size).reshape(target.shape)[key]
            target.flat[places.ravel()[::-1]] = values.flatten()[::-1]

    gpu.submit(scatter, [array, value, *index.arrays])
