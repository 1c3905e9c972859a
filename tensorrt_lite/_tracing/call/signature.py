"""The shapes and dtypes that a function's arguments, or a session's feeds, must have."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.shapes import as_integer, describe
from tensorrt_lite._base.signatures import parameters_of
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.handles.views import as_array
from tensorrt_lite._tracing.call.arguments import Receiver
from tensorrt_lite.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    ScalarOverflowError,
    ShapeError,
    TracingError,
)

# A number can be converted to a dtype of its own rank or a higher one.
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "V": 2, "c": 3}


class Pattern(NamedTuple):
    """A dtype, and a shape in which None stands for any length."""

    shape: tuple[Any, ...]
    dtype: dtypes.DType

    @classmethod
    def of(cls, where: str, shape: Any, dtype: Any) -> "Pattern":
        if not isinstance(shape, tuple | list | int | np.integer) or dtype is None:
            raise ArgumentTypeError(
                f"{where}: expected a shape such as (2, 3) and a dtype, got {shape!r} and {dtype!r}. The number of "
                "axes and the dtype cannot be left open."
            )
        given = shape if isinstance(shape, tuple | list) else [shape]
        lengths = tuple(None if length is None else as_integer(where, "a length", length) for length in given)
        if any(length is not None and length < 0 for length in lengths):
            raise ShapeError(f"{where}: a shape cannot have a negative length, got {lengths}.")
        return cls(lengths, dtypes.as_dtype(dtype))

    def fit(self, where: str, given: Any) -> Tensor:
        """`given` as a tensor of this pattern. Lists and numbers are converted; what has a dtype must have this one."""
        if isinstance(given, Tensor | np.ndarray) or is_cupy_array(given):
            tensor = given if isinstance(given, Tensor) else asarray(given)
        else:
            tensor = self._converted(where, given)
        if tensor.dtype != self.dtype:
            raise self._mismatch(where, f"{describe(tensor)}. Convert it with astype")
        pairs = zip(self.shape, tensor.shape, strict=False)
        if len(self.shape) != len(tensor.shape) or any(wanted not in (None, length) for wanted, length in pairs):
            raise self._mismatch(where, describe(tensor))
        return tensor

    def _converted(self, where: str, given: Any) -> Tensor:
        try:
            natural = asarray(given)
            if not natural.size or _RANKS[natural.dtype.kind] <= _RANKS[self.dtype.kind]:
                # Python's integers are checked for overflow, and NumPy's are not.
                plain = given.item() if isinstance(given, np.integer) else given
                return wrap(asarray(plain, dtype=self.dtype)._value)
        except (DTypeError, ShapeError, ScalarOverflowError) as error:
            raise self._mismatch(where, f"a {type(given).__name__}. {str(error).rstrip('.')}") from None
        raise self._mismatch(where, f"{describe(natural)}, which that dtype cannot hold")

    def _mismatch(self, where: str, got: str) -> ArgumentTypeError:
        return ArgumentTypeError(f"{where} should be {describe(self)}, got {got}.")


@final
class _Unknown(Abstract):
    """The data of an argument that `lower` was not given."""

    __slots__ = ("dtype", "shape", "size")

    def __init__(self, like: Pattern) -> None:
        self.shape, self.dtype, self.size = like.shape, like.dtype, math.prod(like.shape)

    def misuse(self) -> TracingError:
        return TracingError("lower: a new variable's first value depends on an argument. Pass the arguments.")


class _Parameter(NamedTuple):
    structure: tree.Structure
    patterns: list[Pattern]


class Fitted(NamedTuple):
    """A call's arguments after conversion, and the copies among them, each with what it held then."""

    args: list[Any]
    kwargs: dict[str, Any]
    copies: list[tuple[str, Any, list[Any]]]

    def check_copies(self) -> None:
        for where, made, held in self.copies:
            if list(map(id, _held_by(made))) != list(map(id, held)):
                raise TracingError(
                    f"{where} was converted to fit input_signature, so the function's write to it is lost. Pass "
                    "tensors, or write to a copy."
                )


def _held_by(thing: Any) -> list[Any]:
    return [thing._value] if isinstance(thing, Tensor) else tree.contents(thing)


def positional_parameters(f: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = parameters_of(f.forward if isinstance(f, tree.Model) else f).values()
    except (TypeError, ValueError):
        return []
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


@final
class Signature:
    def __init__(self, f: Callable[..., Any], name: str, entries: Any) -> None:
        if not isinstance(entries, tuple | list) or _is_pair(entries):
            raise ArgumentTypeError(
                f"function: input_signature is a list with an entry for each positional argument, such as "
                f"[((2, 3), 'float32')], got {entries!r}."
            )
        self._name = name
        self._declared = positional_parameters(f)
        self._parameters = []
        for position, entry in enumerate(entries):
            patterns: list[Pattern] = []
            structure = _parse(f"function: input_signature[{position}]", entry, patterns)
            self._parameters.append(_Parameter(structure, patterns))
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
            paths = tree.leaf_paths(structure, label)
            tensors = [pattern.fit(path, leaf) for pattern, path, leaf in zip(patterns, paths, leaves, strict=True)]
            new = [(path, x) for path, x, leaf in zip(paths, tensors, leaves, strict=True) if x is not leaf]
            if new:
                fitted.args[position] = pytree = tree.unflatten(structure, tensors)
                new += [(label, container) for container, _ in tree.containers(pytree, structure)]
                fitted.copies.extend((where, made, _held_by(made)) for where, made in new)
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
            for pattern, path in zip(patterns, tree.leaf_paths(structure, self._label(position)), strict=True):
                if None in pattern.shape:
                    raise ArgumentTypeError(
                        f"{path} is {describe(pattern)}, and lower needs every length. Pass it the arguments."
                    )
            fitted.args.append(
                tree.unflatten(structure, [as_array(wrap(Value(_Unknown(x), device))) for x in patterns])
            )
        return fitted


def _is_pair(thing: Any) -> bool:
    return isinstance(thing, tuple | list) and len(thing) == 2 and isinstance(thing[1], str | np.dtype | type)


def _parse(where: str, entry: Any, patterns: list[Pattern]) -> tree.Structure:
    if hasattr(entry, "shape") and hasattr(entry, "dtype") and not isinstance(entry, type):
        patterns.append(Pattern.of(where, entry.shape, entry.dtype))
        return None
    if _is_pair(entry):
        patterns.append(Pattern.of(where, *entry))
        return None
    structure = tree.flatten(entry)[1]
    if structure is None:
        raise ArgumentTypeError(
            f"{where}: expected (shape, dtype) pairs, or things with a shape and a dtype, got {entry!r}."
        )
    kind, keys, parts = structure
    children = tree.contents(entry)[-len(parts) :] if parts else []
    return kind, keys, tuple(_parse(where, child, patterns) for child in children)
