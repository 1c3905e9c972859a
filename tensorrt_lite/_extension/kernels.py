"""Calling a user's kernel, and holding it to what its op declared."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Spec, as_shape, describe
from tensorrt_lite._runtime.backend import Array, read_only
from tensorrt_lite._runtime.ownership import is_exclusive
from tensorrt_lite.errors import ArgumentTypeError, KernelError

Kernel: TypeAlias = Callable[..., Any]


def _as_spec(thing: Any) -> Spec | None:
    if hasattr(thing, "shape") and hasattr(thing, "dtype"):
        thing = thing.shape, thing.dtype
    is_pair = isinstance(thing, tuple | list) and len(thing) == 2 and isinstance(thing[1], np.dtype | type | str)
    return Spec(as_shape("like", thing[0]), dtypes.as_dtype(thing[1])) if is_pair else None


def read_specs(name: str, answer: Any) -> tuple[tuple[Spec, ...], bool]:
    """What `like` said of the outputs, and whether it named one and not a sequence."""
    if (spec := _as_spec(answer)) is not None:
        return (spec,), True
    specs = tuple(map(_as_spec, answer)) if isinstance(answer, tuple | list) else ()
    if not specs or None in specs:
        raise ArgumentTypeError(
            f"{name}: like must return (shape, dtype), one of its arguments, or a list of those; got {answer!r}."
        )
    return specs, False  # type: ignore[return-value]


def _for_kernel(array: Array) -> Array:
    array = array if array.flags.c_contiguous else array.copy()
    return read_only(array) if type(array) is np.ndarray else array


def run(
    name: str, xp: ModuleType, call: Kernel, arrays: Sequence[Array], specs: Sequence[Spec], *, is_adjoint: bool
) -> list[Array]:
    results = call(*map(_for_kernel, arrays))
    results = list(results) if isinstance(results, tuple | list) else [results]
    if len(results) != len(specs):
        raise KernelError(f"{name}: the kernel returned {len(results)} arrays, but like names {len(specs)}.")
    outputs = []
    for spec in specs:
        holdings = [_checked(name, xp, results.pop(0), spec, is_adjoint)]
        # A kernel may return a buffer that it will write to again.
        outputs.append(holdings[0] if is_exclusive(holdings) else holdings[0].copy())
    return outputs


def _checked(name: str, xp: ModuleType, result: Any, spec: Spec, is_adjoint: bool) -> Array:
    if (
        xp is np
        and isinstance(result, np.generic | np.ndarray | int | float | complex)
        and not hasattr(result, "_mask")
    ):
        result = np.asarray(result)
    if type(result) is not xp.ndarray:
        raise KernelError(f"{name}: the kernel must return a {xp.__name__} array, got {type(result).__name__}.")
    if is_adjoint and result.dtype.kind == "c" and spec.dtype.kind != "c":
        # The adjoint of a map from real to complex numbers ends by taking the real part.
        result = result.real
    # A narrower float only rounds, where a narrower integer would wrap around.
    is_castable = np.can_cast(
        result.dtype, dtypes.accumulator(spec.dtype), "safe" if spec.dtype.kind in "iu" else "same_kind"
    )
    if result.shape != spec.shape or not is_castable:
        source = "the op's input is" if is_adjoint else "like, which by default repeats the first input, gives"
        raise KernelError(f"{name}: the kernel returned {describe(result)}, but {source} {describe(spec)}.")
    return result.astype(spec.dtype, copy=False)
