"""A user's kernels and rules as a primitive."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, final

import numpy as np

from tensorrt_lite._autodiff.arguments import as_gradient, private_handle
from tensorrt_lite._autodiff.higher_order import call_rule
from tensorrt_lite._autodiff.transposing import transpose, zeros_for
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._base.signatures import parameters_of
from tensorrt_lite._core.dispatch import apply_values, choose_device, to_value
from tensorrt_lite._core.op import Like, Op, Params
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._extension import kernels
from tensorrt_lite._extension.kernels import Kernel
from tensorrt_lite._extension.options import Options
from tensorrt_lite._extension.sealing import sealed
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.shape.shaping import batch_size, stack
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import KINDS, Device
from tensorrt_lite.errors import ArgumentError, NoGradientError, PlacementError


def asks_for(function: Callable[..., Any] | None, name: str) -> bool:
    try:
        return function is not None and name in parameters_of(function)
    except (TypeError, ValueError):
        return False


@final
class UserOp(Op):
    """Its params are the call's `options` and the `specs` that `like` gave. `is_single` says that it gave one.

    With an `adjoint`, which is another such op, it is linear in its first input.
    """

    def __init__(
        self,
        name: str,
        by_kind: dict[str, Kernel],
        vjp: Callable[..., Any] | None = None,
        jvp: Callable[..., Any] | None = None,
        *,
        is_adjoint: bool = False,
    ) -> None:
        self.by_kind = by_kind
        self.adjoint: UserOp | None = None
        self._users_vjp, self._users_jvp = vjp, jvp
        self._reads_out = asks_for(vjp or jvp, "out")
        self._is_adjoint = is_adjoint
        self._takes_shape = {kind: is_adjoint and asks_for(kernel, "shape") for kind, kernel in by_kind.items()}
        super().__init__(
            name,
            inputs="*inputs",
            infer=lambda *inputs, specs, **_: specs,
            kernel=self._kernel,
            batch=self._one_by_one,
            many_outputs=True,
            can_fail=lambda *inputs, **_: True,
        )
        # A missing rule has to be an error, and not a gradient of zero.
        self.has_gradient = True

    def _register(self) -> None:
        pass

    def _kernel(self, xp: ModuleType, *arrays: Array, options: Options, specs: Sequence[Spec], is_single: bool) -> Any:
        kind = "cpu" if xp is np else "gpu"
        if kind not in self.by_kind and xp is not np:
            # A traced loop keeps all of its ops on one device.
            results = self._kernel(
                np, *[array.get() for array in arrays], options=options, specs=specs, is_single=is_single
            )
            return [xp.asarray(result) for result in results]
        extra = {"shape": specs[0].shape} if self._takes_shape[kind] else {}
        call = functools.partial(self.by_kind[kind], **(extra | options.keywords))
        return kernels.run(self.name, xp, call, arrays, specs, is_adjoint=self._is_adjoint)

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

    def differentiates(self, position: int) -> bool:
        return True

    def keeps(self, wanted: tuple[bool, ...], params: Params) -> tuple[tuple[bool, ...], bool]:
        has_rule = self._users_vjp is not None or self._users_jvp is not None
        return tuple(has_rule or position > 0 for position in range(len(wanted))), self._reads_out

    def _by_rule(
        self, rule: Any, given: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor], params: Params
    ) -> list[Any]:
        # A rule's writes to what it is handed must not reach the tape's values.
        keywords = dict(params["options"].keywords)
        if asks_for(rule, "out"):
            keywords["out"] = _one_or_all(list(map(private_handle, outputs)), params["is_single"])
        arguments = [given, *map(private_handle, inputs)]
        with sealed(self.name):
            answer = rule(*arguments, **keywords)
            return list(map(private_handle, answer if isinstance(answer, tuple | list) else [answer]))

    def _checked(self, rule: str, answers: Sequence[Any], likes: Sequence[Any], noun: str) -> list[Tensor | None]:
        where = f"The {rule} of {self.name}"
        if len(answers) != len(likes):
            raise ArgumentError(f"{where} must return {len(likes)} {noun}s, each a tensor or None; got {len(answers)}.")
        pairs = zip(answers, likes, strict=True)
        return [None if x is None or like is None else as_gradient(where, x, like, noun) for x, like in pairs]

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
        self,
        upstream: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        likes: Sequence[Like | None],
        params: Params,
    ) -> Sequence[Any]:
        if self._users_vjp is not None:
            return call_rule(self.name, lambda g: self._by_vjp(g, inputs, outputs, likes, params), upstream)
        if self._users_jvp is not None:
            return transpose(self.name, lambda t: self.forward(t, inputs, outputs, params)[0], likes, upstream)  # type: ignore[index]
        self._refuse(likes)
        assert self.adjoint is not None and likes[0] is not None
        specs = (Spec(likes[0].shape, likes[0].dtype),)
        return [*self.adjoint._on([upstream[0], *inputs[1:]], params | {"specs": specs}), *[None] * len(inputs[1:])]

    def _by_vjp(
        self, upstream: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], likes: Any, params: Params
    ) -> list[Any]:
        given = _one_or_all(_with_zeros(upstream, params["specs"]), params["is_single"])
        return self._checked("vjp", self._by_rule(self._users_vjp, given, inputs, outputs, params), likes, "gradient")

    def _by_jvp(
        self, tangents: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], params: Params
    ) -> list[Any]:
        given = _one_or_all(_with_zeros(tangents, inputs), len(inputs) == 1)
        answers = self._by_rule(self._users_jvp, given, inputs, outputs, params)
        return self._checked("jvp", answers, params["specs"], "tangent")

    def forward(
        self, tangents: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], params: Params
    ) -> list[Sequence[Any]] | None:
        if self._users_jvp is not None:
            return [call_rule(self.name, lambda t: self._by_jvp(t, inputs, outputs, params), tangents)]
        if self._users_vjp is not None:
            return None
        self._refuse(tangents)
        return [self._on([cast(tangents[0], inputs[0].dtype), *inputs[1:]], params)]


def _one_or_all(tensors: Sequence[Any], is_single: bool) -> Any:
    return tensors[0] if is_single else tuple(tensors)


def _with_zeros(given: Sequence[Tensor | None], likes: Sequence[Shaped]) -> list[Tensor | None]:
    pairs = zip(given, likes, strict=True)
    return [
        private_handle(x) if x is not None or not dtypes.is_differentiable(like.dtype) else zeros_for(like)
        for x, like in pairs
    ]
