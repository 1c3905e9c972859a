"""Checking derivatives against finite differences."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from tensorrt_lite._autodiff.arguments import as_argument, check_callable
from tensorrt_lite._autodiff.transforms import jvp, vjp
from tensorrt_lite._autodiff.transposing import may_go_by_rows
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.arguments import choices
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import copy_value
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.scope import Override, peek_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import acts_as_scalar, as_array
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite._tracing.function import Function
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, GradientCheckError, GradientCutError, TracingError

# A larger input has this many of its elements checked one by one, and all of them along a random direction.
MAX_ELEMENTS = 32
# Relative to the element. The second is tried where the function bends too sharply for the first.
STEPS = (1e-5, 1e-7)

MODES = ("reverse", "forward")

FlatFunction = Callable[..., list[Tensor]]


def check_gradients(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 1,
    *,
    modes: Sequence[str] | None = None,
    traced: bool | None = None,
    rtol: float = 1e-5,
    atol: float = 1e-7,
) -> None:
    """Raise `GradientCheckError` unless the derivatives of `f` at `args`, up to `order`, are right.

    Every float or complex leaf of `args` is checked, in double precision and with random weights on the results,
    against central differences. `f` must be smooth at `args`, and repeatable. By default the check covers both
    `modes`, "reverse" and "forward", eager and `traced`, less those that raise because `f` computes outside tensors.
    """
    check_callable("check_gradients", f)
    chosen = list(MODES if modes is None else [modes] if isinstance(modes, str) else modes)
    for mode in chosen or [""]:
        if mode not in MODES:
            raise ArgumentError(f"check_gradients: there is no mode {mode!r}. {choices(mode, MODES)}")
    if not isinstance(args, tuple | list):
        raise ArgumentTypeError(f"check_gradients: args is a tuple of f's arguments, got {type(args).__name__}.")
    if order < 1:
        raise ArgumentError(f"check_gradients: order must be at least 1, got {order}.")
    leaves, structure = tree.flatten(tuple(args))
    if any(isinstance(leaf, tree.Model) for leaf in leaves):
        f, args = _by_parameters(f, tuple(args))
        leaves, structure = tree.flatten(args)
    numeric = {i: as_argument(leaf) for i, leaf in enumerate(leaves) if _is_numeric(leaf)}
    varied = {i: x for i, x in numeric.items() if dtypes.is_differentiable(x.dtype)}
    if not varied:
        raise ArgumentError("check_gradients: args holds no float or complex tensor, so there is nothing to check.")
    paths = tree.leaf_paths(structure, "args")

    def flat_function(*inputs: Tensor) -> list[Tensor]:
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
        outputs = function(*inputs)
        if not outputs:
            raise ArgumentError("check_gradients: f returns no float or complex tensor, so there is nothing to check.")
        check = _FirstOrder(function, inputs, names, outputs, level, rtol, atol)
        if modes is None and "forward" in chosen and not check.has_forward_mode():
            chosen.remove("forward")
        check.against_differences(chosen, random)
        try:
            if traced is not False:
                check.traced_against_eager(chosen)
        except (TracingError, GradientCutError):
            if traced:
                raise
            traced = False
        # The next order is the first of this one, as a function of the inputs and of the weights.
        function, inputs = check.derivatives(chosen), inputs + check.weights
        names = names + [f"upstream gradient {i} of order {level}" for i in range(len(outputs))]


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) or isinstance(getattr(leaf, "dtype", None), np.dtype)


def _noise(random: "np.random.Generator", shape: tuple[int, ...], dtype: dtypes.DType) -> HostArray:
    noise = random.standard_normal(shape)
    return np.asarray(noise + 1j * random.standard_normal(shape) if dtype.kind == "c" else noise)


def _excess(claimed: Any, right: Any, tolerance: Any) -> Any:
    """The error as a multiple of the tolerance. It is infinite where either number is not finite."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.abs(claimed - right) / tolerance, nan=math.inf, posinf=math.inf)


