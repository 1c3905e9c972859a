"""Gradients, device placement and fused kernels for NumPy and CuPy code.

`__all__` is the API. Modules whose names start with an underscore are private.
"""

# `import x as x` marks a name as public, for readers and for type checkers. `__all__` is derived at the end.
# isort: skip_file
import importlib as _importlib
import typing as _typing
from math import e as e, inf as inf, nan as nan, pi as pi

from tensorrt_lite import errors as errors
from tensorrt_lite._autodiff.forward import ForwardAccumulator as ForwardAccumulator
from tensorrt_lite._autodiff.tape import GradientTape as GradientTape
from tensorrt_lite._autodiff.transforms import (
    grad as grad,
    hessian as hessian,
    identity_n as identity_n,
    jacobian as jacobian,
    jvp as jvp,
    stop_gradient as stop_gradient,
    value_and_grad as value_and_grad,
    vjp as vjp,
)
from tensorrt_lite._autodiff.custom_gradient import custom_gradient as custom_gradient
from tensorrt_lite._autodiff.batching import vmap as vmap
from tensorrt_lite._base.dtypes import (
    complex64 as complex64,
    complex128 as complex128,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from tensorrt_lite._core.context import (
    CancellationManager as CancellationManager,
    Context as Context,
    current_context as current_context,
    device as device,
    devices as devices,
    memory_stats as memory_stats,
    set_default_context as set_default_context,
)
from tensorrt_lite._core.tensor import Tensor as Tensor
from tensorrt_lite._core.waiting import ready as ready, synchronize as synchronize
from tensorrt_lite._ops.creation import (
    arange as arange,
    asarray as asarray,
    empty as empty,
    empty_like as empty_like,
    eye as eye,
    from_dlpack as from_dlpack,
    full as full,
    full_like as full_like,
    linspace as linspace,
    ones as ones,
    ones_like as ones_like,
    zeros as zeros,
    zeros_like as zeros_like,
)
from tensorrt_lite._ops.elementwise.arithmetic import (
    abs as abs,
    add as add,
    ceil as ceil,
    clip as clip,
    conj as conj,
    copysign as copysign,
    divide as divide,
    floor as floor,
    floor_divide as floor_divide,
    imag as imag,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    negative as negative,
    nextafter as nextafter,
    positive as positive,
    real as real,
    reciprocal as reciprocal,
    remainder as remainder,
    round as round,
    sign as sign,
    signbit as signbit,
    square as square,
    subtract as subtract,
    trunc as trunc,
)
from tensorrt_lite._ops.elementwise.logic import (
    astype as astype,
    bitwise_and as bitwise_and,
    bitwise_invert as bitwise_invert,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    equal as equal,
    greater as greater,
    greater_equal as greater_equal,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    less as less,
    less_equal as less_equal,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    not_equal as not_equal,
    where as where,
)
from tensorrt_lite._ops.elementwise.transcendental import (
    acos as acos,
    acosh as acosh,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    cos as cos,
    cosh as cosh,
    exp as exp,
    expm1 as expm1,
    hypot as hypot,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
    pow as pow,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    tan as tan,
    tanh as tanh,
)
from tensorrt_lite._ops.handles.variable import Variable as Variable
from tensorrt_lite._ops.indexing.subscripts import (
    scatter_add as scatter_add,
    take as take,
    take_along_axis as take_along_axis,
)
from tensorrt_lite._ops.inspection import (
    __array_namespace_info__ as __array_namespace_info__,
    can_cast as can_cast,
    finfo as finfo,
    iinfo as iinfo,
    isdtype as isdtype,
    result_type as result_type,
)
from tensorrt_lite._ops.linalg.products import matmul as matmul, tensordot as tensordot, vecdot as vecdot
from tensorrt_lite._ops.shape.arranging import (
    broadcast_arrays as broadcast_arrays,
    broadcast_shapes as broadcast_shapes,
    diff as diff,
    meshgrid as meshgrid,
    repeat as repeat,
    tile as tile,
    tril as tril,
    triu as triu,
    unstack as unstack,
)
from tensorrt_lite._ops.shape.shaping import (
    broadcast_to as broadcast_to,
    concat as concat,
    expand_dims as expand_dims,
    flip as flip,
    matrix_transpose as matrix_transpose,
    moveaxis as moveaxis,
    permute_dims as permute_dims,
    reshape as reshape,
    roll as roll,
    squeeze as squeeze,
    stack as stack,
)
from tensorrt_lite._ops.statistics.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    cumulative_prod as cumulative_prod,
    cumulative_sum as cumulative_sum,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    std as std,
    sum as sum,
    var as var,
)
from tensorrt_lite._ops.statistics.sets import (
    count_nonzero as count_nonzero,
    isin as isin,
    nonzero as nonzero,
    unique_all as unique_all,
    unique_counts as unique_counts,
    unique_inverse as unique_inverse,
    unique_values as unique_values,
)
from tensorrt_lite._ops.statistics.sorting import argsort as argsort, searchsorted as searchsorted, sort as sort
from tensorrt_lite._runtime.device import Device as Device

