"""What eigenvalues and singular values need where they repeat.

Neither a repeated value nor its vector has a derivative, but the space that the vectors span has. So a
decomposition is differentiated as A V = V M. The matrix M is diagonal, but its derivatives fill the block of each
repeated value, and V does not turn within such a block. That is smooth to every order. The values are then read
from M by `spectrum`, which answers NaN to whatever would need more than that.

The rules of the primitives hold still whatever is a matter of choice in the vectors. A phase that LAPACK settles
smoothly gets its true derivative in `handed_out`. For the rest, reverse mode sees from the gradient whether the choice
matters, and forward mode is told to look.
"""

import functools
import math
import operator
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec, broadcast
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import example
from tensorrt_lite._core.schema import FLAG, one_of, require
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import full, home_of, iota, zeros_like
from tensorrt_lite._ops.elementwise.arithmetic import abs, conj, conjugated, imag, sign
from tensorrt_lite._ops.elementwise.logic import cast, greater, isfinite, keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import sin
from tensorrt_lite._ops.families import Elementwise, promote
from tensorrt_lite._ops.gradient_control import STAND_IN, constant, may_be_differentiated
from tensorrt_lite._ops.linalg.helpers import (
    MATRIX_AXES,
    diagonal_of,
    epsilon,
    nan_where,
    on_diagonal,
    require_matrices,
    skew_part,
    transposed,
)
from tensorrt_lite._ops.linalg.lapack import LapackOp, well_separated
from tensorrt_lite._ops.linalg.products import adjoint
from tensorrt_lite._ops.shape.shaping import concat, spread_all
from tensorrt_lite._ops.statistics.reductions import any, max, sum
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite.errors import DTypeError

# Zeros, whose derivative by `x` is NaN where `mask` holds. It stands for a term that cannot be known.
unknown_slope: Elementwise = Elementwise(
    "unknown_slope",
    "0",
    None,
    lambda g, mask: nan_where(mask, keep_where(mask, g)),
    inputs="mask x",
    compute=lambda xp, mask, x: xp.zeros(np.broadcast_shapes(mask.shape, x.shape), x.dtype),
    loop=lambda mask, x: (dtypes.bool_, promote(x), promote(x)),
    holomorphic=False,
    examples=[example(np.zeros((2, 1), bool), (3,))],
)


def largest(x: Tensor, axes: tuple[int, ...] = MATRIX_AXES) -> Tensor:
    """The largest size, or 0 if there is none."""
    return (max if x.size else sum)(abs(constant(x)), axes, keepdims=True)


def _is_rounding(differences: Tensor, m: Tensor) -> Tensor:
    """Whether LAPACK's errors could be all that tells values apart."""
    root = math.sqrt(m.shape[-1])
    # A wide margin would take distinct values of single precision for equal ones.
    roundings = 100 * root if dtypes.real_part(m.dtype) == dtypes.float64 else 12 + root
    return abs(differences) <= largest(m) * (epsilon(m) * roundings)


def equal_values(m: Tensor) -> Tensor:
    """For each pair of values on the diagonal of `m`."""
    values = diagonal_of(constant(m))
    return _is_rounding(values[..., None, :] - values[..., None], m)


def zero_values(m: Tensor) -> Tensor:
    """A row for each matrix."""
    return _is_rounding(diagonal_of(constant(m))[..., None, :], m)


def _is_significant(x: Tensor, scale: Tensor) -> Tensor:
    """Whether `x` is more than what rounding leaves when terms of size `scale` cancel."""
    return greater(abs(constant(x)), scale * epsilon(x) ** (1 / 3))