@dataclass
class _FirstOrder:
    """The first derivatives of one function."""

    function: FlatFunction
    inputs: list[Tensor]
    names: Sequence[str]
    outputs: Sequence[Tensor]
    level: int
    rtol: float
    atol: float

    def __post_init__(self) -> None:
        random = np.random.default_rng(self.level)
        self.weights, self.tangents = (
            [asarray(_noise(random, x.shape, x.dtype), device=x.device) for x in group]
            for group in (self.outputs, self.inputs)
        )
        self.host_weights = [weight.numpy() for weight in self.weights]

    def derivatives(self, modes: Sequence[str]) -> FlatFunction:
        """From the inputs and the weights, to the inputs' gradients and then the results' tangents."""
        function, tangents = self.function, self.tangents
        reverse, forward = (mode in modes for mode in MODES)

        def both(*given: Tensor) -> list[Tensor]:
            inputs, weights = given[: len(tangents)], list(given[len(tangents) :])
            gradients = vjp(function, *inputs)[1](weights) if reverse else ()
            return [*gradients, *(jvp(function, inputs, tangents)[1] if forward else ())]

        return both

    def has_forward_mode(self) -> bool:
        # Tangents that are put together from the gradient's rows would take long, and check nothing new.
        token = may_go_by_rows.set(False)
        try:
            jvp(self.function, self.inputs, self.tangents)
        except GradientCutError:
            return False
        finally:
            may_go_by_rows.reset(token)
        return True

    def _fail(self, complaints: Sequence[tuple[float, str]], what: str) -> None:
        excess, complaint = max(complaints, key=lambda pair: pair[0], default=(0, ""))
        if excess > 1:
            raise GradientCheckError(f"A {what} of order {self.level} is wrong. The worst is at {complaint}.")

    def traced_against_eager(self, modes: Sequence[str]) -> None:
        derivatives, given = self.derivatives(modes), [*self.inputs, *self.weights]
        labels = [f"{name}{{}}: the gradient" for name in self.names] if "reverse" in modes else []
        labels += [f"result {place}{{}}: the tangent" for place in range(len(self.weights))]
        complaints = []
        for label, traced, eager in zip(
            labels, Function(derivatives, strict=True)(*given), derivatives(*given), strict=False
        ):
            claimed, right = traced.numpy(), eager.numpy()
            is_same = (claimed == right) | (np.isnan(claimed) & np.isnan(right))
            excess = np.where(is_same, 0, _excess(claimed, right, self.atol + self.rtol * np.abs(right)))
            if excess.size:
                index = np.unravel_index(excess.argmax(), excess.shape)
                where = label.replace("{}", _position(index))
                complaint = f"{where} is {claimed[index]:.9g}, eager code gives {right[index]:.9g}"
                complaints.append((excess[index], complaint))
        self._fail(complaints, "traced derivative")

    def against_differences(self, modes: Sequence[str], random: "np.random.Generator") -> None:
        gradients = self.derivatives(["reverse"])(*self.inputs, *self.weights) if "reverse" in modes else None
        complaints = []
        for position, (name, x) in enumerate(zip(self.names, self.inputs, strict=True)):
            gradient = None if gradients is None else gradients[position].numpy()
            for label, direction in _directions(x.numpy(), random):
                claims = {}
                if gradient is not None:
                    claims["the gradient is"] = float(np.vdot(gradient[direction != 0], direction[direction != 0]).real)
                if "forward" in modes:
                    claims["forward mode gives"] = self._pushed(position, direction)
                wrong = self._compare(claims, position, direction)
                complaints += [(excess, f"{name}{label}: {complaint}") for excess, complaint in wrong]
        self._fail(complaints, "derivative")

    def _with_input(self, position: int, x: Tensor) -> list[Tensor]:
        return self.function(*self.inputs[:position], x, *self.inputs[position + 1 :])

    def _pushed(self, position: int, direction: HostArray) -> float:
        outputs, tangents = jvp(lambda x: self._with_input(position, x), [self.inputs[position]], [direction])
        # Differences cannot see a result that is not finite.
        triples = zip(self.host_weights, [np.isfinite(y.numpy()) for y in outputs], tangents, strict=True)
        return sum(float(np.vdot(weight[finite], tangent.numpy()[finite]).real) for weight, finite, tangent in triples)

    def _compare(self, claims: dict[str, float], position: int, direction: HostArray) -> Iterator[tuple[float, str]]:
        """The excess of each claim that is wrong, and the words for it."""
        for step in STEPS:
            numeric, rounding = self._slope(position, direction, step)
            tolerance = self.atol + self.rtol * abs(numeric) + rounding
            claims = {claim: x for claim, x in claims.items() if not abs(x - numeric) <= tolerance < math.inf}
            if not claims:
                break
        for claim, x in claims.items():
            excess = max(float(_excess(x, numeric, tolerance)), 1 + 1e-9)
            yield excess, f"{claim} {x:.9g}, finite differences give {numeric:.9g}"

    def _slope(self, position: int, direction: HostArray, step: float) -> tuple[float, float]:
        """The slope of the weighted outputs, and a bound on what rounding adds to it."""
        x = self.inputs[position]
        point = x.numpy()
        step *= max(float(np.abs(point[direction != 0]).min()), 0.1)
        sides = []
        for sign in (1, -1):
            moved = asarray(point + sign * step * direction, device=x.device)
            sides.append([output.numpy() for output in self._with_input(position, moved)])
        slope = rounding = 0.0
        for weight, above, below in zip(self.host_weights, *sides, strict=True):
            changed = above != below
            with np.errstate(all="ignore"):
                slope += float(np.vdot(weight[changed], (above - below)[changed]).real) / (2 * step)
                rounding += float(np.abs(weight * above)[changed].sum()) * 2**-52 / step
        return slope, rounding


