"""The ufuncs: what NumPy adds to an elementwise function, and the ops or formulas that each is made of."""

import functools
import math
from collections.abc import Callable
from typing import Any, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Axes, as_axes, as_axis, check_broadcasts_to
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._numpy import reductions
from tensorrt_lite._numpy.arguments import as_mask, check_target, editing, into, laid_out, mask_for, refuse
from tensorrt_lite._numpy.operands import beside, check_rank, on_host, operand, tensor, tensors
from tensorrt_lite._numpy.protocols import as_result, is_left_to_numpy
from tensorrt_lite._ops.creation import asarray, fresh, full, home_of, iota
from tensorrt_lite._ops.elementwise import arithmetic, logic, transcendental
from tensorrt_lite._ops.gradient_control import STOP_GRADIENT, with_derivatives_of
from tensorrt_lite._ops.indexing.subscripts import add_at
from tensorrt_lite._ops.inspection import is_weak, kind_of
from tensorrt_lite._ops.linalg import products
from tensorrt_lite._ops.shape import shaping
from tensorrt_lite._ops.statistics.reductions import lanes
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, IndexingError, UnsupportedError

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_not",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "cbrt", "ceil", "conj", "conjugate", "copysign", "cos", "cosh",
    "deg2rad", "degrees", "divide", "divmod", "equal", "exp", "exp2", "expm1", "fabs", "float_power", "floor",
    "floor_divide", "fmax", "fmin", "fmod", "greater", "greater_equal", "heaviside", "hypot", "invert", "isfinite",
    "isinf", "isnan", "left_shift", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logaddexp2",
    "logical_and", "logical_not", "logical_or", "logical_xor", "matmul", "matvec", "maximum", "minimum", "mod", "modf",
    "multiply", "negative", "nextafter", "not_equal", "positive", "pow", "power", "rad2deg", "radians", "reciprocal",
    "remainder", "right_shift", "rint", "sign", "signbit", "sin", "sinh", "spacing", "sqrt", "square", "subtract",
    "tan", "tanh", "true_divide", "trunc", "ufunc", "vecdot", "vecmat",
]  # fmt: skip

_LN2 = math.log(2)
# These can be folded in any grouping, and so in a logarithmic number of steps.
_ASSOCIATIVE = {"add", "multiply", "maximum", "minimum", "fmax", "fmin", "hypot", "logaddexp", "logaddexp2"}
_ASSOCIATIVE |= {f"{kind}_{word}" for kind in ("logical", "bitwise") for word in ("and", "or", "xor")}
_TOTALS: dict[str, Callable[..., Tensor]] = {"add": reductions.sum, "multiply": reductions.prod}
_EXTREMA: dict[str, Callable[..., Tensor]] = {"maximum": reductions.max, "minimum": reductions.min}
_EXTREMA |= {"fmax": reductions.nanmax, "fmin": reductions.nanmin}
_TRUTHS: dict[str, Callable[..., Tensor]] = {"logical_and": reductions.all, "logical_or": reductions.any}
_RUNNING: dict[str, Callable[..., Tensor]] = {"add": reductions.cumsum, "multiply": reductions.cumprod}


def _in_loop(model: np.ufunc, operands: Any, dtype: Any = None, casting: Any = "same_kind") -> list[Tensor]:
    """`operands` in the dtypes that NumPy's ufunc would compute in."""
    operands = [operand(x) for x in operands]
    kinds, home = [kind_of(x) for x in operands], home_of(*operands)
    signature: Any = (None,) * model.nin + (None if dtype is None else dtypes.as_dtype(dtype),) * model.nout
    try:
        loop = model.resolve_dtypes((*kinds, *[None] * model.nout), signature=signature, casting=casting)
    except TypeError as error:
        raise DTypeError(f"{model.__name__}: {error}. Convert with astype first.") from None
    pairs = zip(operands, map(dtypes.as_dtype, loop), strict=False)
    return [logic.cast(x, to) if isinstance(x, Tensor) else asarray(x, dtype=to, device=home) for x, to in pairs]