def nan_if_basis_matters(gradient: Tensor, turnings: Sequence[Tensor], upstream: Sequence[Tensor]) -> Tensor:
    """There is no gradient if the loss changes, by one of `turnings`, with a choice of vectors that is arbitrary."""
    # An upstream gradient may itself be no more than what cancelling has left, which the first term allows for.
    scale = epsilon(gradient) ** (1 / 6) + functools.reduce(operator.add, map(largest, upstream))
    matters = [any(_is_significant(turning, scale), MATRIX_AXES, keepdims=True) for turning in turnings]
    return nan_where(functools.reduce(operator.or_, matters), gradient)


def nan_if_moved(tangent: Tensor, x: Tensor, leeway: Tensor) -> Tensor:
    """The same for forward mode: there is no `tangent` of what changes, by `leeway`, with such a choice."""
    axes = tuple(range(x.ndim))
    sizes = [largest(keep_where(isfinite(part), part), axes) for part in (x, tangent)]
    return nan_where(_is_significant(leeway, epsilon(x) ** (1 / 6) + sizes[0] + sizes[1]), tangent)


def _infer_over_gaps(x: Shaped, m: Shaped, apart: Shaped, *, sign: int) -> Spec:
    require_matrices(m, square=True)
    if m.dtype.kind not in "fc" or not np.can_cast(m.dtype, x.dtype) or apart.dtype != dtypes.bool_:
        raise DTypeError(f"divide_by_gaps is not defined for {x.dtype}, {m.dtype} and {apart.dtype}.")
    return Spec(broadcast("divide_by_gaps", x.shape, m.shape, apart.shape), x.dtype)


def _over_gaps(xp: ModuleType, x: Array, m: Array, apart: Array, *, sign: int) -> Array:
    values = xp.diagonal(m, 0, m.ndim - 2, m.ndim - 1)
    return xp.where(apart, x / (values[..., None, :] + sign * values[..., None]), False)


def over_gaps(x: Tensor, m: Tensor, apart: Tensor, sign: int = -1) -> Tensor:
    """The y for which y m + sign m y is `x` in the elements that are `apart`, with zeros in the others."""
    return _OVER_GAPS(x, m, apart, sign=sign)


def _gaps_gradient(g: Tensor, m: Tensor, apart: Tensor, out: Tensor, sign: int) -> Tensor:
    solved, other = over_gaps(g, adjoint(m), apart, sign), adjoint(out)
    return keep_where(equal_values(m), -(other @ solved + sign * (solved @ other)))


def _gaps_tangent(t: Tensor, m: Tensor, apart: Tensor, out: Tensor, sign: int) -> Tensor:
    blocks = keep_where(equal_values(m), t)
    return over_gaps(-(out @ blocks + sign * (blocks @ out)), m, apart, sign)


_OVER_GAPS: LapackOp = LapackOp(
    "divide_by_gaps",
    inputs="x m apart",
    params={"sign": one_of(1, -1)},
    infer=_infer_over_gaps,
    kernel=_over_gaps,
    vjp=[lambda g, m, apart, sign: over_gaps(g, adjoint(m), apart, sign), _gaps_gradient, None],
    jvp=[lambda t, m, apart, sign: over_gaps(t, m, apart, sign), _gaps_tangent, None],
    examples=[example((2, 3, 3), well_separated(3, 3), ~np.eye(3, dtype=bool), sign=sign) for sign in (-1, 1)],
)


def _unsettled(m: Tensor, zero_repeats: bool) -> Tensor:
    """The elements of `m` whose changes would turn the vectors. A zero singular value meets its own negative."""
    others = equal_values(m) & ~on_diagonal(m)
    return others | (on_diagonal(m) & zero_values(m)) if zero_repeats else others


def _exact_ties(m: Tensor, zero_repeats: bool) -> Tensor:
    """Those of `_unsettled` that not even rounding tells apart, as in a diagonal matrix."""
    values = diagonal_of(constant(m))[..., None, :]
    return where(on_diagonal(m), zero_repeats & (values == 0), values == transposed(values))


def _trifle(x: Tensor) -> float:
    """Far below the rounding of a unit vector, but with room for products."""
    return 2.0 ** (-300 if dtypes.real_part(x.dtype) == dtypes.float64 else -50)