from tensorrt_lite._base import dtypes as _dtypes, tracebacks as _tracebacks
from tensorrt_lite._core.op import CATALOGUES as _CATALOGUES

__version__ = "0.1.0"
__array_api_version__ = "2025.12"
bool = _dtypes.bool_
newaxis = None

# These are imported at first use, which keeps `import tensorrt_lite` short.
_SUBMODULES = ("cupy", "distributed", "fft", "io", "linalg", "nn", "numpy", "optim", "random", "special")
_LAZY = {
    "_autodiff.rematerialisation": "recompute_grad",
    "_checkpoints.files": "load save",
    "_checkpoints.manager": "CheckpointManager",
    "_control.branch": "cond",
    "_control.scan": "scan",
    "_control.while_loop": "while_loop",
    "_devices.custom": "CustomDevice register_device",
    "_devices.parallel": "ParallelDevice",
    "_diagnosis.numerics": "check_numerics",
    "_diagnosis.profiling": "profile trace_range",
    "_diagnosis.timing": "benchmark",
    "_diagnosis.transfers": "transfer_guard",
    "_extension.definition": "define_op",
    "_extension.library": "load_library",
    "_ops.linalg.einsum": "einsum",
    "_ops.shape.padding": "pad",
    "_saving.reading": "load_function",
    "_saving.writing": "save_function",
    "_session.session": "Session",
    "_tracing.function": "function",
    "_diagnosis.gradcheck": "check_gradients",
    "_session.graph": "Graph",
    "_tracing.program": "Program",
}
_HOMES = {name: module for module, names in _LAZY.items() for name in names.split()}

if _typing.TYPE_CHECKING:
    from tensorrt_lite import (
        cupy as cupy,
        distributed as distributed,
        fft as fft,
        io as io,
        linalg as linalg,
        nn as nn,
        numpy as numpy,
        optim as optim,
        random as random,
        special as special,
    )
    from tensorrt_lite._autodiff.rematerialisation import recompute_grad as recompute_grad
    from tensorrt_lite._checkpoints.files import load as load, save as save
    from tensorrt_lite._checkpoints.manager import CheckpointManager as CheckpointManager
    from tensorrt_lite._control.branch import cond as cond
    from tensorrt_lite._control.scan import scan as scan
    from tensorrt_lite._control.while_loop import while_loop as while_loop
    from tensorrt_lite._devices.custom import CustomDevice as CustomDevice, register_device as register_device
    from tensorrt_lite._devices.parallel import ParallelDevice as ParallelDevice
    from tensorrt_lite._diagnosis.numerics import check_numerics as check_numerics
    from tensorrt_lite._diagnosis.profiling import profile as profile, trace_range as trace_range
    from tensorrt_lite._diagnosis.timing import benchmark as benchmark
    from tensorrt_lite._diagnosis.transfers import transfer_guard as transfer_guard
    from tensorrt_lite._extension.definition import define_op as define_op
    from tensorrt_lite._extension.library import load_library as load_library
    from tensorrt_lite._ops.linalg.einsum import einsum as einsum
    from tensorrt_lite._ops.shape.padding import pad as pad
    from tensorrt_lite._saving.reading import load_function as load_function
    from tensorrt_lite._saving.writing import save_function as save_function
    from tensorrt_lite._session.session import Session as Session
    from tensorrt_lite._tracing.function import function as function
    from tensorrt_lite._diagnosis.gradcheck import check_gradients as check_gradients
    from tensorrt_lite._session.graph import Graph as Graph
    from tensorrt_lite._tracing.program import Program as Program

    bfloat16: _dtypes.DType
else:
    _SPECIAL = "__array_api_version__", "__array_namespace_info__", "bfloat16"
    _EAGER = [name for name in globals() if not name.startswith("_")]
    # A star import must not hide the real `numpy` or `cupy`.
    __all__ = sorted({*_SPECIAL, *_EAGER, *_HOMES, *_SUBMODULES} - {"cupy", "numpy"})

    def __getattr__(name: str) -> object:
        if name == "bfloat16":
            return _dtypes.as_dtype(name)
        if name in _SUBMODULES:
            return _importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        found = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        globals()[name] = found = _tracebacks.exposed(found, __name__, name)
        return found


def _declare_higher_ops() -> list[str]:
    for module in ("_control.branch", "_control.scan", "_control.while_loop", "_attention.fused"):
        _importlib.import_module(f"{__name__}.{module}")
    return []


_CATALOGUES.insert(0, _declare_higher_ops)
_tracebacks.expose(globals())
