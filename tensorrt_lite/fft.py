"""Fourier transforms, as the array API standard has them. Real input is taken wherever complex input is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Axes, Shape, as_axes, as_axis, as_integers, describe
from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._core.context import resolve_device
from tensorrt_lite._core.dispatch import COPY, apply, as_tensor
from tensorrt_lite._core.order import like
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.sequences import is_sequence
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.creation import DeviceLike, iota
from tensorrt_lite._ops.elementwise.arithmetic import conj
from tensorrt_lite._ops.elementwise.logic import cast, where
from tensorrt_lite._ops.fourier import FFT, IRFFT, MIRRORED_NORM, RFFT
from tensorrt_lite._ops.shape.shaping import EMBED, SLICE, roll
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft", "irfftn", "rfft",
    "rfftfreq", "rfftn",
]  # fmt: skip

_Integers = Sequence[int] | None


def _operand(x: TensorLike) -> Tensor:
    x = as_tensor(x)
    return cast(x, dtypes.accumulator(dtypes.inexact(x.dtype)))


def _norm(name: str, norm: str | None) -> str:
    if norm not in (None, *MIRRORED_NORM):
        raise ArgumentError(f"{name}: norm is 'backward', 'ortho' or 'forward', got {norm!r}.")
    return norm or "backward"


def _length(name: str, n: Any) -> int:
    if np.ndim(n):
        raise ArgumentTypeError(f"{name}: expected one integer as a length, got {n!r}.")
    (length,) = as_integers(name, n)
    if length < 1:
        raise ShapeError(f"{name}: a transform needs a length of at least 1, got {length}.")
    return length


def _along(name: str, x: TensorLike, n: int | None, axis: int) -> tuple[Tensor, dict[int, int | None]]:
    """The operand, and for each axis to transform the length that was asked for."""
    x = _operand(x)
    return x, {as_axis(name, axis, x.ndim): None if n is None else _length(name, n)}


def _over(name: str, x: TensorLike, s: Any, axes: _Integers) -> tuple[Tensor, dict[int, int | None]]:
    x = _operand(x)
    wanted = None if s is None else list(s) if np.ndim(s) else [s]
    chosen = as_axes(name, range(-len(wanted), 0) if axes is None and wanted is not None else axes, x.ndim)
    if wanted is not None and len(wanted) != len(chosen):
        raise ArgumentError(f"{name}: expected a length for each axis, got s={s} and axes={axes}.")
    pairs = zip(chosen, wanted or [None] * len(chosen), strict=True)
    return x, {axis: None if n is None else _length(name, x.shape[axis] if n == -1 else n) for axis, n in pairs}


def _fitted(name: str, x: Tensor, lengths: dict[int, int | None]) -> Tensor:
    """`x` cropped, or padded with zeros, at the end of each axis."""
    chosen = {axis: n or _length(name, x.shape[axis]) for axis, n in lengths.items()}
    shape: Shape = tuple(chosen.get(axis, length) for axis, length in enumerate(x.shape))
    kept = tuple(map(min, shape, x.shape))
    window = tuple((0, length, 1) for length in kept)
    if kept != x.shape:
        x = apply(SLICE, x, window=window)
    return x if kept == shape else apply(EMBED, x, window=window, shape=shape)


def _complex(name: str, x: Tensor, lengths: dict[int, int | None], norm: str, *, inverse: bool) -> Tensor:
    if not lengths:
        return like(apply(COPY, x), x)
    return like(apply(FFT, _fitted(name, x, lengths), axes=tuple(sorted(lengths)), inverse=inverse, norm=norm), x)


def _halved_axis(name: str, x: Tensor, lengths: dict[int, int | None]) -> int:
    if not lengths:
        raise ShapeError(f"{name}: expected at least one axis to transform, got none of {describe(x)}.")
    return list(lengths)[-1]


def _from_real(name: str, x: Tensor, lengths: dict[int, int | None], norm: str) -> Tensor:
    if x.dtype.kind == "c":
        raise DTypeError(f"{name}: expected real numbers, got {x.dtype}. Take real(x), or use fft or fftn.")
    _halved_axis(name, x, lengths)
    return like(apply(RFFT, _fitted(name, x, lengths), axes=tuple(lengths), norm=norm), x)


def _to_real(name: str, x: Tensor, lengths: dict[int, int | None], norm: str) -> Tensor:
    last = _halved_axis(name, x, lengths)
    length = lengths[last] or _length(name, 2 * (x.shape[last] - 1))
    half = _fitted(name, x, lengths | {last: length // 2 + 1})
    return like(apply(IRFFT, half, axes=tuple(lengths), length=length, norm=norm), x)


def fft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Tensor:
    """The transform along `axis`, after cropping it or padding it with zeros to `n`."""
    return _complex("fft", *_along("fft", x, n, axis), _norm("fft", norm), inverse=False)


def ifft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _complex("ifft", *_along("ifft", x, n, axis), _norm("ifft", norm), inverse=True)


def fftn(x: TensorLike, /, *, s: _Integers = None, axes: _Integers = None, norm: str | None = "backward") -> Tensor:
    """The transform over `axes`, all by default, after cropping or padding them to `s`. -1 keeps a length."""
    return _complex("fftn", *_over("fftn", x, s, axes), _norm("fftn", norm), inverse=False)


def ifftn(x: TensorLike, /, *, s: _Integers = None, axes: _Integers = None, norm: str | None = "backward") -> Tensor:
    """The inverse of `fftn`."""
    return _complex("ifftn", *_over("ifftn", x, s, axes), _norm("ifftn", norm), inverse=True)


def rfft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Tensor:
    """The `n // 2 + 1` frequencies of a real signal that are not negative."""
    return _from_real("rfft", *_along("rfft", x, n, axis), _norm("rfft", norm))


def irfft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Tensor:
    """The real signal of length `n` that has this half spectrum. An odd `n` has to be given."""
    return _to_real("irfft", *_along("irfft", x, n, axis), _norm("irfft", norm))


def rfftn(x: TensorLike, /, *, s: _Integers = None, axes: _Integers = None, norm: str | None = "backward") -> Tensor:
    """`fftn` of a real signal, with the last of `axes` halved."""
    return _from_real("rfftn", *_over("rfftn", x, s, axes), _norm("rfftn", norm))


def irfftn(x: TensorLike, /, *, s: _Integers = None, axes: _Integers = None, norm: str | None = "backward") -> Tensor:
    """The inverse of `rfftn`. `s` has the lengths of the result."""
    return _to_real("irfftn", *_over("irfftn", x, s, axes), _norm("irfftn", norm))


def hfft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Tensor:
    """The real spectrum of a signal with Hermitian symmetry, of which `x` is the first half."""
    half, lengths = _along("hfft", x, n, axis)
    return _to_real("hfft", conj(half), lengths, MIRRORED_NORM[_norm("hfft", norm)])


def ihfft(x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return conj(_from_real("ihfft", *_along("ihfft", x, n, axis), MIRRORED_NORM[_norm("ihfft", norm)]))


def _frequencies(name: str, n: int, d: TensorLike, dtype: Any, device: DeviceLike) -> Tensor:
    n, dtype = _length(name, n), dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    if not dtypes.is_float(dtype):
        raise DTypeError(f"{name}: expected a real float dtype, got {dtype}.")
    if not isinstance(d, Tensor) and np.isscalar(d) and d == 0:
        raise ArgumentError(f"{name}: the spacing d cannot be 0.")
    d = as_tensor(d) if is_sequence(d) else d
    home = resolve_device(device) or current_scope().device or (d.device if isinstance(d, Tensor) else None)
    cycles = iota((n if name == "fftfreq" else n // 2 + 1,), home)
    with Override(device=cycles.device):
        if name == "fftfreq":
            cycles = where(2 * cycles < n, cycles, cycles - n)
        return cast(cycles * (1.0 / (n * d)), dtype)


def fftfreq(n: int, /, *, d: TensorLike = 1.0, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """The frequencies of `fft`'s result, for `n` samples that lie `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, /, *, d: TensorLike = 1.0, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """The frequencies of `rfft`'s result, for `n` samples that lie `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, device)


def _shifted(name: str, x: Tensor, axes: Axes, direction: int) -> Tensor:
    chosen = as_axes(name, axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen)


def fftshift(x: TensorLike, /, *, axes: Axes = None) -> Tensor:
    """Move the zero frequency to the centre of `axes`, all by default."""
    return _shifted("fftshift", as_tensor(x), axes, 1)


def ifftshift(x: TensorLike, /, *, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`, from which it differs for odd lengths."""
    return _shifted("ifftshift", as_tensor(x), axes, -1)


expose(globals())
