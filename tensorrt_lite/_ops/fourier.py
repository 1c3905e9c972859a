"""Fourier transforms over any axes: of complex data, of real data, and back to real data.

They take single or double precision, and neither pad nor crop. In the real ones the last of `axes` is halved.
Their kernels are SciPy's on the CPU, and cuFFT through plans of our own on a GPU.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import Shape, Shaped, Spec, describe, replace_axis
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import ALONG_AXES, LINEAR, Like, Op, example
from tensorrt_lite._core.schema import AXES, COUNT, FLAG, one_of
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import DTypeError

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


def _complex_dtype(x: Shaped) -> DType:
    return np.result_type(x.dtype, dtypes.complex64)


def _on_cpu(name: str, x: Array, **options: Any) -> Array:
    # Unlike NumPy's, these take all axes in one call.
    import scipy.fft

    return getattr(scipy.fft, name)(x, **options)


def _fft(xp: ModuleType, x: Array, *, axes: tuple[int, ...], inverse: bool, norm: str) -> Array:
    name = "ifftn" if inverse else "fftn"
    if xp is np and x.size:
        return _on_cpu(name, x, axes=axes, norm=norm)
    x = x.astype(_complex_dtype(x), copy=False)
    while axes and x.size:
        axes, some = _split(x, axes)
        x = _cufft(xp, name, x, some, norm)
    return x


def _rfft(xp: ModuleType, x: Array, *, axes: tuple[int, ...], norm: str) -> Array:
    if not x.size:
        return xp.empty(replace_axis(x.shape, axes[-1], x.shape[axes[-1]] // 2 + 1), _complex_dtype(x))
    if xp is np:
        return _on_cpu("rfftn", x, axes=axes, norm=norm)
    others, some = _split(x, axes)
    return _fft(xp, _cufft(xp, "rfftn", x, some, norm), axes=others, inverse=False, norm=norm)


def _hermitian(xp: ModuleType, x: Array, axes: tuple[int, ...], length: int) -> Array:
    """A copy without the parts that no real signal has. NumPy ignores them, while cuFFT's result is undefined."""
    x, others = x.copy(), axes[:-1]
    for frequency in (0,) if length % 2 else (0, length // 2):
        plane = x[(*[slice(None)] * axes[-1], slice(frequency, frequency + 1))]
        mirrored = xp.roll(xp.flip(plane, others), (1,) * len(others), others) if others else plane
        plane[...] = (plane + mirrored.conj()) / 2
    return x


def _irfft(xp: ModuleType, x: Array, *, axes: tuple[int, ...], length: int, norm: str) -> Array:
    if not x.size:
        return xp.empty(replace_axis(x.shape, axes[-1], length), dtypes.real_part(x.dtype))
    if xp is np:
        return _on_cpu("irfftn", x, s=[*[x.shape[axis] for axis in axes[:-1]], length], axes=axes, norm=norm)
    others, some = _split(x, axes)
    x = _fft(xp, x, axes=others, inverse=True, norm=norm)
    return _cufft(xp, "irfftn", _hermitian(xp, x, some, length), some, norm, length)


# Under these, the opposite direction has the same scale.
MIRRORED_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_SCHEMA = {
    "axes": AXES.where("one or more axes, none empty", lambda axes, x, _: axes and all(x.shape[a] for a in axes)),
    "norm": one_of(*MIRRORED_NORM),
}
_LENGTH = COUNT.where(
    "a length of which its input is the spectrum",
    lambda length, x, params: length and x.shape[params["axes"][-1]] == length // 2 + 1,
)


def _spectrum_dtype(name: str, x: Shaped, accepted: str) -> DType:
    if x.dtype.char not in accepted:
        raise DTypeError(f"{name}: expected one of {[np.dtype(char).name for char in accepted]}, got {describe(x)}.")
    return _complex_dtype(x)


def _multiplicity(spectrum: Tensor, axis: int, length: int) -> Tensor:
    """How many frequencies each of a half spectrum stands for: two, unless it is its own mirror image."""
    frequency = iota((spectrum.shape[axis], *[1] * (spectrum.ndim - axis - 1)), spectrum.device)
    return 1 + cast((frequency != 0) & (2 * frequency != length), dtypes.real_part(spectrum.dtype))


def _rfft_gradient(g: Tensor, like: Like, axes: tuple[int, ...], norm: str) -> Tensor:
    length = like.shape[axes[-1]]
    return apply(IRFFT, g / _multiplicity(g, axes[-1], length), axes=axes, length=length, norm=MIRRORED_NORM[norm])


def _irfft_gradient(g: Tensor, axes: tuple[int, ...], length: int, norm: str) -> Tensor:
    spectrum = apply(RFFT, g, axes=axes, norm=MIRRORED_NORM[norm])
    return spectrum * _multiplicity(spectrum, axes[-1], length)


_transform = functools.partial(Op, jvp=LINEAR, batch=ALONG_AXES)
FFT: Op = _transform(
    "fft",
    params=_SCHEMA | {"inverse": FLAG},
    infer=lambda x, axes, inverse, norm: Spec(x.shape, _spectrum_dtype("fft", x, "fdFD")),
    kernel=_fft,
    vjp=[lambda g, axes, inverse, norm: apply(FFT, g, axes=axes, inverse=not inverse, norm=MIRRORED_NORM[norm])],
    examples=[
        example((2, 5), axes=(1,), inverse=False, norm="backward"),
        example((3, 2, 2), axes=(2, 0), inverse=True, norm="ortho"),
        example((0, 3), axes=(1,), inverse=True, norm="backward"),
    ],
)
RFFT: Op = _transform(
    "rfft",
    params=_SCHEMA,
    infer=lambda x, axes, norm: Spec(
        replace_axis(x.shape, axes[-1], x.shape[axes[-1]] // 2 + 1), _spectrum_dtype("rfft", x, "fd")
    ),
    kernel=_rfft,
    vjp=[_rfft_gradient],
    examples=[example((3, 4), axes=(0, 1), norm="backward"), example((5, 2), axes=(0,), norm="forward")],
)
IRFFT: Op = _transform(
    "irfft",
    params=_SCHEMA | {"length": _LENGTH},
    infer=lambda x, axes, length, norm: Spec(
        replace_axis(x.shape, axes[-1], length), dtypes.real_part(_spectrum_dtype("irfft", x, "fdFD"))
    ),
    kernel=_irfft,
    vjp=[_irfft_gradient],
    examples=[
        example((3, 3), axes=(0, 1), length=4, norm="backward"),
        example((3, 2), axes=(0,), length=5, norm="ortho"),
    ],
)