@final
class ufunc:
    """An elementwise function that takes `out`, `where`, `dtype`, `casting` and `order`, as NumPy's do."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentTypeError("ufunc is not called directly. For an op of your own, use define_op.")

    def _set_up(self, model: np.ufunc, function: Callable[..., Any]) -> None:
        self._model, self._function, self.__module__ = model, function, "tensorrt_lite.numpy"
        self.__name__, self.nin, self.nout, self.identity = model.__name__, model.nin, model.nout, model.identity

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<ufunc {self.__name__!r} of tensorrt_lite>"

    @entry_point
    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if args and type(args[0]) is not Tensor and is_left_to_numpy(self.__name__, (*args, *options.values())):
            return as_result(getattr(np, self.__name__)(*args, **options))
        if not options and len(args) == self.nin:
            return self._function(*args)
        if not self.nin <= len(args) <= self.nin + (0 if "out" in options else self.nout):
            raise ArgumentTypeError(f"{self.__name__}: expected {self.nin} inputs and then `out`, got {len(args)}.")
        if extra := args[self.nin :]:
            options["out"] = extra + (None,) * (self.nout - len(extra))
        return self._with_options([operand(x) for x in args[: self.nin]], **options)

    def _with_options(
        self, operands: list[Any], out: Any = None, where: Any = True, dtype: Any = None, **options: Any
    ) -> Any:
        name, casting, order = self.__name__, options.pop("casting", "same_kind"), options.pop("order", "K")
        options.pop("subok", None)
        is_elementwise = self._model.signature is None
        axis = {"axis": options.pop("axis")} if name == "vecdot" and "axis" in options else {}
        refuse(name, **dict.fromkeys(options, True), where=where is not True and not is_elementwise)
        outs = out if isinstance(out, tuple) else (None,) * self.nout if out is None or out is ... else (out,)
        if len(outs) != self.nout:
            raise ArgumentError(f"{name}: `out` needs an entry for each of {self.nout} results, got {len(outs)}.")
        if dtype is not None or casting != "same_kind":
            operands = _in_loop(self._model, operands, dtype, casting)
        if where is not True:
            where = as_mask(name, tensors(where, *[x for x in operands if isinstance(x, Tensor)])[0])
            # What is left out must neither fail nor send back a gradient of NaN.
            operands = [x if is_weak(x) else logic.where(where, x, True) for x in operands]
        made, results = self._function(*operands, **axis), []
        for result, target in zip(made if self.nout > 1 else [made], outs, strict=True):
            if target is None:
                result = laid_out(name, result if where is True else logic.keep_where(where, result), order)
            else:
                check_target(name, target)
                if is_elementwise and result.shape != target.shape:
                    check_broadcasts_to(name, result.shape, target.shape)
                    result = shaping.broadcast_to(result, target.shape)
                if where is not True:
                    written = into(name, asarray(target, device=result.device, copy=True), result, casting)
                    result = logic.where(where, written, target)
                result = into(name, target, result, casting)
            results.append(result)
        return tuple(results) if self.nout > 1 else results[0]

    def _method(self, method: str) -> str:
        name = f"{self.__name__}.{method}"
        if (self.nin, self.nout, self._model.signature) != (2, 1, None):
            raise UnsupportedError(f"{name}: only an elementwise function of two inputs and one result has this.")
        return name

    def _for_folding(self, array: Any, dtype: Any) -> Tensor:
        x = tensor(array)
        if dtype is None:
            dtype = self._function(*[full(0, 1, dtype=x.dtype, device=x.device)] * 2).dtype
            if dtype.kind == "b" and x.dtype.kind != "b" and not self.__name__.startswith("logical"):
                raise DTypeError(f"{self.__name__} gives bools, so it cannot fold {x.dtype}.")
        return logic.cast(x, dtypes.as_dtype(dtype))

    @entry_point
    def reduce(
        self,
        array: Any,
        /,
        axis: Axes = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        name = self._method("reduce")
        if self.__name__ in _TOTALS:
            return _TOTALS[self.__name__](array, axis, dtype, out, keepdims, initial, where)
        if self.__name__ in _TRUTHS and dtype is None and initial is None:
            return _TRUTHS[self.__name__](array, axis, out, keepdims, where=where)
        x = self._for_folding(array, dtype)
        if self.__name__ in _EXTREMA:
            return _EXTREMA[self.__name__](x, axis, out, keepdims, initial, where)
        axes, is_associative = as_axes(name, axis, x.ndim), self.__name__ in _ASSOCIATIVE
        refuse(name, axis=len(axes) > 1 and not is_associative, where=where is not True and self.identity is None)
        neutral = None if self.identity is None else np.asarray(self.identity).astype(x.dtype)
        if where is not True:
            x = logic.where(mask_for(name, x, where), x, neutral)
        rows = shaping.moveaxis(lanes(x, axes), -1, 0)
        if initial is not None or neutral is not None:
            first = beside(x, neutral if initial is None else initial, x.dtype)
            rows = shaping.concat([shaping.broadcast_to(first, (1, *rows.shape[1:])), rows])
        if not len(rows):
            raise ArgumentError(f"{name}: there is nothing to fold, and no identity. Pass `initial`.")
        while is_associative and (half := len(rows) // 2):
            rows = shaping.concat([self._function(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
        result = functools.reduce(self._function, rows)
        return into(name, out, shaping.expand_dims(result, axes) if keepdims else result)

    @entry_point
    def accumulate(self, array: Any, /, axis: int = 0, dtype: Any = None, out: Any = None) -> Tensor:
        name = self._method("accumulate")
        x = check_rank(name, tensor(array), 1)
        along = as_axis(name, axis, x.ndim)
        if self.__name__ in _RUNNING:
            return _RUNNING[self.__name__](x, along, dtype, out)
        rows = fresh(shaping.moveaxis(self._for_folding(x, dtype), along, 0))
        if self.__name__ in _EXTREMA and dtypes.is_float(rows.dtype):
            source, best = rows, _scan(self._function, apply(STOP_GRADIENT, rows))
            mean = functools.partial(_mean_of_winners, lambda x: _scan(arithmetic.add, x, best), source, best)
            rows = with_derivatives_of(mean, lambda _: best, source)
        elif self.__name__ in _ASSOCIATIVE:
            rows = _scan(self._function, rows)
        else:
            for row in range(1, len(rows)):
                rows[row] = self._function(rows[row - 1], rows[row])
        return into(name, out, shaping.moveaxis(rows, 0, along))

    @entry_point
    def reduceat(self, array: Any, /, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Tensor:
        name = self._method("reduceat")
        rows, starts = shaping.moveaxis(tensor(array), axis, 0), on_host(name, indices).tolist()
        if not all(0 <= start < len(rows) for start in starts):
            raise IndexingError(f"{name}: expected indices from 0 up to {len(rows)}, got {starts}.")
        bounds = zip(starts, [*starts[1:], len(rows)], strict=True)
        parts = [self.reduce(rows[start : max(stop, start + 1)], 0, dtype) for start, stop in bounds]
        return into(name, out, shaping.stack(parts, axis=axis))

    @entry_point
    def outer(self, A: Any, B: Any, /, **options: Any) -> Any:
        if self.nin != 2 or self._model.signature is not None:
            self._method("outer")
        x, y = tensors(A, B)
        return self(x[(..., *[None] * y.ndim)], y, **options)

    @entry_point
    def at(self, a: Any, indices: Any, b: Any = None, /) -> None:
        """`a[indices] = f(a[indices], b)`, applied again each time that a position is named."""
        name = self._method("at")
        if self.__name__ != "subtract" and self.__name__ not in _ASSOCIATIVE:
            raise UnsupportedError(f"{name} is not supported for tensors. If no index repeats, assign to a[indices].")
        if b is None:
            raise ArgumentError(f"{name}: the second operand is missing.")
        if self.__name__ == "add" and isinstance(a, Tensor):
            return add_at(a, indices, operand(b))
        with editing(name, a, b) as x:
            if self.__name__ in ("add", "subtract"):
                add_at(x, indices, operand(b) if self.__name__ == "add" else -b if is_weak(b) else -beside(x, b))
                return None
            places = iota(x.shape, x.device)[indices]
            values = shaping.broadcast_to(beside(x, b, x.dtype if is_weak(b) else None), places.shape).reshape(-1)
            order = places.reshape(-1).argsort()
            places, values = places.reshape(-1)[order], values[order]
            flat = x.reshape(-1)
            flat[places] = self._folded_at(places, flat[places], values)
        return None

    def _folded_at(self, places: Tensor, old: Tensor, values: Tensor) -> Tensor:
        """The last value for each of the sorted `places` becomes the fold of them all, and the last write wins."""

        def fold(old: Tensor, values: Tensor) -> Tensor:
            return self._function(old, _scan(self._function, values, places))  # type: ignore[no-any-return]

        def mean() -> Tensor:
            both = shaping.stack([old, values], axis=1)
            best = apply(STOP_GRADIENT, fold(old, values))[places.searchsorted(places, "right") - 1, None]
            return _mean_of_winners(lambda x: x[:, 0] + _scan(arithmetic.add, x[:, 1], places), both, best)

        if self.__name__ in _EXTREMA and dtypes.is_float(old.dtype) and dtypes.is_float(values.dtype):
            return with_derivatives_of(mean, fold, old, values)
        return fold(old, values)


def _equals(x: Tensor, y: Tensor) -> Tensor:
    return (x == y) | ((x != x) & (y != y)) if dtypes.is_float(x.dtype) else x == y


def _scan(function: Callable[..., Tensor], rows: Tensor, keys: Tensor | None = None) -> Tensor:
    """The running fold down `rows`, by doubling. It starts afresh at each change of `keys`, which never come back."""
    for reach in (2**step for step in range(math.ceil(math.log2(max(len(rows), 1))))):
        folded = function(rows[:-reach], rows[reach:])
        if keys is not None:
            folded = logic.where(_equals(keys[:-reach], keys[reach:]), folded, rows[reach:])
        rows = shaping.concat([rows[:reach], folded])
    return rows


def _mean_of_winners(total: Callable[[Tensor], Tensor], x: Tensor, best: Tensor) -> Tensor:
    """An extremum as the mean of the elements that equal it, which so share its derivative equally."""
    wins, wide = _equals(x, best), dtypes.accumulator(x.dtype)
    count = arithmetic.maximum(total(logic.cast(wins, wide)), 1)
    return logic.cast(total(logic.keep_where(wins, logic.cast(x, wide))) / count, x.dtype)


def _new_ufunc(model: np.ufunc, function: Callable[..., Any]) -> ufunc:
    made = object.__new__(ufunc)
    made._set_up(model, function)
    return made


def _of(module: Any, names: str) -> list[ufunc]:
    return [_new_ufunc(getattr(np, name), getattr(module, name)) for name in names.split()]


def _composed(model: np.ufunc, formula: Callable[..., Any]) -> ufunc:
    """`formula` gets tensors in the dtypes that `model` computes in."""
    return _new_ufunc(model, lambda *operands: formula(*_in_loop(model, operands)))


def _in_float32(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Halves are rounded once, at the end."""
    return lambda *xs: logic.cast(formula(*[logic.cast(x, dtypes.accumulator(x.dtype)) for x in xs]), xs[0].dtype)


