"""The functions that neural networks are made of. Under `function`, each fuses with its neighbours."""

import math
import numbers
from typing import Any

from tensorrt_lite._autodiff.composites import composite
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Axes, describe
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import erf, expit, expm1, logaddexp, tanh
from tensorrt_lite._ops.indexing.gather_scatter import GATHER, check_index
from tensorrt_lite._ops.nn import activations
from tensorrt_lite._ops.nn.activations import RELU
from tensorrt_lite._ops.shape.shaping import PERMUTE
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from tensorrt_lite.random import Generator, _default_generator


def float_dtype(name: str, x: Tensor) -> dtypes.DType:
    if x.dtype.kind == "c":
        raise DTypeError(f"{name}: expected real numbers, got {x.dtype}.")
    return x.dtype if dtypes.is_float(x.dtype) else dtypes.float64


def widened(name: str, x: TensorLike) -> tuple[Tensor, dtypes.DType]:
    """`x` in the dtype to compute in, and the dtype of the result."""
    dtype = float_dtype(name, x := as_tensor(x))
    return cast(x, dtypes.accumulator(dtype)), dtype


def relu(x: TensorLike) -> Tensor:
    """`max(x, 0)`, with a slope of 0 at 0."""
    return RELU(x)


@composite
def leaky_relu(x: TensorLike, negative_slope: float = 0.01) -> Tensor:
    """`x` above 0, and `negative_slope * x` below."""
    x, dtype = widened("leaky_relu", x)
    return cast(where(x > 0, x, x * negative_slope), dtype)


@composite
def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""
    x, dtype = widened("elu", x)
    # The branch that is not taken must not overflow, or the gradient would be NaN.
    return cast(where(x > 0, x, alpha * expm1(where(x > 0, 0, x))), dtype)


def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    x, dtype = widened("sigmoid", x)
    return cast(expit(x), dtype)


@composite
def silu(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`."""
    x, dtype = widened("silu", x)
    return cast(x * expit(x), dtype)


@composite
def softplus(x: TensorLike) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    x, dtype = widened("softplus", x)
    return cast(logaddexp(x, 0), dtype)


@composite
def gelu(x: TensorLike, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function at `x`, or with `approximate` its tanh form."""
    (x, dtype), approximate = widened("gelu", x), as_flag("gelu", "approximate", approximate)
    curve = tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))) if approximate else erf(x * math.sqrt(0.5))
    return cast(x * (0.5 + 0.5 * curve), dtype)


@composite
def softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    """`exp(x)` divided by its sum along `axis`, without overflow. `-inf` masks a class."""
    x, dtype = widened("softmax", x)
    return cast(activations.softmax(x, axis), dtype)


@composite
def log_softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    """`log(softmax(x, axis))`, without underflow."""
    x, dtype = widened("log_softmax", x)
    return cast(activations.log_softmax(x, axis), dtype)


@composite
def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight of shape (outputs, inputs)."""
    x, weight, bias = as_tensor(x), as_tensor(weight), None if bias is None else as_tensor(bias)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear: expected x of shape (..., inputs) and a weight of shape (outputs, inputs), got {x.shape} and "
            f"{weight.shape}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ShapeError(f"linear: expected a bias of shape {weight.shape[:1]}, got {bias.shape}.")
    product: Tensor = x @ apply(PERMUTE, weight, order=(1, 0))
    return product if bias is None else product + bias


def embedding(indices: TensorLike, weight: TensorLike) -> Tensor:
    """The rows of `weight` at `indices`. One that is negative or too large is an error."""
    indices, weight = as_tensor(indices), as_tensor(weight)
    if indices.dtype.kind not in "iu":
        raise DTypeError(f"embedding: expected integer indices, got {describe(indices)}.")
    if weight.ndim != 2:
        raise ShapeError(f"embedding: expected a weight of shape (rows, dim), got {weight.shape}.")
    rows = check_index(indices, lowest=0, length=weight.shape[0], device=home_of(indices, weight))
    return apply(GATHER, weight, rows, axis=0)


def dropout(x: TensorLike, p: float, *, rng: Generator | None = None) -> Tensor:
    """Zero each element with probability `p`, and divide the others by `1 - p`."""
    p, generator = as_fraction("dropout", "p", p), generator_of("dropout", rng)
    if p == 0:
        return asarray(x, copy=True)
    x, dtype = widened("dropout", x)
    is_kept = generator.random(x.shape, dtypes.float32, device=current_scope().device or x.device) >= p
    return cast(keep_where(is_kept, x * (1 / (1 - p) if p < 1 else 0.0)), dtype)


def home_of(indices: Tensor, table: Tensor) -> Device | None:
    """Where to check indices: host data goes straight to what it indexes."""
    return None if indices.device is not None else current_scope().device or table.device


def generator_of(name: str, rng: Generator | None) -> Generator:
    if not isinstance(rng, Generator | None):
        raise ArgumentTypeError(f"{name}: rng must come from random.default_rng, got {type(rng).__name__}.")
    return rng or _default_generator()


def as_number(name: str, label: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite Python float, which is weakly typed. One that is a traced function's argument stays an input."""
    if not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name}: expected a number as {label}, got {type(value).__name__}.")
    number: float = value if isinstance(value, WeakFloat) else float(value)  # type: ignore[assignment]
    if not (low <= number <= high and abs(number) < math.inf):
        raise ArgumentError(f"{name}: {label} must be a finite number from {low} to {high}, got {value}.")
    return number


def as_flag(name: str, label: str, value: bool) -> bool:
    # PyTorch's "none" would be true.
    if isinstance(value, str):
        raise ArgumentTypeError(f"{name}: expected True or False as {label}, got {value!r}.")
    return bool(value)


def as_fraction(name: str, label: str, value: float) -> float:
    return as_number(name, label, value, 0, 1)
