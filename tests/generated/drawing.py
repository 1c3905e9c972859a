"""Random shapes, dtypes, numbers and indices."""

import math

import ml_dtypes
import numpy as np

from tests.generated.bounds import is_float, limits

FLOATS = ["float32"] * 6 + ["float64"] * 3 + ["float16", "bfloat16"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*FLOATS, *FLOATS, *INTEGERS, "int32", "int64", "bool", "bool", "complex64", "complex128"]
LITERALS = [0, 1, -1, 2, 3, 7, 64, -128, 255, 2**31, 2**63 - 1, True, 0.0, -0.0, 0.5, 1.0, 2.0, -1.5, 1 / 3, 0.1, 1e-3]
LITERALS += [1e30, math.inf, -math.inf, math.nan, 1j]
_SHORT = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8]
# Around the widths of vectors, warps, blocks and tiles.
_LONG = [15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 127, 129, 255, 257, 1023, 1024, 1025, 2051]


def dtype_named(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def shape(random):
    lengths = random.choices(_SHORT, k=random.choice([0, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4]))
    kind = random.random()
    if lengths and kind < 0.05:
        lengths[random.randrange(len(lengths))] = 0
    elif lengths and kind < 0.45:
        lengths[random.choice([-1, random.randrange(len(lengths))])] = random.choice(_LONG)
        while math.prod(lengths) > 6000:
            lengths.remove(min(lengths))
    elif kind > 0.96:
        # Enough work for several threads.
        lengths = [*lengths[:1], random.choice([3, *_LONG])][-random.randint(1, 2) :]
        lengths.insert(random.randint(0, len(lengths)), random.randint(40_000, 70_000) // math.prod(lengths) + 1)
    return tuple(lengths)


def numbers(random, shape, dtype, is_tame):
    """With `is_tame`, the floats are finite and of moderate size."""
    source = np.random.default_rng(random.getrandbits(64))
    if dtype.kind == "b":
        return np.asarray(source.random(shape) < random.choice([0.5, 0.5, 0.02, 0.98]))
    if dtype.kind == "c":
        array = np.empty(shape, dtype)
        array.real, array.imag = (numbers(random, shape, array.real.dtype, is_tame) for _ in range(2))
        return array
    if is_float(dtype):
        info, kind = limits(dtype), random.random()
        # Sums of quarters are exact in any order, so that one term too few shows in the longest.
        array = source.integers(-8, 9, shape) / 4 if kind < 0.35 else source.uniform(-2 * (kind < 0.75), 2, shape)
        if not is_tame and random.random() < 0.1:
            array = array * 10.0 ** source.uniform(-12, 12, shape)
        sizes = [0, 0, 1, math.inf, math.nan, math.nan, info.max, info.smallest_normal, info.smallest_subnormal]
        # These round to a half one way at once, and the other way through float32.
        sizes += [1 + 2**-11 + 2**-30, 1 + 2**-8 + 2**-30]
        special = np.array([sign * float(size) for size in sizes for sign in (1, -1)])
    else:
        info = np.iinfo(dtype)
        low, high = (info.min, info.max) if random.random() < 0.25 else (max(info.min, -5), 9)
        array = source.integers(low, high, shape, dtype, endpoint=True)
        special = np.array([info.min, info.min + 1, info.max, info.max - 1, 0, max(info.min, -1), info.bits], dtype)
    share = 0 if is_tame else random.choice([0, 0, 0.3, 0.3, 2 / (1 + math.prod(shape))])
    special = source.choice(special, random.choice([1, 3, 30]))
    return np.where(source.random(shape) < share, source.choice(special, shape), array).astype(dtype)


def view(random, shape):
    """The shape of an array, and an expression in `x` for a view of it that has `shape`."""
    kind = random.random()
    if not shape or kind < 0.6:
        return shape, "x"
    if kind < 0.75:
        order = random.sample(range(len(shape)), len(shape))
        return tuple(shape[order.index(axis)] for axis in range(len(shape))), f"xp.permute_dims(x, {tuple(order)})"
    if kind < 0.8:
        return tuple(random.choice([1, length]) for length in shape), f"xp.broadcast_to(x, {shape})"
    parts = [random.choice([(n, ":"), (n, "::-1"), (2 * n, "::2"), (n + 1, "1:")]) for n in shape]
    return tuple(length for length, _ in parts), f"x[{', '.join(text for _, text in parts)}]"


def subscript(random, length):
    """An integer or a slice."""
    if length and random.random() < 0.15:
        return str(random.randrange(-length, length))
    start, stop = (random.choice(["", "", 1, -1, length // 2, random.randint(-length - 1, length + 1)]) for _ in "ab")
    if random.random() < 0.85 and not range(length)[slice(start or None, stop or None)][length // 3 :]:
        stop = ""
    return random.choice([":", f"{start}:{stop}", f"{start}:{stop}", "::-1", f"{start}::2", f"{stop}::-3"])
