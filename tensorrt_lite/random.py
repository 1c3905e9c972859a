"""Random tensors. The numbers depend on the seed and on the order of draws, never on the device."""

import math
import operator
import os
from typing import Any, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape, as_shape, broadcast, check_broadcasts_to
from tensorrt_lite._core.cell import Locked
from tensorrt_lite._core.context import resolve_device
from tensorrt_lite._core.dispatch import copy_value
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, wrap
from tensorrt_lite._ops.creation import DeviceLike, asarray, iota
from tensorrt_lite._ops.logic import cast
from tensorrt_lite._ops.philox import philox
from tensorrt_lite._ops.transcendental import cos, log, sqrt
from tensorrt_lite._ops.variable import commit, new_cell
from tensorrt_lite.errors import ArgumentError, DTypeError

__all__ = ["Generator", "default_rng", "seed"]

Size = int | Shape | None

_LOW_HALF = 0xFFFFFFFF


def _first_state(seed: int | None) -> Tensor:
    try:
        key = int.from_bytes(os.urandom(8)) if seed is None else operator.index(seed)
    except TypeError:
        key = -1
    if not 0 <= key < 1 << 64:
        raise ArgumentError(f"A seed is None or an integer from 0 to 2**64 - 1, got {seed!r}.")
    return asarray(np.array([key, 0], np.uint64))


def _shape_for(name: str, size: Size, *parameters: TensorLike) -> Shape:
    least = broadcast(name, *[() if isinstance(part, float) else np.shape(part) for part in parameters])
    if size is None:
        return least
    check_broadcasts_to(name, least, as_shape(name, size))
    return as_shape(name, size)


def _home(device: DeviceLike, *parameters: TensorLike) -> DeviceLike:
    """Like any op, a draw goes where its inputs lie unless it is told otherwise."""
    devices = [part.device for part in parameters if isinstance(part, Tensor)]
    return device or current_scope().device or min(devices, key=lambda home: home.kind == "cpu", default=None)


def _float_dtype(name: str, dtype: Any) -> dtypes.DType:
    result = dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    if not dtypes.is_float(result):
        raise DTypeError(f"{name}: expected a float dtype, got {result}.")
    return result


def _unit_interval(bits: Tensor, dtype: dtypes.DType) -> Tensor:
    digits = dtypes.significant_bits(dtype)
    whole = cast(bits >> (64 - digits), dtypes.int32 if digits < 32 else dtypes.int64)
    return cast(whole, dtype) * 2.0**-digits


def _high_product(bits: Tensor, factor: int) -> Tensor:
    """The upper 64 bits of a product of two 64-bit numbers."""
    low, high = bits & _LOW_HALF, bits >> 32
    middle = high * (factor & _LOW_HALF) + ((low * (factor & _LOW_HALF)) >> 32)
    carry = (low * (factor >> 32) + (middle & _LOW_HALF)) >> 32
    return high * (factor >> 32) + (middle >> 32) + carry


@final
class Generator:
    """A Philox stream. Its state is a key and a count of draws, which traced functions advance too."""

    __slots__ = ("_state",)

    def __init__(self, seed: int | None = None) -> None:
        self._state = new_cell(_first_state(seed), None, trainable=False)

    def _bits(self, shape: Shape, device: DeviceLike) -> Tensor:
        positions = iota(shape, resolve_device(device))
        with Locked([self._state]), Override(device=positions.device):
            state = wrap(copy_value(current_scope().interpreter.read(self._state), positions.device))
            commit([self._state], [state + cast(iota((2,), None), dtypes.uint64)])
            return philox(state[0], state[1], positions)

    def random(self, size: Size = None, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
        """Uniform numbers from 0 up to, but without, 1."""
        dtype = _float_dtype("random", dtype)
        bits = self._bits(_shape_for("random", size), device)
        with Override(device=bits.device):
            return _unit_interval(bits, dtype)

    def standard_normal(self, size: Size = None, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
        dtype, shape = _float_dtype("standard_normal", dtype), _shape_for("standard_normal", size)
        wide, bits = dtypes.accumulator(dtype), self._bits(shape, device)
        with Override(device=bits.device):
            more_bits = self._bits(shape, None) if wide == dtypes.float64 else bits << 32
            # The method of Box and Muller.
            radius = sqrt(-2 * log(1 - _unit_interval(bits, wide)))
            return cast(radius * cos(2 * math.pi * _unit_interval(more_bits, wide)), dtype)

    def uniform(
        self,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        unit = self.random(_shape_for("uniform", size, low, high), dtype, device=_home(device, low, high))
        with Override(device=unit.device):
            low, high = (asarray(end) if isinstance(end, list | tuple) else end for end in (low, high))
            return cast(unit * (high - low) + low, unit.dtype)

    def normal(
        self,
        loc: TensorLike = 0.0,
        scale: TensorLike = 1.0,
        size: Size = None,
        *,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Tensor:
        noise = self.standard_normal(_shape_for("normal", size, loc, scale), dtype, device=_home(device, loc, scale))
        with Override(device=noise.device):
            return cast(noise * scale + loc, noise.dtype)

    def integers(
        self,
        low: int,
        high: int | None = None,
        size: Size = None,
        dtype: Any = None,
        endpoint: bool = False,
        *,
        device: DeviceLike = None,
    ) -> Tensor:
        """Uniform integers from `low` up to, but without, `high`; or from 0 up to `low`."""
        dtype, shape = dtypes.int64 if dtype is None else dtypes.as_dtype(dtype), _shape_for("integers", size)
        if dtype.kind not in "iu":
            raise DTypeError(f"integers: expected an integer dtype, got {dtype}.")
        first, stop = map(operator.index, (0, low) if high is None else (low, high))
        span = stop + bool(endpoint) - first
        if span < 1 or first < np.iinfo(dtype).min or first + span - 1 > np.iinfo(dtype).max:
            raise ArgumentError(f"integers: the range from {first} to {stop} is empty or does not fit {dtype}.")
        bits = self._bits(shape, device)
        with Override(device=bits.device):
            offset = bits if span == 1 << 64 else _high_product(bits, span)
            if 1 << 32 < span < 1 << 64:
                # 64 more bits below the first keep a wide range free of bias.
                fraction = bits * span
                offset = offset + (fraction + _high_product(self._bits(shape, None), span) < fraction)
            return cast(offset + first % (1 << 64), dtype)


_default: Generator | None = None


def default_rng(seed: int | Generator | None = None) -> Generator:
    """A new generator. With no seed, the operating system supplies one. A generator is returned as it is."""
    return seed if isinstance(seed, Generator) else Generator(seed)


def seed(n: int | None) -> None:
    """Restart the default generator, which layers draw from."""
    commit([_default_generator()._state], [_first_state(n)])


def _default_generator() -> Generator:
    global _default
    _default = _default or Generator()
    return _default
