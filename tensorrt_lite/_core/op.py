"""The declaration of an op, and the registry of all of them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._core.schema import Schema
from tensorrt_lite._runtime.device import Device

if TYPE_CHECKING:
    from tensorrt_lite._core.tensor import Tensor

# An op's static arguments. They are hashable, so that equal calls can be merged.
Params: TypeAlias = dict[str, Any]
Rule: TypeAlias = Callable[..., Any]
# Each name that a rule asks for, with its place among the inputs if it is one.
_Reads: TypeAlias = list[tuple[str, int | slice | None]]

REGISTRY: dict[str, "Op"] = {}
# The layers above add to these. Each gives the names of its ops, and declares any that wait for their first use.
CATALOGUES: list[Callable[[], Iterable[str]]] = []


def op_names() -> list[str]:
    return sorted({name for catalogue in CATALOGUES for name in catalogue()})


class Standard(Enum):
    """Rules that the transforms carry out themselves."""

    # As `jvp`: the op is linear in all of its inputs that have a `vjp`, taken together.
    LINEAR = auto()
    # As `batch`: the op broadcasts its inputs' leading axes, and they all have equally many others.
    BROADCASTS = auto()
    # As `batch`: the op works along its param `axis` or `axes`, which is not negative, and keeps the others.
    ALONG_AXES = auto()


LINEAR, BROADCASTS, ALONG_AXES = Standard


class Like(Shaped, Protocol):
    """What is known of an input without keeping its data."""

    @property
    def device(self) -> Device | None: ...


class Example(NamedTuple):
    """A valid call, from which the tests derive their checks.

    An input is an array, a shape that stands for random floats, or a function that makes an array with the
    `draw(shape)` that it is given. Where results are settled only up to a sign or a phase, `observe(*results)`
    gives tensors that are free of it.
    """

    inputs: tuple[Any, ...]
    params: Params
    observe: Callable[..., Any] | None = None


def example(*inputs: Any, observe: Callable[..., Any] | None = None, **params: Any) -> Example:
    return Example(inputs, params, observe)


def like_first(x: Shaped, *others: Shaped, **params: Any) -> Spec:
    return Spec(x.shape, x.dtype)


def always(*inputs: Shaped, **params: Any) -> bool:
    return True


@dataclass(eq=False)
class Op:
    """All there is to a primitive. Its functions also get its params as keywords, except where said."""

    name: str
    _: KW_ONLY
    # Computes on `(xp, *arrays)` with NumPy or CuPy, and leaves its inputs alone.
    kernel: Callable[..., Any]
    # Their names. A last one such as `*rest` takes any number.
    inputs: str = "x"
    # The schema of its params.
    params: Schema = field(default_factory=dict)
    # Checks the inputs' shapes and dtypes, and gives the result's `Spec`. Whatever passes it and the schema may come
    # from a damaged file, and must be safe for the kernel and the lowering.
    infer: Callable[..., Any] = like_first
    # Whether each result, `g` and `out` is a sequence, in which a missing derivative is None.
    many_outputs: bool = False
    examples: Sequence[Example] = ()

    # A rule for each input's name, or None where no gradient flows. A rule calls ops only, and asks for what it reads
    # by naming its parameters: `g` (the cotangent), `out`, an input, a param, all `params`, `like` (its own input's
    # shape and dtype) or `position` (its own input's). The tape keeps nothing else. The engine sums a result back to
    # the input's shape, and gives it the input's dtype and device.
    vjp: Sequence[Rule | None] = ()
    # `LINEAR`, or such a rule for each name, which gets its input's tangent as `t`. The engine adds up the results,
    # and gives the sum the output's shape and dtype. With none, it transposes `vjp`.
    jvp: Sequence[Rule | None] | Standard = ()
    # Of `(out, *inputs)`: a direction in which the result could as well have been chosen. Forward mode follows it
    # beside the tangent, and answers NaN for whatever moves with it.
    leeway: Rule | None = None
    # Whether its values do not follow its slopes, though those read nothing, as a linear op's do.
    is_stepped: bool = False
    # `BROADCASTS`, `ALONG_AXES` or a function of the inputs that does the op's work on a batch. Every input has one
    # more axis in front, whose length is 1 if the whole batch shares the input.
    batch: Rule | Standard | None = None

    # If the result is the input seen through other strides: its layout, given the input's.
    view: Callable[..., Any] | None = None
    # Builds any other result from `(to, *operands)`, where `to` is a `Builder`. Without it, or if it gives None,
    # compiled code calls the kernel.
    lower: Callable[..., Any] | None = None
    # Says of the inputs whether the leading ones are the results, so that the compiler can drop the op.
    forwards: Callable[..., bool] | None = None
    # Whether IEEE 754 settles every bit of a result, so that generated C and NumPy agree.
    is_exact: bool = False

    # Whether the kernel returns a view, so that its cost does not grow with its size.
    is_free: bool = False
    # Whether the kernel passes its inputs on unread, so that it takes the data of any device.
    is_opaque: bool = False
    # Says of the inputs whether the kernel may raise on account of the numbers that it meets.
    can_fail: Callable[..., bool] | None = None
    # Whether eager code waits for the op, so that the caller can catch that.
    fails_at_call: bool = False
    # Whether its rules are the user's Python, which may read anything, so that no derivative of it may be kept.
    has_users_rules: bool = False
    # Why else the kernel waits for its GPU, if it does.
    waits_to: str | None = None
    # Whether a view of a tensor in C's order may be in another. Any other's layout can wait until it is asked for.
    reorders: bool = False
    # For a result that is a view: given the input's shape, a new value and the params, the `Change` to the input.
    write_back: Callable[..., Any] | None = None

    # A loaded function is held to these three. The first gives a length for each of the last inputs that are positions.
    indexes: Callable[..., Sequence[int]] | None = None
    # Gives the shape that the kernel works on, where that may be larger than any input or result.
    extent: Callable[..., Sequence[int]] | None = None
    # Raises for inputs that the library's own callers may give it, but a file may not.
    admit: Callable[..., None] | None = None

    # Whether the kernel takes a host array with no axes on any device, which spares a GPU the upload.
    takes_host_scalars = False
    # Whether the kernel is given each input where it lies, as a pair of its array and its device.
    moves_data = False

    def __post_init__(self) -> None:
        self.input_names = self.inputs.split()
        self.vjp = tuple(self.vjp) or (None,) * len(self.input_names)
        self.has_gradient = any(self.vjp)
        self._reads = [self._parameters(rule) for rule in self.vjp]
        self._jvp_reads = [] if isinstance(self.jvp, Standard) else [self._parameters(rule) for rule in self.jvp]
        self._keeps: dict[tuple[bool, ...], tuple[tuple[bool, ...], bool]] = {}
        self._register()

    def _register(self) -> None:
        if self.name in REGISTRY:
            raise ValueError(f"An op named {self.name!r} is already declared.")
        REGISTRY[self.name] = self

    def __repr__(self) -> str:
        return f"<Op {self.name}>"

    def _parameters(self, rule: Rule | None) -> _Reads:
        if rule is None:
            return []
        places = {
            name.lstrip("*"): slice(position, None) if name.startswith("*") else position
            for position, name in enumerate(self.input_names)
        }
        return [(name, places.get(name)) for name in rule.__code__.co_varnames[: rule.__code__.co_argcount]]

    def specs(self, inputs: Sequence[Shaped], params: Params) -> Sequence[Shaped]:
        """What `infer` gives, as a sequence also if there is one output."""
        specs = self.infer(*inputs, **params)
        return specs if self.many_outputs else (specs,)

    def on_host(self, inputs: Sequence[Shaped], params: Params) -> Callable[..., Any]:
        """The kernel as a function of NumPy arrays that are like `inputs`."""
        return functools.partial(self.kernel, np, **params)

    def reads(self, params: Params) -> int | None:
        """How many leading inputs the kernel is given, if the others are there for gradients alone."""
        return None

    def work(self, inputs: Sequence[Any], outputs: Sequence[Any], params: Params) -> int:
        """The element count that decides between running inline and queueing."""
        if self.is_free:
            return 0
        most: int = math.prod(outputs[0].shape)
        for x in inputs:
            if x.size > most:
                most = x.size
        return most

    def differentiates(self, position: int) -> bool:
        """Whether a derivative flows from the input at `position`."""
        return self.vjp[min(position, len(self.vjp) - 1)] is not None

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
    ) -> Sequence[Any]:
        """The gradient of each input that has a `like`. None means that there is no path."""
        last = len(self.vjp) - 1
        if self.many_outputs:
            known = {**params, "params": params, "g": upstream, "out": outputs}
        else:
            known = {**params, "params": params, "g": upstream[0], "out": outputs[0] if outputs else None}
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

    def forward(
        self, tangents: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], params: Params
    ) -> list[Sequence[Any]] | None:
        """For each input that has a tangent, what it adds to each output's. None if the op has no such rules."""
        if isinstance(self.jvp, Standard) or not self.jvp:
            return None
        known = {**params, "params": params, "out": outputs if self.many_outputs else outputs[0]}
        terms = []
        for position, tangent in enumerate(tangents):
            which = min(position, len(self.jvp) - 1)
            if tangent is not None and (rule := self.jvp[which]) is not None:
                known.update(t=tangent, like=inputs[position], position=position)
                reads = self._jvp_reads[which]
                term = rule(*[known[name] if place is None else inputs[place] for name, place in reads])
                terms.append(term if self.many_outputs else (term,))
        return terms


def identity(name: str, **differences: Any) -> Op:
    """An op whose result has the numbers of its input."""
    usual: dict[str, Any] = {"kernel": lambda xp, x: x, "view": lambda layout: layout, "examples": [example((2, 3))]}
    usual |= {"vjp": [lambda g: g], "jvp": LINEAR, "batch": BROADCASTS, "is_free": True, "is_opaque": True}
    return Op(name, **usual | differences)


class Mover(Op):
    """An op that takes its inputs from where they lie. It stays out of the registry, and so of files."""

    moves_data = True

    def __init__(self, name: str, *, stays: Callable[[int, Any, Any], bool] = lambda *_: False, **rest: Any) -> None:
        """`stays(position, source, device)` says whether an input that lies on `source` is used without a copy."""
        self.stays = stays
        super().__init__(name, is_free=True, is_opaque=True, **rest)

    def _register(self) -> None:
        pass
