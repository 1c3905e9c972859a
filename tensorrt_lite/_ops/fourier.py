"""Fourier transforms over any axes: of complex data, of real data, and back to real data.

They take single or double precision, and neither pad nor crop. In the real ones the last of `axes` is halved.
"""

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import Shaped, Spec, describe, replace_axis
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import ALONG_AXES, LINEAR, Like, Op, example
from tensorrt_lite._core.schema import AXES, COUNT, FLAG, one_of
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops import fourier_kernels
from tensorrt_lite._ops.creation import iota
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite.errors import DTypeError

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
    return np.result_type(x.dtype, dtypes.complex64)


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


FFT: Op = Op(
    "fft",
    params=_SCHEMA | {"inverse": FLAG},
    infer=lambda x, axes, inverse, norm: Spec(x.shape, _spectrum_dtype("fft", x, "fdFD")),
    kernel=fourier_kernels.fft,
    vjp=[lambda g, axes, inverse, norm: apply(FFT, g, axes=axes, inverse=not inverse, norm=MIRRORED_NORM[norm])],
    jvp=LINEAR,
    batch=ALONG_AXES,
    examples=[
        example((2, 5), axes=(1,), inverse=False, norm="backward"),
        example((3, 2, 2), axes=(2, 0), inverse=True, norm="ortho"),
        example((0, 3), axes=(1,), inverse=True, norm="backward"),
    ],
)
RFFT: Op = Op(
    "rfft",
    params=_SCHEMA,
    infer=lambda x, axes, norm: Spec(
        replace_axis(x.shape, axes[-1], x.shape[axes[-1]] // 2 + 1), _spectrum_dtype("rfft", x, "fd")
    ),
    kernel=fourier_kernels.rfft,
    vjp=[_rfft_gradient],
    jvp=LINEAR,
    batch=ALONG_AXES,
    examples=[example((3, 4), axes=(0, 1), norm="backward"), example((5, 2), axes=(0,), norm="forward")],
)
IRFFT: Op = Op(
    "irfft",
    params=_SCHEMA | {"length": _LENGTH},
    infer=lambda x, axes, length, norm: Spec(
        replace_axis(x.shape, axes[-1], length), dtypes.real_part(_spectrum_dtype("irfft", x, "fdFD"))
    ),
    kernel=fourier_kernels.irfft,
    vjp=[_irfft_gradient],
    jvp=LINEAR,
    batch=ALONG_AXES,
    examples=[
        example((3, 3), axes=(0, 1), length=4, norm="backward"),
        example((3, 2), axes=(0,), length=5, norm="ortho"),
    ],
)
