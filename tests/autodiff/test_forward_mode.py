"""Forward mode and whole Jacobians, against formulas and PyTorch."""

import gc
import weakref

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

RUNS = pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def test_an_accumulator_gives_tangents_during_and_after_its_block():
    x, w, other = rt.asarray([1.0, 2.0]), rt.Variable(3.0), rt.asarray(5.0)
    with rt.ForwardAccumulator({"x": x, "w": w}, {"w": 10.0, "x": [1.0, 0.0]}) as accumulator:
        y, unrelated, cut = x * x * w, other * 2, rt.stop_gradient(x)
        assert accumulator.jvp(y).tolist() == [16, 40]
    late = x * 2
    assert [t.tolist() for t in accumulator.jvp([y, x, w])] == [[16, 40], [1, 0], 10]
    assert accumulator.jvp([unrelated, late], "none") == [None, None]
    assert_equal(accumulator.jvp(late, "zero"), np.zeros(2))
    with pytest.raises(errors.NoGradientError, match="cut by stop_gradient"):
        accumulator.jvp(cut)


def test_an_accumulator_checks_what_it_is_given():
    x = rt.zeros(2)
    for primals, tangents, kind, text in [
        (x, np.ones(3), errors.ShapeError, r"tangent of shape \(2,\)"),
        ([x, x], [x, x], errors.ArgumentError, "twice"),
        ([x], [x, x], errors.ArgumentError, "1 items"),
        (x, x * 1j, errors.DTypeError, "real tangent"),
        (rt.arange(2), x, errors.DTypeError, "int64"),
        (1.0, 1.0, errors.ArgumentTypeError, "expected a tensor"),
    ]:
        with pytest.raises(kind, match=text):
            rt.ForwardAccumulator(primals, tangents)


def test_only_an_outer_transform_sees_tangents():
    x = rt.asarray(3.0)
    with rt.ForwardAccumulator(x, 1.0) as outer, rt.ForwardAccumulator(x, 1.0) as inner:
        y = x**3
    assert (inner.jvp(y).item(), outer.jvp(inner.jvp(y)).item()) == (27, 18)
    assert inner.jvp(outer.jvp(y), "none") is None


def test_an_accumulator_around_a_tape_multiplies_by_the_hessian():
    w = rt.Variable([1.0, 2.0])
    with rt.ForwardAccumulator(w, [1.0, -1.0]) as accumulator:
        with rt.GradientTape() as tape:
            y = w[0] ** 2 * w[1] ** 3
        gradient = tape.gradient(y, w)
    assert accumulator.jvp(gradient).tolist() == [16 - 24, 24 - 12]


def test_nested_derivatives_are_not_confused():
    def slope(f, x):
        return rt.jvp(f, (x,), (1.0,))[1]

    assert slope(lambda x: x * slope(lambda y: x + y, 1.0), 1.0) == 1
    assert slope(lambda x: x * rt.grad(lambda y: x * y)(x), 3.0) == 6
    derivatives = [lambda x: rt.exp(-(x**2))]
    for _ in range(4):
        derivatives.append(lambda x, f=derivatives[-1]: slope(f, x))
    assert [f(0.0).item() for f in derivatives[1:]] == [0, -2, 0, 12]


def test_tangents_go_with_their_accumulator():
    x, tangent = rt.zeros(3), rt.ones(3)
    accumulator = rt.ForwardAccumulator(x, tangent)
    kept = weakref.ref(x._value.marks[-1].value)
    gc.disable()
    try:
        del accumulator
        assert kept() is None
    finally:
        gc.enable()


@RUNS
def test_jvp_takes_pytrees_and_keeps_writes_inside(run):
    def f(params, x):
        x[0] = params["a"] * x[1]
        return {"y": x * 2, "count": rt.argmax(x), "constant": 1.0}, "aux"

    x = rt.asarray([1.0, 2.0], dtype=rt.float32)
    y, t, aux = run(lambda x: rt.jvp(f, ({"a": 3.0}, x), ({"a": 1.0}, [0, 10]), has_aux=True))(x)
    assert (x.tolist(), y["y"].tolist(), aux) == ([1, 2], [12, 4], "aux")
    assert_equal(t["y"], np.float32([64, 20]))
    assert (t["count"].item(), t["constant"].item()) == (0, 0)


