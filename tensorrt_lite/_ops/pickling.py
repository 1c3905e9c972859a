"""The pickled form of tensors and variables.

Pickles name `rebuild` in this module, so neither may ever move, and it must go on reading every version.
"""

from typing import Any

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._core import order
from tensorrt_lite._core.context import devices
from tensorrt_lite._core.dispatch import copy_value
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.handles.views import acts_as_scalar
from tensorrt_lite.errors import ArgumentError, PlacementWarning

VERSION = 1


def reduce(x: Tensor) -> tuple[Any, ...]:
    """Plain data only, so that a pickle depends on no release of NumPy. The bytes are little-endian, in C's order."""
    kind = "variable" if isinstance(x, Variable) else "scalar" if acts_as_scalar(x) else "array"
    data = x._on_host("Pickling", is_deliberate=False).tobytes()
    fields = {"kind": kind, "dtype": x.dtype.name, "shape": x.shape, "device": str(x.device), "data": data}
    if x._strides is not None:
        fields["axes_in_memory"] = tuple(order.outermost_first(x._strides))
    return rebuild, (VERSION, fields | ({"trainable": x.trainable} if isinstance(x, Variable) else {}))


def rebuild(version: int, fields: dict[str, Any]) -> Tensor:
    if version != VERSION:
        raise ArgumentError(f"This tensor was pickled in version {version} of the format. Upgrade tensorrt_lite.")
    # The first CPU is always there, and asking for the others would wake the GPUs.
    home = fields["device"] if fields["device"] == "cpu:0" or fields["device"] in map(str, devices()) else None
    x = asarray(np.frombuffer(fields["data"], dtypes.as_dtype(fields["dtype"])).reshape(fields["shape"]), device=home)
    x._strides = order.packed(x.shape, fields.get("axes_in_memory", range(x.ndim)))
    if home is None:
        problem = f"A tensor was pickled on {fields['device']}, which is not here"
        warn(f"{problem}, so it is put on {x.device}.", PlacementWarning)
    if fields["kind"] == "variable":
        return Variable(x, fields["trainable"], device=x.device)
    return wrap(copy_value(x._value)) if fields["kind"] == "scalar" else x
