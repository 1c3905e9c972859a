"""Families of ops, which fill in most of a declaration."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.shapes import Shaped, Spec, broadcast
from tensorrt_lite._core import notes, order
from tensorrt_lite._core.dispatch import apply_values, to_value
from tensorrt_lite._core.lowering import Builder, Operand, Scalar, for_kind
from tensorrt_lite._core.op import ALONG_AXES, BROADCASTS, REGISTRY, Example, Like, Op, Params, Rule, Standard, example
from tensorrt_lite._core.schema import AXES, DTYPE, FLAG, one_of
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import DTypeError, ScalarOverflowError, ShapeError

# A dtype, or the type of a Python number, which yields to the dtype of a tensor.
Kind: TypeAlias = DType | type
Loop: TypeAlias = tuple[DType, ...]

# NumPy's sum in pairs adds so many terms one after another.
_MAX_UNPAIRED = 8
_WEAK = (int, float, complex)


class Refusal(NamedTuple):
    """Integers that an op refuses as its last operand. Zero is never one, so it can stand for "no fault".

    `condition` picks them out in C, `test(x, **params)` in an array, and `error(number, **params)` words it.
    """

    condition: Scalar
    test: Callable[..., Array]
    error: Callable[..., Exception]


class Elementwise(Op):
    """An op that broadcasts its inputs and treats each element alone.

    By default it is the NumPy ufunc of the same name. Otherwise `compute(xp, *arrays)` is its kernel, and
    `loop(*kinds)` gives the dtype that each operand is cast to and then the result's. `partials` are rules
    that multiply `g` by each partial derivative, and serve both modes unless there is a `jvp`. With `holomorphic` off
    they are given complex gradients as they are, and must be their own adjoints unless the result is real.
    `on_cupy(xp, *arrays)` stands in for a ufunc of CuPy's that has other values than NumPy's. Where the
    array API standard has other values still, so do `on_numpy(*operands)`, which also takes Python numbers, and
    for complex operands on either library `on_complex(xp, x)`.
    `then(result, *operands)` has the last word on a call wherever second derivatives may be taken.
    With `keeps_notes`, a gradient that passes through still knows where it came from.
    `domain` bounds the inputs of the tests.
    """

    takes_host_scalars = True

    def __init__(
        self,
        name: str,
        scalar: Scalar | None,
        *partials: Rule | None,
        then: Callable[..., Tensor] | None = None,
        inputs: str | None = None,
        compute: Callable[..., Array] | None = None,
        loop: Callable[..., Loop] | None = None,
        on_cupy: Callable[..., Array] | None = None,
        on_numpy: Callable[..., Array] | None = None,
        on_complex: Callable[..., Array] | None = None,
        refuses: Refusal | None = None,
        keeps_notes: notes.Keeping | None = None,
        holomorphic: bool = True,
        domain: tuple[float, float] = (-2, 2),
        examples: Sequence[Example] = (),
        **rest: Any,
    ) -> None:
        self.ufunc: np.ufunc | None = getattr(np, name) if loop is None else None
        self.scalar = scalar
        self.on_cupy = on_cupy
        self.on_numpy: Any = on_numpy or (_unless_complex(self.ufunc, on_complex) if on_complex else self.ufunc)
        self._on_complex = on_complex
        self.refuses = refuses
        self.then = then
        self.keeps_notes = keeps_notes
        self.holomorphic = holomorphic
        self.domain = domain
        self._compute = compute
        self._resolve = loop or loop_of(self.ufunc)
        self._loops: dict[Any, Loop] = {}
        inputs = inputs or ("x y" if self.ufunc is not None and self.ufunc.nin == 2 else "x")
        shapes = itertools.islice([(2, 3), (3,), (2, 1)], len(inputs.split()))
        super().__init__(
            name,
            infer=self._infer,
            kernel=self._kernel,
            inputs=inputs,
            vjp=partials,
            batch=BROADCASTS,
            can_fail=self._can_fail if refuses else None,
            examples=examples or [example(*shapes)],
            lower=rest.pop("lower", self._lower),
            **rest,
        )

    def loop(self, kinds: tuple[Kind, ...], params: Params) -> Loop:
        # A dtype equals the Python type that it stands for, so the key has to tell them apart.
        key = (*[kind.__name__ if type(kind) is type else kind.num for kind in kinds], params.get("dtype"))  # type: ignore[union-attr]
        found = self._loops.get(key)
        if found is None:
            try:
                found = self._loops[key] = tuple(map(dtypes.as_dtype, self._resolve(*kinds, **params)))
            except TypeError:
                names = " and ".join(str(getattr(kind, "__name__", kind)) for kind in kinds)
                raise DTypeError(f"{self.name} is not defined for {names}. Convert with astype first.") from None
        return found

    def _infer(self, *inputs: Shaped, **params: Any) -> Spec:
        dtype = self.loop(tuple([operand.dtype for operand in inputs]), params)[-1]
        return Spec(broadcast(self.name, *[operand.shape for operand in inputs]), dtype)

    def _lower(self, to: Builder, *operands: Operand, **params: Any) -> Operand | None:
        casts = self.loop(tuple(x.dtype for x in operands), params)[:-1]
        # NumPy compares signed with unsigned 64-bit integers exactly, which C does not.
        if self.ufunc is not None and len(set(casts)) > 1:
            return None
        numbers = {name: value for name, value in params.items() if type(value) is int}
        named = dict(zip(self.input_names, operands, strict=True))
        return to.map(self.scalar, named | numbers, casts, self.refuses.condition if self.refuses else None)

    def _can_fail(self, *inputs: Shaped, **params: Any) -> bool:
        assert self.refuses is not None
        return for_kind(self.refuses.condition, self.loop(tuple(x.dtype for x in inputs), params)[-2]) is not None

    def _check(self, xp: ModuleType, operands: Sequence[Array], params: Params) -> None:
        assert self.refuses is not None
        if not self._can_fail(*operands, **params) or not all(operand.size for operand in operands):
            return
        x, error = operands[-1], functools.partial(self.refuses.error, **params)
        refused = self.refuses.test(x, **params)
        if type(x) is not np.ndarray:
            # Looking now would stall the GPU, so one refused number, or zero, is sent to the host for later.
            xp.check_later(xp.where(refused, x, 0).astype(np.int64, copy=False).view(np.uint64).max(), error)
        elif refused.any():
            raise error(int(x[refused].flat[0]))

    def on_host(self, inputs: Sequence[Shaped], params: Params) -> Callable[..., Any]:
        if self._compute is None and self.refuses is None:
            return self.on_numpy  # type: ignore[no-any-return]
        given = tuple([x.dtype for x in inputs])
        compute, loop = self._compute, self.loop(given, params)
        general, refuses = super().on_host(inputs, params), self.refuses
        if compute is None or loop[:-1] != given:
            return general

        def kernel(*arrays: Array) -> Array:
            if refuses is not None and np.count_nonzero(refuses.test(arrays[-1], **params)):
                return general(*arrays)
            return compute(np, *arrays, **params).astype(loop[-1], copy=False)

        return kernel

    def _kernel(self, xp: ModuleType, *arrays: Array, **params: Any) -> Array:
        if self._compute is None and self.refuses is None and xp is np:
            return self.on_numpy(*arrays)
        loop = self.loop(tuple([array.dtype for array in arrays]), params)
        cast = [array.astype(dtype, copy=False) for array, dtype in zip(arrays, loop, strict=False)]
        if self.refuses is not None:
            self._check(xp, cast, params)
        compute = self._compute if xp is np else self._compute or self.on_cupy
        if self._on_complex is not None and loop[0].kind == "c":
            compute = self._on_complex
        if compute is not None:
            result = compute(xp, *[on_device(xp, array) for array in cast], **params)
        elif xp is np:
            result = self.on_numpy(*cast)
        else:
            if self.name.startswith("logical_"):
                # CuPy has no complex loop for these.
                cast = [x != 0 if x.dtype.kind == "c" else x for x in cast]
            # CuPy takes NumPy's scalars by value, but refuses its arrays.
            result = getattr(xp, self.name)(*[x[()] if type(x) is np.ndarray else x for x in cast])
        return result.astype(loop[-1], copy=False)

    def __call__(self, *operands: TensorLike, device: Device | None = None, **params: Any) -> Tensor:
        for operand in operands:
            if not isinstance(operand, Tensor):
                result = self._with_other_data(operands, device, params)
                break
        else:
            result = wrap(apply_values(self, operands, [x._held or x._value for x in operands], params, device)[0])
        if self.then is not None and ((chain := peek_scope().interpreter).depth or chain.is_tracing):
            result = self.then(result, *operands)
        if self.keeps_notes:
            for operand in operands:
                if type(operand) is Tensor and operand._value.marks:
                    notes.carry(self.keeps_notes, operands, result._value)
                    break
        return order.elementwise(result, *operands)

    def _with_other_data(self, operands: Sequence[TensorLike], device: Device | None, params: Params) -> Tensor:
        kinds: list[Kind] = []
        values: list[Any] = []
        for operand in operands:
            if type(operand) in _WEAK or isinstance(operand, WeakFloat):
                values.append(None)
                kinds.append(float if isinstance(operand, WeakFloat) else type(operand))
            else:
                values.append(to_value(operand))
                kinds.append(values[-1].data.dtype)
        if None in values:
            loop = self.loop(tuple(kinds), params)
            for position, operand in enumerate(operands):
                if values[position] is None:
                    values[position] = self._weak_value(operand, loop[position], loop)
        return wrap(apply_values(self, operands, values, params, device)[0])

    def _weak_value(self, number: Any, dtype: DType, loop: Loop) -> Any:
        try:
            return to_value(number, dtype)
        except ScalarOverflowError:
            if loop[-1] != dtypes.bool_:
                raise
            # A comparison with an integer beyond the dtype's range has an answer all the same.
            return to_value(np.inf if number > 0 else -np.inf)

    def backward(
        self,
        upstream: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        likes: Sequence[Like | None],
        params: Params,
    ) -> Sequence[Tensor | None]:
        if not self.holomorphic or upstream[0].dtype.kind != "c":
            return super().backward(upstream, inputs, outputs, likes, params)
        # conj(f' conj(g)) is conj(f') g.
        conjugate: Any = REGISTRY["conjugate"]
        gradients = super().backward([conjugate(upstream[0])], inputs, outputs, likes, params)
        return [None if gradient is None else conjugate(gradient) for gradient in gradients]

    def forward(
        self, tangents: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], params: Params
    ) -> list[Sequence[Any]]:
        if (own := super().forward(tangents, inputs, outputs, params)) is not None:
            return own
        cast: Any = REGISTRY["astype"]
        conjugate: Any = REGISTRY["conjugate"]
        terms: list[Sequence[Any]] = []
        dtype = outputs[0].dtype
        for position, t in enumerate(tangents):
            if t is None:
                continue
            if t.dtype.kind == "c" and dtype.kind != "c":
                # The rule multiplies by a gradient s, and the engine takes the real part of conj(t) s.
                t = conjugate(t)
            elif t.dtype != dtype:
                t = cast(t, dtype=dtype)
            likes = [x if i == position else None for i, x in enumerate(inputs)]
            terms.append([super().backward([t], inputs, outputs, likes, params)[position]])
        return terms


def _unless_complex(ufunc: Any, on_complex: Callable[..., Array]) -> Callable[[Array], Array]:
    return lambda x: on_complex(np, x) if x.dtype.kind == "c" else ufunc(x)


def on_device(xp: ModuleType, array: Array) -> Array:
    """An array of `xp`, from one of those or from a host array with no axes."""
    if xp is not np and type(array) is np.ndarray and array == 0 and any(array.tobytes()):
        # CuPy writes a zero by clearing memory, which loses its sign.
        return xp.negative(xp.asarray(-array)) if array.dtype.kind != "c" else xp.asarray(array.reshape(1)).reshape(())
    return xp.asarray(array)


def loop_of(ufunc: Any) -> Callable[..., Loop]:
    return lambda *kinds: ufunc.resolve_dtypes((*kinds, None))


def promote(*kinds: Kind) -> DType:
    return np.result_type(*[kind() if isinstance(kind, type) else kind for kind in kinds])


# The dtypes to which a tensor can be cast.
CAST_DTYPE = DTYPE.where(
    "a dtype that drops no imaginary part", lambda to, x, _: x.dtype.kind != "c" or to.kind in "cb"
)
_SUMMED_DTYPE = DTYPE.where(CAST_DTYPE.wanted, lambda to, x, _: x.dtype.kind != "c" or to.kind == "c")
_OWN_DTYPE = DTYPE.where("the dtype of its input", lambda to, x, _: to == x.dtype)
_SORTED_AXES = AXES.where("distinct axes of its input, in order", lambda axes, *_: list(axes) == sorted(axes))


class Reduction(Op):
    """An op that folds `axes` as `ufunc` does, and in C with `combine`, starting from `identity(dtype)`.

    The input is cast to the `dtype` param first. With `needs_elements` it picks one of them, so
    folding nothing is an error.
    """

    def __init__(
        self,
        name: str,
        ufunc: np.ufunc,
        combine: Scalar,
        identity: Callable[[DType], float],
        vjp: Rule | None = None,
        jvp: Sequence[Rule] | Standard = (),
        *,
        needs_elements: bool = False,
        dtype: DType = dtypes.float64,
    ) -> None:
        self.ufunc = ufunc
        self.identity = identity
        self.needs_elements = needs_elements
        examples = [
            example((2, 3, 4), axes=axes, keepdims=keepdims, dtype=dtype)
            for axes, keepdims in [((2,), True), ((0,), False), ((1,), False), ((0, 2), True), ((0, 1, 2), False)]
        ]
        examples.append(example((), axes=(), keepdims=False, dtype=dtype))
        examples.append(example((0, 3), axes=(int(needs_elements),), keepdims=False, dtype=dtype))
        results = _OWN_DTYPE if needs_elements else one_of(dtype) if dtype == dtypes.bool_ else _SUMMED_DTYPE
        super().__init__(
            name,
            params={"axes": _SORTED_AXES, "keepdims": FLAG, "dtype": results},
            infer=self._infer,
            kernel=self._kernel,
            vjp=[vjp],
            jvp=jvp,
            batch=ALONG_AXES,
            lower=lambda to, x, axes, keepdims, dtype: to.reduce(combine, identity(dtype), x, axes),
            examples=examples,
        )

    def _infer(self, x: Shaped, *, axes: tuple[int, ...], keepdims: bool, dtype: DType) -> Spec:
        if self.needs_elements and any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(f"{self.name}: axes {axes} of shape {x.shape} are empty, so there is no answer.")
        return Spec(reduced_shape(x.shape, axes, keepdims), dtype)

    def on_host(self, inputs: Sequence[Shaped], params: Params) -> Callable[..., Any]:
        dtype = params["dtype"]
        if dtype != inputs[0].dtype or dtypes.is_half(dtype):
            return super().on_host(inputs, params)
        axes, keepdims = params["axes"], params["keepdims"]
        reduce = functools.partial(self.ufunc.reduce, axis=axes, keepdims=keepdims, dtype=dtype)
        count = self._paired_axes(inputs[0], axes, dtype)
        return (lambda x: reduce(_in_runs(x, axes, count))) if count else reduce

    def _paired_axes(self, x: Shaped, axes: tuple[int, ...], dtype: DType) -> int:
        """How many last axes NumPy adds up in pairs, if `x` is in C's order. It is 0 where that makes no difference."""
        last = list(itertools.takewhile(lambda axis: axis in axes or x.shape[axis] == 1, range(len(x.shape))[::-1]))
        is_long = math.prod(x.shape[axis] for axis in last) > _MAX_UNPAIRED
        is_rounded = self.ufunc is np.add and dtypes.is_differentiable(dtype) and dtype == x.dtype
        return len(last) if is_rounded and is_long and len(x.shape) > 1 else 0

    def _kernel(self, xp: ModuleType, x: Array, *, axes: tuple[int, ...], keepdims: bool, dtype: DType) -> Array:
        if self.ufunc not in (np.add, np.multiply):
            return getattr(x, self.name)(axis=axes, keepdims=keepdims)
        if count := self._paired_axes(x, axes, dtype):
            x = _in_runs(x, axes, count)
        wide = dtypes.accumulator(dtype)
        return getattr(x, self.name)(axis=axes, keepdims=keepdims, dtype=wide).astype(dtype, copy=False)


def _in_runs(x: Array, axes: tuple[int, ...], count: int) -> Array:
    """`x`, or terms with the same sum if its buffer would keep NumPy from adding the last `count` axes in pairs."""
    if x.flags.c_contiguous or (count == x.ndim and x.flags.f_contiguous):
        return x
    steps = [abs(stride) for length, stride in zip(x.shape, x.strides, strict=True) if length != 1]
    inner = sum(length != 1 for length in x.shape[-count:])
    is_innermost = max(steps[-inner:]) <= min(steps[:-inner], default=math.inf)
    # A broadcast would be written out.
    if is_innermost or 0 in steps:
        return x
    # The other axes go one term after another in any case, and leave less to copy.
    others = tuple(axis for axis in axes if axis < x.ndim - count)
    return (x.sum(axis=others, keepdims=True) if others and not dtypes.is_half(x.dtype) else x).copy()


def reduced_shape(shape: tuple[int, ...], axes: Sequence[int], keepdims: bool) -> tuple[int, ...]:
    if keepdims:
        return tuple([1 if axis in axes else length for axis, length in enumerate(shape)])
    return tuple([length for axis, length in enumerate(shape) if axis not in axes])
