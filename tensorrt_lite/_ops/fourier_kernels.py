"""The kernels of the Fourier transforms: SciPy's on the CPU, and cuFFT through plans of our own on a GPU."""

import importlib
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, replace_axis
from tensorrt_lite._runtime.backend import Array

_PLANS_KEPT = 16
_MOST_AXES_OF_A_PLAN = 3
_VALUE_TYPES = {"fftn": "C2C", "ifftn": "C2C", "rfftn": "R2C", "irfftn": "C2R"}


def _plan(xp: ModuleType, x: Array, lengths: Shape, axes: tuple[int, ...], value_type: str) -> Any:
    """A plan that only this GPU's stream uses.

    CuPy's cache is per thread and blind to streams. An op runs on its caller's thread, where it would share
    a plan, and so a work area, with the caller's own transforms on another stream.
    """
    plans, key = xp.backend.plans, (x.shape, x.dtype, lengths, value_type)
    plan = plans.pop(key, None)
    if plan is None:
        # `get_fft_plan` adds nothing to that cache, but would take from it.
        xp.fft.config.get_plan_cache().clear()
        plan = importlib.import_module("cupyx.scipy.fft").get_fft_plan(x, lengths, axes, value_type)
    plans[key] = plan
    if len(plans) > _PLANS_KEPT:
        del plans[next(iter(plans))]
    return plan


def _cufft(xp: ModuleType, name: str, x: Array, axes: tuple[int, ...], norm: str, length: int | None = None) -> Array:
    """One call of cuFFT, with `axes` moved to the end."""
    last = tuple(range(x.ndim - len(axes), x.ndim))
    x = xp.ascontiguousarray(xp.moveaxis(x, axes, last))
    if x.dtype.kind != "c" and x.data.ptr % (2 * x.itemsize):
        # Real data has to be aligned as complex data is, which a slice need not be.
        x = x.copy()
    lengths = (*x.shape[last[0] : -1], length or x.shape[-1])
    with _plan(xp, x, lengths, last, _VALUE_TYPES[name]):
        return xp.moveaxis(getattr(xp.fft, name)(x, lengths, last, norm), last, axes)


def _split(x: Array, axes: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes that are left over, and the last few, which one plan takes."""
    # CuPy has no real plan of several axes for an array that counts as being in Fortran's order.
    count = _MOST_AXES_OF_A_PLAN if sum(length > 1 for length in x.shape) > 1 else 1
    return axes[:-count], axes[-count:]


def _complex_dtype(x: Array) -> dtypes.DType:
    return np.result_type(x.dtype, dtypes.complex64)


def _on_cpu(name: str, x: Array, **options: Any) -> Array:
    # Unlike NumPy's, these take all axes in one call.
    import scipy.fft

    return getattr(scipy.fft, name)(x, **options)


def fft(xp: ModuleType, x: Array, *, axes: tuple[int, ...], inverse: bool, norm: str) -> Array:
    name = "ifftn" if inverse else "fftn"
    if xp is np and x.size:
        return _on_cpu(name, x, axes=axes, norm=norm)
    x = x.astype(_complex_dtype(x), copy=False)
    while axes and x.size:
        axes, some = _split(x, axes)
        x = _cufft(xp, name, x, some, norm)
    return x


def rfft(xp: ModuleType, x: Array, *, axes: tuple[int, ...], norm: str) -> Array:
    if not x.size:
        return xp.empty(replace_axis(x.shape, axes[-1], x.shape[axes[-1]] // 2 + 1), _complex_dtype(x))
    if xp is np:
        return _on_cpu("rfftn", x, axes=axes, norm=norm)
    others, some = _split(x, axes)
    return fft(xp, _cufft(xp, "rfftn", x, some, norm), axes=others, inverse=False, norm=norm)


def _hermitian(xp: ModuleType, x: Array, axes: tuple[int, ...], length: int) -> Array:
    """A copy without the parts that no real signal has. NumPy ignores them, while cuFFT's result is undefined."""
    x, others = x.copy(), axes[:-1]
    for frequency in (0,) if length % 2 else (0, length // 2):
        plane = x[(*[slice(None)] * axes[-1], slice(frequency, frequency + 1))]
        mirrored = xp.roll(xp.flip(plane, others), (1,) * len(others), others) if others else plane
        plane[...] = (plane + mirrored.conj()) / 2
    return x


def irfft(xp: ModuleType, x: Array, *, axes: tuple[int, ...], length: int, norm: str) -> Array:
    if not x.size:
        return xp.empty(replace_axis(x.shape, axes[-1], length), dtypes.real_part(x.dtype))
    if xp is np:
        return _on_cpu("irfftn", x, s=[*[x.shape[axis] for axis in axes[:-1]], length], axes=axes, norm=norm)
    others, some = _split(x, axes)
    x = fft(xp, x, axes=others, inverse=True, norm=norm)
    return _cufft(xp, "irfftn", _hermitian(xp, x, some, length), some, norm, length)
