"""What the functions that programs call in loops come to on small NumPy arrays. See `_ops/shortcut`.

Each takes only the arguments for which it gives the bits, dtype and memory order of its function. Any other call
raises, which leaves it to that function. So no `out` or `where` reaches NumPy.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrt_lite._base.tracebacks import entry_point, trim, trims
from tensorrt_lite._ops.linalg.products import small_product
from tensorrt_lite._ops.shortcut.functions import NUMBERS, Function, like_numpy, on_arrays, viewing
from tensorrt_lite._ops.shortcut.ufuncs import like_operator

# A result that outgrows its operands is left to the executor from this size on.
_LARGE = 1 << 16
_SHORT = 32


def _only(condition: Any) -> None:
    if not condition:
        raise NotImplementedError


def _plain(x: Any) -> Any:
    """NumPy is more lenient with no axes, warns of no elements, and adds halves without widening them."""
    if x.ndim and x.size and x.dtype.char != "e":
        return x
    raise NotImplementedError


def _real(x: Any) -> Any:
    """A complex product or quotient is rounded in more ways than one."""
    _only(x.dtype.kind == "f")
    return _plain(x)


def _folding(fold: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: fold(_plain(a), axis, keepdims=keepdims)


def _mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = _real(a).sum(axis, keepdims=keepdims)
    return total / (a.size // total.size)


def _var(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _mean(np.square(a - _mean(a, axis, keepdims=True)), axis, keepdims=keepdims)


def _ours(array: Any) -> Any:
    """Of what NumPy makes from sizes and a dtype."""
    _only(array.size < _LARGE and array.dtype.type in NUMBERS and array.dtype.isnative)
    return array


def _filling(value: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def filled(array: Any) -> Any:
        _ours(array).fill(value)
        return array

    return (
        lambda shape, dtype=None: filled(np.empty(shape, dtype)) if type(shape) in (int, tuple) else None,
        lambda a, dtype=None: filled(np.empty_like(_plain(a), dtype)),
    )


def _arange(*ends: Any) -> Any:
    _only(len(ends) <= 3 and all(type(end) is int and abs(end) < _LARGE for end in ends))
    return np.arange(*ends)


def _cross(a: Any, b: Any) -> Any:
    _only(_real(a).shape == _real(b).shape == (3,))
    return a.take((1, 2, 0)) * b.take((2, 0, 1)) - a.take((2, 0, 1)) * b.take((1, 2, 0))


def _norm(x: Any, *, axis: Any = None) -> Any:
    return np.sqrt(np.add.reduce(np.square(_real(x)), None if axis is None else operator.index(axis)))


def _outer(a: Any, b: Any) -> Any:
    _only(a.size * b.size < _LARGE)
    return a.ravel()[:, None] * b.ravel()


def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    _only(type(repeats) is int and a.size * repeats < _LARGE)
    return _plain(a).repeat(repeats, axis)


def _reshape(a: Any, /, shape: Any, order: str = "C", *, copy: None = None) -> Any:
    # NumPy takes any negative length for -1.
    _only(order == "C" and copy is None and min((shape,) if type(shape) is int else shape) >= -1)
    return _plain(a).reshape(shape)


def _where(condition: Any, x: Any, y: Any, /) -> Any:
    # NumPy would wrap an integer that the dtype cannot hold.
    _only(np.broadcast(condition, x, y).size < _LARGE and all(type(z) is not int or 0 <= z < 128 for z in (x, y)))
    return np.where(condition, x, y)


def _clip(a: Any, low: Any, high: Any, /) -> Any:
    _only(type(low) in (int, float) and type(high) in (int, float))
    return np.minimum(np.maximum(_real(a), low), high)


def _triangle(keep: Callable[..., Any]) -> Callable[..., Any]:
    return lambda m, k=0: keep(m, k) if m.ndim == 2 and type(k) is int and abs(k) < _LARGE else None


def _of_a_list(join: Callable[..., Any]) -> Callable[[Function], Function]:
    """`like_numpy`, for a function whose operands come in one short sequence."""

    def compute(*parts: Any, options: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return join(parts, *options, **named)

    def decorate(general: Function) -> Function:
        @functools.wraps(general)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_listed = args and type(args[0]) in (list, tuple) and len(args[0]) <= _SHORT
            result = on_arrays(compute, args[0], options=args[1:], named=kwargs) if is_listed else None
            return general(*args, **kwargs) if result is None else result

        return call  # type: ignore[return-value]

    return decorate


def _like_dot(general: Function) -> Function:
    """The way of `@`, which is quicker than `like_numpy`."""
    product, other = like_operator(small_product)(general), entry_point(general)

    @functools.wraps(general)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return product(*args) if len(args) == 2 and not kwargs else other(*args, **kwargs)
        except Exception as error:
            trim(error)
            raise

    return trims(call)  # type: ignore[return-value]


_zeros, _zeros_like = _filling(0)
_ones, _ones_like = _filling(1)
_FOLDS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
SHORTCUTS: dict[str, Callable[[Any], Any]] = {
    **{name: like_numpy(_folding(fold.reduce)) for name, fold in _FOLDS.items()},
    **{name: like_numpy(_folding(getattr(np.ndarray, name))) for name in ("all", "any", "argmax", "argmin")},
    "arange": like_numpy(_arange, 0),
    "array": _of_a_list(lambda parts: _ours(np.array(parts)) if not any(map(np.ndim, parts)) else None),
    "clip": like_numpy(_clip),
    "concatenate": _of_a_list(lambda parts, axis=0: np.concatenate(list(map(_plain, parts)), axis)),
    "copy": like_numpy(lambda a: _plain(a).copy("K")),
    "cross": like_numpy(_cross, 2),
    "cumsum": like_numpy(lambda a, axis=None: _plain(a).cumsum(axis)),
    "diff": like_numpy(lambda a, *, axis=-1: np.diff(_plain(a), axis=axis)),
    "dot": _like_dot,
    "empty": like_numpy(_zeros, 0),
    "empty_like": like_numpy(_zeros_like),
    "flip": viewing(lambda m, axis=None: m[::-1] if axis is None and m.ndim == 1 else np.flip(_plain(m), axis)),
    "hstack": _of_a_list(lambda parts: np.hstack(list(map(_plain, parts)))),
    "mean": like_numpy(_mean),
    "norm": like_numpy(_norm),
    "ones": like_numpy(_ones, 0),
    "ones_like": like_numpy(_ones_like),
    "outer": like_numpy(_outer, 2),
    "ravel": viewing(lambda a: _plain(a).ravel()),
    "repeat": like_numpy(_repeat),
    "reshape": viewing(_reshape),
    "roll": like_numpy(lambda a, shift, axis=None: np.roll(_plain(a), operator.index(shift), axis)),
    "stack": _of_a_list(lambda parts, axis=0: np.stack(list(map(_plain, parts)), axis)),
    "std": like_numpy(lambda *args, **kwargs: np.sqrt(_var(*args, **kwargs))),
    "swapaxes": viewing(lambda a, axis1, axis2: a.swapaxes(axis1, axis2)),
    "trace": like_numpy(lambda a: _plain(a).trace() if a.ndim == 2 else None),
    "transpose": viewing(lambda a, axes=None: _plain(a).transpose(axes)),
    "tril": like_numpy(_triangle(np.tril)),
    "triu": like_numpy(_triangle(np.triu)),
    "var": like_numpy(_var),
    "vstack": _of_a_list(lambda parts: np.vstack(list(map(_plain, parts)))),
    "where": like_numpy(_where, 3),
    "zeros": like_numpy(_zeros, 0),
    "zeros_like": like_numpy(_zeros_like),
}


def shortened(function: Function) -> Function:
    """`function`, with the shortcut of its name if there is one."""
    if (decorate := SHORTCUTS.get(function.__name__)) is None:
        return function
    short = decorate(function)
    short._shorten = decorate
    return short  # type: ignore[no-any-return]
