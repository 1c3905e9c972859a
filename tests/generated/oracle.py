"""The part of the library's namespace that programs use, on NumPy alone and with bounds."""

import copy
import functools
import math
import types

import numpy as np

from tests.generated import bounds, tape
from tests.generated.arrays import ELEMENTWISE, RULE_ULPS, Array, asarray, astype, call, lifted, moved, plain, promoted
from tests.generated.bounds import SIGN, Bounded, accumulator, is_float, is_inexact, unknown_where
from tests.generated.tape import Node, Unfit


def _mover(name):
    return lambda x, *args, **kwargs: moved(lambda x: getattr(np, name)(x, *map(plain, args), **kwargs), x)


_MOVERS = "reshape permute_dims broadcast_to expand_dims flip roll tile repeat tril triu take take_along_axis"
_FUNCTIONS = ELEMENTWISE | {name: _mover(name) for name in _MOVERS.split()} | {"asarray": asarray}


def __getattr__(name):
    if name not in _FUNCTIONS:
        raise AttributeError(name)
    return _FUNCTIONS[name]


def concat(parts, axis):
    return moved(lambda *parts: np.concat(parts, axis), *promoted(*parts))


def stack(parts, axis=0):
    return moved(lambda *parts: np.stack(parts, axis), *promoted(*parts))


def pad(x, widths, mode="constant", constant_values=None):
    if constant_values is None:
        return moved(lambda x: np.pad(x, widths, mode), x)
    return moved(lambda x, fill: np.pad(x, widths, constant_values=fill), x, lifted(constant_values, x.dtype))


def where(condition, x, y):
    doubt, sides = unknown_where(condition.is_unknown), promoted(x, y)
    shape = np.broadcast_shapes(condition.shape, *[side.shape for side in sides])

    def doubted(side):
        """Where the condition is unknown, so is the gradient of the side that seems not to be chosen."""
        whole = moved(lambda side: np.broadcast_to(side, shape), side)
        return Array(whole, (whole, lambda g: Bounded(g.value, g.error + doubt)))

    chosen = moved(lambda x, y: np.where(condition.value, x, y), *map(doubted, sides))
    return Array(Bounded(chosen.value, chosen.error + doubt), (chosen, lambda g: g))


def clip(x, low, high):
    x, low, high = promoted(x, low, high)
    value = call("minimum", call("maximum", Array(x), Array(low)), Array(high))
    # All of the gradient goes to an element on a bound, and none is agreed for crossed bounds.
    chosen = where(x < low, low, where(x > high, high, x))
    is_ordered = (Array(low) < Array(high)) & (Array(x) == Array(x))
    doubt = unknown_where(~is_ordered.value | is_ordered.is_unknown)
    return Array(value, (chosen, lambda g: Bounded(g.value, g.error + doubt)))


def scatter_add(x, key, values):
    def added(x, values):
        result = x.copy()
        np.add.at(result, plain(key), values)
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
    return Array(Bounded(np.argsort(bounds.wide(plain(x)) if is_float(x.dtype) else plain(x), axis, stable=True)))


def sort(x, axis):
    return _FUNCTIONS["take_along_axis"](x, argsort(x, axis), axis=axis)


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
    scaled = centred / call("sqrt", mean(centred * centred, -1, keepdims=True) + 1e-5)
    return scaled if weight is None else scaled * weight + bias


@_composite
def _cross_entropy(logits, labels):
    return -mean(_FUNCTIONS["take_along_axis"](_log_softmax(logits, -1), labels[..., None], axis=-1))


def _finite(*operands):
    if not all((bounds.size(x.value) + x.error < 1e4).all() for x in operands):
        raise Unfit("it is open whether a masked or padded place can spoil a result")


@_composite
def _attention(q, k, v, causal):
    _finite(q, k, v)
    # The scale may be applied before the product or after it.
    scores = _composite(lambda q: q * q.shape[-1] ** -0.5)(q) @ moved(np.matrix_transpose, astype(k, q.dtype))
    sees = asarray(np.tri(*scores.shape[-2:], dtype=bool) | (not causal))
    return _softmax(where(sees, scores, -1e30), -1) @ astype(v, q.dtype)


@_composite
def _conv2d(x, weight, stride, padding):
    def windows(x):
        padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
        views = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[1:], (1, 2, 3))[:, 0, ::stride, ::stride]
        return views.reshape(*views.shape[:3], -1)

    _finite(x, weight)
    filters = moved(lambda w: w.reshape(len(w), -1).T, astype(weight, x.dtype))
    return moved(lambda y: np.moveaxis(y, -1, 1), moved(windows, x) @ filters)


_FUNCTIONS |= {name: functools.partial(_decided, getattr(np, name)) for name in ("any", "all", "argmax", "argmin")}
_FUNCTIONS |= {"max": functools.partial(_extreme, np.max, 1), "min": functools.partial(_extreme, np.min, -1)}
_FUNCTIONS["sum"] = sum_
special = types.SimpleNamespace(erf=_FUNCTIONS["erf"], expit=_FUNCTIONS["expit"])
nn = types.SimpleNamespace(
    relu=_FUNCTIONS["relu"],
    softmax=_softmax,
    log_softmax=_log_softmax,
    layer_norm=_normalised,
    cross_entropy=_cross_entropy,
    attention=_attention,
    conv2d=_conv2d,
    gelu=_composite(lambda x: x * (0.5 + 0.5 * call("erf", x * math.sqrt(0.5)))),
)


def _seeded(results):
    """A traced branch or step pulls a zero back from a result that is not used, and 0 times infinity is NaN."""
    for x in results:
        if x.node is not None:
            x.node.terms.append(Bounded(np.zeros(x.shape, x.dtype)))
    return results


def cond(predicate, if_true, if_false, *operands):
    return _seeded((if_true if plain(predicate) else if_false)(*operands))


def while_loop(test, body, state):
    while plain(test(state)):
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
