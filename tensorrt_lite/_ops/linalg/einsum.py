"""`einsum`: its language, the order in which to contract, and the diagonals, sums and products that it is made of."""

import functools
import operator
import string
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.layout import Axis, Layout
from tensorrt_lite._base.shapes import Shape, replace_axis
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.order import ordered
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import home_of, iota
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.handles.views import Change, Origin, layout_of, tie
from tensorrt_lite._ops.indexing.gather_scatter import GATHER, SCATTER
from tensorrt_lite._ops.inspection import in_dtype, promoted
from tensorrt_lite._ops.linalg.products import grouped, matmul
from tensorrt_lite._ops.shape.shaping import RESHAPE, permute_dims, with_shape
from tensorrt_lite._ops.statistics.reductions import sum as add_up
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, ShapeError

# A label for each axis: a letter, or ".1" for the last of the axes that "..." stands for, ".2" before it, and so on.
Term: TypeAlias = tuple[str, ...]

# In the order of NumPy's numbers for them.
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_PLANS_KEPT = 512
_MAX_IMITATED = 16


def _spelled(labels: Any) -> str:
    try:
        numbers = [label if label is ... else operator.index(label) for label in labels]
    except TypeError:
        raise ArgumentTypeError(f"einsum: expected a list of integers and ..., got {labels!r}.") from None
    if any(number is not ... and not 0 <= number < len(_LETTERS) for number in numbers):
        raise ArgumentError(f"einsum: expected labels from 0 to {len(_LETTERS) - 1}, got {labels!r}.")
    return "".join("..." if number is ... else _LETTERS[number] for number in numbers)


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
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
def _parse(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[tuple[Term, ...], Term, dict[str, int]]:
    """The terms of the operands and of the output, and the length of each label."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(shapes):
        raise ArgumentError(f"einsum: {subscripts!r} has terms for {len(texts)} operands, got {len(shapes)}.")
    terms = tuple(map(_term, texts, shapes))
    return terms, _output(output if arrow else None, terms), _lengths(subscripts, terms, shapes)


@functools.lru_cache(_PLANS_KEPT)
def _contraction_order(terms: tuple[Term, ...], output: Term, lengths: tuple[tuple[str, int], ...]) -> list[list[int]]:
    """For each step, the places of the operands that it takes off the list, last first. Its result joins the end."""
    if len(terms) < 3:
        return [list(reversed(range(len(terms))))]
    from opt_einsum import paths

    sizes = {label: max(length, 1) for label, length in lengths}
    return [sorted(step, reverse=True) for step in paths.auto(list(map(frozenset, terms)), frozenset(output), sizes)]


class _Factor(NamedTuple):
    """A tensor whose axes have distinct labels."""

    tensor: Tensor
    term: Term

    def merged(self, *groups: Sequence[str]) -> Tensor:
        """The tensor with an axis for each group of labels. Labels that it lacks count as length 1."""
        return grouped(self.tensor, *[[self.term.index(a) for a in group if a in self.term] for group in groups])

    def summed_to(self, needed: Collection[str]) -> "_Factor":
        axes = [axis for axis, label in enumerate(self.term) if label not in needed]
        if not axes:
            return self
        return _Factor(add_up(self.tensor, axes, dtype=self.tensor.dtype), tuple(a for a in self.term if a in needed))


def _rearranged(x: Tensor, term: Term, wanted: Term) -> Tensor:
    """A view with an axis for each label, which runs along the diagonal of the axes that share it."""
    if len(term) == len(wanted):
        return permute_dims(x, [term.index(label) for label in wanted])
    ones = (1,) * len(wanted)
    grids = {a: iota(replace_axis(ones, i, x.shape[term.index(a)]), home_of(x)) for i, a in enumerate(wanted)}
    indices = [grids[label] for label in term]
    result, positions = apply(GATHER, x, *indices, axis=0), tuple(index._value for index in indices)
    if x.device is None:
        return result
    axes = list(zip(term, layout_of(x).axes, strict=True))
    strides = [sum(axis.stride for label, axis in axes if label == each) for each in wanted]
    layout = Layout(tuple(map(Axis, result.shape, strides)))
    origin = Origin(
        x, GATHER, {"axis": 0}, lambda _, new, at: Change(SCATTER, [new, *positions], at), layout, positions
    )
    return tie(result, origin)


def _as_factor(x: Tensor, term: Term) -> _Factor:
    """Without its axes of length 1, a tensor has the full length of each of its labels."""
    term = tuple(label for label, length in zip(term, x.shape, strict=True) if length != 1)
    x, distinct = with_shape(x, tuple(length for length in x.shape if length != 1)), tuple(dict.fromkeys(term))
    return _Factor(x if term == distinct else _rearranged(x, term, distinct), distinct)


def _contract(x: _Factor, y: _Factor, needed: set[str], lengths: dict[str, int]) -> _Factor:
    x, y = x.summed_to({*needed, *y.term}), y.summed_to({*needed, *x.term})
    batch = [label for label in x.term if label in y.term and label in needed]
    inner = [label for label in x.term if label in y.term and label not in needed]
    rows, columns = [a for a in x.term if a not in y.term], [a for a in y.term if a not in x.term]
    term = (*batch, *rows, *columns)
    if not inner or (batch and not rows and not columns):
        # Products of matrices with one row or column each are slow, and unlike these they do not fuse.
        axes = [[label] for label in (*term, *inner)]
        return _Factor(x.merged(*axes) * y.merged(*axes), (*term, *inner)).summed_to(term)
    front = [batch] if batch else []
    product = matmul(x.merged(*front, rows, inner), y.merged(*front, inner, columns))
    return _Factor(with_shape(product, tuple(lengths[label] for label in term)), term)


def einsum(subscripts: Any, /, *operands: Any) -> Tensor:
    """Sums of products over labelled axes, in either of the two forms that `numpy.einsum` takes.

    Operands are contracted in pairs, in an order that keeps the work small. One operand with nothing to sum
    gives a view.
    """
    text, given = (subscripts, operands) if isinstance(subscripts, str) else _from_sublists((subscripts, *operands))
    tensors = list(map(as_tensor, given))
    terms, output, lengths = _parse(text, tuple(x.shape for x in tensors))
    if len(terms) == 1 and len(output) == len(lengths):
        return _rearranged(tensors[0], terms[0], output)
    tensors = promoted("einsum", *tensors)
    dtype = tensors[0].dtype
    factors = [_as_factor(in_dtype(x, dtypes.accumulator(dtype)), term) for x, term in zip(tensors, terms, strict=True)]
    for step in _contraction_order(tuple(factor.term for factor in factors), output, tuple(lengths.items())):
        chosen = [factors.pop(place) for place in step]
        result = chosen.pop()
        while chosen:
            other = chosen.pop()
            needed = set(output).union(*[factor.term for factor in (*factors, *chosen)])
            result = _contract(result, other, needed, lengths)
        factors.append(result)
    total = factors[0].summed_to(output).merged(*[[label] for label in output])
    # The last op also makes sure of a new handle, where there was nothing else to do.
    made = cast(apply(RESHAPE, total, shape=total.shape), dtype)
    # NumPy's own loops over every label at once.
    return ordered(made, _by_numpy, tensors, text) if len(lengths) + len(tensors) <= _MAX_IMITATED else made


def _by_numpy(*operands_and_text: Any) -> Any:
    return np.einsum(operands_and_text[-1], *operands_and_text[:-1])
