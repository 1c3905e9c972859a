"""Special functions, with the names, arguments and values of `scipy.special`."""

import math
import re
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Axes, as_axes, broadcast
from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._core.dispatch import apply, as_tensor, to_value
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._ops import special as ops
from tensorrt_lite._ops.creation import home_of, together
from tensorrt_lite._ops.elementwise import transcendental
from tensorrt_lite._ops.elementwise.logic import cast, where
from tensorrt_lite._ops.families import promote, reduced_shape
from tensorrt_lite._ops.inspection import is_weak, kind_of
from tensorrt_lite._ops.nn import activations
from tensorrt_lite._ops.shape.shaping import BROADCAST, RESHAPE
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError

__all__ = [
    "beta", "betainc", "betaln", "digamma", "entr", "erf", "erfc", "erfcinv", "erfcx", "erfinv", "expit", "exprel",
    "gamma", "gammainc", "gammaincc", "gammaincinv", "gammaln", "i0", "i0e", "i1", "i1e", "j0", "j1", "kl_div",
    "log_expit", "log_ndtr", "log_softmax", "logit", "logsumexp", "ndtr", "ndtri", "polygamma", "psi", "rel_entr",
    "sinc", "softmax", "softplus", "stdtr", "xlog1py", "xlogy",
]  # fmt: skip

# Those that take complex numbers on every device.
_COMPLEX = ("digamma", "gamma", "log_softmax", "logsumexp", "sinc", "softmax", "xlog1py", "xlogy")
_HIGHEST_ORDER = 100


def _operands(name: str, *given: TensorLike) -> tuple[list[Tensor], dtypes.DType]:
    """The operands in the one dtype to compute in, and the result's dtype. Python numbers have no say in either."""
    operands = [x if is_weak(x) else as_tensor(x) for x in given]
    dtype = dtypes.inexact(promote(*map(kind_of, operands)))
    if dtype.kind == "c" and name not in _COMPLEX:
        raise DTypeError(f"{name}: expected real numbers, got {dtype}. For complex ones, call SciPy on .numpy().")
    wide = dtypes.accumulator(dtype)

    def convert(x: Any) -> Tensor:
        if not isinstance(x, Tensor):
            return wrap(to_value(x, wide))
        # Host data has to follow the tensors beside it.
        return cast(x, wide, None if x.device else home_of(*operands))

    return list(map(convert, operands)), dtype


def _call(name: str, function: Callable[..., Tensor], *given: TensorLike) -> Tensor:
    operands, dtype = _operands(name, *given)
    return cast(function(*operands), dtype)


def _kl_div(x: Tensor, y: Tensor) -> Tensor:
    x, y = together(x, y)
    relative = ops.REL_ENTR(x, y)
    return where((relative == math.inf) & (y <= 0), relative, relative - x + y)


def _elementwise(call: str, function: Callable[..., Tensor], doc: str) -> Callable[..., Tensor]:
    """The public form of `function`. `call` names it and its operands, which as a ufunc's are positional."""
    name, *operands = re.findall(r"\w+", call)
    signature = Signature([Parameter(operand, Parameter.POSITIONAL_ONLY) for operand in operands])

    def public(*given: TensorLike) -> Tensor:
        if len(given) != len(operands):
            raise ArgumentTypeError(f"{name}: expected the arguments of {call}, got {len(given)}.")
        return _call(name, function, *given)

    public.__name__ = public.__qualname__ = name
    public.__doc__, public.__dict__["__signature__"] = doc, signature
    return public


erf = _elementwise("erf(x)", transcendental.erf, "The error function.")
erfc = _elementwise("erfc(x)", ops.ERFC, "`1 - erf(x)`, with all its digits for a large `x`.")
erfcx = _elementwise("erfcx(x)", ops.ERFCX, "`exp(x**2) * erfc(x)`.")
erfinv = _elementwise("erfinv(y)", ops.ERFINV, "The inverse of `erf`.")
erfcinv = _elementwise("erfcinv(y)", ops.ERFCINV, "The inverse of `erfc`.")
ndtr = _elementwise("ndtr(x)", ops.NDTR, "The standard normal distribution function.")
log_ndtr = _elementwise("log_ndtr(x)", ops.LOG_NDTR, "`log(ndtr(x))`, also far out in the tails.")
ndtri = _elementwise("ndtri(y)", ops.NDTRI, "The inverse of `ndtr`.")

gamma = _elementwise("gamma(z)", ops.GAMMA, "The gamma function, of real or complex numbers.")
gammaln = _elementwise("gammaln(x)", ops.GAMMALN, "`log(abs(gamma(x)))`.")
digamma = _elementwise("digamma(z)", ops.DIGAMMA, "The slope of the logarithm of `gamma`, of real or complex numbers.")
psi = digamma
beta = _elementwise("beta(a, b)", ops.BETA, "`gamma(a) * gamma(b) / gamma(a + b)`.")
betaln = _elementwise("betaln(a, b)", ops.BETALN, "`log(abs(beta(a, b)))`.")
gammainc = _elementwise("gammainc(a, x)", ops.GAMMAINC, "The regularised lower incomplete gamma function.")
gammaincc = _elementwise("gammaincc(a, x)", ops.GAMMAINCC, "`1 - gammainc(a, x)`, with all its digits for a large `x`.")
gammaincinv = _elementwise("gammaincinv(a, y)", ops.GAMMAINCINV, "The `x` at which `gammainc(a, x)` is `y`.")
betainc = _elementwise(
    "betainc(a, b, x)", ops.BETAINC, "The regularised incomplete beta function. It has a derivative by `x` only."
)
stdtr = _elementwise("stdtr(df, t)", ops.STDTR, "Student's distribution function. It has a derivative by `t` only.")

