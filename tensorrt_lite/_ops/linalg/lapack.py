"""What kernels share: calls of `numpy.linalg` and `cupy.linalg` that fail alike, and matrices for examples."""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import LinAlgError

NO_CONVERGENCE = "the iteration did not converge. Does the matrix hold a NaN or an infinity?"
# For the declaration of an op whose errors the caller may want to catch.
MAY_FAIL: dict[str, Any] = {"can_fail": lambda *_, **__: True, "fails_at_call": True}


def _on_failure(xp: ModuleType, action: str) -> contextlib.AbstractContextManager[Any]:
    if xp is np:
        return contextlib.nullcontext()
    import cupyx  # type: ignore[import-untyped]

    return cupyx.errstate(linalg=action)  # type: ignore[no-any-return]


@contextlib.contextmanager
def checked(xp: ModuleType, name: str, problem: str) -> Iterator[None]:
    """Raise for a failure, which CuPy would pass over in silence. That waits for the GPU."""
    try:
        with _on_failure(xp, "raise"):
            yield
    except np.linalg.LinAlgError:
        raise LinAlgError(f"{name}: {problem}") from None


def unchecked(xp: ModuleType) -> contextlib.AbstractContextManager[Any]:
    """Keep CuPy from waiting and raising, whatever the calling thread has asked of it."""
    return _on_failure(xp, "ignore")


def are_finite(xp: ModuleType, a: Array) -> Array:
    """For each matrix, with its two axes kept."""
    return xp.isfinite(a).all(axis=(-2, -1), keepdims=True)


def singular_values(xp: ModuleType, name: str, a: Array, **options: bool) -> Any:
    with checked(xp, name, NO_CONVERGENCE):
        # LAPACK may never return from an infinity.
        if not xp.isfinite(a).all():
            raise np.linalg.LinAlgError
        return xp.linalg.svd(a, **options)


def with_real_diagonal(xp: ModuleType, a: Array) -> Array:
    """LAPACK ignores the imaginary part of a Hermitian diagonal, and cuSOLVER makes no such promise."""
    return a if xp is np or a.dtype.kind != "c" else xp.where(xp.eye(a.shape[-1], dtype=bool), a.real, a)


def adjoint_array(a: Array) -> Array:
    return a.swapaxes(-2, -1).conj()


def as_diagonal(xp: ModuleType, values: Array) -> Array:
    return xp.where(xp.eye(values.shape[-1], dtype=bool), values[..., None, :], False)


def well_separated(*shape: int) -> Callable[[Callable[[Shape], Array]], Array]:
    """For examples: matrices near a positive diagonal one, whose eigenvalues and singular values lie apart."""
    return lambda draw: draw(shape) / 8 + np.eye(shape[-2], shape[-1]) * np.arange(shape[-1] + 1, 1, -1)