def test_an_implicit_way_out_raises_in_forward_mode():
    with pytest.raises(errors.GradientCutError, match=r"float\(\)"):
        rt.jvp(lambda x: x / float(x.max()), (np.ones(2),), (np.ones(2),))


def test_a_traced_function_is_compiled_once_for_its_tangents():
    w = rt.Variable(2.0)
    f = rt.function(lambda x, n: (rt.sin(x) * w, n + 1))
    for x in (0.5, 1.5):
        (_, n), (tangent, _) = rt.jvp(lambda x: f(x, rt.asarray(1)), (x,), (3.0,))
        assert (tangent.item(), n.item()) == (pytest.approx(6 * np.cos(x)), 2)
    assert f.trace_count == 1
    assert len(f.lower(rt.asarray(0.5) + 0, rt.asarray(1))._routine.runner._derived) == 1


@RUNS
def test_forward_mode_honours_a_custom_gradient(run):
    @rt.custom_gradient
    def straight_through(x, scale):
        return rt.round(x) * scale, lambda g: (g * scale * 5, None)

    f = run(lambda x: straight_through(x, rt.asarray(2.0)))
    assert rt.jvp(f, (np.array([0.3, 1.2]),), (np.array([1.0, 2.0]),))[1].tolist() == [10, 20]


@rt.custom_gradient
def sine_in_numpy(x):
    numbers = x.numpy()
    return np.sin(numbers), lambda g: g.numpy() * np.cos(numbers)


def test_a_rule_in_numpy_has_a_forward_mode():
    assert rt.jvp(lambda x: sine_in_numpy(x) + x, (1.0,), (2.0,))[1].item() == pytest.approx(2 * np.cos(1) + 2)
    assert rt.jvp(lambda x: rt.stop_gradient(sine_in_numpy(x)) * x, (1.0,), (1.0,))[1] == np.sin(1)


@RUNS
def test_a_pullback_serves_many_times_and_outlives_writes(run):
    def both(x):
        y, pullback = rt.vjp(lambda x, k: rt.exp(x) * k, x, 2.0)
        y[0] = 0
        return pullback(rt.asarray([1.0, 0.0])), pullback(rt.ones(2))

    (first, _), (second, by_k) = run(both)(rt.zeros(2))
    assert (first.tolist(), second.tolist(), by_k.item()) == ([2, 0], [2, 2], 2)


@RUNS
@pytest.mark.parametrize("rows", [1, 3, 40], ids=["one", "wide", "tall"])
def test_jacobians_and_hessians_are_pytorchs(run, rows):
    import torch

    matrix, x, y = noise(rows, 4), noise(2, 2, seed=1), noise(seed=2)

    def f(xp, x, y):
        return xp.tanh(xp.asarray(matrix) @ x.reshape(-1)) * y + x[0, 1] ** 2

    arguments = torch.asarray(x), torch.asarray(y)
    expected = torch.func.jacrev(f, (1, 2))(torch, *arguments)
    for block, wanted in zip(run(lambda x, y: rt.jacobian(f, (1, 2))(rt, x, y))(x, y), expected, strict=True):
        assert_close(block, wanted.numpy())
    assert_close(
        run(lambda x, y: rt.hessian(f, 1)(rt, x, y))(x, y),
        torch.func.jacrev(torch.func.jacrev(f, 1), 1)(torch, *arguments).numpy(),
        64,
    )


def test_a_jacobian_is_nested_as_the_result_and_then_as_the_argument():
    def f(p):
        return {"sum": p["a"].sum() * p["b"], "copy": p["a"]}, "aux"

    blocks, aux = rt.jacobian(f, has_aux=True)({"a": np.float32([1, 2]), "b": 3.0})
    assert (aux, blocks["sum"]["a"].tolist(), blocks["sum"]["b"].item()) == ("aux", [3, 3], 3)
    assert_equal(blocks["copy"]["a"], np.eye(2, dtype=np.float32))
    assert_equal(blocks["copy"]["b"], np.zeros(2))
    assert rt.jacobian(rt.sin)(np.zeros((0, 2))).shape == (0, 2, 0, 2)


