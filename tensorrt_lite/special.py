"""Special functions, with the names, arguments and values of `scipy.special`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Axes, as_axes, broadcast
from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._core.dispatch import apply, as_tensor, to_value
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.elementwise import transcendental
from tensorrt_lite._ops.elementwise.logic import cast, where
from tensorrt_lite._ops.families import Kind, reduced_shape
from tensorrt_lite._ops.nn import exponentials
from tensorrt_lite._ops.shape.shaping import BROADCAST, RESHAPE
from tensorrt_lite._ops.special import bessel, elementary, incomplete, normal
from tensorrt_lite._ops.special.family import inexact
from tensorrt_lite._ops.special.gamma import BETA, BETALN, DIGAMMA, GAMMA, GAMMALN, POLYGAMMA
from tensorrt_lite.errors import ArgumentError, DTypeError

__all__ = [
    "beta",
    "betainc",
    "betaln",
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcinv",
    "erfcx",
    "erfinv",
    "expit",
    "exprel",
    "gamma",
    "gammainc",
    "gammaincc",
    "gammaincinv",
    "gammaln",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "j0",
    "j1",
    "kl_div",
    "log_expit",
    "log_ndtr",
    "log_softmax",
    "logit",
    "logsumexp",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
    "rel_entr",
    "sinc",
    "softmax",
    "softplus",
    "stdtr",
    "xlog1py",
    "xlogy",
]

# Those that take complex numbers on every device.
_COMPLEX = ("digamma", "gamma", "log_softmax", "logsumexp", "sinc", "softmax", "xlog1py", "xlogy")
_HIGHEST_ORDER = 100


def _operands(name: str, *given: TensorLike) -> tuple[list[Tensor], dtypes.DType]:
    """The operands in the one dtype to compute in, and the result's dtype. Python numbers have no say in either."""
    operands = [x if type(x) in (int, float, complex) or isinstance(x, WeakFloat) else as_tensor(x) for x in given]
    kinds: list[Kind] = [
        x.dtype if isinstance(x, Tensor) else float if isinstance(x, WeakFloat) else type(x) for x in operands
    ]
    dtype = inexact(*kinds)
    if dtype.kind == "c" and name not in _COMPLEX:
        raise DTypeError(f"{name}: expected real numbers, got {dtype}. For complex ones, call SciPy on .numpy().")
    wide = dtypes.accumulator(dtype)
    placed = [x.device for x in operands if isinstance(x, Tensor) and x.device is not None]

    def convert(x: Any) -> Tensor:
        if not isinstance(x, Tensor):
            return wrap(to_value(x, wide))
        # Host data has to follow the tensors beside it.
        return cast(x, wide, None if x.device or not placed else current_scope().device or placed[0])

    return list(map(convert, operands)), dtype


def _call(name: str, function: Callable[..., Tensor], *given: TensorLike) -> Tensor:
    operands, dtype = _operands(name, *given)
    return cast(function(*operands), dtype)


def _together(*operands: Tensor) -> list[Tensor]:
    """For formulas that apply ops to one operand alone, which for host data would run on the default device."""
    home = current_scope().device or next((x.device for x in operands if x.device is not None), None)
    return [x if x.device else asarray(x, device=home) for x in operands]


def _kl_div(x: Tensor, y: Tensor) -> Tensor:
    x, y = _together(x, y)
    relative = elementary.REL_ENTR(x, y)
    return where((relative == math.inf) & (y <= 0), relative, relative - x + y)


def erf(x: TensorLike, /) -> Tensor:
    """The error function."""
    return _call("erf", transcendental.erf, x)


def erfc(x: TensorLike, /) -> Tensor:
    """`1 - erf(x)`, with all its digits for a large `x`."""
    return _call("erfc", normal.ERFC, x)


def erfcx(x: TensorLike, /) -> Tensor:
    """`exp(x**2) * erfc(x)`."""
    return _call("erfcx", normal.ERFCX, x)


def erfinv(y: TensorLike, /) -> Tensor:
    """The inverse of `erf`."""
    return _call("erfinv", normal.ERFINV, y)


def erfcinv(y: TensorLike, /) -> Tensor:
    """The inverse of `erfc`."""
    return _call("erfcinv", normal.ERFCINV, y)


def ndtr(x: TensorLike, /) -> Tensor:
    """The standard normal distribution function."""
    return _call("ndtr", normal.NDTR, x)


def log_ndtr(x: TensorLike, /) -> Tensor:
    """`log(ndtr(x))`, also far out in the tails."""
    return _call("log_ndtr", normal.LOG_NDTR, x)


def ndtri(y: TensorLike, /) -> Tensor:
    """The inverse of `ndtr`."""
    return _call("ndtri", normal.NDTRI, y)


def gamma(z: TensorLike, /) -> Tensor:
    """The gamma function, of real or complex numbers."""
    return _call("gamma", GAMMA, z)


def gammaln(x: TensorLike, /) -> Tensor:
    """`log(abs(gamma(x)))`."""
    return _call("gammaln", GAMMALN, x)


def digamma(z: TensorLike, /) -> Tensor:
    """The slope of the logarithm of `gamma`, of real or complex numbers."""
    return _call("digamma", DIGAMMA, z)


psi = digamma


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
            values = POLYGAMMA(own, order=order) if order else DIGAMMA(own)
            result = where(is_wanted, values, result) if orders.ndim else values
        return result

    return _call("polygamma", of_each_order, x)


