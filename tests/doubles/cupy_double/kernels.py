"""How an operation becomes queued work: check the operands and allocate now, compute later."""

import warnings

import numpy as np

from .dtypes import SCALARS, check_dtype, is_bfloat16


def cast(values, dtype):
    """Convert as a GPU does: floats saturate at the ends of an integer type."""
    values = np.asarray(values)
    if is_bfloat16(values.dtype) and values.dtype != dtype:
        values = values.astype(np.float32)
    if values.dtype.kind == "c" and dtype.kind not in "cb":
        values = values.real
    if values.dtype.kind != "f" or dtype.kind not in "iu":
        return values.astype(dtype, copy=False)
    info, wide = np.iinfo(dtype), values.astype(np.float64)
    low, high = wide <= info.min, wide >= info.max
    inside = np.where(low | high | np.isnan(wide), 0, wide).astype(dtype)
    return np.where(low, dtype.type(info.min), np.where(high, dtype.type(info.max), inside))


def warn_if_complex_is_lost(source, target):
    if source.kind == "c" and target.kind not in "cb":
        message = "Casting complex values to real discards the imaginary part"
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=3)


def unwrap(gpu, operand, scalars=False):
    """The NumPy view behind an operand that a kernel on the current device may use."""
    if isinstance(operand, gpu.ndarray):
        if operand._memory.device_id != gpu.thread.device:
            raise ValueError(
                f"The device where the array resides ({operand.device.id}) is different from "
                f"the current device ({gpu.thread.device})."
            )
        return operand._host
    if scalars and isinstance(operand, SCALARS):
        return operand
    raise TypeError(f"Unsupported type {type(operand)}")


def store(gpu, out, function, views, operands, kind="kernel"):
    """Queue `out[...] = function(*views)`."""
    target = unwrap(gpu, out)

    def work():
        target[...] = cast(function(*views), target.dtype)

    gpu.submit(work, [out, *(x for x in operands if isinstance(x, gpu.ndarray))], kind)
    return out


def output(gpu, shape, dtype, out):
    if out is None:
        return gpu.ndarray._like(np.empty(shape, dtype))
    if unwrap(gpu, out).shape != shape:
        raise ValueError("Out shape is mismatched")
    return out


def compute(gpu, function, *operands, out=None):
    """Queue a function of arrays. A trial run on whatever they hold now gives its shape, dtype and errors."""
    views = [unwrap(gpu, x) for x in operands]
    with np.errstate(all="ignore"):
        trial = np.asarray(function(*views))
    return store(gpu, output(gpu, trial.shape, trial.dtype, out), function, views, operands)


def elementwise(gpu, function, *operands, out=None, casting="same_kind"):
    """Like `compute`, but it takes scalars too, and its trial runs on empty arrays."""
    views = [unwrap(gpu, x, scalars=True) for x in operands]
    with np.errstate(all="ignore"):
        dtype = function(*(np.empty(0, x.dtype) if type(x) is np.ndarray else x for x in views)).dtype
    shapes = {x.shape for x in views if type(x) is np.ndarray}
    if out is not None:
        shapes.add(unwrap(gpu, out).shape)
        if not np.can_cast(dtype, out.dtype, casting):
            raise TypeError(f"Cannot cast the output from {dtype} to {out.dtype} by the rule {casting!r}")
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return store(gpu, output(gpu, shape, dtype, out), function, views, operands)


def _is_pinned(gpu, data):
    with gpu:
        return isinstance(data, np.ndarray) and data.ndim > 0 and data.flags.forc and gpu.heap.find(data.ctypes.data)


def upload(gpu, data, dtype=None, order="K"):
    # Pageable data is copied, so the caller may change it at once. Pinned data is read in place, later.
    staged = np.array(data, dtype, order=order, copy=None if _is_pinned(gpu, data) else True)
    check_dtype(staged.dtype)
    out = gpu.ndarray._like(np.empty_like(staged, staged.dtype.newbyteorder("=")))
    # A 0-d value travels as the argument of a fill kernel.
    return store(gpu, out, np.asarray, [staged], [], "upload" if staged.ndim else "kernel")


def matmul(gpu, a, b, out=None):
    x, y = unwrap(gpu, a), unwrap(gpu, b)
    # Dropping the rows and columns keeps every check and saves the cost of a trial product.
    trial = np.matmul(x[..., :0, :] if x.ndim > 1 else np.zeros_like(x), y[..., :0] if y.ndim > 1 else np.zeros_like(y))
    core = x.shape[-2:-1] + (y.shape[-1:] if y.ndim > 1 else ())
    dtype = trial.dtype
    if is_bfloat16(x.dtype) and is_bfloat16(y.dtype):
        if max(x.ndim, y.ndim) > 2:
            raise TypeError("data type 'E' not understood")
        dtype = x.dtype  # NumPy's product is the float32 accumulator.
    out = output(gpu, trial.shape[: trial.ndim - len(core)] + core, dtype, out)
    return store(gpu, out, np.matmul, [x, y], [a, b], "cublas" if trial.dtype.kind in "fc" else "kernel")