def _position(index: Sequence[Any]) -> str:
    return str(list(map(int, index))) if index else ""


def _directions(like: HostArray, random: "np.random.Generator") -> list[tuple[str, HostArray]]:
    directions = []
    for element in random.permutation(like.size)[:MAX_ELEMENTS]:
        index = np.unravel_index(element, like.shape)
        for part, unit in [("", 1)] if like.dtype.kind == "f" else [(".real", 1), (".imag", 1j)]:
            direction = np.zeros_like(like)
            direction[index] = unit
            directions.append((_position(index) + part, direction))
    if like.size > MAX_ELEMENTS:
        directions.append((" (along a random direction)", _noise(random, like.shape, like.dtype)))
    return directions


@final
class _Substituting(Interpreter):
    """Gives other values for some variables."""

    def __init__(self, values: dict[Cell, Value], parent: Interpreter) -> None:
        super().__init__(parent)
        self._values = values

    def read(self, cell: Cell) -> Value:
        if cell not in self._values:
            return self.parent.read(cell)
        with Override(interpreter=self.parent):
            return copy_value(self._values[cell])


def _by_parameters(f: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`f` as a function of its modules' parameters, and those. It runs on copies in double precision."""
    leaves, structure = tree.flatten(args)
    models = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, tree.Model)}
    twins: dict[int, Any] = {
        id(x): Variable(x, x.trainable, dtype=np.promote_types(x.dtype, np.float64), device=x.device)
        for model in models.values()
        for x in model._variables().values()
        if dtypes.is_differentiable(x.dtype)
    }
    copies = copy.deepcopy(models, twins)

    def of_parameters(*given: Any) -> Any:
        arguments = tree.flatten_like(structure, given, "args")
        values: dict[Cell, Value] = {}
        for place, parameters in tree.opened(copies).items():
            values |= {variable._cell: arguments[place][name]._value for name, variable in parameters.items()}
            arguments[place] = copies[place]
        with Override(interpreter=_Substituting(values, peek_scope().interpreter)):
            return tree.map_leaves(asarray, f(*tree.unflatten(structure, arguments)))

    return of_parameters, tree.opened(args)