def test_a_tall_jacobian_needs_no_basis_of_its_results():
    times = rt.linspace(0, 1, 200_000)
    columns = rt.jacobian(lambda p: p[0] * rt.exp(p[1] * times))(np.array([2.0, 0.0]))
    assert_close(columns, rt.stack([rt.ones_like(times), 2 * times], axis=1))


@pytest.mark.parametrize("copies", [1, 5])
def test_complex_jacobians(copies):
    z = noise(2) + 1j * noise(2, seed=1)

    def f(z):
        return rt.concat([(2 + 1j) * z**2] * copies)

    with pytest.raises(errors.DTypeError, match="holomorphic=True"):
        rt.jacobian(f)(z)
    with pytest.raises(errors.DTypeError, match="real result"):
        rt.jacobian(abs, holomorphic=True)(z)
    for point in (z, z.real):
        assert_close(rt.jacobian(f, holomorphic=point is z)(point), np.vstack([np.diag((4 + 2j) * point)] * copies))
    assert rt.hessian(lambda z: z**3, holomorphic=True)(1j) == 6j


@pytest.mark.parametrize("copies", [1, 5])
def test_a_jacobian_goes_row_by_row_through_a_rule_in_numpy(copies):
    x = noise(3)
    actual = rt.jacobian(lambda x: rt.concat([sine_in_numpy(x)] * copies))(x)
    assert_close(actual, np.vstack([np.diag(np.cos(x))] * copies))


def test_the_tapes_jacobians():
    x, w, unused = rt.asarray(noise(3, 2)), rt.Variable(noise(2, 4, seed=1)), rt.Variable([0.0])
    with rt.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = x @ w
    by_x, by_w = tape.jacobian(y, [x, w])
    assert_close(by_x, np.einsum("ab,ij->ajbi", np.eye(3), w.numpy()))
    assert_close(by_w, np.einsum("ai,jk->ajik", x.numpy(), np.eye(4)))
    assert_close(tape.batch_jacobian(y, x), np.broadcast_to(w.numpy().T, (3, 4, 2)))
    assert tape.jacobian(y, unused, "none") is tape.batch_jacobian(y, x * 1, "none") is None
    assert tape.jacobian(y, unused, "zero").shape == (3, 4, 1)
    assert tape.batch_jacobian(y, x * 1, "zero").shape == (3, 4, 2)
    with pytest.raises(errors.NoGradientError, match="not read"):
        tape.jacobian(y, unused)
    with pytest.raises(errors.ShapeError, match="one batch"):
        tape.batch_jacobian(y, w)


def test_a_jacobian_spends_a_tape_that_is_not_persistent():
    w = rt.Variable([1.0, 2.0])
    with rt.GradientTape() as tape:
        y = w * w
    assert tape.jacobian(y, w).tolist() == [[2, 0], [0, 4]]
    with pytest.raises(errors.StateError, match="persistent"):
        tape.gradient(y, w)


@RUNS
def test_identity_n_passes_each_gradient_to_its_own_input_alone(run):
    a, b = rt.asarray(2.0), rt.asarray(0.0)
    with rt.GradientTape() as tape:
        tape.watch([a, b])
        same, _ = run(lambda a, b: rt.identity_n([a, rt.log(b)]))(a, b)
    assert same is not a
    by_a, by_b = tape.gradient(same, [a, b], 3.0, "none")
    assert (by_a.item(), by_b) == (3, None)


@RUNS
def test_a_custom_gradient_that_clips_is_not_transposed(run):
    clipping = rt.custom_gradient(lambda x: (x * 1, lambda g: rt.clip(g, -0.5, 0.5)))
    for count in (2, 9):
        assert run(rt.jacobian(lambda x, n=count: clipping(x) * rt.ones(n)))(rt.asarray(1.0)).tolist() == [0.5] * count
    with pytest.raises(errors.GradientCutError, match="not linear"):
        run(lambda x: rt.jvp(clipping, (x,), (1.0,)))(rt.asarray(1.0))
