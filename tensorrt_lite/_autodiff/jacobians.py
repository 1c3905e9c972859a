"""Whole Jacobians, from the function that multiplies by their transpose."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tensorrt_lite._autodiff.backward import Ends, ancestors
from tensorrt_lite._autodiff.batching import vmap
from tensorrt_lite._autodiff.linearity import has_our_rules
from tensorrt_lite._autodiff.transposing import known, may_go_by_rows, noise_for, transpose
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, describe
from tensorrt_lite._core.dispatch import apply, copy_value
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ops.creation import full, iota
from tensorrt_lite._ops.elementwise.arithmetic import conj
from tensorrt_lite._ops.elementwise.logic import cast, isfinite, isnan, keep_where, where
from tensorrt_lite._ops.families import promote
from tensorrt_lite._ops.inspection import finfo
from tensorrt_lite._ops.requirements import refusing
from tensorrt_lite._ops.shape.shaping import RESHAPE, broadcast_to, moveaxis, reshape, stack
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite.errors import DTypeError, GradientCutError, NoGradientError, TracingError

# From a gradient or None for each target, to one for each source.
Pullback: TypeAlias = Callable[[list[Tensor | None]], Sequence[Tensor | None]]
Blocks: TypeAlias = list[list[Tensor | None]]

_COUPLED = "batch_jacobian: a row of the target depends on other rows of the source. In a trace, use jacobian."


def jacobian_blocks(
    pullback: Pullback, targets: Sequence[Tensor], sources: Sequence[Tensor], holomorphic: bool, ends: Ends
) -> Blocks:
    """For each target, its Jacobian by each source."""
    _check_complex(targets, sources, holomorphic)
    blocks = None
    with Override(placement="silent"):
        # Rows are summed over the components of a parallel target, and columns would be over those of a source.
        is_plain = all(x.device._width == 1 for x in (*targets, *sources))
        if is_plain and 2 * sum(x.size for x in sources) < sum(y.size for y in targets):
            nodes = ancestors([node for node, _ in ends if node])
            is_ours = all(node.op is None or has_our_rules(node.op, node.params) for node in nodes)
            blocks = _by_columns(pullback, targets, sources, is_ours)
        if blocks is None:
            alone = [functools.partial(_for_one, pullback, place, len(targets)) for place in range(len(targets))]
            blocks = [_by_rows(each, y, y.shape, sources) for each, y in zip(alone, targets, strict=True)]
        return [
            [_finished(block, y, x, y.shape + x.shape) for block, x in zip(row, sources, strict=True)]
            for row, y in zip(blocks, targets, strict=True)
        ]


def row_jacobian(pullback: Pullback, target: Tensor, source: Tensor, holomorphic: bool) -> Tensor | None:
    """The Jacobian of each row of `target` by the same row of `source`."""
    _check_complex([target], [source], holomorphic)
    with Override(placement="silent"):
        block: Tensor | None
        is_coupled = _are_coupled(pullback, target)
        if verdict := known(is_coupled):
            alone = [functools.partial(_for_one_row, pullback, target, row) for row in range(len(target))]
            block = stack([_by_rows(each, target, target.shape[1:], [source])[0] for each in alone])
        else:
            (block,) = _by_rows(lambda g: pullback([broadcast_to(g, target.shape)]), target, target.shape[1:], [source])
            block = None if block is None else moveaxis(block, 0, 1)
        if verdict is None and block is not None:
            block = refusing(block, is_coupled, _COUPLED)
        return _finished(block, target, source, target.shape + source.shape[1:])


def _rows_of(like: Tensor) -> Tensor:
    return iota(like.shape[:1] + (1,) * (like.ndim - 1), like.device)


def _for_one_row(pullback: Pullback, target: Tensor, row: int, given: Tensor) -> list[Tensor | None]:
    return [g if g is None else g[row] for g in pullback([keep_where(_rows_of(target) == row, given)])]


def _are_coupled(pullback: Pullback, target: Tensor) -> Tensor:
    """Scale each row's gradient by a power of two, which is exact, and see whether the source's rows follow.

    The powers spell a row's number in base 16, so any two rows have different ones in some pass.
    """
    verdict = full((), False, device=target.device)
    if len(target) < 2 or not target.size or (weights := noise_for([target], 0)[0]) is None:
        return verdict
    (plain,) = pullback([weights])
    if plain is None or not plain.size:
        return verdict

    def scaled(x: Tensor, shift: int) -> Tensor:
        digits = _rows_of(x) >> shift
        return x * cast((1 << (digits & 7)) * (1 - (digits & 8) // 4) / 16, x.dtype)

    axes, info = tuple(range(1, plain.ndim)), finfo(plain.dtype)
    for shift in range(0, (len(target) - 1).bit_length(), 4):
        expected, actual = scaled(plain, shift), pullback([scaled(weights, shift)])[0]
        # Atomic sums round by their order, and the smallest numbers are not scaled exactly.
        slack = 8 * info.eps * reductions.max(abs(expected), axes, keepdims=True) + 16 * info.smallest_normal
        verdict = verdict | reductions.any(abs(actual - expected) > slack)
    return verdict


def _check_complex(targets: Sequence[Tensor], sources: Sequence[Tensor], holomorphic: bool) -> None:
    source = next((x for x in sources if x.dtype.kind == "c"), None)
    if source is not None and not holomorphic:
        raise DTypeError(
            f"jacobian: an input is {describe(source)}, and only a holomorphic function has one complex Jacobian. "
            "Pass holomorphic=True if this is one. Otherwise use the real and imaginary parts as inputs."
        )
    if source is not None and any(dtypes.is_float(y.dtype) for y in targets):
        raise DTypeError("jacobian: a real result cannot be holomorphic. Use the real and imaginary parts as inputs.")


def _for_one(function: Callable[..., Any], place: int, count: int, given: Tensor) -> Any:
    return function([given if position == place else None for position in range(count)])


def _basis(like: Tensor, shape: Shape) -> Tensor:
    size = math.prod(shape)
    return cast(iota((size, *[1] * len(shape)), like.device) == iota(shape, like.device), like.dtype, like.device)


def _for_each(function: Callable[[Tensor], Sequence[Any]], basis: Tensor) -> list[Any]:
    if len(basis) != 1:
        try:
            return list(vmap(function, randomness="same")(basis))
        except TracingError:
            # A custom gradient that computes in NumPy takes one row at a time.
            if not len(basis):
                raise
    rows = [function(row) for row in basis]
    return [None if column[0] is None else stack(column) for column in zip(*rows, strict=True)]


def _by_rows(pullback: Callable[[Tensor], Any], target: Tensor, shape: Shape, sources: Sequence[Tensor]) -> list[Any]:
    if not dtypes.is_differentiable(target.dtype):
        return [None] * len(sources)
    basis = _basis(target, shape)
    blocks = [conj(x) if x is not None and x.dtype.kind == "c" else x for x in _for_each(pullback, basis)]
    if target.dtype.kind != "c" or all(x.dtype.kind == "c" for x in sources):
        return blocks
    # A real source's gradient holds one part of a complex derivative at a time.
    pairs = zip(blocks, _for_each(pullback, basis * 1j), strict=True)
    return [part if part is None or part.dtype.kind == "c" else part + 1j * other for part, other in pairs]


def _by_columns(
    pullback: Pullback, targets: Sequence[Tensor], sources: Sequence[Tensor], is_ours: bool
) -> Blocks | None:
    """A pass for each input element. None if some rule on the way cannot be transposed."""
    push = functools.partial(transpose, "a gradient", pullback, targets, is_ours=is_ours)
    token = may_go_by_rows.set(False)
    try:
        columns = [
            _for_each(functools.partial(_for_one, push, place, len(sources)), _basis(x, x.shape))
            for place, x in enumerate(sources)
        ]
    except (GradientCutError, NoGradientError):
        return None
    finally:
        may_go_by_rows.reset(token)
    # A rule may see only from a gradient's numbers that there is no answer, as when a loss depends on a basis.
    for blocks, x, g in zip(columns, sources, pullback(noise_for(targets, 0)), strict=True):
        if g is not None and (present := [block for block in blocks if block is not None]):
            is_hidden = reshape(isnan(g), x.size)
            for block in present:
                is_hidden = is_hidden & reductions.all(isfinite(block), tuple(range(1, block.ndim)))
            blocks[:] = [y if y is None else where(is_hidden, math.nan, y.T).T for y in blocks]
    return [
        [None if blocks[row] is None else moveaxis(blocks[row], 0, -1) for blocks in columns]
        for row in range(len(targets))
    ]


def _finished(block: Tensor | None, target: Tensor, source: Tensor, shape: Shape) -> Tensor | None:
    if block is None:
        return None
    dtype = promote(dtypes.accumulator(source.dtype), complex) if target.dtype.kind == "c" else source.dtype
    return wrap(copy_value(cast(apply(RESHAPE, block, shape=shape), dtype)._value, source.device))
