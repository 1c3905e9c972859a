"""Permutations and samples of a population. Gradients reach the elements that were drawn."""

import math
import operator
from collections.abc import MutableSequence
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, as_axis
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.creation import DeviceLike, home_of, iota
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.elementwise.transcendental import log
from tensorrt_lite._ops.indexing.gather_scatter import GATHER
from tensorrt_lite._ops.indexing.subscripts import take_along_axis
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._ops.shape.shaping import reshape, roll
from tensorrt_lite._ops.statistics import reductions, sorting
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, ShapeError
from tensorrt_lite.random._distributions import Parameter, Size, doubled, shape_for, shape_of, without_gradient
from tensorrt_lite.random._stream import Stream


def _population(name: str, given: TensorLike, axis: int) -> tuple[Tensor | None, int, int]:
    """The elements, unless an integer stands for its range; the axis; and their number."""
    x = as_tensor(given)
    if x.ndim:
        along = as_axis(name, axis, x.ndim)
        return x, along, x.shape[along]
    if x.dtype.kind not in "iu" or (count := operator.index(given)) < 0:
        raise ArgumentError(f"{name}: expected an integer from 0 up, or an array with an axis, got {given!r}.")
    return None, as_axis(name, axis, 1), count


def _probabilities(given: TensorLike, count: int, needed: int) -> Parameter:
    p = without_gradient("choice", "p", given)
    if shape_of(p) != (count,):
        raise ShapeError(f"choice: expected p to have shape ({count},), got {shape_of(p)}.")
    tolerance = 2.0 ** ((1 - dtypes.significant_bits(p.dtype)) / 2) if dtypes.is_float(p.dtype) else 0
    is_bad = (p < 0).any() | ~(abs(p.sum(dtype=dtypes.float64) - 1) <= tolerance)
    p = refusing(p, is_bad, "choice: p has to add up to 1, with no element negative or NaN.")
    if needed:
        p = refusing(p, (p > 0).sum() < needed, f"choice: without replacement, p needs {needed} positive elements.")
    return p


class Choosing(Stream):
    __slots__ = ()

    def _order(self, shape: Shape, axis: int, device: DeviceLike) -> Tensor:
        keys = self._bits(shape, device)
        with Override(device=keys.device):
            return sorting.argsort(keys, axis=axis)

    @entry_point
    def permutation(self, x: TensorLike, axis: int = 0, *, device: DeviceLike = None) -> Tensor:
        """A copy with the slices along `axis` in random order. An integer stands for its range."""
        elements, along, count = _population("permutation", x, axis)
        order = self._order((count,), 0, device or home_of(elements))
        return order if elements is None else apply(GATHER, elements, order, axis=along, device=order.device)

    @entry_point
    def permuted(self, x: TensorLike, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
        """A copy in which each line along `axis` has an order of its own. With no axis, all elements mix."""
        x = as_tensor(x)
        if out is not None and (not isinstance(out, Tensor) or (out.shape, out.dtype) != (x.shape, x.dtype)):
            raise ArgumentError(f"permuted: out has to be a tensor of shape {x.shape} and dtype {x.dtype}.")
        shape, along = ((x.size,), 0) if axis is None else (x.shape, as_axis("permuted", axis, x.ndim))
        order = self._order(shape, along, home_of(x))
        with Override(device=order.device):
            result = reshape(take_along_axis(reshape(x, shape), order, axis=along), x.shape, copy=True)
        if out is None:
            return result
        out[...] = result
        return out

    @entry_point
    def shuffle(self, x: Any, axis: int = 0) -> None:
        """`permutation` in place, of a tensor, a NumPy array or a list."""
        if isinstance(x, Tensor):
            x[...] = self.permutation(x, as_axis("shuffle", axis, x.ndim))
        elif isinstance(x, np.ndarray):
            along = as_axis("shuffle", axis, x.ndim)
            x[...] = x.take(self.permutation(x.shape[along]).numpy(), along)
        elif isinstance(x, MutableSequence) and axis == 0:
            for place, item in enumerate([x[position] for position in self.permutation(len(x)).tolist()]):
                x[place] = item
        else:
            raise ArgumentTypeError(f"shuffle: expected a tensor, an array, or a list and axis 0, got {type(x)}.")

    def _distinct(self, count: int, wanted: int, device: DeviceLike) -> Tensor:
        """`wanted` different positions below `count`."""
        spare = 2 * wanted + 64
        if count < 16 * spare:
            order = self._order((count,), 0, device)
            return apply(GATHER, order, iota((wanted,), order.device), axis=0)
        # Of a large population, the first draws that repeat no earlier one. Too few has a chance below 2**-200.
        drawn = self._below(count, (spare,), device)
        with Override(device=drawn.device):
            order = sorting.argsort(drawn)
            ranked = cast(apply(GATHER, drawn, order, axis=0), dtypes.int64)
            is_repeat = (ranked == roll(ranked, 1)) & (iota((spare,), None) > 0)
            return apply(GATHER, ranked, sorting.argsort(order + spare * is_repeat)[:wanted], axis=0)

    def _weighted(self, p: Parameter, wanted: int, replace: bool, device: DeviceLike) -> Tensor:
        levels = self._levels((wanted,) if replace else p.shape, device)
        with Override(device=levels.device):
            p = doubled(p)
            if not replace:
                # A race of exponential clocks gives the order of drawing one after the other.
                return sorting.argsort(log(-log(levels)) - log(p))[:wanted]
            # What has no chance goes first, where no rounding of the running sum can give it one.
            order = sorting.argsort(p != 0)
            totals = reductions.cumulative_sum(apply(GATHER, p, order, axis=0))
            places = sorting.search(totals[:-1], levels * totals[-1], "left")
            return apply(GATHER, order, places, axis=0)

    @entry_point
    def choice(
        self,
        a: TensorLike,
        size: Size = None,
        replace: bool = True,
        p: TensorLike = None,
        axis: int = 0,
        shuffle: bool = True,
        *,
        device: DeviceLike = None,
    ) -> Tensor:
        """Slices of `a` along `axis`, each with its chance in `p`. The order is random whatever `shuffle` allows."""
        (elements, along, count), shape = _population("choice", a, axis), shape_for("choice", size)
        wanted = math.prod(shape)
        if wanted and (not count or (wanted > count and not replace)):
            raise ArgumentError(f"choice: cannot draw {wanted} of {count} elements with replace={replace}.")
        if p is not None:
            p = _probabilities(p, count, 0 if replace else wanted)
            positions = self._weighted(p, wanted, replace, device or home_of(elements, p))
        elif replace:
            positions = self._below(count, (wanted,), device or home_of(elements))
        else:
            positions = self._distinct(count, wanted, device or home_of(elements))
        with Override(device=positions.device):
            positions = reshape(cast(positions, dtypes.int64), shape, copy=True)
            return positions if elements is None else apply(GATHER, elements, positions, axis=along)
