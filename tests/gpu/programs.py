"""The programs whose CUDA is compiled for real cards and run against NumPy. The registry supplies `OPS`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tensorrt_lite as rt
from tests.doubles.cupy_double.machine import Machine
from tests.support.examples import CASES, call, results, sample
from tests.support.programs import elementwise_calls, pointwise, random_program, rows

DTYPES = ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]


@dataclass(frozen=True)
class Program:
    name: str
    function: Callable
    make_inputs: Callable
    # How many roundings of a result's largest number it may be off by.
    ulps: float = 16

    def tensors(self, device=None):
        return [rt.asarray(array, device=device) for array in self.make_inputs()]

    def sources(self):
        return rt.function(self.function).lower(*self.tensors()).kernels("cuda")

    def expected(self):
        """What NumPy's kernels give, op by op."""
        with rt.Context("cpu"):
            return self.function(*self.tensors())


def normal(*shapes, dtype="float32"):
    def make():
        random = np.random.default_rng(0)
        return [random.standard_normal(shape).astype(getattr(rt, dtype)) for shape in shapes]

    return make


def _of_case(case):
    def with_gradient(*xs):
        floats = [x for x in xs if x.dtype.kind == "f"]
        with rt.GradientTape() as tape:
            tape.watch(floats)
            ys = results(case, *xs)
        return [*ys, *tape.gradient(ys, floats, ys, "zero")]

    return Program(case.name, with_gradient, lambda: sample(case), ulps=64)


def every_elementwise_op(dtype):
    """The cases, and a program that gives the result of each on every combination of awkward values."""
    cases, groups = zip(*elementwise_calls(getattr(rt, dtype)), strict=True)

    def function(*tensors):
        supply = iter(tensors)
        return [call(case, *[next(supply) for _ in case.inputs]) for case in cases]

    return cases, Program(f"elementwise-{dtype}", function, lambda: [array for group in groups for array in group])


def _reductions(shape, dtype):
    sets = [tuple(i for i in range(len(shape)) if mask >> i & 1) for mask in range(1, 2 ** len(shape))]

    def whole_numbers():
        return [np.random.default_rng(0).integers(-3, 4, shape).astype(getattr(rt, dtype))]

    def function(x):
        return [reduce(x, axis=axes) for reduce in (rt.sum, rt.max) for axes in sets]

    return Program(f"reductions-{dtype}-{'x'.join(map(str, shape))}", function, whole_numbers, ulps=0)


def _rows(shape, dtype="float32"):
    inputs = normal(shape, shape[1:], shape[1:], shape, dtype=dtype)
    return Program(f"rows-{dtype}-{shape[0]}x{shape[1]}", rt.grad(rows, (0, 1, 2)), inputs, ulps=64)


def _random(seed):
    program, arrays = random_program(seed)
    return Program(f"random-{seed}", lambda *xs: program(rt, *xs), lambda: arrays, ulps=256)


def _cross_entropy(logits):
    return rt.value_and_grad(rt.nn.cross_entropy)(logits, rt.argmin(logits, axis=-1))


def _adam_step(param, gradient):
    variable = rt.Variable(param)
    optimizer = rt.optim.Adam([variable])
    optimizer.update([gradient])
    return [rt.asarray(variable)]


def _draws():
    rng = rt.random.default_rng(7)
    return [rng.random((33, 31), rt.float32), rng.integers(-5, 1 << 40, 1001), rng.standard_normal(257)]


def _stencil(u):
    return [rt.roll(u, 1, axis=0) + rt.roll(u, -1, axis=1) - 4 * u, u[::-1, 4:] * u[:, :-4], u[:, 1:] - u[:, :-1]]


OPS = [_of_case(case) for case in CASES]
KERNELS = [
    *(Program(f"pointwise-{n}", rt.value_and_grad(pointwise), normal((n,)), ulps=8) for n in (3, 1027, 70_001)),
    *(Program(f"pointwise-{d}", rt.grad(pointwise), normal((2051,), dtype=d), ulps=2) for d in ("float16", "bfloat16")),
    *map(_rows, [(1, 5), (37, 10), (300, 33), (19, 256), (21, 1024), (5, 1031), (3, 4100), (2, 16_384), (2, 20_001)]),
    _rows((40, 512), "float64"),
    _rows((40, 512), "bfloat16"),
    *(_reductions(shape, "float32") for shape in [(7,), (130, 67), (3, 40_000), (9000, 3), (9, 110, 36)]),
    *(_reductions((70, 300), dtype) for dtype in ("bool", "int8", "int64", "float16")),
    Program("cross-entropy", _cross_entropy, normal((67, 1000))),
    Program("adam", _adam_step, normal((50, 40), (50, 40))),
    Program("draws", _draws, list),
    Program("many-totals", lambda *xs: [rt.sum(x * x) for x in xs], normal(*[(70, 64)] * 30, dtype="float64")),
    Program("stencil", _stencil, normal((37, 64))),
    *map(_random, range(40)),
]


def in_each_order(cupy):
    """Yields once for each order in which the emulator runs threads, or just once on a card."""
    # On real CuPy, `double` is a dtype.
    if not isinstance(cupy.double, Machine):
        yield
        return
    for order in ("forward", "reverse"):
        cupy.double.order = order
        yield
