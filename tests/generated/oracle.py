"""The part of the library's namespace that programs use, on NumPy alone and with bounds."""

import copy
import functools
import math
import types

import numpy as np

from tests.generated import bounds, tape
from tests.generated.bounds import SIGN, Bounded, accumulator, is_float, is_inexact, unknown_where
from tests.generated.elementwise import ON_COMPLEX, OPERATORS, RULES
from tests.generated.tape import Node, Unfit

# A gradient's rule may take this many more roundings than the slope here does.
RULE_ULPS = 4
_ROUNDED_ONCE = ("add", "subtract", "multiply", "negative", "positive", "maximum", "minimum", "abs", "relu")


class Array(Bounded):
    def __init__(self, source, *pulls):
        vars(self).update(vars(source))
        self.node = tape.node_of(self, pulls)

    def __getitem__(self, key):
        key = _plain(key)
        return _moved(lambda x: x[key], self)

    def __setitem__(self, key, new):
        def written(x, new):
            result = x.copy()
            result[key] = new
            return result

        key = _plain(key)
        vars(self).update(vars(_moved(written, self, astype(_lifted(new, self.dtype), self.dtype))))

    def __neg__(self):
        return call("negative", self)

    def __matmul__(self, other):
        return matmul(self, other)


def _lifted(x, dtype):
    return x if isinstance(x, Array) else Array(Bounded(np.array(x, dtype)))


def _promoted(*operands):
    dtype = np.result_type(*[x.dtype if isinstance(x, Array) else x for x in operands])
    return [astype(_lifted(x, dtype), dtype) for x in operands]


def _plain(x):
    """The numbers of an index or a predicate."""
    if isinstance(x, tuple):
        return tuple(map(_plain, x))
    if isinstance(x, Array) and not x.is_exact:
        raise Unfit("an index or a predicate is in doubt")
    return x.value if isinstance(x, Array) else x


def asarray(x, copy=None):
    return _moved(np.copy, x) if isinstance(x, Array) else Array(Bounded(x))


def astype(x, dtype):
    dtype = np.dtype(dtype)
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        raise TypeError("that would drop the imaginary part")
    return x if x.dtype == dtype else Array(bounds.cast(x, dtype), (x, lambda g: g))


def call(name, *operands):
    function, _, slopes, ulps, extra = RULES[name]
    if any(np.iscomplexobj(getattr(x, "value", x)) for x in operands):
        if name not in ON_COMPLEX or any(getattr(x, "node", None) for x in operands):
            raise Unfit(f"complex {name} has no bounds here")
        ulps = ON_COMPLEX[name]
        extra = (lambda *parts: sum(map(_far_from_one, parts))) if ulps else extra
    out = bounds.pointwise(function, operands, ulps, extra)

    def pull(slope, g):
        parts = [astype(Array(_lifted(x, out.dtype)), out.dtype) for x in (*operands, Array(out))]
        names = dict(zip("xy", parts[:-1], strict=False), out=parts[-1])
        factor = astype(_lifted(eval(slope, _FUNCTIONS, names), out.dtype), out.dtype)
        return tape.chained(g, factor, parts, 0 if name in _ROUNDED_ONCE else RULE_ULPS)

    return Array(out, *[(x, functools.partial(pull, slope)) for x, slope in zip(operands, slopes, strict=False)])


def _far_from_one(x):
    """Complex arithmetic has no agreed overflow, and its formulas disagree about infinities."""
    return unknown_where(~(bounds.size(getattr(x, "value", x)) < 1e15))


_FUNCTIONS = {name: functools.partial(call, name) for name in RULES}
for _name, (_, _method) in OPERATORS.items():
    setattr(Array, f"__{_method}__", lambda x, y, name=_name: call(name, x, y))
    setattr(Array, f"__r{_method}__", lambda x, y, name=_name: call(name, y, x))


def _moved(f, *operands):
    """The gradient of any copying comes of following numbered elements through it."""

    def pull(place, g):
        x = operands[place]
        numbers = [
            np.arange(1, x.size + 1).reshape(x.shape) if i == place else 0 * np.ones(y.shape, int)
            for i, y in enumerate(operands)
        ]
        sources = np.ravel(f(*numbers))
        return bounds.summed(lambda g: np.bincount(sources, g.ravel(), x.size + 1)[1:].reshape(x.shape) + 0.0, [g])

    return Array(bounds.moved(f, *operands), *[(x, functools.partial(pull, i)) for i, x in enumerate(operands)])


def _mover(name):
    return lambda x, *args, **kwargs: _moved(lambda x: getattr(np, name)(x, *map(_plain, args), **kwargs), x)


_MOVERS = "reshape permute_dims broadcast_to expand_dims flip roll tile repeat tril triu take take_along_axis"
_FUNCTIONS |= {name: _mover(name) for name in _MOVERS.split()}


