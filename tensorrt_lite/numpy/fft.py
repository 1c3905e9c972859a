"""`numpy.fft` for tensors: NumPy's names and signatures."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorrt_lite import fft as standard
from tensorrt_lite._base.shapes import Axes
from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._numpy.arguments import into, named
from tensorrt_lite._ops.creation import DeviceLike

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_Integers = Sequence[int] | None


def _along_an_axis(transform: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def along(a: TensorLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Tensor:
        return into(transform.__name__, out, transform(a, n=n, axis=axis, norm=norm))

    return named(transform.__name__, along)


def _over_axes(name: str, transform: Callable[..., Tensor], default: _Integers) -> Callable[..., Tensor]:
    def over(
        a: TensorLike, s: _Integers = None, axes: _Integers = default, norm: str | None = None, out: Any = None
    ) -> Tensor:
        return into(name, out, transform(a, s=s, axes=axes, norm=norm))

    return named(name, over)


fft, ifft, rfft, irfft = map(_along_an_axis, (standard.fft, standard.ifft, standard.rfft, standard.irfft))
hfft, ihfft = map(_along_an_axis, (standard.hfft, standard.ihfft))
_OVER_AXES = standard.fftn, standard.ifftn, standard.rfftn, standard.irfftn
fftn, ifftn, rfftn, irfftn = (_over_axes(f.__name__, f, None) for f in _OVER_AXES)
fft2, ifft2, rfft2, irfft2 = (_over_axes(f.__name__.replace("n", "2"), f, (-2, -1)) for f in _OVER_AXES)


def fftfreq(n: int, d: TensorLike = 1.0, device: DeviceLike = None) -> Tensor:
    return standard.fftfreq(n, d=d, device=device)


def rfftfreq(n: int, d: TensorLike = 1.0, device: DeviceLike = None) -> Tensor:
    return standard.rfftfreq(n, d=d, device=device)


def fftshift(x: TensorLike, axes: Axes = None) -> Tensor:
    return standard.fftshift(x, axes=axes)


def ifftshift(x: TensorLike, axes: Axes = None) -> Tensor:
    return standard.ifftshift(x, axes=axes)


expose(globals())
