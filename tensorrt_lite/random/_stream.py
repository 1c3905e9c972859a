"""A generator's state, and the uniform numbers that every distribution is made from."""

import operator
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.context import resolve_device
from tensorrt_lite._core.dispatch import copy_value
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.stateful import Stateful
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._ops.creation import DeviceLike, asarray, iota
from tensorrt_lite._ops.elementwise.logic import cast
from tensorrt_lite._ops.handles.variable import commit, new_cell
from tensorrt_lite._ops.philox import philox
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError

Seed: TypeAlias = "int | Sequence[int] | np.random.SeedSequence | None"

_LOW_HALF = 0xFFFFFFFF
_STATE_VERSION = 1


def _key(seed: Any) -> int:
    if seed is None:
        return int.from_bytes(os.urandom(8))
    if not isinstance(seed, np.random.SeedSequence):
        if not np.ndim(seed) and 0 <= operator.index(seed) < 1 << 64:
            return operator.index(seed)
        seed = np.random.SeedSequence(list(map(operator.index, seed)) if np.ndim(seed) else seed)
    return int(seed.generate_state(1, np.uint64)[0])


def first_state(seed: Seed) -> Tensor:
    if seed is None:
        current_scope().interpreter.stop_tracing("it makes a generator with no seed")
    try:
        key = seed if type(seed) is int and 0 <= seed < 1 << 64 else _key(seed)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"A seed is None, an integer from 0 up, a sequence of those or a SeedSequence, got {seed!r}."
        ) from None
    return asarray(np.array([key, 0], np.uint64), device=home_of_new_streams())


def home_of_new_streams() -> Device | None:
    """None, unless a new tensor would lie on a device that cannot keep a state."""
    scope = current_scope()
    device = scope.device or scope.settings.device
    return manager.home_of_streams(device) if device._is_proxy else None


def unit_interval(bits: Tensor, dtype: dtypes.DType) -> Tensor:
    digits = dtypes.significant_bits(dtype)
    whole = cast(bits >> (64 - digits), dtypes.int32 if digits < 32 else dtypes.int64)
    return cast(whole, dtype) * 2.0**-digits


def high_product(bits: Tensor, factor: int | Tensor) -> Tensor:
    """The upper 64 bits of a product of two 64-bit numbers."""
    low, high = bits & _LOW_HALF, bits >> 32
    middle = high * (factor & _LOW_HALF) + ((low * (factor & _LOW_HALF)) >> 32)
    carry = (low * (factor >> 32) + (middle & _LOW_HALF)) >> 32
    return high * (factor >> 32) + (middle >> 32) + carry


class Stream(Stateful):
    """Its state is a key and a count of draws, which traced functions advance too."""

    __slots__ = ("_state",)

    @entry_point
    def __init__(self, seed: Seed = None) -> None:
        self._state = new_cell(first_state(seed), None, trainable=False)

    def _cells(self) -> dict[str, Cell]:
        return {"state": self._state}

    def __getstate__(self) -> tuple[int, int, int]:
        key, draws = wrap(current_scope().interpreter.read(self._state)).tolist()
        return _STATE_VERSION, key, draws

    def __setstate__(self, state: tuple[int, int, int]) -> None:
        if not isinstance(state, tuple) or len(state) != 3 or state[0] != _STATE_VERSION:
            raise ArgumentError(f"Expected the state of one of our generators, of version {_STATE_VERSION}.")
        commit([self._state], [asarray(np.array(state[1:], np.uint64), device=home_of_new_streams())])

    def _bits(self, shape: Shape, device: DeviceLike) -> Tensor:
        positions = iota(shape, resolve_device(device))
        device = positions.device
        home = manager.home_of_streams(device)
        with self._state.lock, Override(device=home):
            state = wrap(copy_value(current_scope().interpreter.read(self._state), home))
            commit([self._state], [state + cast(iota((2,), None), dtypes.uint64)])
        with Override(device=device):
            state = state if home is device else wrap(copy_value(state._value, device))
            if device._width > 1:
                # Together the components draw what one device would for their values stacked.
                positions = positions + device.device_ids * positions.size  # type: ignore[attr-defined]
            return philox(state[0], state[1], positions)

    def _levels(self, shape: Shape, device: DeviceLike) -> Tensor:
        """Uniform doubles that are neither 0 nor 1, so that every quantile of them is finite."""
        bits = self._bits(shape, device)
        with Override(device=bits.device):
            return unit_interval(bits | (1 << 11), dtypes.float64)

    def _below(self, span: int | Tensor, shape: Shape, device: DeviceLike) -> Tensor:
        """Uniform uint64 below `span`. In a tensor of spans, 0 stands for 2**64."""
        bits = self._bits(shape, device)
        if isinstance(span, int) and span == 1 << 64:
            return bits
        with Override(device=bits.device):
            offset = high_product(bits, span)
            if isinstance(span, Tensor) or span > 1 << 32:
                # 64 more bits below the first keep a wide range free of bias.
                fraction = bits * span
                offset = offset + (fraction + high_product(self._bits(shape, None), span) < fraction)
            return offset + bits * (span == 0) if isinstance(span, Tensor) else offset