def __getattr__(name):
    if name not in _FUNCTIONS:
        raise AttributeError(name)
    return _FUNCTIONS[name]


def concat(parts, axis):
    return _moved(lambda *parts: np.concat(parts, axis), *_promoted(*parts))


def stack(parts, axis=0):
    return _moved(lambda *parts: np.stack(parts, axis), *_promoted(*parts))


def pad(x, widths, mode="constant", constant_values=None):
    if constant_values is None:
        return _moved(lambda x: np.pad(x, widths, mode), x)
    return _moved(lambda x, fill: np.pad(x, widths, constant_values=fill), x, _lifted(constant_values, x.dtype))


def where(condition, x, y):
    chosen = _moved(lambda x, y: np.where(condition.value, x, y), *_promoted(x, y))
    doubt = unknown_where(condition.is_unknown)
    return Array(Bounded(chosen.value, chosen.error + doubt), (chosen, lambda g: Bounded(g.value, g.error + doubt)))


def clip(x, low, high):
    x, low, high = _promoted(x, low, high)
    value = call("minimum", call("maximum", Array(x), Array(low)), Array(high))
    # All of the gradient goes to an element on a bound, and none is agreed for crossed bounds.
    chosen = where(x < low, low, where(x > high, high, x))
    is_ordered = (Array(low) < Array(high)) & (Array(x) == Array(x))
    doubt = unknown_where(~is_ordered.value | is_ordered.is_unknown)
    return Array(value, (chosen, lambda g: Bounded(g.value, g.error + doubt)))


def scatter_add(x, key, values):
    def added(x, values):
        result = x.copy()
        np.add.at(result, _plain(key), values)
        return result

    total = bounds.summed(added, [x, values])
    # Which zero an untouched or cancelled place is left with is open.
    doubt = SIGN * bounds.has_zero(total.value) if is_inexact(x.dtype) else 0
    total = Bounded(total.value, total.error + np.where(np.isfinite(total.value), doubt, 0))
    return Array(total, (x, lambda g: g), (values, lambda g: Array(g)[key]))


def _spread(g, x, axis):
    """The gradient of a reduction, at each element that went into it."""
    axes = range(x.ndim) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    kept = [1 if place in axes else length for place, length in enumerate(x.shape)]
    return Array(bounds.moved(lambda g: np.broadcast_to(g.reshape(kept), x.shape), g))


def _for_total(x):
    return x if is_inexact(x.dtype) else astype(x, np.sum(x.value[..., None][..., :0]).dtype)


def sum_(x, axis=None, keepdims=False):
    x = _for_total(x)
    total = bounds.summed(functools.partial(np.sum, axis=axis, keepdims=keepdims), [x])
    return Array(total, (x, lambda g: _spread(g, x, axis)))


def _from_the_end(g, axis):
    return bounds.summed(lambda g: np.flip(np.cumsum(np.flip(g, axis), axis), axis), [g])


def cumulative_sum(x, axis):
    x = _for_total(x)
    return Array(bounds.summed(lambda x: np.cumsum(x, axis), [x]), (x, lambda g: _from_the_end(g, axis)))


def _product(multiply, add, x, spread):
    x = _for_total(x)
    out = bounds.product(multiply, add, x)

    def pull(g):
        terms = spread(tape.chained(g, out, [], RULE_ULPS))
        return tape.chained(terms, 1 / Array(x), [x], RULE_ULPS)

    return Array(out, (x, pull))


def prod(x, axis=None, keepdims=False):
    folds = [functools.partial(f, axis=axis, keepdims=keepdims) for f in (np.prod, np.sum)]
    return _product(*folds, x, lambda g: _spread(g, x, axis))


def cumulative_prod(x, axis):
    return _product(lambda x: np.cumprod(x, axis), lambda x: np.cumsum(x, axis), x, lambda g: _from_the_end(g, axis))


def _extreme(f, sign, x, axis=None, keepdims=False):
    def pull(g):
        low, high = (sign * bounds.wide(end) for end in bounds.ends(x)[::sign])
        may_win = high >= low.max(axis, keepdims=True)
        count = may_win.sum(axis, keepdims=True)
        is_open = (count != 1) & (x.error > 0) | x.is_unknown | np.isnan(high)
        share = Bounded((may_win / count).astype(x.dtype), unknown_where(is_open.any(axis, keepdims=True)))
        return tape.chained(_spread(g, x, axis), share, [], RULE_ULPS)

    return Array(bounds.extreme(functools.partial(f, axis=axis, keepdims=keepdims), x), (x, pull))


def _decided(f, x, axis=None, keepdims=False):
    """A reduction to bools or positions, which any inexact element may change."""
    return Array(Bounded(f(x.value, axis=axis, keepdims=keepdims), x.error.sum(axis, keepdims=keepdims)))