def spectrum_tangent(t: Tensor, m: Tensor, zero_repeats: bool = False) -> Tensor:
    # Second derivatives depend on how the loss treats two values as they part, which no rule is told.
    return diagonal_of(t) + sum(conjugated(unknown_slope(_unsettled(m, zero_repeats), m)) * t, -1)


def spectrum_gradient(g: Tensor, m: Tensor, zero_repeats: bool = False) -> Tensor:
    return keep_where(on_diagonal(g), g[..., None, :]) + unknown_slope(_unsettled(m, zero_repeats), m)


def _spectrum_tangent(t: Tensor, m: Tensor, vectors: Sequence[Tensor], zero_repeats: bool) -> list[Tensor | None]:
    change = spectrum_tangent(t, m, zero_repeats)
    if vectors:
        # These are not the tangents that go with the vectors', so the two must not be combined.
        moves = _unsettled(m, zero_repeats) & (_is_significant(t, largest(t)) | on_diagonal(m))
        change = nan_where(any(moves, -1) | any(moves, -2), change)
    return [change, *[None] * len(vectors)]


def _spectrum_gradient(g: Sequence[Tensor | None], m: Tensor, vectors: Sequence[Tensor], zero_repeats: bool) -> Tensor:
    by_values, by_vectors = g[0], [each for each in g[1:] if each is not None]
    if by_values is None:
        return zeros_like(m)
    gradient = spectrum_gradient(by_values, m, zero_repeats)
    if not by_vectors:
        return gradient
    # A loss of both, such as one of V f(M) V^H, needs the slope of f between repeated values.
    row, distinct, unsettled = by_values[..., None, :], ~on_diagonal(m), _unsettled(m, zero_repeats)
    mixes = _is_significant(row - keep_where(distinct, by_values[..., None]), largest(row))
    for each in by_vectors:
        mixes = mixes | (distinct & any(each[..., : m.shape[-1]] != 0, -2, keepdims=True))
    # Where f is zero the vectors get no gradient, and those along the axes give every value the same one.
    is_plain = any(abs(constant(vectors[-1][..., : m.shape[-1]])) <= _trifle(m), -2, keepdims=True)
    mixes = mixes | (_exact_ties(m, zero_repeats) & is_plain & (row != 0))
    # The added term tells the same to a forward mode that is derived from this rule.
    return nan_where(unsettled & mixes, gradient + unknown_slope(unsettled, row))


def _infer_spectrum(m: Shaped, *vectors: Shaped, zero_repeats: bool) -> list[Spec]:
    for x in vectors:
        require(len(x.shape) >= 2 and x.shape[:-2] == m.shape[:-2], "{} holds no vectors for {}", x, m)
    return [Spec(m.shape[:-1], m.dtype), *[Spec(x.shape, x.dtype) for x in vectors]]


_SPECTRUM: LapackOp = LapackOp(
    "spectrum",
    square=True,
    inputs="m *vectors",
    params={"zero_repeats": FLAG},
    infer=_infer_spectrum,
    kernel=lambda xp, m, *vectors, **_: [x.copy() for x in (xp.diagonal(m, 0, m.ndim - 2, m.ndim - 1), *vectors)],
    vjp=[_spectrum_gradient, lambda g, position: g[position]],
    jvp=[_spectrum_tangent, lambda t, out, position: [t if i == position else None for i in range(len(out))]],
    batch=lambda *inputs, **params: _SPECTRUM.results(*spread_all(*inputs), **params),
    many_outputs=True,
    examples=[
        example(well_separated(2, 2), (3, 2), zero_repeats=True),
        example(well_separated(2, 3, 3), zero_repeats=False),
    ],
)


