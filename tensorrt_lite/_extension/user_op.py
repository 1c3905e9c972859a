"""A user's kernels and rules as a primitive."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeAlias, final

import numpy as np

from tensorrt_lite._autodiff.arguments import as_gradient, private_handle
from tensorrt_lite._autodiff.higher_order import call_rule
from tensorrt_lite._autodiff.transposing import transpose, zeros_for
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.arguments import parameters_of
from tensorrt_lite._base.lists import Flags
from tensorrt_lite._base.shapes import Shaped, Spec, describe
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.dispatch import apply_values, choose_device, to_value
from tensorrt_lite._core.interpreter import Interpreter
from tensorrt_lite._core.op import Like, Op, Params, Rule, always
from tensorrt_lite._core.scope import Override, Scope, current_scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import Abstract, Value, WeakFloat
from tensorrt_lite._ir.higher_order import Derivatives, Tensors, VariadicOp
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.shape.shaping import batch_size, stack
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.backend import Array, read_only
from tensorrt_lite._runtime.device import KINDS, Device
from tensorrt_lite._runtime.ownership import is_exclusive
from tensorrt_lite._tracing.tracer import Tracer
from tensorrt_lite.errors import (
    ArgumentError,
    ArgumentTypeError,
    KernelError,
    NoGradientError,
    PlacementError,
    TracingError,
)

Kernel: TypeAlias = Callable[..., Any]
# By the kind of device.
Kernels: TypeAlias = dict[str, Kernel]


def _plain(where: str, thing: Any) -> Any:
    if isinstance(thing, WeakFloat):
        return float(thing)  # type: ignore[arg-type]
    if isinstance(thing, tuple | list):
        return tuple(_plain(where, part) for part in thing)
    if isinstance(thing, np.number | np.bool_):
        return thing.item()
    if thing is None or type(thing) in (bool, int, float, complex, str) or isinstance(thing, np.dtype):
        return thing
    if isinstance(thing, type) and issubclass(thing, np.generic):
        return np.dtype(thing)
    raise ArgumentTypeError(
        f"{where}: a keyword argument is a number, a string, a dtype, None or a tuple of those, got "
        f"{type(thing).__name__}. Pass arrays by position."
    )


@final
class Options:
    """The keyword arguments of a user's op, which are constants of the call.

    Equal only if they print alike, since 1, 1.0 and True, or 0.0 and -0.0, may give different results.
    """

    __slots__ = ("_text", "keywords")

    def __init__(self, name: str, keywords: Mapping[str, Any]) -> None:
        self.keywords = {key: _plain(f"{name}({key}=)", keywords[key]) for key in sorted(keywords)}
        self._text = repr(self.keywords)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and self._text == other._text


def _for_kernel(array: Array) -> Array:
    array = array if array.flags.c_contiguous else array.copy()
    return read_only(array) if type(array) is np.ndarray else array


def _as_declared(name: str, xp: ModuleType, result: Any, spec: Spec, is_adjoint: bool) -> Array:
    """Hold one result of a kernel to what its op declared."""
    is_plain = isinstance(result, np.generic | np.ndarray | int | float | complex) and not hasattr(result, "_mask")
    if xp is np and is_plain:
        result = np.asarray(result)
    if type(result) is not xp.ndarray:
        raise KernelError(f"{name}: the kernel must return a {xp.__name__} array, got {type(result).__name__}.")
    if is_adjoint and result.dtype.kind == "c" and spec.dtype.kind != "c":
        # The adjoint of a map from real to complex numbers ends by taking the real part.
        result = result.real
    # A narrower float only rounds, where a narrower integer would wrap around.
    casting: Any = "safe" if spec.dtype.kind in "iu" else "same_kind"
    if result.shape != spec.shape or not np.can_cast(result.dtype, dtypes.accumulator(spec.dtype), casting):
        source = "the op's input is" if is_adjoint else "like, which by default repeats the first input, gives"
        raise KernelError(f"{name}: the kernel returned {describe(result)}, but {source} {describe(spec)}.")
    return result.astype(spec.dtype, copy=False)


@final
class _Sealed(Interpreter):
    """Traces a user's rule for the derivative of a loop or a branch, which can have no inputs of its own.

    Closed-over tensors become constants, as a kernel's closed-over arrays are.
    """

    def __init__(self, name: str, parent: Interpreter) -> None:
        super().__init__(parent)
        self._name = name

    def apply(self, op: Op, inputs: Sequence[Value], params: Params, device: Device, scope: Scope) -> list[Value]:
        # No number is lost to a derivative here, so those who look out for that are not told.
        with Override(interpreter=self.bottom):
            inputs = [
                x if x.device is None or isinstance(x.recalled(), Abstract) else Value(wrap(x).numpy(), None)
                for x in inputs
            ]
        return self.parent.apply(op, inputs, params, device, scope)

    def read(self, cell: Cell) -> Value:
        raise TracingError(
            f"A rule of {self._name} reads a variable or a generator ({describe(cell)}), which it cannot do in traced "
            "code. Pass the variable, or the draw, to the op as an input."
        )


def asks_for(function: Callable[..., Any] | None, name: str) -> bool:
    try:
        return function is not None and name in parameters_of(function)
    except (TypeError, ValueError):
        return False


@final
class UserOp(VariadicOp):
    """Its params are the call's `options` and the `specs` that `like` gave. `is_single` says that it gave one.

    With an `adjoint`, which is another such op, it is linear in its first input.
    """

    _python_state = ("_rules",)

    def __init__(
        self, name: str, by_kind: Kernels, vjp: Rule | None = None, jvp: Rule | None = None, *, is_adjoint: bool = False
    ) -> None:
        self.by_kind = by_kind
        self.adjoint: UserOp | None = None
        self._rules = {mode: rule for mode, rule in (("vjp", vjp), ("jvp", jvp)) if rule is not None}
        self._reads_out = asks_for(vjp or jvp, "out")
        self._is_adjoint = is_adjoint
        self._takes_shape = {kind: is_adjoint and asks_for(kernel, "shape") for kind, kernel in by_kind.items()}
        traits = {"batch": self._one_by_one, "can_fail": always, "has_users_rules": bool(self._rules)}
        super().__init__(name, infer=lambda *inputs, specs, **_: specs, kernel=self._kernel, **traits)

    def _register(self) -> None:
        pass

    def _kernel(self, xp: ModuleType, *arrays: Array, options: Options, specs: Sequence[Spec], **_: Any) -> Any:
        kind = "cpu" if xp is np else "gpu"
        if kind not in self.by_kind and xp is not np:
            # A traced loop keeps all of its ops on one device.
            return list(map(xp.asarray, self._kernel(np, *[x.get() for x in arrays], options=options, specs=specs)))
        extra = {"shape": specs[0].shape} if self._takes_shape[kind] else {}
        results = self.by_kind[kind](*map(_for_kernel, arrays), **(extra | options.keywords))
        results = list(results) if isinstance(results, tuple | list) else [results]
        if len(results) != len(specs):
            raise KernelError(f"{self.name}: the kernel returned {len(results)} arrays, but like names {len(specs)}.")
        outputs = []
        for spec in specs:
            holdings = [_as_declared(self.name, xp, results.pop(0), spec, self._is_adjoint)]
            # A kernel may return a buffer that it will write to again.
            outputs.append(holdings[0] if is_exclusive(holdings) else holdings[0].copy())
        return outputs

    def call(self, operands: Sequence[TensorLike], values: list[Any], params: Params) -> list[Tensor]:
        """Place it like any op, but on the kind of device that it has a kernel for."""
        scope = current_scope()
        device = scope.device or choose_device(self, values, params, scope)
        if device.kind in KINDS and device.kind not in self.by_kind:
            device = self._other_device()
        return list(map(wrap, apply_values(self, operands, values, params, device)))

    def _other_device(self) -> Device:
        if "cpu" in self.by_kind:
            return manager.cpu(0)
        for device in manager.gpus().values():
            return device
        raise PlacementError(f"{self.name} has a kernel for GPUs only. {manager.find_gpus().problem} Give it cpu=.")

    def _on(self, tensors: Sequence[Tensor], params: Params) -> list[Tensor]:
        return self.call(tensors, list(map(to_value, tensors)), params)

    def _one_by_one(self, *inputs: Tensor, **params: Any) -> list[Tensor]:
        """A kernel knows nothing of batches."""
        size = batch_size(*inputs)
        if size == 0:
            return [full((0, *spec.shape), 0, dtype=spec.dtype) for spec in params["specs"]]
        members = [self._on([x[member % len(x), ...] for x in inputs], params) for member in range(size)]
        return [stack(results) for results in zip(*members, strict=True)]

    def keeps(self, wanted: Flags, params: Params) -> tuple[Flags, bool]:
        return tuple(bool(self._rules) or position > 0 for position in range(len(wanted))), self._reads_out

    def _by_rule(
        self, mode: str, derivatives: Derivatives, inputs: Tensors, outputs: Tensors, likes: Any, params: Params
    ) -> Derivatives:
        """Call the user's "vjp" or "jvp", which answers with a derivative for each of `likes`."""
        rule, where, noun = self._rules[mode], f"The {mode} of {self.name}", "gradient" if mode == "vjp" else "tangent"
        sources, is_single = (params["specs"], params["is_single"]) if mode == "vjp" else (inputs, len(inputs) == 1)

        def checked(given: Derivatives) -> list[Tensor | None]:
            # A rule's writes to what it is handed must not reach the tape's values.
            first, keywords = _handed(given, sources, is_single), dict(params["options"].keywords)
            if asks_for(rule, "out"):
                keywords["out"] = _handed(outputs, outputs, params["is_single"])
            arguments, current = [first, *map(private_handle, inputs)], peek_scope().interpreter
            is_derived = current.is_tracing and not isinstance(current.bottom, Tracer)
            with Override(interpreter=_Sealed(self.name, current)) if is_derived else contextlib.nullcontext():
                answer = rule(*arguments, **keywords)
                answers = list(map(private_handle, answer if isinstance(answer, tuple | list) else [answer]))
            if (count := len(answers)) != len(likes):
                raise ArgumentError(f"{where} must return {len(likes)} {noun}s, each a tensor or None; got {count}.")
            pairs = zip(answers, likes, strict=True)
            return [None if x is None or like is None else as_gradient(where, x, like, noun) for x, like in pairs]

        return call_rule(self.name, checked, derivatives)

    def _refuse(self, wanted: Sequence[Any]) -> None:
        if self.adjoint is None:
            raise NoGradientError(f"{self.name} has no derivative. Give define_op a vjp, a jvp or an adjoint.")
        for position, like in enumerate(wanted):
            if position and like is not None:
                raise NoGradientError(
                    f"{self.name} has an adjoint, which gives the derivative by its first input alone, but input "
                    f"{position} is differentiated too. Give it a vjp, or use stop_gradient on that input."
                )

    def backward(
        self, upstream: Sequence[Any], inputs: Tensors, outputs: Tensors, likes: Sequence[Like | None], params: Params
    ) -> Derivatives:
        if "vjp" in self._rules:
            return self._by_rule("vjp", upstream, inputs, outputs, likes, params)
        if "jvp" in self._rules:
            return transpose(self.name, lambda t: self.forward(t, inputs, outputs, params)[0], likes, upstream)  # type: ignore[index]
        self._refuse(likes)
        assert self.adjoint is not None and likes[0] is not None
        specs = (Spec(likes[0].shape, likes[0].dtype),)
        return [*self.adjoint._on([upstream[0], *inputs[1:]], params | {"specs": specs}), *[None] * len(inputs[1:])]

    def forward(
        self, tangents: Sequence[Any], inputs: Tensors, outputs: Tensors, params: Params
    ) -> list[Derivatives] | None:
        if "jvp" in self._rules:
            return [self._by_rule("jvp", tangents, inputs, outputs, params["specs"], params)]
        if "vjp" in self._rules:
            return None
        self._refuse(tangents)
        return [self._on([cast(tangents[0], inputs[0].dtype), *inputs[1:]], params)]


def _handed(given: Derivatives, likes: Sequence[Shaped], is_single: bool) -> Any:
    """What a rule gets: a private tensor or a tuple of them, with zeros for the derivatives that are missing."""
    tensors = [
        private_handle(x) if x is not None or not dtypes.is_differentiable(like.dtype) else zeros_for(like)
        for x, like in zip(given, likes, strict=True)
    ]
    return tensors[0] if is_single else tuple(tensors)
