"""The oracle's arrays: bounded values with NumPy's operators and indexing, which record their derivatives."""

import functools

import numpy as np

from tests.generated import bounds, tape
from tests.generated.bounds import Bounded, unknown_where
from tests.generated.elementwise import ON_COMPLEX, OPERATORS, RULES
from tests.generated.tape import Unfit

# A gradient's rule may take this many more roundings than the slope here does.
RULE_ULPS = 4
_ROUNDED_ONCE = ("add", "subtract", "multiply", "negative", "positive", "maximum", "minimum", "abs", "relu")


class Array(Bounded):
    def __init__(self, source, *pulls):
        vars(self).update(vars(source))
        self.node = tape.node_of(self, pulls)

    def __getitem__(self, key):
        key = plain(key)
        return moved(lambda x: x[key], self)

    def __setitem__(self, key, new):
        def written(x, new):
            result = x.copy()
            result[key] = new
            return result

        key = plain(key)
        vars(self).update(vars(moved(written, self, astype(lifted(new, self.dtype), self.dtype))))

    def __neg__(self):
        return call("negative", self)

    def __matmul__(self, other):
        return matmul(self, other)


def lifted(x, dtype):
    return x if isinstance(x, Array) else Array(Bounded(np.array(x, dtype)))


def promoted(*operands):
    dtype = np.result_type(*[x.dtype if isinstance(x, Array) else x for x in operands])
    return [astype(lifted(x, dtype), dtype) for x in operands]


def plain(x):
    """The numbers of an index or a predicate."""
    if isinstance(x, tuple):
        return tuple(map(plain, x))
    if isinstance(x, Array) and not x.is_exact:
        raise Unfit("an index or a predicate is in doubt")
    return x.value if isinstance(x, Array) else x


def asarray(x, copy=None):
    return moved(np.copy, x) if isinstance(x, Array) else Array(Bounded(x))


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
        parts = [astype(Array(lifted(x, out.dtype)), out.dtype) for x in (*operands, Array(out))]
        names = dict(zip("xy", parts[:-1], strict=False), out=parts[-1])
        factor = astype(lifted(eval(slope, {}, ELEMENTWISE | names), out.dtype), out.dtype)
        return tape.chained(g, factor, parts, 0 if name in _ROUNDED_ONCE else RULE_ULPS)

    return Array(out, *[(x, functools.partial(pull, slope)) for x, slope in zip(operands, slopes, strict=False)])


def _far_from_one(x):
    """Complex arithmetic has no agreed overflow, and its formulas disagree about infinities."""
    return unknown_where(~(bounds.size(getattr(x, "value", x)) < 1e15))


ELEMENTWISE = {name: functools.partial(call, name) for name in RULES}
for _name, (_, _method) in OPERATORS.items():
    setattr(Array, f"__{_method}__", lambda x, y, name=_name: call(name, x, y))
    setattr(Array, f"__r{_method}__", lambda x, y, name=_name: call(name, y, x))


def moved(f, *operands):
    """The gradient of any copying comes of following numbered elements through it."""

    def pull(place, g):
        x = operands[place]
        numbers = [
            np.arange(1, x.size + 1).reshape(x.shape) if i == place else np.zeros(y.shape, int)
            for i, y in enumerate(operands)
        ]
        sources = np.ravel(f(*numbers))
        return bounds.summed(lambda g: np.bincount(sources, g.ravel(), x.size + 1)[1:].reshape(x.shape) + 0.0, [g])

    return Array(bounds.moved(f, *operands), *[(x, functools.partial(pull, i)) for i, x in enumerate(operands)])


def matmul(x, y):
    if x.ndim == 1 or y.ndim == 1:
        product = matmul(x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y)
        return product[..., 0 if x.ndim == 1 else slice(None), 0 if y.ndim == 1 else slice(None)]
    x, y = promoted(x, y)
    return Array(
        bounds.multiplied(np.matmul, x, y),
        (x, lambda g: bounds.multiplied(lambda g, y: g @ y.mT, g, y)),
        (y, lambda g: bounds.multiplied(lambda x, g: x.mT @ g, x, g)),
    )
