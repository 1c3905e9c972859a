"""Tensors as text, under NumPy's print options."""

from typing import Any

import numpy as np

from tensorrt_lite._core.scope import read_out
from tensorrt_lite._core.value import Value
from tensorrt_lite._runtime.backend import Array, HostArray


def _is_summarised(value: Value) -> bool:
    return bool(value.data.size > np.get_printoptions()["threshold"])


def _corners(xp: Any, array: Array, count: int) -> Array:
    """`count` elements from both ends of each axis, and one between them that is printed as "..."."""
    for axis, length in enumerate(array.shape):
        if length > 2 * count + 1:
            ends = (slice(count + 1), slice(length - count, None))
            array = xp.concatenate([array[(*[slice(None)] * axis, end)] for end in ends], axis=axis)
    return array


def shown(value: Value) -> HostArray:
    """The numbers that printing needs. No op runs, so tapes and traces see nothing."""
    array = read_out(value)
    if type(array) is np.ndarray or value.device is None:
        return array  # type: ignore[no-any-return]
    backend = value.device._backend
    if _is_summarised(value) and not value.device._is_proxy:
        array = backend.run(_corners, backend.xp, array, np.get_printoptions()["edgeitems"])
    return backend.download(array)


def as_text(value: Value, **options: Any) -> str:
    if value.device is not None and value.device._width > 1:
        copies = value.device._backend.copies(read_out(value))  # type: ignore[attr-defined]
        return "{" + ", ".join(f"{name}: {np.array2string(x, **options)}" for name, x in copies.items()) + "}"
    return np.array2string(shown(value), threshold=0 if _is_summarised(value) else None, **options)


def as_call(name: str, value: Value) -> str:
    """The shape is spelled out where the numbers do not show it."""
    is_hidden = _is_summarised(value) or (not value.data.size and len(value.shape) > 1)
    numbers, shape = as_text(value, separator=", ", prefix=f"{name}("), f" shape={value.shape}," * is_hidden
    return f"{name}({numbers},{shape} dtype={value.dtype}, device='{value.device}')"
