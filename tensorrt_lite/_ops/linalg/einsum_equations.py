"""The language of `einsum`, and the order in which to contract."""

import functools
import operator
import string
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorrt_lite._base.shapes import Shape
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, ShapeError

# A label for each axis: a letter, or ".1" for the last of the axes that "..." stands for, ".2" before it, and so on.
Term: TypeAlias = tuple[str, ...]

# In the order of NumPy's numbers for them.
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_PLANS_KEPT = 512


class Equation(NamedTuple):
    terms: tuple[Term, ...]
    output: Term
    lengths: dict[str, int]


def _spelled(labels: Any) -> str:
    try:
        numbers = [label if label is ... else operator.index(label) for label in labels]
    except TypeError:
        raise ArgumentTypeError(f"einsum: expected a list of integers and ..., got {labels!r}.") from None
    if any(number is not ... and not 0 <= number < len(_LETTERS) for number in numbers):
        raise ArgumentError(f"einsum: expected labels from 0 to {len(_LETTERS) - 1}, got {labels!r}.")
    return "".join("..." if number is ... else _LETTERS[number] for number in numbers)


def from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and operands of the form `operand, labels, operand, labels, ..., [output labels]`."""
    if len(arguments) < 2:
        raise ArgumentError("einsum: expected subscripts and operands, or each operand followed by its labels.")
    output = f"->{_spelled(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(_spelled, arguments[1::2])) + output, arguments[:-1:2]


def _split(text: str) -> tuple[str, str, str]:
    before, dots, after = text.partition("...")
    if not set(before + after) <= set(_LETTERS):
        raise ArgumentError(f"einsum: a term is made of letters and at most one '...', got {text!r}.")
    return before, dots, after


def _unnamed(count: int) -> Term:
    return tuple(f".{place}" for place in range(count, 0, -1))


def _term(text: str, shape: Shape) -> Term:
    before, dots, after = _split(text)
    spare = len(shape) - len(before + after)
    if spare < 0 or (spare and not dots):
        raise ShapeError(f"einsum: the term {text!r} does not fit shape {shape}. Give each axis a letter, or use ...")
    return (*before, *_unnamed(spare), *after)


def _output(text: str | None, terms: Sequence[Term]) -> Term:
    labels = [label for term in terms for label in term]
    unnamed = _unnamed(len({label for label in labels if label.startswith(".")}))
    if text is None:
        return (*unnamed, *[letter for letter in _LETTERS if labels.count(letter) == 1])
    before, dots, after = _split(text)
    if unnamed and not dots:
        raise ArgumentError(f"einsum: the operands have axes under '...', so the output {text!r} needs '...' too.")
    if len(set(before + after)) != len(before + after) or not set(before + after) <= set(labels):
        raise ArgumentError(f"einsum: each letter of the output must occur once, and in some operand; got {text!r}.")
    return (*before, *unnamed, *after)


def _lengths(subscripts: str, terms: Sequence[Term], shapes: Sequence[Shape]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, length in zip(term, shape, strict=True):
            known = lengths.get(label, 1)
            # A length of 1 broadcasts between operands, but not within one.
            if shape[term.index(label)] != length or (known != length and 1 not in (known, length)):
                raise ShapeError(
                    f"einsum: in {subscripts!r}, the axes under {label if label.isalpha() else '...'!r} must be "
                    f"equally long, got shapes {', '.join(map(str, shapes))}."
                )
            lengths[label] = known if length == 1 else length
    return lengths


@functools.lru_cache(_PLANS_KEPT)
def parse(subscripts: str, shapes: tuple[Shape, ...]) -> Equation:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(shapes):
        raise ArgumentError(f"einsum: {subscripts!r} has terms for {len(texts)} operands, got {len(shapes)}.")
    terms = tuple(map(_term, texts, shapes))
    return Equation(terms, _output(output if arrow else None, terms), _lengths(subscripts, terms, shapes))


@functools.lru_cache(_PLANS_KEPT)
def contraction_order(terms: tuple[Term, ...], output: Term, lengths: tuple[tuple[str, int], ...]) -> list[list[int]]:
    """For each step, the places of the operands that it takes off the list, last first. Its result joins the end."""
    if len(terms) < 3:
        return [list(reversed(range(len(terms))))]
    from opt_einsum import paths

    sizes = {label: max(length, 1) for label, length in lengths}
    return [sorted(step, reverse=True) for step in paths.auto(list(map(frozenset, terms)), frozenset(output), sizes)]
