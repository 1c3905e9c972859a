"""Gradients, device placement and fused kernels for NumPy and CuPy code.

`__all__` is the API. Modules whose names start with an underscore are private.
"""

import importlib
from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from tensorrt_lite import errors, nn, optim, random
from tensorrt_lite._autodiff.checking import check_gradients
from tensorrt_lite._autodiff.custom import custom_gradient
from tensorrt_lite._autodiff.forward import ForwardAccumulator
from tensorrt_lite._autodiff.tape import GradientTape
from tensorrt_lite._autodiff.transforms import (
    grad,
    hessian,
    identity_n,
    jacobian,
    jvp,
    stop_gradient,
    value_and_grad,
    vjp,
)
from tensorrt_lite._autodiff.vmap import vmap
from tensorrt_lite._base import dtypes as _dtypes
from tensorrt_lite._base.dtypes import bool_ as bool
from tensorrt_lite._base.dtypes import (
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tensorrt_lite._core.context import (
    CancellationManager,
    Context,
    current_context,
    device,
    devices,
    memory_stats,
    set_default_context,
)
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.waiting import ready, synchronize
from tensorrt_lite._ops.arithmetic import (
    abs,
    add,
    ceil,
    clip,
    conj,
    divide,
    floor,
    floor_divide,
    imag,
    maximum,
    minimum,
    multiply,
    negative,
    positive,
    real,
    reciprocal,
    remainder,
    round,
    sign,
    square,
    subtract,
    trunc,
)
from tensorrt_lite._ops.creation import (
    arange,
    asarray,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from tensorrt_lite._ops.indexing import scatter_add, take, take_along_axis
from tensorrt_lite._ops.logic import (
    astype,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    equal,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
    where,
)
from tensorrt_lite._ops.products import matmul
from tensorrt_lite._ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    cumulative_prod,
    cumulative_sum,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from tensorrt_lite._ops.shaping import (
    broadcast_to,
    concat,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    reshape,
    roll,
    squeeze,
    stack,
)
from tensorrt_lite._ops.transcendental import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cos,
    cosh,
    exp,
    expm1,
    hypot,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    pow,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from tensorrt_lite._ops.variable import Variable
from tensorrt_lite._runtime.device import Device

__version__ = "0.1.0"
newaxis = None

# These are imported at first use, which keeps `import tensorrt_lite` short. None stands for a submodule.
_LAZY = {
    "Program": "_tracing.program",
    "define_op": "_extension.definition",
    "fft": None,
    "function": "_tracing.function",
    "linalg": None,
    "load_library": "_extension.library",
    "recompute_grad": "_autodiff.recompute",
    "special": None,
}

if TYPE_CHECKING:
    from tensorrt_lite import fft, linalg, special
    from tensorrt_lite._autodiff.recompute import recompute_grad
    from tensorrt_lite._extension.definition import define_op
    from tensorrt_lite._extension.library import load_library
    from tensorrt_lite._tracing.function import function
    from tensorrt_lite._tracing.program import Program

    bfloat16: _dtypes.DType
else:

    def __getattr__(name: str) -> object:
        if name == "bfloat16":
            return _dtypes.as_dtype(name)
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_LAZY[name] or name}")
        globals()[name] = found = getattr(module, name) if _LAZY[name] else module
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "CancellationManager",
    "Context",
    "Device",
    "ForwardAccumulator",
    "GradientTape",
    "Program",
    "Tensor",
    "Variable",
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "bfloat16",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_to",
    "ceil",
    "check_gradients",
    "clip",
    "complex64",
    "complex128",
    "concat",
    "conj",
    "cos",
    "cosh",
    "cumulative_prod",
    "cumulative_sum",
    "current_context",
    "custom_gradient",
    "define_op",
    "device",
    "devices",
    "divide",
    "e",
    "equal",
    "errors",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "fft",
    "flip",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "from_dlpack",
    "full",
    "full_like",
    "function",
    "grad",
    "greater",
    "greater_equal",
    "hessian",
    "hypot",
    "identity_n",
    "imag",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "isfinite",
    "isinf",
    "isnan",
    "jacobian",
    "jvp",
    "less",
    "less_equal",
    "linalg",
    "linspace",
    "load_library",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "matrix_transpose",
    "max",
    "maximum",
    "mean",
    "memory_stats",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "nan",
    "negative",
    "newaxis",
    "nn",
    "not_equal",
    "ones",
    "ones_like",
    "optim",
    "permute_dims",
    "pi",
    "positive",
    "pow",
    "prod",
    "random",
    "ready",
    "real",
    "reciprocal",
    "recompute_grad",
    "remainder",
    "reshape",
    "roll",
    "round",
    "scatter_add",
    "set_default_context",
    "sign",
    "sin",
    "sinh",
    "special",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "subtract",
    "sum",
    "synchronize",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "value_and_grad",
    "var",
    "vjp",
    "vmap",
    "where",
    "zeros",
    "zeros_like",
]
