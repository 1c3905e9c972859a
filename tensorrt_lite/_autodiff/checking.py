"""Checking gradients against finite differences."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorrt_lite._autodiff.arguments import as_argument, private_handle
from tensorrt_lite._autodiff.tape import GradientTape
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._core.dispatch import copy_value
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.views import acts_as_scalar, as_array
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, GradientCheckError

# A larger input has this many of its elements checked one by one, and all of them along a random direction.
MAX_ELEMENTS = 32
# Relative to the element. The second is tried where the function bends too sharply for the first.
STEPS = (1e-5, 1e-7)

FlatFunction = Callable[[Sequence[Tensor]], list[Tensor]]


def check_gradients(
    f: Callable[..., Any], args: Sequence[Any], order: int = 1, *, rtol: float = 1e-5, atol: float = 1e-7
) -> None:
    """Raise `GradientCheckError` unless the derivatives of `f` at `args`, up to `order`, are right.

    Every float or complex leaf of `args` is checked, in double precision and with random upstream
    gradients, against central differences. `f` must be smooth at `args`, and repeatable.
    """
    if not isinstance(args, tuple | list):
        raise ArgumentTypeError(f"check_gradients: args is a tuple of f's arguments, got {type(args).__name__}.")
    if order < 1:
        raise ArgumentError(f"check_gradients: order must be at least 1, got {order}.")
    leaves, structure = tree.flatten(tuple(args))
    numeric = {i: as_argument(leaf) for i, leaf in enumerate(leaves) if _is_numeric(leaf)}
    varied = {i: x for i, x in numeric.items() if dtypes.is_differentiable(x.dtype)}
    if not varied:
        raise ArgumentError("check_gradients: args holds no float or complex tensor, so there is nothing to check.")
    paths = tree.leaf_paths(structure, "args")

    def flat_function(inputs: Sequence[Tensor]) -> list[Tensor]:
        arguments = list(leaves)
        for i, given in (numeric | dict(zip(varied, inputs, strict=True))).items():
            double = wrap(copy_value(given._value))
            arguments[i] = double if acts_as_scalar(numeric[i]) else as_array(double)
        results = [asarray(leaf) for leaf in tree.flatten(f(*tree.unflatten(structure, arguments)))[0]]
        return [result for result in results if dtypes.is_differentiable(result.dtype)]

    inputs = [x.astype(np.promote_types(x.dtype, np.float64)) for x in varied.values()]
    names = [paths[i] for i in varied]
    function: FlatFunction = flat_function
    random = np.random.default_rng(0)
    for level in range(1, order + 1):
        outputs = function(inputs)
        if not outputs:
            raise ArgumentError("check_gradients: f returns no float or complex tensor, so there is nothing to check.")
        weights = [_noise(random, output.shape, output.dtype) for output in outputs]
        _Check(function, inputs, weights, rtol, atol).run(names, level, random)
        # The next order is the first of this one, as a function of the inputs and of the upstream gradients.
        function = _pullback(function, len(inputs))
        names = names + [f"upstream gradient {i} of order {level}" for i in range(len(weights))]
        inputs = inputs + [asarray(w, device=out.device) for w, out in zip(weights, outputs, strict=True)]


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) or isinstance(getattr(leaf, "dtype", None), np.dtype)


def _noise(random: "np.random.Generator", shape: tuple[int, ...], dtype: dtypes.DType) -> HostArray:
    noise = random.standard_normal(shape)
    return np.asarray(noise + 1j * random.standard_normal(shape) if dtype.kind == "c" else noise)


def _pullback(function: FlatFunction, count: int) -> FlatFunction:
    def gradients(inputs: Sequence[Tensor]) -> list[Tensor]:
        sources = [private_handle(x) for x in inputs[:count]]
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(sources)
            outputs = function(sources)
        return list(tape.gradient(outputs, sources, list(inputs[count:]), "zero"))

    return gradients


class _Check:
    def __init__(
        self, function: FlatFunction, inputs: list[Tensor], weights: list[HostArray], rtol: float, atol: float
    ) -> None:
        self.function, self.inputs, self.weights, self.rtol, self.atol = function, inputs, weights, rtol, atol

    def run(self, names: Sequence[str], level: int, random: "np.random.Generator") -> None:
        gradients = _pullback(self.function, len(self.inputs))([*self.inputs, *map(asarray, self.weights)])
        worst, complaint = 1.0, None
        for position, (name, gradient) in enumerate(zip(names, gradients, strict=True)):
            claimed = gradient.numpy()
            for label, direction in _directions(claimed, random):
                analytic = float(np.vdot(claimed[direction != 0], direction[direction != 0]).real)
                excess, numeric = self._compare(analytic, position, direction)
                if excess > worst:
                    worst = excess
                    complaint = f"{name}{label}: the gradient is {analytic:.9g}, finite differences give {numeric:.9g}"
        if complaint is not None:
            raise GradientCheckError(f"A derivative of order {level} is wrong. The worst is at {complaint}.")

    def _compare(self, analytic: float, position: int, direction: HostArray) -> tuple[float, float]:
        """The error of `analytic` as a multiple of the tolerance, and the slope that it was measured against."""
        for step in STEPS:
            numeric, rounding = self._slope(position, direction, step)
            error, tolerance = abs(analytic - numeric), self.atol + self.rtol * abs(numeric) + rounding
            if error <= tolerance < math.inf:
                return 0.0, numeric
        return error / tolerance if error > tolerance > 0 else math.inf, numeric

    def _slope(self, position: int, direction: HostArray, step: float) -> tuple[float, float]:
        """The slope of the weighted outputs, and a bound on what rounding adds to it."""
        x = self.inputs[position]
        point = x.numpy()
        step *= max(float(np.abs(point[direction != 0]).min()), 0.1)
        sides = []
        for sign in (1, -1):
            moved = asarray(point + sign * step * direction, device=x.device)
            outputs = self.function([*self.inputs[:position], moved, *self.inputs[position + 1 :]])
            sides.append([output.numpy() for output in outputs])
        slope = rounding = 0.0
        for weight, above, below in zip(self.weights, *sides, strict=True):
            changed = above != below
            with np.errstate(all="ignore"):
                slope += float(np.vdot(weight[changed], (above - below)[changed]).real) / (2 * step)
                rounding += float(np.abs(weight * above)[changed].sum()) * 2**-52 / step
        return slope, rounding


def _directions(like: HostArray, random: "np.random.Generator") -> list[tuple[str, HostArray]]:
    directions = []
    for element in random.permutation(like.size)[:MAX_ELEMENTS]:
        index = np.unravel_index(element, like.shape)
        for part, unit in [("", 1)] if like.dtype.kind == "f" else [(".real", 1), (".imag", 1j)]:
            direction = np.zeros_like(like)
            direction[index] = unit
            directions.append((f"{list(map(int, index)) if index else ''}{part}", direction))
    if like.size > MAX_ELEMENTS:
        directions.append((" (along a random direction)", _noise(random, like.shape, like.dtype)))
    return directions
