"""Reverse-mode derivatives of bounded values. The tests check them against finite differences."""

import numpy as np

from tests.generated import bounds
from tests.generated.bounds import Bounded


class Unfit(ValueError):
    """The oracle has no answer, so the generator has to draw another step."""


class Node:
    """`pulls` has an operand's node, and a function from this value's gradient to its share, for each operand."""

    recorded = None

    def __init__(self, like, pulls=()):
        self.shape, self.dtype, self.pulls, self.terms = like.shape, like.dtype, pulls, []
        Node.recorded.append(self)

    def gradient(self):
        if len(self.terms) < 2:
            return self.terms[0] if self.terms else Bounded(np.zeros(self.shape, self.dtype))
        return bounds.summed(lambda *terms: sum(terms), self.terms, adding=self.dtype)

    def receive(self, term):
        """Undo broadcasting and promotion. Either may come first, so the sum is bounded in the narrower dtype."""
        if term.dtype != self.dtype:
            term = loosened(bounds.cast(term, self.dtype), 1)
        if term.shape != self.shape:
            added = term.ndim - len(self.shape)
            axes = (*range(added), *(added + axis for axis, length in enumerate(self.shape) if length == 1))
            term = bounds.summed(lambda x: x.sum(axes).reshape(self.shape), [term])
        self.terms.append(term)


def node_of(result, pulls):
    """The node of a result, given each operand with its pull. There is none unless one of them is watched."""
    watched = [(x.node, pull) for x, pull in pulls if getattr(x, "node", None) is not None]
    if not watched or not bounds.is_inexact(result.dtype):
        return None
    if result.dtype.kind == "c":
        raise Unfit("complex gradients have no bounds here")
    return Node(result, watched)


def run_backward(nodes):
    for node in reversed(nodes):
        if node.terms and node.pulls:
            gradient = node.gradient()
            for operand, pull in node.pulls:
                operand.receive(pull(gradient))


def loosened(x, ulps):
    """For a result that has several formulas, which round differently."""
    return Bounded(x.value, x.error + bounds.rounding(x.value, x.error, ulps))


def chained(g, slope, parts, ulps):
    """`g * slope`, from any formula in `parts`. It is unknown where a formula's own steps might overflow."""
    term = bounds.pointwise(np.multiply, [g, slope])
    info = bounds.limits(term.dtype)
    sizes = np.broadcast_arrays(*[bounds.size(x.value) + x.error for x in (g, slope, *parts)])
    largest = np.max(sizes, axis=0)
    error = term.error + bounds.unknown_where(~(largest < float(info.max) ** 0.5 / 4))
    if ulps:
        # A step that underflows is off by a subnormal, which the later steps magnify.
        underflow = float(info.smallest_normal if term.dtype.itemsize > 2 else info.smallest_subnormal)
        error = error + bounds.rounding(term.value, term.error, ulps) + underflow * (1 + largest) ** 2
    return Bounded(term.value, error)
