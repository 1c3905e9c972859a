"""The family of ops that call `numpy.linalg` or `cupy.linalg` and fail alike, and what their kernels share."""

import contextlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, Shaped, Spec
from tensorrt_lite._core.dispatch import apply_values
from tensorrt_lite._core.op import BROADCASTS, Op, Rule, always, like_first
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ops.linalg.helpers import require_matrices, unpack
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import DTypeError, LinAlgError

NO_CONVERGENCE = "the iteration did not converge. Does the matrix hold a NaN or an infinity?"


def _on_failure(xp: ModuleType, action: str) -> contextlib.AbstractContextManager[Any]:
    if xp is np:
        return contextlib.nullcontext()
    import cupyx  # type: ignore[import-untyped]

    return cupyx.errstate(linalg=action)  # type: ignore[no-any-return]


class LapackOp(Op):
    """An op on stacks of matrices, which broadcast. The first has a dtype that LAPACK takes.

    `failure` words the error of a kernel that can fail, which CuPy would pass over in silence. That waits for the GPU.
    """

    def __init__(
        self, name: str, kernel: Rule, infer: Rule = like_first, *, square: bool = False, failure: str = "", **rest: Any
    ) -> None:
        def checked(a: Shaped, *others: Shaped, **params: Any) -> Any:
            if a.dtype.kind not in "fc" or dtypes.is_half(a.dtype):
                raise DTypeError(f"Linear algebra is not defined for {a.dtype}. Convert with astype first.")
            require_matrices(a, square=square)
            return infer(a, *others, **params)

        def raising(xp: ModuleType, *arrays: Array, **params: Any) -> Any:
            try:
                with _on_failure(xp, "raise"):
                    return kernel(xp, *arrays, **params)
            except np.linalg.LinAlgError:
                raise LinAlgError(f"{name}: {failure}") from None

        usual: dict[str, Any] = {"can_fail": always, "fails_at_call": True} if failure else {}
        usual |= {"kernel": raising if failure else kernel, "batch": BROADCASTS}
        super().__init__(name, infer=checked, **usual | rest)

    def __call__(self, *operands: Tensor, **params: Any) -> Tensor:
        return wrap(apply_values(self, operands, [x._value for x in operands], params)[0])

    def results(self, *operands: Tensor, **params: Any) -> list[Tensor]:
        """The call of an op with `many_outputs`."""
        return list(map(wrap, apply_values(self, operands, [x._value for x in operands], params)))


class PackedOp(LapackOp):
    """Its kernel gives matrices of `shapes(a, **params)`. They are one result, with a row for each member of the stack.

    A rule that reads the result of an op with one result gets that very tensor. With several, each further order
    would factorise again, and no rule would see the whole gradient of a factor. Of `infer`'s result the dtype counts.
    """

    def __init__(self, name: str, shapes: Rule, kernel: Rule, infer: Rule = like_first, **rest: Any) -> None:
        def packed_spec(a: Shaped, *others: Shaped, **params: Any) -> Spec:
            length = sum(map(math.prod, shapes(a, **params)))
            return Spec((*a.shape[:-2], length), infer(a, *others, **params).dtype)

        def packing(xp: ModuleType, *arrays: Array, **params: Any) -> Array:
            rows = [x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]) for x in kernel(xp, *arrays, **params)]
            return xp.concatenate(rows, axis=-1)

        self._shapes = shapes
        super().__init__(name, packing, packed_spec, **rest)

    def results(self, *operands: Tensor, **params: Any) -> list[Tensor]:
        return unpack(self(*operands, **params), self._shapes(operands[0], **params))


def unchecked(xp: ModuleType) -> contextlib.AbstractContextManager[Any]:
    """Keep CuPy from waiting and raising, whatever the calling thread has asked of it."""
    return _on_failure(xp, "ignore")


def are_finite(xp: ModuleType, a: Array) -> Array:
    """For each matrix, with its two axes kept."""
    return xp.isfinite(a).all(axis=(-2, -1), keepdims=True)


def singular_values(xp: ModuleType, a: Array, **options: bool) -> Any:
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
