"""`python -m tests.compiler.accuracy COUNT [NAME...]`: the largest errors of fused math functions, in ulps.

Each is tried on about COUNT numbers of each dtype. With a COUNT of "all", it is tried on every float32.
"""

import ctypes
import sys

import numpy as np

import tensorrt_lite as rt
from tensorrt_lite._compiler.cpu import toolchain

UNARY = "exp log tanh erf expit sqrt cbrt expm1 log1p log2 log10 sin cos tan asin acos atan sinh cosh asinh acosh atanh"
BINARY = ["pow", "atan2", "hypot"]
NAMES = [*UNARY.split(), *BINARY]
BLOCK = 1 << 20
# For each dtype: its C type, its bits, a wider type, and the suffix of that one's functions.
TYPES = {"float32": ("f32", "u32", "f64", ""), "float64": ("f64", "u64", "long double", "l")}

# A wrong NaN, infinity, zero or sign is an infinite error.
COMPARISON = """
f64 RT_KERNEL(const {T} *xs, const {T} *ys, const {T} *results, i64 count, i64 *worst) {{
    f64 most = -1;
    for (i64 i = 0; i < count; i++) {{
        const {W} x = xs[i], y = ys[i], actual = results[i], exact = {exact}, size = __builtin_fabs{w}(exact);
        f64 error = RT_INFINITY;
        if (exact != exact) {{
            if (actual != actual) error = 0;
        }} else if (actual == actual && !__builtin_signbit(actual) == !__builtin_signbit(exact)) {{
            union {{ {T} number; {U} bits; }} below = {{size}};
            if (size == 0 || below.number == RT_INFINITY) {{
                if (actual == ({T})exact) error = 0;
            }} else {{
                below.bits = (below.bits - (below.number > size)) >> {digits} << {digits};
                const {W} unit = (below.number ? below.number : {smallest}) * ({W})0x1p-{digits};
                error = __builtin_fabs{w}(actual - exact) / unit;
            }}
        }}
        if (error > most) most = error, *worst = i;
    }}
    return most;
}}
"""
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_void_p)


def _comparison(name, dtype):
    (narrow, bits, wide, suffix), limits = TYPES[dtype], np.finfo(dtype)
    exact = f"__builtin_{name}{suffix}({'x, y' if name in BINARY else 'x'})"
    if name == "expit":
        # Where exp(-x) overflows, the result is 0 and not a subnormal number.
        exact = f"({narrow})__builtin_exp{suffix}(-x) == RT_INFINITY ? 0 : 1 / (1 + __builtin_exp{suffix}(-x))"
    smallest = float(limits.smallest_normal).hex()
    return COMPARISON.format(T=narrow, U=bits, W=wide, w=suffix, exact=exact, digits=limits.nmant, smallest=smallest)


def comparers(names, dtype):
    """For each name, a function from its operands and its results to the largest error and where that lies."""
    sources = [_comparison(name, dtype) for name in names]
    addresses = toolchain.load(sources, [])

    def comparer(native):
        def compare(operands, results):
            worst = np.zeros(1, np.int64)
            arrays = [array.ctypes.data for array in (operands[0], operands[-1], results)]
            return native(*arrays, results.size, worst.ctypes.data), [x[worst[0]].item() for x in operands]

        return compare

    return [comparer(_SIGNATURE(addresses[source])) for source in sources]


def function_named(name):
    import tensorrt_lite.numpy as drop_in

    return next(getattr(module, name) for module in (rt, rt.special, drop_in) if hasattr(module, name))


def edges(dtype):
    """The ends of each range and their neighbours, with both signs."""
    limits = np.finfo(dtype)
    ends = [limits.smallest_subnormal, limits.smallest_normal, limits.eps, 1 / limits.eps, limits.max]
    sizes = np.array([0, 0.5, 1, 2, 3, np.pi / 2, np.inf, np.nan, *ends, *np.abs(np.log(np.array(ends, float)))], dtype)
    sizes = np.concatenate([sizes, np.nextafter(sizes, 0), np.nextafter(sizes, np.inf)])
    return np.concatenate([sizes, -sizes])


def spread(dtype, count, random):
    """A stride through all bit patterns, and draws from where the functions bend, overflow and underflow."""
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}")
    stride = np.iinfo(bits).max // (count // 2) | 1
    patterns = np.arange(count // 2, dtype=bits) * stride + random.integers(stride, dtype=bits)
    near_one = 1 + random.uniform(-1, 1, count // 10) * 2.0 ** random.uniform(-50, 0, count // 10)
    draws = [random.uniform(-width, width, count // 10) for width in (1, 4, 25, 1.2 * np.log(np.finfo(dtype).max))]
    return np.concatenate([patterns.view(dtype), near_one * random.choice([-1, 1], count // 10), *draws], dtype=dtype)


@np.errstate(all="ignore")
def operands_of(name, dtype, count, random):
    x, special = spread(dtype, count, random), edges(dtype)
    if name not in BINARY:
        return [np.concatenate([special, x])]
    # C has no rule for a signalling NaN beside an operand that decides the result alone.
    x[np.isnan(x)] = np.nan
    y = random.permutation(x)
    if name == "pow":
        # Most pairs would overflow, or be NaN.
        y[::2] = random.uniform(-1.2, 1, x[::2].size) * np.finfo(dtype).maxexp / np.log2(np.abs(x[::2]))
        y[::4] = np.rint(y[::4])
    return [np.append(np.repeat(special, special.size), x), np.append(np.tile(special, special.size), y)]


def sampled_errors(names, dtype, count):
    """For each name, the largest error and its operands."""
    random, functions, worst = np.random.default_rng(0), list(map(function_named, names)), {}
    fused = rt.function(lambda groups: [f(*group) for f, group in zip(functions, groups, strict=True)])
    comparisons = comparers(names, dtype)
    for _ in range(-(-count // BLOCK)):
        # A length of its own gives each a kernel of its own.
        groups = [operands_of(name, dtype, min(count, BLOCK) + 10 * n, random) for n, name in enumerate(names)]
        for name, compare, group, result in zip(names, comparisons, groups, fused(groups), strict=True):
            worst[name] = max(worst.get(name, ()), compare(group, result.numpy()))
    return worst


def error_over_all_float32(name):
    fused, (compare,) = rt.function(function_named(name)), comparers([name], "float32")

    def error_from(start):
        x = np.arange(start, start + BLOCK, dtype=np.uint32).view(np.float32)
        results = fused(rt.asarray(x, copy=False)).numpy(copy=False)
        # The error of a flat stretch is largest at one of its ends.
        kept = [0, -1] if (results.view(np.uint32) == results.view(np.uint32)[0]).all() else slice(None)
        return compare([x[kept]], results[kept])

    return max(map(error_from, range(0, 1 << 32, BLOCK)))


def main(count, *names):
    rt.set_default_context(rt.Context("cpu"))
    for name in names or NAMES:
        if count == "all" and name not in BINARY:
            found = [error_over_all_float32(name)]
        else:
            found = [sampled_errors([name], dtype, BLOCK if count == "all" else int(count))[name] for dtype in TYPES]
        print(f"{name:<6}", *[f"{error:6.3f} at {place!s:<50}" for error, place in found], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