def _ignoring_nan(extremum: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: extremum(logic.where(x != x, y, x), logic.where(y != y, x, y))


def _modf(x: Tensor) -> tuple[Tensor, Tensor]:
    return arithmetic.fmod(logic.where(logic.isinf(x), arithmetic.sign(x), x), 1), arithmetic.trunc(x)


def _spacing(x: Tensor) -> Tensor:
    # NumPy steps away from zero, but upwards in float16.
    upwards = arithmetic.abs(x) + math.inf
    return arithmetic.nextafter(x, upwards if x.dtype == dtypes.float16 else logic.where(x < 0, -upwards, upwards)) - x


def _matvec(x: Tensor, y: Tensor) -> Tensor:
    return fresh((check_rank("matvec", x, 2) @ check_rank("matvec", y, 1)[..., None])[..., 0])


def _vecmat(x: Tensor, y: Tensor) -> Tensor:
    return fresh((check_rank("vecmat", x, 1).conj()[..., None, :] @ check_rank("vecmat", y, 2))[..., 0, :])


add, subtract, multiply, divide, negative, positive = _of(arithmetic, "add subtract multiply divide negative positive")
floor_divide, remainder, fmod, floor, ceil, trunc = _of(arithmetic, "floor_divide remainder fmod floor ceil trunc")
square, reciprocal, sign, absolute, conjugate = _of(arithmetic, "square reciprocal sign abs conj")
maximum, minimum, signbit, copysign, nextafter = _of(arithmetic, "maximum minimum signbit copysign nextafter")
equal, not_equal, less, less_equal = _of(logic, "equal not_equal less less_equal")
greater, greater_equal, isnan, isinf, isfinite = _of(logic, "greater greater_equal isnan isinf isfinite")
logical_and, logical_or, logical_xor, logical_not = _of(logic, "logical_and logical_or logical_xor logical_not")
bitwise_and, bitwise_or, bitwise_xor, invert = _of(logic, "bitwise_and bitwise_or bitwise_xor bitwise_invert")
left_shift, right_shift = _of(logic, "bitwise_left_shift bitwise_right_shift")
power, sqrt, cbrt, exp, expm1, hypot, logaddexp = _of(transcendental, "pow sqrt cbrt exp expm1 hypot logaddexp")
log, log1p, log2, log10 = _of(transcendental, "log log1p log2 log10")
sin, cos, tan, arcsin, arccos, arctan, arctan2 = _of(transcendental, "sin cos tan asin acos atan atan2")
sinh, cosh, tanh, arcsinh, arccosh, arctanh = _of(transcendental, "sinh cosh tanh asinh acosh atanh")
matmul, vecdot = _of(products, "matmul vecdot")

deg2rad, radians = (_composed(f, _in_float32(lambda x: x * (math.pi / 180))) for f in (np.deg2rad, np.radians))
rad2deg, degrees = (_composed(f, _in_float32(lambda x: x * (180 / math.pi))) for f in (np.rad2deg, np.degrees))
divmod = _new_ufunc(np.divmod, lambda x, y: (arithmetic.floor_divide(x, y), arithmetic.remainder(x, y)))
exp2 = _composed(np.exp2, lambda x: 2**x)
fabs = _composed(np.fabs, arithmetic.abs)
float_power = _composed(np.float_power, transcendental.pow)
fmax = _composed(np.fmax, _ignoring_nan(arithmetic.maximum))
fmin = _composed(np.fmin, _ignoring_nan(arithmetic.minimum))
heaviside = _composed(np.heaviside, lambda x, y: logic.where(x == 0, y, (arithmetic.sign(x) + 1) / 2))
logaddexp2 = _composed(np.logaddexp2, _in_float32(lambda x, y: transcendental.logaddexp(x * _LN2, y * _LN2) / _LN2))
modf = _composed(np.modf, _modf)
rint = _composed(np.rint, arithmetic.round)
spacing = _composed(np.spacing, _spacing)
# NumPy has had these two since 2.2, and `vecdot` has the same loops.
matvec = _new_ufunc(getattr(np, "matvec", np.vecdot), lambda *xs: _matvec(*_in_loop(np.vecdot, xs)))
vecmat = _new_ufunc(getattr(np, "vecmat", np.vecdot), lambda *xs: _vecmat(*_in_loop(np.vecdot, xs)))

abs, conj, mod, pow, true_divide = absolute, conjugate, remainder, power, divide
asin, acos, atan, atan2, asinh, acosh, atanh = arcsin, arccos, arctan, arctan2, arcsinh, arccosh, arctanh
bitwise_invert, bitwise_not, bitwise_left_shift, bitwise_right_shift = invert, invert, left_shift, right_shift
