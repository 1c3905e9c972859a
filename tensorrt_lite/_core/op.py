"""The declaration of an op, and the registry of all of them."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from tensorrt_lite._base.shapes import Shaped
from tensorrt_lite._runtime.device import Device

if TYPE_CHECKING:
    from tensorrt_lite._core.tensor import Tensor

# An op's static arguments. They are hashable, so that equal calls can be merged.
Params: TypeAlias = dict[str, Any]
Rule: TypeAlias = Callable[..., "Tensor | None"]

REGISTRY: dict[str, "Op"] = {}


class Like(Shaped, Protocol):
    """What is known of an input without keeping its data."""

    @property
    def device(self) -> Device | None: ...


class Example(NamedTuple):
    """A valid call, from which the tests derive their checks. A shape stands for random floats."""

    inputs: tuple[Any, ...]
    params: Params


def example(*inputs: Any, **params: Any) -> Example:
    return Example(inputs, params)


class Op:
    """All there is to a primitive.

    - `infer(*inputs, **params)` checks shapes and dtypes, and gives the result's `Spec`.
    - `kernel(xp, *arrays, **params)` computes with NumPy or CuPy, and leaves its inputs alone.
    - `inputs` names the inputs. A last name such as `*rest` takes any number.
    - `vjp` has a rule for each name, or None where no gradient flows. A rule calls ops only, and asks for
      what it reads by naming its parameters: `g` (the upstream gradient), `out`, an input, a param, `like`
      (its own input's shape and dtype) or `position` (its own input's). The tape keeps nothing else. The
      engine sums a result back to the input's shape, and gives it the input's dtype and device.
    - `view(layout, **params)` tells the compiler that the result is the input seen through other strides.
    - `is_free` says that the kernel returns a view, so its cost does not grow with its size.
    - `can_fail(*inputs)` says whether the kernel may raise on account of the numbers that it meets.

    An op with `many_outputs` infers and computes sequences, and overrides `keeps` and `backward`.
    """

    many_outputs = False
    # Whether the kernel takes a host array with no axes on any device, which spares a GPU the upload.
    takes_host_scalars = False

    def __init__(
        self,
        name: str,
        *,
        infer: Callable[..., Any],
        kernel: Callable[..., Any],
        inputs: str = "x",
        vjp: Sequence[Rule | None] = (),
        view: Callable[..., Any] | None = None,
        is_free: bool = False,
        can_fail: Callable[..., bool] | None = None,
        examples: Sequence[Example] = (),
    ) -> None:
        if name in REGISTRY:
            raise ValueError(f"An op named {name!r} is already declared.")
        self.name = name
        self.infer = infer
        self.kernel = kernel
        self.view = view
        self.is_free = is_free
        self.can_fail = can_fail
        self.examples = tuple(examples)
        self.input_names = inputs.split()
        self.vjp = tuple(vjp) or (None,) * len(self.input_names)
        self.has_gradient = any(self.vjp)
        self._reads = [self._parameters(rule) for rule in self.vjp]
        self._keeps: dict[tuple[bool, ...], tuple[tuple[bool, ...], bool]] = {}
        REGISTRY[name] = self

    def __repr__(self) -> str:
        return f"<Op {self.name}>"

    def _parameters(self, rule: Rule | None) -> list[tuple[str, int | slice | None]]:
        """Each name that `rule` asks for, with its place among the inputs if it is one."""
        if rule is None:
            return []
        places = {
            name.lstrip("*"): slice(position, None) if name.startswith("*") else position
            for position, name in enumerate(self.input_names)
        }
        return [(name, places.get(name)) for name in rule.__code__.co_varnames[: rule.__code__.co_argcount]]

    def reads(self, params: Params) -> int | None:
        """How many leading inputs the kernel is given, if the others are there for gradients alone."""
        return None

    def work(self, inputs: Sequence[Any], outputs: Sequence[Any], params: Params) -> int:
        """The element count that decides between running inline and queueing."""
        return 0 if self.is_free else max([math.prod(outputs[0].shape), *[x.size for x in inputs]])

    def keeps(self, wanted: tuple[bool, ...], params: Params) -> tuple[tuple[bool, ...], bool]:
        """Which inputs, and whether the outputs, are read by the gradients of the `wanted` inputs."""
        found = self._keeps.get(wanted)
        if found is None:
            last = len(self._reads) - 1
            reads = [read for i, want in enumerate(wanted) if want for read in self._reads[min(i, last)]]
            kept = [False] * len(wanted)
            for _, place in reads:
                if isinstance(place, slice):
                    kept[place] = [True] * len(kept[place])
                elif place is not None:
                    kept[place] = True
            found = tuple(kept), any(name == "out" for name, _ in reads)
            if len(wanted) <= 8:
                self._keeps[wanted] = found
        return found

    def backward(
        self,
        upstream: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        likes: Sequence[Like | None],
        params: Params,
    ) -> Sequence["Tensor | None"]:
        """The gradient of each input that has a `like`. None means that there is no path."""
        last = len(self.vjp) - 1
        known = {**params, "g": upstream[0], "out": outputs[0] if outputs else None}
        gradients: list[Tensor | None] = []
        for position, like in enumerate(likes):
            which = position if position < last else last
            rule = self.vjp[which]
            if like is None or rule is None:
                gradients.append(None)
                continue
            known["like"], known["position"] = like, position
            reads = self._reads[which]
            gradients.append(rule(*[known[name] if place is None else inputs[place] for name, place in reads]))
        return gradients
