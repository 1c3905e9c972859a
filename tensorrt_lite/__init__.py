"""Gradients, device placement and fused kernels for NumPy and CuPy code.

`__all__` is the API. Modules whose names start with an underscore are private.
"""

import importlib
from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from tensorrt_lite import errors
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
from tensorrt_lite._autodiff.user_gradients import custom_gradient
from tensorrt_lite._autodiff.vmap import vmap
from tensorrt_lite._base import dtypes as _dtypes
from tensorrt_lite._base import tracebacks as _tracebacks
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
from tensorrt_lite._core.op import CATALOGUES as _CATALOGUES
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._core.waiting import ready, synchronize
from tensorrt_lite._ops.creation import (
    arange,
    asarray,
    empty,
    empty_like,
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
from tensorrt_lite._ops.elementwise.arithmetic import (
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
from tensorrt_lite._ops.elementwise.floating import copysign, nextafter, signbit
from tensorrt_lite._ops.elementwise.logic import (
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
from tensorrt_lite._ops.elementwise.transcendental import (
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
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.indexing.subscripts import scatter_add, take, take_along_axis
from tensorrt_lite._ops.inspection import __array_namespace_info__, can_cast, finfo, iinfo, isdtype, result_type
from tensorrt_lite._ops.linalg.products import matmul, tensordot, vecdot
from tensorrt_lite._ops.shape.arranging import (
    broadcast_arrays,
    broadcast_shapes,
    diff,
    meshgrid,
    repeat,
    tile,
    tril,
    triu,
    unstack,
)
from tensorrt_lite._ops.shape.shaping import (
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
from tensorrt_lite._ops.statistics.reductions import (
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
from tensorrt_lite._ops.statistics.sets import (
    count_nonzero,
    isin,
    nonzero,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from tensorrt_lite._ops.statistics.sorting import argsort, searchsorted, sort
from tensorrt_lite._runtime.device import Device

__version__ = "0.1.0"
__array_api_version__ = "2025.12"
newaxis = None

# These are imported at first use, which keeps `import tensorrt_lite` short. None stands for a submodule.
_LAZY = {
    "CheckpointManager": "_checkpoints.manager",
    "CustomDevice": "_devices.custom",
    "Graph": "_tracing.graph",
    "ParallelDevice": "_devices.parallel",
    "Program": "_tracing.program",
    "Session": "_session.session",
    "benchmark": "_diagnosis.timing",
    "check_gradients": "_tracing.gradcheck",
    "check_numerics": "_diagnosis.numerics",
    "cond": "_control.branch",
    "define_op": "_extension.definition",
    "cupy": None,
    "distributed": None,
    "einsum": "_ops.linalg.einsum",
    "fft": None,
    "function": "_tracing.function",
    "io": None,
    "linalg": None,
    "load": "_checkpoints.files",
    "load_function": "_saving.reading",
    "load_library": "_extension.library",
    "nn": None,
    "numpy": None,
    "optim": None,
    "pad": "_ops.shape.padding",
    "profile": "_diagnosis.profiling",
    "random": None,
    "recompute_grad": "_autodiff.rematerialisation",
    "register_device": "_devices.custom",
    "save": "_checkpoints.files",
    "save_function": "_saving.writing",
    "scan": "_control.scan",
    "special": None,
    "trace_range": "_diagnosis.profiling",
    "transfer_guard": "_diagnosis.transfers",
    "while_loop": "_control.while_loop",
}

if TYPE_CHECKING:
    from tensorrt_lite import cupy as cupy
    from tensorrt_lite import distributed, fft, io, linalg, nn, optim, random, special
    from tensorrt_lite import numpy as numpy
    from tensorrt_lite._autodiff.rematerialisation import recompute_grad
    from tensorrt_lite._checkpoints.files import load, save
    from tensorrt_lite._checkpoints.manager import CheckpointManager
    from tensorrt_lite._control.branch import cond
    from tensorrt_lite._control.scan import scan
    from tensorrt_lite._control.while_loop import while_loop
    from tensorrt_lite._devices.custom import CustomDevice, register_device
    from tensorrt_lite._devices.parallel import ParallelDevice
    from tensorrt_lite._diagnosis.numerics import check_numerics
    from tensorrt_lite._diagnosis.profiling import profile, trace_range
    from tensorrt_lite._diagnosis.timing import benchmark
    from tensorrt_lite._diagnosis.transfers import transfer_guard
    from tensorrt_lite._extension.definition import define_op
    from tensorrt_lite._extension.library import load_library
    from tensorrt_lite._ops.linalg.einsum import einsum
    from tensorrt_lite._ops.shape.padding import pad
    from tensorrt_lite._saving.reading import load_function
    from tensorrt_lite._saving.writing import save_function
    from tensorrt_lite._session.session import Session
    from tensorrt_lite._tracing.function import function
    from tensorrt_lite._tracing.gradcheck import check_gradients
    from tensorrt_lite._tracing.graph import Graph
    from tensorrt_lite._tracing.program import Program

    bfloat16: _dtypes.DType
else:

    def __getattr__(name: str) -> object:
        if name == "bfloat16":
            return _dtypes.as_dtype(name)
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_LAZY[name] or name}")
        globals()[name] = found = _tracebacks.exposed(getattr(module, name), __name__, name) if _LAZY[name] else module
        return found


__all__ = [
    "CancellationManager",
    "CheckpointManager",
    "Context",
    "CustomDevice",
    "Device",
    "ForwardAccumulator",
    "GradientTape",
    "Graph",
    "ParallelDevice",
    "Program",
    "Session",
    "Tensor",
    "Variable",
    "__array_api_version__",
    "__array_namespace_info__",
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "benchmark",
    "bfloat16",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "ceil",
    "check_gradients",
    "check_numerics",
    "clip",
    "complex64",
    "complex128",
    "concat",
    "cond",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cumulative_prod",
    "cumulative_sum",
    "current_context",
    "custom_gradient",
    "define_op",
    "device",
    "devices",
    "diff",
    "distributed",
    "divide",
    "e",
    "einsum",
    "empty",
    "empty_like",
    "equal",
    "errors",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "fft",
    "finfo",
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
    "iinfo",
    "imag",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "io",
    "isdtype",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "jacobian",
    "jvp",
    "less",
    "less_equal",
    "linalg",
    "linspace",
    "load",
    "load_function",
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
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "nan",
    "negative",
    "newaxis",
    "nextafter",
    "nn",
    "nonzero",
    "not_equal",
    "ones",
    "ones_like",
    "optim",
    "pad",
    "permute_dims",
    "pi",
    "positive",
    "pow",
    "prod",
    "profile",
    "random",
    "ready",
    "real",
    "reciprocal",
    "recompute_grad",
    "register_device",
    "remainder",
    "repeat",
    "reshape",
    "result_type",
    "roll",
    "round",
    "save",
    "save_function",
    "scan",
    "scatter_add",
    "searchsorted",
    "set_default_context",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sort",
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
    "tensordot",
    "tile",
    "trace_range",
    "transfer_guard",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "unstack",
    "value_and_grad",
    "var",
    "vecdot",
    "vjp",
    "vmap",
    "where",
    "while_loop",
    "zeros",
    "zeros_like",
]


def _declare_higher_ops() -> list[str]:
    for module in (_LAZY["cond"], _LAZY["scan"], _LAZY["while_loop"], "_attention.fused"):
        importlib.import_module(f"{__name__}.{module}")
    return []


_CATALOGUES.insert(0, _declare_higher_ops)
_tracebacks.expose(globals())
