"""`numpy.fft` for tensors: NumPy's names and signatures."""

from collections.abc import Sequence
from typing import Any

from tensorrt_lite import fft as standard
from tensorrt_lite._base.shapes import Axes
from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._numpy.arguments import into
from tensorrt_lite._ops.creation import DeviceLike

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

_Integers = Sequence[int] | None


def fft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
    return into("fft", out, standard.fft(a, n=n, axis=axis, norm=norm))


def ifft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
    return into("ifft", out, standard.ifft(a, n=n, axis=axis, norm=norm))


def rfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
    return into("rfft", out, standard.rfft(a, n=n, axis=axis, norm=norm))


def irfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
    return into("irfft", out, standard.irfft(a, n=n, axis=axis, norm=norm))


def hfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
    return into("hfft", out, standard.hfft(a, n=n, axis=axis, norm=norm))


def ihfft(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
    return into("ihfft", out, standard.ihfft(a, n=n, axis=axis, norm=norm))


def fft2(
    a: TensorLike, s: _Integers = None, axes: _Integers = (-2, -1), norm: str | None = None, out: Any = None
) -> Tensor:
    return into("fft2", out, standard.fftn(a, s=s, axes=axes, norm=norm))


def ifft2(
    a: TensorLike, s: _Integers = None, axes: _Integers = (-2, -1), norm: str | None = None, out: Any = None
) -> Tensor:
    return into("ifft2", out, standard.ifftn(a, s=s, axes=axes, norm=norm))


def rfft2(
    a: TensorLike, s: _Integers = None, axes: _Integers = (-2, -1), norm: str | None = None, out: Any = None
) -> Tensor:
    return into("rfft2", out, standard.rfftn(a, s=s, axes=axes, norm=norm))


def irfft2(
    a: TensorLike, s: _Integers = None, axes: _Integers = (-2, -1), norm: str | None = None, out: Any = None
) -> Tensor:
    return into("irfft2", out, standard.irfftn(a, s=s, axes=axes, norm=norm))


def fftn(
    a: TensorLike, s: _Integers = None, axes: _Integers = None, norm: str | None = None, out: Any = None
) -> Tensor:
    return into("fftn", out, standard.fftn(a, s=s, axes=axes, norm=norm))


def ifftn(
    a: TensorLike, s: _Integers = None, axes: _Integers = None, norm: str | None = None, out: Any = None
) -> Tensor:
    return into("ifftn", out, standard.ifftn(a, s=s, axes=axes, norm=norm))


def rfftn(
    a: TensorLike, s: _Integers = None, axes: _Integers = None, norm: str | None = None, out: Any = None
) -> Tensor:
    return into("rfftn", out, standard.rfftn(a, s=s, axes=axes, norm=norm))


def irfftn(
    a: TensorLike, s: _Integers = None, axes: _Integers = None, norm: str | None = None, out: Any = None
) -> Tensor:
    return into("irfftn", out, standard.irfftn(a, s=s, axes=axes, norm=norm))


def fftfreq(n: int, d: TensorLike = 1.0, device: DeviceLike = None) -> Tensor:
    return standard.fftfreq(n, d=d, device=device)


def rfftfreq(n: int, d: TensorLike = 1.0, device: DeviceLike = None) -> Tensor:
    return standard.rfftfreq(n, d=d, device=device)


def fftshift(x: TensorLike, axes: Axes = None) -> Tensor:
    return standard.fftshift(x, axes=axes)


def ifftshift(x: TensorLike, axes: Axes = None) -> Tensor:
    return standard.ifftshift(x, axes=axes)


expose(globals())
