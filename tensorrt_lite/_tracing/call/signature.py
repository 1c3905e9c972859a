"""`input_signature`: the shapes and dtypes that a function's arguments are held to."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

from tensorrt_lite._base import tree
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._ir.pattern import Pattern, is_pair, is_shaped
from tensorrt_lite._ops.handles.views import as_array
from tensorrt_lite._tracing.call.arguments import Receiver, positional_parameters
from tensorrt_lite._tracing.call.arrays import is_plain_array, write_back
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, TracingError


@final
class _Unknown(Abstract):
    """The data of an argument that `lower` was not given."""

    __slots__ = ("dtype", "shape", "size")

    def __init__(self, like: Pattern) -> None:
        self.shape, self.dtype, self.size = like.shape, like.dtype, math.prod(like.shape)

    def misuse(self) -> TracingError:
        return TracingError("lower: a new variable's first value depends on an argument. Pass the arguments.")


class Fitted(NamedTuple):
    """A call's arguments after conversion, and the copies among them, each with its original and what it held then."""

    args: list[Any]
    kwargs: dict[str, Any]
    copies: list[tuple[str, Any, Any, list[Any]]]

    def carry_writes_back(self) -> None:
        for where, given, made, held in self.copies:
            if list(map(id, _held_by(made))) == list(map(id, held)):
                continue
            if is_plain_array(given):
                write_back(given, held[0], made)
            else:
                raise TracingError(
                    f"{where} was converted to fit input_signature, so the function's write to it is lost. Pass "
                    "tensors, or write to a copy."
                )


def _held_by(thing: Any) -> list[Any]:
    return [thing._value] if isinstance(thing, Tensor) else tree.contents(thing)


@final
class Signature:
    def __init__(self, f: Callable[..., Any], name: str, entries: Any) -> None:
        if not isinstance(entries, tuple | list) or is_pair(entries):
            raise ArgumentTypeError(
                f"function: input_signature is a list with an entry for each positional argument, such as "
                f"[((2, 3), 'float32')], got {entries!r}."
            )
        self._name = name
        self._declared = positional_parameters(f)
        self._parameters = [_parse(f"function: input_signature[{i}]", entry) for i, entry in enumerate(entries)]
        self.is_of_method = False

    def _first(self, args: Sequence[Any]) -> int:
        """The position of the first argument that has an entry."""
        return int(self.is_of_method or (bool(args) and type(args[0]) is Receiver))

    def _label(self, position: int) -> str:
        name = self._declared[position].name if position < len(self._declared) else f"args[{position}]"
        return f"{self._name}: the argument {name}"

    def _by_position(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        first, args, kwargs = self._first(args), list(args), dict(kwargs)
        count = first + len(self._parameters)
        for declared in self._declared[len(args) : count]:
            if declared.name in kwargs and declared.kind != declared.POSITIONAL_ONLY:
                args.append(kwargs.pop(declared.name))
            elif declared.default is not declared.empty:
                args.append(declared.default)
            else:
                raise ArgumentTypeError(f"{self._label(len(args))} is missing.")
        if len(args) != count:
            raise ArgumentTypeError(
                f"{self._name}: expected the {count - first} positional arguments of input_signature, got "
                f"{len(args) - first}. Pass any others by keyword."
            )
        return args, kwargs

    def fit(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Fitted:
        fitted = Fitted(*self._by_position(args, kwargs), [])
        for position, (structure, patterns) in enumerate(self._parameters, self._first(args)):
            label = self._label(position)
            try:
                leaves = tree.flatten_like(structure, fitted.args[position], label)
            except ArgumentError as error:
                raise ArgumentTypeError(str(error)) from None
            tensors: list[Tensor] = []
            new: list[tuple[str, Any, Any]] = []
            for (path, pattern), leaf in zip(patterns, leaves, strict=True):
                tensors.append(pattern.fit(label + path, leaf))
                if tensors[-1] is not leaf:
                    new.append((label + path, leaf, tensors[-1]))
            if new:
                fitted.args[position] = pytree = tree.unflatten(structure, tensors)
                new += [(label, None, container) for container, _ in tree.containers(pytree, structure)]
                fitted.copies.extend((where, given, made, _held_by(made)) for where, given, made in new)
        return fitted

    def for_lowering(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Fitted:
        """As `fit`, with stand-ins for the arguments if none of them is given."""
        first = self._first(args)
        covered = self._declared[first : first + len(self._parameters)]
        if len(args) != first or any(declared.name in kwargs for declared in covered):
            return self.fit(args, kwargs)
        scope = current_scope()
        device, fitted = scope.device or scope.settings.device, Fitted(list(args), kwargs, [])
        for position, (structure, patterns) in enumerate(self._parameters, first):
            for path, pattern in patterns:
                if None in pattern.shape:
                    raise ArgumentTypeError(
                        f"{self._label(position)}{path} is {describe(pattern)}, and lower needs every length. Pass it "
                        "the arguments."
                    )
            unknown = [as_array(wrap(Value(_Unknown(pattern), device))) for _, pattern in patterns]
            fitted.args.append(tree.unflatten(structure, unknown))
        return fitted


def _parse(where: str, entry: Any) -> tuple[tree.Structure, list[tuple[str, Pattern]]]:
    """An argument's structure, and its leaves' patterns, each with its path within the argument."""
    leaves, structure = tree.flatten(entry, lambda x: is_shaped(x) or is_pair(x))
    patterns = []
    for leaf in leaves:
        pair = (leaf.shape, leaf.dtype) if is_shaped(leaf) else leaf
        if pair is leaf and not is_pair(leaf):
            raise ArgumentTypeError(
                f"{where}: expected (shape, dtype) pairs, or things with a shape and a dtype, got {leaf!r}."
            )
        patterns.append(Pattern.of(where, *pair))
    return structure, list(zip(tree.leaf_paths(structure, ""), patterns, strict=True))
