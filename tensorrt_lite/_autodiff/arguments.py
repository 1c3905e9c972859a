"""Checking what the transforms are given, and keeping a function's writes to it inside."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorrt_lite._base import tree
from tensorrt_lite._base.arguments import choices
from tensorrt_lite._base.shapes import Shaped, describe
from tensorrt_lite._core import order
from tensorrt_lite._core.dispatch import copy_value
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.creation import asarray, full
from tensorrt_lite._ops.handles.buffers import uncover
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import acts_as_scalar, as_array
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError

_PLAIN = {Tensor, Variable}
_UNCONNECTED = ("raise", "zero", "none")


def check_unconnected(choice: str) -> None:
    if choice not in _UNCONNECTED:
        raise ArgumentError(f"unconnected_gradients cannot be {choice!r}. {choices(choice, _UNCONNECTED)}")


def tensors_in(name: str, pytree: Any) -> tuple[list[Tensor], tree.Structure]:
    leaves, structure = tree.flatten(pytree)
    if _PLAIN.issuperset(map(type, leaves)):
        return leaves, structure
    leaves, structure = tree.flatten(tree.opened(pytree))
    for position, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            raise ArgumentTypeError(
                f"{tree.leaf_paths(structure, name)[position]}: expected a tensor or a variable, got "
                f"{type(leaf).__name__}. Make it one with asarray before computing with it."
            )
    return leaves, structure


def as_gradient(name: str, given: Any, like: Any, noun: str = "gradient") -> Tensor:
    """Check a gradient or a tangent that the user supplies for `like`."""
    if given is None:
        raise ArgumentError(f"{name}: expected a {noun} for {describe(like)}, got None.")
    gradient = wrap(given._value) if isinstance(given, Tensor) else asarray(given, device=getattr(like, "device", None))
    if gradient.shape != like.shape:
        raise ShapeError(f"{name}: expected a {noun} of shape {like.shape}, got {gradient.shape}.")
    if gradient.dtype.kind == "c" and like.dtype.kind != "c":
        raise DTypeError(f"{name}: expected a real {noun} for {describe(like)}, got {gradient.dtype}.")
    return gradient


def check_callable(name: str, f: Any) -> None:
    if not callable(f):
        raise ArgumentTypeError(f"{name}: expected a function, got {type(f).__name__}.")


def distinct(value: Value) -> Value:
    """`copy_value`, which is no op at all where nobody could see one."""
    if not value.marks and type(value.data) is np.ndarray and value.device is not None and peek_scope().shortcut_below:
        return Value(value.data, value.device)
    return copy_value(value)


def ones_for(value: Value) -> Tensor:
    """The gradient of the sum of a target by the target."""
    data = value.data
    if type(data) is np.ndarray and not data.shape and value.device is not None and peek_scope().shortcut_below:
        return wrap(Value(np.array(1, data.dtype), value.device))
    return full(data.shape, 1, dtype=data.dtype, device=value.device)


def or_zeros(given: Iterable[Tensor | None], likes: Iterable[Shaped]) -> list[Tensor]:
    return [full(like.shape, 0, dtype=like.dtype) if x is None else x for x, like in zip(given, likes, strict=True)]


def private_handle(leaf: Any) -> Any:
    """A tensor's double, which can be written to and watched without touching the original."""
    if type(leaf) is not Tensor and not is_tensor(leaf):
        return leaf
    double = wrap(value := distinct(leaf._value))
    if leaf._home is None and peek_scope().host:
        uncover(leaf)
    if leaf._array is value.data and leaf._origin is None and value.data.shape:
        # It shows the same array, so that its first op need not find out whether it may.
        double._array, double._home, double._strides = value.data, value.device, leaf._strides
        return double
    if leaf._strides is not None:
        order.like(double, leaf)
    return double if value.data.shape or acts_as_scalar(leaf) else as_array(double)


def as_argument(leaf: Any) -> Tensor:
    """A private tensor for an argument. A number becomes a scalar, so that `+=` leaves its other names alone."""
    if isinstance(leaf, Tensor):
        return private_handle(leaf)  # type: ignore[no-any-return]
    tensor = asarray(leaf)
    return wrap(tensor._value) if isinstance(leaf, float | complex | np.generic) else tensor


def keep_writes_inside(argument: Any) -> Any:
    leaves, structure = tree.flatten(argument)
    if not any(is_tensor(leaf) for leaf in leaves):
        return argument
    return tree.unflatten(structure, map(private_handle, leaves))