def beta(a: TensorLike, b: TensorLike, /) -> Tensor:
    """`gamma(a) * gamma(b) / gamma(a + b)`."""
    return _call("beta", BETA, a, b)


def betaln(a: TensorLike, b: TensorLike, /) -> Tensor:
    """`log(abs(beta(a, b)))`."""
    return _call("betaln", BETALN, a, b)


def gammainc(a: TensorLike, x: TensorLike, /) -> Tensor:
    """The regularised lower incomplete gamma function."""
    return _call("gammainc", incomplete.GAMMAINC, a, x)


def gammaincc(a: TensorLike, x: TensorLike, /) -> Tensor:
    """`1 - gammainc(a, x)`, with all its digits for a large `x`."""
    return _call("gammaincc", incomplete.GAMMAINCC, a, x)


def gammaincinv(a: TensorLike, y: TensorLike, /) -> Tensor:
    """The `x` at which `gammainc(a, x)` is `y`."""
    return _call("gammaincinv", incomplete.GAMMAINCINV, a, y)


def betainc(a: TensorLike, b: TensorLike, x: TensorLike, /) -> Tensor:
    """The regularised incomplete beta function. It has a derivative by `x` only."""
    return _call("betainc", incomplete.BETAINC, a, b, x)


def stdtr(df: TensorLike, t: TensorLike, /) -> Tensor:
    """Student's distribution function. It has a derivative by `t` only."""
    return _call("stdtr", incomplete.STDTR, df, t)


def expit(x: TensorLike, /) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _call("expit", transcendental.expit, x)


def logit(x: TensorLike, /) -> Tensor:
    """The inverse of `expit`."""
    return _call("logit", elementary.LOGIT, x)


def log_expit(x: TensorLike, /) -> Tensor:
    """`log(expit(x))`, also far out in the tails."""
    return _call("log_expit", lambda x: -transcendental.logaddexp(0, -x), x)


def softplus(x: TensorLike, /) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return _call("softplus", lambda x: transcendental.logaddexp(0, x), x)


def xlogy(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`x * log(y)`, and 0 where `x` is 0."""
    return _call("xlogy", elementary.XLOGY, x, y)


def xlog1py(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`x * log1p(y)`, and 0 where `x` is 0."""
    return _call("xlog1py", elementary.XLOG1PY, x, y)


def entr(x: TensorLike, /) -> Tensor:
    """`-x * log(x)`, which is 0 at 0 and -inf below."""
    return _call("entr", elementary.ENTR, x)


def rel_entr(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`x * log(x / y)`, which is 0 where `x` is 0 and inf for negative numbers."""
    return _call("rel_entr", elementary.REL_ENTR, x, y)


def kl_div(x: TensorLike, y: TensorLike, /) -> Tensor:
    """`rel_entr(x, y) - x + y`."""
    return _call("kl_div", _kl_div, x, y)


def exprel(x: TensorLike, /) -> Tensor:
    """`expm1(x) / x`, and 1 at 0."""
    return _call("exprel", elementary.EXPREL, x)


def sinc(x: TensorLike, /) -> Tensor:
    """`sin(pi * x) / (pi * x)`, and 1 at 0."""
    return _call("sinc", elementary.SINC, x)


def j0(x: TensorLike, /) -> Tensor:
    """The Bessel function of order 0."""
    return _call("j0", bessel.J0, x)


def j1(x: TensorLike, /) -> Tensor:
    """The Bessel function of order 1."""
    return _call("j1", bessel.J1, x)


def i0(x: TensorLike, /) -> Tensor:
    """The modified Bessel function of order 0."""
    return _call("i0", bessel.I0, x)


def i1(x: TensorLike, /) -> Tensor:
    """The modified Bessel function of order 1."""
    return _call("i1", bessel.I1, x)


def i0e(x: TensorLike, /) -> Tensor:
    """`exp(-abs(x)) * i0(x)`."""
    return _call("i0e", bessel.I0E, x)


def i1e(x: TensorLike, /) -> Tensor:
    """`exp(-abs(x)) * i1(x)`."""
    return _call("i1e", bessel.I1E, x)


def softmax(x: TensorLike, axis: Axes = None) -> Tensor:
    """`exp(x)` divided by its sum over `axis`. Unlike `nn.softmax`, it takes all axes by default."""
    return _call("softmax", lambda x: exponentials.softmax(x, axis), x)


def log_softmax(x: TensorLike, axis: Axes = None) -> Tensor:
    """`log(softmax(x, axis))`, without underflow."""
    return _call("log_softmax", lambda x: exponentials.log_softmax(x, axis), x)


def logsumexp(
    a: TensorLike, axis: Axes = None, b: TensorLike = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """`log(sum(b * exp(a), axis))`, without overflow. With `return_sign`, that of the sum's size, and its sign."""
    operands, dtype = _operands("logsumexp", *([a] if b is None else [a, b]))
    shape = broadcast("logsumexp", *[x.shape for x in operands]) or (1,)
    x, *weights = [x if x.shape == shape else apply(BROADCAST, x, shape=shape) for x in _together(*operands)]
    axes = as_axes("logsumexp", axis, len(shape))
    results = exponentials.log_sum_exp(x, weights[0] if weights else None, axes, is_signed=return_sign)
    logarithm, sign = (apply(RESHAPE, y, shape=reduced_shape(shape, axes, keepdims)) for y in results)
    return (cast(logarithm, dtypes.real_part(dtype)), cast(sign, dtype)) if return_sign else cast(logarithm, dtype)


expose(globals())