def argsort(x, axis):
    return Array(Bounded(np.argsort(bounds.wide(_plain(x)) if is_float(x.dtype) else _plain(x), axis, stable=True)))


def sort(x, axis):
    return _FUNCTIONS["take_along_axis"](x, argsort(x, axis), axis=axis)


def matmul(x, y):
    if x.ndim == 1 or y.ndim == 1:
        product = matmul(x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y)
        return product[..., 0 if x.ndim == 1 else slice(None), 0 if y.ndim == 1 else slice(None)]
    x, y = _promoted(x, y)
    return Array(
        bounds.multiplied(np.matmul, x, y),
        (x, lambda g: bounds.multiplied(lambda g, y: g @ y.mT, g, y)),
        (y, lambda g: bounds.multiplied(lambda x, g: x.mT @ g, x, g)),
    )


def _composite(f):
    """A function that computes in float32 at least, by a formula that may differ from this one in a few roundings."""

    def compute(x, *args, **kwargs):
        dtype = x.dtype if is_inexact(x.dtype) else np.dtype(np.float64)
        result = f(astype(x, accumulator(dtype)), *args, **kwargs)
        return astype(Array(tape.loosened(result, RULE_ULPS), (result, lambda g: tape.loosened(g, RULE_ULPS))), dtype)

    return compute


@_composite
def mean(x, axis=None, keepdims=False):
    count = math.prod(x.shape if axis is None else np.take(x.shape, axis).reshape(-1).tolist())
    return sum_(x, axis, keepdims) / count


@_composite
def var(x, axis=None, keepdims=False):
    return mean(call("square", x - mean(x, axis, keepdims=True)), axis, keepdims)


def _below_peak(x, axis):
    return x - Array(_extreme(np.max, 1, x, axis, keepdims=True))


@_composite
def _softmax(x, axis):
    weights = call("exp", _below_peak(x, axis))
    return weights / sum_(weights, axis, keepdims=True)


@_composite
def _log_softmax(x, axis):
    shifted = _below_peak(x, axis)
    return shifted - call("log", sum_(call("exp", shifted), axis, keepdims=True))


@_composite
def _normalised(x, weight, bias):
    centred = x - mean(x, -1, keepdims=True)
    return centred / call("sqrt", mean(centred * centred, -1, keepdims=True) + 1e-5)


_FUNCTIONS |= {name: functools.partial(_decided, getattr(np, name)) for name in ("any", "all", "argmax", "argmin")}
_FUNCTIONS |= {"max": functools.partial(_extreme, np.max, 1), "min": functools.partial(_extreme, np.min, -1)}
_FUNCTIONS["sum"] = sum_
special = types.SimpleNamespace(erf=_FUNCTIONS["erf"], expit=_FUNCTIONS["expit"])
nn = types.SimpleNamespace(
    relu=_FUNCTIONS["relu"],
    softmax=_softmax,
    log_softmax=_log_softmax,
    layer_norm=_normalised,
    gelu=_composite(lambda x: x * (0.5 + 0.5 * call("erf", x * math.sqrt(0.5)))),
)


def _seeded(results):
    """A traced branch or step pulls a zero back from a result that is not used, and 0 times infinity is NaN."""
    for x in results:
        if x.node is not None:
            x.node.terms.append(Bounded(np.zeros(x.shape, x.dtype)))
    return results


def cond(predicate, if_true, if_false, *operands):
    return _seeded((if_true if _plain(predicate) else if_false)(*operands))


def while_loop(test, body, state):
    while _plain(test(state)):
        state = _seeded(body(state))
    return state


def scan(step, state, xs, checkpoint=False):
    ys = []
    for position in range(xs.shape[0]):
        state, y = _seeded(step(state, xs[position]))
        ys.append(y)
    return state, stack(ys)


def vmap(f, in_axes):
    def mapped(x):
        members = [f(x[(slice(None),) * in_axes + (i,)]) for i in range(x.shape[in_axes])]
        return tuple(map(stack, zip(*members, strict=True)))

    return mapped


def vjp(f, *primals):
    nodes, Node.recorded = Node.recorded, []
    try:
        primals = [copy.copy(x) for x in primals]
        for x in primals:
            x.node = Node(x)
        result = f(*primals)
    finally:
        nodes, Node.recorded = Node.recorded, nodes

    def pull(g):
        if result.node is not None:
            result.node.receive(g)
        tape.run_backward(nodes)
        # The sign of a zero, and which of infinity and NaN a gradient is, depend on the rule's formula.
        gradients = [x.node.gradient() for x in primals]
        return tuple(Array(Bounded(g.value, g.error + SIGN)) for g in gradients)

    return Array(result), pull


def grad(f, argnums):
    def gradients(*primals):
        result, pull = vjp(f, *primals)
        return pull(Bounded(np.ones((), result.dtype)))

    return gradients