expit = _elementwise("expit(x)", transcendental.expit, "`1 / (1 + exp(-x))`.")
logit = _elementwise("logit(x)", ops.LOGIT, "The inverse of `expit`.")
log_expit = _elementwise(
    "log_expit(x)", lambda x: -transcendental.logaddexp(0, -x), "`log(expit(x))`, also far out in the tails."
)
softplus = _elementwise("softplus(x)", lambda x: transcendental.logaddexp(0, x), "`log(1 + exp(x))`, without overflow.")
xlogy = _elementwise("xlogy(x, y)", ops.XLOGY, "`x * log(y)`, and 0 where `x` is 0.")
xlog1py = _elementwise("xlog1py(x, y)", ops.XLOG1PY, "`x * log1p(y)`, and 0 where `x` is 0.")
entr = _elementwise("entr(x)", ops.ENTR, "`-x * log(x)`, which is 0 at 0 and -inf below.")
rel_entr = _elementwise(
    "rel_entr(x, y)", ops.REL_ENTR, "`x * log(x / y)`, which is 0 where `x` is 0 and inf for negative numbers."
)
kl_div = _elementwise("kl_div(x, y)", _kl_div, "`rel_entr(x, y) - x + y`.")
exprel = _elementwise("exprel(x)", ops.EXPREL, "`expm1(x) / x`, and 1 at 0.")
sinc = _elementwise("sinc(x)", ops.SINC, "`sin(pi * x) / (pi * x)`, and 1 at 0.")

j0 = _elementwise("j0(x)", ops.J0, "The Bessel function of order 0.")
j1 = _elementwise("j1(x)", ops.J1, "The Bessel function of order 1.")
i0 = _elementwise("i0(x)", ops.I0, "The modified Bessel function of order 0.")
i1 = _elementwise("i1(x)", ops.I1, "The modified Bessel function of order 1.")
i0e = _elementwise("i0e(x)", ops.I0E, "`exp(-abs(x)) * i0(x)`.")
i1e = _elementwise("i1e(x)", ops.I1E, "`exp(-abs(x)) * i1(x)`.")


def polygamma(n: TensorLike, x: TensorLike) -> Tensor:
    """Derivative `n` of `digamma`. The orders are read at the call, so they cannot be traced or mapped."""
    orders = np.asarray(n)
    distinct = np.unique(orders).tolist()
    if not all(order in range(_HIGHEST_ORDER + 1) for order in distinct):
        raise ArgumentError(f"polygamma: an order is a whole number from 0 to {_HIGHEST_ORDER}, got {n}.")

    def of_each_order(x: Tensor) -> Tensor:
        result = apply(BROADCAST, x, shape=broadcast("polygamma", orders.shape, x.shape))
        for order in map(int, distinct):
            is_wanted = orders == order
            # The poles of an order that is not wanted must not reach the gradient.
            own = where(is_wanted, x, 1) if orders.ndim else x
            values = ops.POLYGAMMA(own, order=order) if order else ops.DIGAMMA(own)
            result = where(is_wanted, values, result) if orders.ndim else values
        return result

    return _call("polygamma", of_each_order, x)


def softmax(x: TensorLike, axis: Axes = None) -> Tensor:
    """`exp(x)` divided by its sum over `axis`. Unlike `nn.softmax`, it takes all axes by default."""
    return _call("softmax", lambda x: activations.softmax(x, axis), x)


def log_softmax(x: TensorLike, axis: Axes = None) -> Tensor:
    """`log(softmax(x, axis))`, without underflow."""
    return _call("log_softmax", lambda x: activations.log_softmax(x, axis), x)


def logsumexp(
    a: TensorLike, axis: Axes = None, b: TensorLike = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """`log(sum(b * exp(a), axis))`, without overflow. With `return_sign`, that of the sum's size, and its sign."""
    operands, dtype = _operands("logsumexp", *([a] if b is None else [a, b]))
    shape = broadcast("logsumexp", *[x.shape for x in operands]) or (1,)
    x, *weights = [x if x.shape == shape else apply(BROADCAST, x, shape=shape) for x in together(*operands)]
    axes = as_axes("logsumexp", axis, len(shape))
    results = activations.log_sum_exp(x, weights[0] if weights else None, axes, is_signed=return_sign)
    logarithm, sign = (apply(RESHAPE, y, shape=reduced_shape(shape, axes, keepdims)) for y in results)
    return (cast(logarithm, dtypes.real_part(dtype)), cast(sign, dtype)) if return_sign else cast(logarithm, dtype)


expose(globals())