def spectrum(m: Tensor, *vectors: Tensor, zero_repeats: bool = False) -> list[Tensor]:
    """The values on the diagonal of `m`, and the `vectors`, whose columns go with them."""
    return _SPECTRUM.results(m, *vectors, zero_repeats=zero_repeats)


def scattered(shape: tuple[int, ...], like: Tensor, seed: int = 0) -> Tensor:
    """Real numbers with no pattern that a loss could share."""
    return cast(sin(sin(iota(shape, home_of(like)) + (1 + seed / 7)) * 1000), like.dtype)


def _for_columns(row: Tensor, x: Tensor, rest: bool | int) -> Tensor:
    """A row with an entry for each value, extended to the further columns of `x`."""
    if not (count := x.shape[-1] - row.shape[-1]):
        return row
    return concat([row, full((*row.shape[:-1], count), rest, dtype=row.dtype, device=home_of(row))], axis=-1)


def _change_of_null_space(x: Tensor, m: Tensor) -> Tensor:
    """A turn among the vectors of zero singular values and the further ones. Its low rank keeps it from being cubic."""
    is_null = transposed(_for_columns(zero_values(m), x, True))
    a, b = (keep_where(is_null, scattered((x.shape[-1], 1), x, seed)) for seed in (1, 2))
    change = (x @ a) * transposed(b) - (x @ b) * transposed(a)
    return change + (x @ a) * transposed(a) * 1j if x.dtype.kind == "c" else change


def _has_free_phase(m: Tensor, vectors: Tensor) -> Tensor:
    """For each column. LAPACK makes the first row real, for an SVD in the shorter vectors."""
    first = constant(vectors[..., :1, :])
    # A small anchor makes a phase so steep that its rounding would swamp the derivatives that do not depend on it.
    is_loose: Tensor = (abs(imag(first)) > epsilon(m) ** 0.5 * abs(first)) | (abs(first) < epsilon(m) ** 0.25)
    return is_loose | any(equal_values(m) & ~on_diagonal(m), -2, keepdims=True)


def arbitrary_changes(m: Tensor, *given: Tensor, is_anchored: bool = True) -> list[Tensor]:
    """A direction for each set of vectors in which it remains one. The arguments are those of `handed_out`."""
    vectors, within = list(map(constant, given)), keep_where(equal_values(m), skew_part(scattered(m.shape[-2:], m)))
    if is_anchored and m.dtype.kind == "c" and m.size:
        phases = scattered(m.shape[-1:], m) * 1j
        within = within + keep_where(on_diagonal(m) & _has_free_phase(m, vectors[-1]), phases)
    changes = [_for_columns(x[..., : m.shape[-1]] @ within, x, 0) for x in vectors]
    return changes if len(changes) == 1 else [changes[0] + _change_of_null_space(vectors[0], m), changes[1]]


def handed_out(m: Tensor, *given: Tensor, is_anchored: bool = True, zero_repeats: bool = False) -> list[Tensor]:
    """The values and the vectors. Of two sets, the shorter comes last. With `is_anchored`, its first row is real."""
    vectors = list(given)
    if not m.size or not may_be_differentiated(m):
        return spectrum(m, *vectors, zero_repeats=zero_repeats)
    if is_anchored and m.dtype.kind == "c":
        anchors = vectors[-1][..., :1, :]
        phases = sign(where(_has_free_phase(m, anchors), 1, conj(anchors) * constant(anchors)))
        vectors = [apply(STAND_IN, constant(x), x * _for_columns(phases, x, 1)) for x in vectors]
    # Exact zeros could hide from the gradient that a loss mixes the values and the vectors of a repeated value.
    is_tied = any(_exact_ties(m, zero_repeats), -2, keepdims=True)
    for place, x in enumerate(vectors):
        filled = x + scattered(x.shape[-2:], x, place) * _trifle(x)
        vectors[place] = where(_for_columns(is_tied, x, False) & (x == 0), filled, x)
    return spectrum(m, *vectors, zero_repeats=zero_repeats)
