"""Every op's derivatives and batching rule, alone and under every ordered pair of transforms."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._ops.families import Elementwise
from tests.support import assert_all_close
from tests.support.examples import CASES, HOLD_PROGRAMS, as_list, is_drawn, results, sample

# An order on complex numbers is a convention, and has no derivative worth the name.
ORDERING = ("max", "min", "maximum", "minimum", "clip")


def is_inexact(x):
    return x.dtype.kind in "fc"


def is_differentiable(case, dtype):
    arrays = sample(case, dtype)
    try:
        specs = as_list(case, case.op.infer(*arrays, **case.params))
    except TypeError:
        return False
    if dtype is rt.complex128 and (case.op.name in ORDERING or not any(map(is_drawn, case.inputs))):
        return False
    return case.op.has_gradient and any(map(is_inexact, specs)) and any(map(is_inexact, arrays))


def function_of(case):
    if case.op.name == "stand_in":
        # It stands for an equal value, so its two inputs move together.
        return lambda x, _: results(case, x, x)
    return lambda *xs: results(case, *xs)


def of_inexact(case, arrays):
    """The op as a function of its inexact inputs alone, and those."""
    places = [i for i, array in enumerate(arrays) if is_inexact(array)]

    def function(*xs):
        given = dict(zip(places, xs, strict=True))
        ys = function_of(case)(*[given[i] if i in given else rt.asarray(array) for i, array in enumerate(arrays)])
        return [y for y in ys if is_inexact(y)]

    return function, [rt.asarray(arrays[i]) for i in places]


def noise(likes, seed):
    random = np.random.default_rng(seed)
    parts = [random.standard_normal((2, *like.shape)) for like in likes]
    return [rt.asarray(a + 1j * b if x.dtype.kind == "c" else a) for (a, b), x in zip(parts, likes, strict=True)]


def dot(xs, ys):
    return sum(np.vdot(x.numpy(), y.numpy()).real for x, y in zip(xs, ys, strict=True))


DIFFERENTIABLE = [
    pytest.param(typed, dtype, id=f"{case.name}-{dtype}")
    for dtype in (rt.float64, rt.complex128)
    for case in CASES
    if is_differentiable(typed := case.as_dtype(dtype), dtype)
]
ELEMENTWISE = [case for case in CASES if isinstance(case.op, Elementwise) and all(map(is_drawn, case.inputs))]
EDGES = [
    replace(case, name=f"{case.name}-{name}", inputs=(shape,) * len(case.inputs))
    for case in ELEMENTWISE
    for name, shape in [("0d", ()), ("empty", (2, 0))]
]


def test_every_op_has_rules_of_its_own():
    ops = [op for op in REGISTRY.values() if op.name not in HOLD_PROGRAMS]
    assert [op.name for op in ops if op.batch is None and op.input_names] == []
    assert [op.name for op in ops if op.has_gradient and not op.jvp and not isinstance(op, Elementwise)] == []


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("case", "dtype"), DIFFERENTIABLE)
def test_derivatives_of_both_modes_match_finite_differences(case, dtype):
    rt.check_gradients(function_of(case), sample(case, dtype), order=2, modes=("reverse", "forward"), traced=False)


def assert_modes_agree(function, xs):
    ys, pullback = rt.vjp(function, *xs)
    tangents, weights = noise(xs, 1), noise(ys, 2)
    pushed, pulled = rt.jvp(function, xs, tangents)[1], pullback(weights)
    assert [(x.shape, x.dtype) for x in (*pushed, *pulled)] == [(x.shape, x.dtype) for x in (*ys, *xs)]
    forward, reverse = dot(weights, pushed), dot(pulled, tangents)
    if np.isfinite(forward) or np.isfinite(reverse):
        assert forward == pytest.approx(reverse, rel=1e-11, abs=1e-13)


@pytest.mark.parametrize(("case", "dtype"), DIFFERENTIABLE)
def test_the_two_modes_are_adjoint_also_at_zeros_and_ties(case, dtype):
    arrays = sample(case, dtype)
    assert_modes_agree(*of_inexact(case, arrays))
    random = np.random.default_rng(0)
    for values in ([0, 1], [1], [0]):
        pairs = zip(arrays, case.inputs, strict=True)
        tied = [
            np.asarray(random.choice(values, x.shape), x.dtype) if type(given) is tuple else x for x, given in pairs
        ]
        with np.errstate(all="ignore"):
            assert_modes_agree(*of_inexact(case, tied))


@pytest.mark.parametrize("case", [case for case in EDGES if is_differentiable(case, rt.float64)])
def test_elementwise_derivatives_with_no_axes_and_no_elements(case):
    assert_modes_agree(*of_inexact(case, sample(case)))


def members(case, size):
    """Inputs for each of a batch. Given arrays, such as indices, are taken backwards by every second member."""
    groups = [sample(case, seed=seed) for seed in range(size)]
    return [
        [
            np.flip(x) if seed % 2 and not is_drawn(given) and x.dtype.kind in "biu" else x
            for x, given in zip(group, case.inputs, strict=True)
        ]
        for seed, group in enumerate(groups)
    ]


@pytest.mark.parametrize("case", [case for case in CASES + EDGES if case.inputs])
def test_vmap_equals_a_loop_whichever_inputs_are_mapped(case):
    function, groups = function_of(case), members(case, 3)
    for axes in itertools.product([0, None, -1], repeat=min(len(case.inputs), 3)):
        axes = (*axes, *axes[-1:] * (len(case.inputs) - 3))
        if set(axes) == {None}:
            continue
        chosen = [[groups[0 if axis is None else member][i] for i, axis in enumerate(axes)] for member in range(3)]
        looped = [rt.stack(ys) for ys in zip(*[function(*map(rt.asarray, xs)) for xs in chosen], strict=True)]
        for size in (3, 1, 0) if set(axes) == {0} else (3,):
            columns = zip(zip(*chosen, strict=True), axes, strict=True)
            xs = [xs[0] if axis is None else np.moveaxis(np.stack(xs)[:size], 0, axis) for xs, axis in columns]
            assert_all_close(
                rt.vmap(function, axes, randomness="same")(*map(rt.asarray, xs)), [y[:size] for y in looped], ulps=256
            )


def reverse(function):
    def pulled(*xs):
        ys, pullback = rt.vjp(function, *xs)
        return [*ys, *pullback(noise(ys, 3))]

    return pulled


def forward(function):
    return lambda *xs: [y for part in rt.jvp(function, xs, noise(xs, 4)) for y in part]


def batched(function):
    return lambda *xs: rt.vmap(function)(*[rt.stack([x, x * 1.01]) for x in xs])


def looped(function):
    return lambda *xs: [rt.stack(ys) for ys in zip(function(*xs), function(*[x * 1.01 for x in xs]), strict=True)]


def forward_by_tapes(function):
    def pushed(*xs):
        ys, pullback = rt.vjp(function, *xs)
        (tangents,) = rt.vjp(pullback, [rt.zeros_like(y) for y in ys])[1](noise(xs, 4))
        return [*ys, *tangents]

    return pushed


# Each transform, and what gives the same with eager tapes alone, which finite differences vouch for.
TRANSFORMS = {
    "reverse": (reverse, reverse),
    "forward": (forward, forward_by_tapes),
    "vmap": (batched, looped),
    "function": (rt.function, lambda function: function),
}
FIRST_OF_EACH = {case.op: case for case in reversed(CASES) if is_differentiable(case, rt.float64)}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", FIRST_OF_EACH.values())
def test_every_ordered_pair_of_transforms(case):
    function, xs = of_inexact(case, sample(case))
    pairs = list(itertools.product(TRANSFORMS, repeat=2))

    def apply_pair(outer, inner, side):
        return TRANSFORMS[outer][side](TRANSFORMS[inner][side](function))

    # One trace serves all the pairs that have `function` outside, which saves compiling.
    traced = rt.function(lambda *xs: {inner: TRANSFORMS[inner][0](function)(*xs) for inner in TRANSFORMS})(*xs)
    for outer, inner in pairs:
        actual = traced[inner] if outer == "function" else apply_pair(outer, inner, 0)(*xs)
        assert_all_close(actual, apply_pair(outer, inner, 1)(*xs), ulps=4096, floor=1, label=f"{outer} of {inner}")
