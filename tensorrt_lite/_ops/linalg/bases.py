"""The vectors that a decomposition hands out, and what is a matter of choice in them.

The rules of the primitives hold every such choice still. A phase that LAPACK settles smoothly gets its true derivative
here. For the rest, reverse mode sees from the gradient whether the choice matters, and forward mode is told to look.
"""

from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.creation import full, home_of, iota
from tensorrt_lite._ops.elementwise.arithmetic import abs, conj, imag, sign
from tensorrt_lite._ops.elementwise.logic import cast, keep_where, where
from tensorrt_lite._ops.elementwise.transcendental import sin
from tensorrt_lite._ops.gradient_control import STAND_IN, may_be_differentiated
from tensorrt_lite._ops.linalg.helpers import constant, epsilon, on_diagonal, skew_part, transposed
from tensorrt_lite._ops.linalg.ties import equal_values, exact_ties, spectrum, trifle, zero_values
from tensorrt_lite._ops.shape.shaping import concat
from tensorrt_lite._ops.statistics.reductions import any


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
    is_tied = any(exact_ties(m, zero_repeats), -2, keepdims=True)
    for place, x in enumerate(vectors):
        filled = x + scattered(x.shape[-2:], x, place) * trifle(x)
        vectors[place] = where(_for_columns(is_tied, x, False) & (x == 0), filled, x)
    return spectrum(m, *vectors, zero_repeats=zero_repeats)
