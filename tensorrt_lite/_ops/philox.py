"""Philox 4x32-10 (Salmon and others, 2011): random bits as a pure function of a key and a counter."""

from types import ModuleType

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._core.op import example
from tensorrt_lite._ops.families import Elementwise
from tensorrt_lite._runtime.backend import Array

_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
# NumPy makes 80 passes, so it works on pieces that stay in the cache.
_PIECE = 1 << 13


def _rounds(key: Array, draw: Array, position: Array) -> Array:
    a, b, c, d = position & _LOW, position >> _HALF, draw & _LOW, draw >> _HALF
    low_key, high_key = key & _LOW, key >> _HALF
    for _ in range(10):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = ((second >> _HALF) ^ b ^ low_key, second & _LOW, (first >> _HALF) ^ d ^ high_key, first & _LOW)
        low_key, high_key = (low_key + _KEY_STEPS[0]) & _LOW, (high_key + _KEY_STEPS[1]) & _LOW
    return a | (b << _HALF)


def _philox(xp: ModuleType, key: Array, draw: Array, position: Array) -> Array:
    if xp is not np or key.shape or draw.shape or position.size <= _PIECE:
        return _rounds(key, draw, position)
    flat = position.reshape(-1)
    pieces = [_rounds(key, draw, flat[start : start + _PIECE]) for start in range(0, flat.size, _PIECE)]
    return np.concatenate(pieces).reshape(position.shape)


# The first two words of the block whose counter is (position, draw).
philox = Elementwise(
    "philox",
    "rt_philox({key}, {draw}, {position})",
    inputs="key draw position",
    compute=_philox,
    loop=lambda *_: (dtypes.uint64,) * 4,
    examples=[example(np.array(2**63 + 5, np.uint64), np.array(2**40 + 1, np.uint64), np.arange(6) << 30)],
)
