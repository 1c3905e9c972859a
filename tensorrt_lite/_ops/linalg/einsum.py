"""`einsum`, composed of diagonals, sums and matrix products."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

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
from tensorrt_lite._ops.linalg.einsum_equations import Term, contraction_order, from_sublists, parse
from tensorrt_lite._ops.linalg.products import grouped, matmul
from tensorrt_lite._ops.shape.shaping import RESHAPE, permute_dims
from tensorrt_lite._ops.statistics.reductions import sum as add_up

_MAX_IMITATED = 16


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


def _shaped(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else apply(RESHAPE, x, shape=shape)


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
    x, distinct = _shaped(x, tuple(length for length in x.shape if length != 1)), tuple(dict.fromkeys(term))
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
    return _Factor(_shaped(product, tuple(lengths[label] for label in term)), term)


def einsum(subscripts: Any, /, *operands: Any) -> Tensor:
    """Sums of products over labelled axes, in either of the two forms that `numpy.einsum` takes.

    Operands are contracted in pairs, in an order that keeps the work small. One operand with nothing to sum
    gives a view.
    """
    text, given = (subscripts, operands) if isinstance(subscripts, str) else from_sublists((subscripts, *operands))
    tensors = list(map(as_tensor, given))
    terms, output, lengths = parse(text, tuple(x.shape for x in tensors))
    if len(terms) == 1 and len(output) == len(lengths):
        return _rearranged(tensors[0], terms[0], output)
    tensors = promoted("einsum", *tensors)
    dtype = tensors[0].dtype
    factors = [_as_factor(in_dtype(x, dtypes.accumulator(dtype)), term) for x, term in zip(tensors, terms, strict=True)]
    for step in contraction_order(tuple(factor.term for factor in factors), output, tuple(lengths.items())):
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
