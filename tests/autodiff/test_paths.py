"""No path of a derivative is dropped, even where another one would hide the loss."""

import collections

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors, nn
from tensorrt_lite.distributed import all_reduce

X, WEIGHTS, WAY = np.random.default_rng(0).normal(size=(3, 4))


def close(actual, expected):
    np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-6, atol=1e-9)


def on_a_tape(f, x):
    with rt.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.gradient(y, x)


SLOPES = {
    "grad": lambda f, x: rt.grad(f)(x) @ WAY,
    "tape": lambda f, x: on_a_tape(f, x) @ WAY,
    "jvp": lambda f, x: rt.jvp(f, (x,), (WAY,))[1],
    "traced grad": lambda f, x: rt.function(rt.grad(f))(x) @ WAY,
    "tape of traced": lambda f, x: on_a_tape(rt.function(f), x) @ WAY,
    "jvp of traced": lambda f, x: rt.jvp(rt.function(f), (x,), (WAY,))[1],
}


def assigned(v, x):
    v.assign(3 * x)
    return (x + v * v) @ WEIGHTS


def overwritten(v, x):
    total = assigned(v, x)
    v.assign(2.0)
    return total + (v * x) @ WEIGHTS


def updated(v, x):
    v.assign(1.0)
    v[1:3] = x[:2] ** 2
    v *= x
    return (v.assign_sub(x) + x) @ WEIGHTS


def in_a_loop(v, x):
    v.assign(x)
    return rt.scan(lambda total, _: (total + v.assign(rt.sin(v) * x) @ WEIGHTS, None), 0.0, length=3)[0] + v.sum()


def across_calls(v, x):
    @rt.function
    def swap(new):
        old = v * 1
        v.assign(new)
        return (old + v * v) @ WEIGHTS

    v.assign(0.5)
    return swap(x) + swap(x * x) + v.sum()


def made_inside(v, x):
    return (rt.Variable(x * x) + x) @ WEIGHTS


@pytest.mark.parametrize("how", SLOPES)
@pytest.mark.parametrize("program", [assigned, overwritten, updated, in_a_loop, across_calls, made_inside])
def test_a_derivative_goes_through_an_assignment(program, how):
    v = rt.Variable(np.zeros(4))

    def f(x):
        return program(v, x)

    expected = (f(rt.asarray(X + 1e-6 * WAY)) - f(rt.asarray(X - 1e-6 * WAY))).item() / 2e-6
    close(SLOPES[how](f, rt.asarray(X)), expected)


def test_a_derivative_goes_through_an_assignment_on_a_gpu(gpu):
    v = rt.Variable(np.zeros(4))
    close(rt.grad(lambda x: assigned(v, x))(X), (1 + 18 * X) * WEIGHTS)
    close(rt.hessian(lambda x: assigned(v, x))(X), np.diag(18 * WEIGHTS))


def test_a_loaded_function_forgets_what_it_overwrites(tmp_path):
    v = rt.Variable(np.zeros(4))
    rt.save_function(tmp_path / "f", rt.function(lambda x: assigned(v, x)).lower(rt.ones(4)))
    f = rt.load_function(tmp_path / "f")
    close(rt.grad(lambda x: f(x) + f(rt.ones(4)))(X), (1 + 18 * X) * WEIGHTS)


@pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])
@pytest.mark.parametrize(("new", "slopes"), [(lambda v, w: 3 * v, [3, 0]), (lambda v, w: 3 * w, [1, 3])])
def test_a_variable_counts_once_whatever_is_assigned_to_it(run, new, slopes):
    v, w = rt.Variable(2.0), rt.Variable(5.0)
    update = run(lambda: v.assign(new(v, w)) * w * 0)
    with rt.ForwardAccumulator([v, w], [1.0, 10.0]) as accumulator, rt.GradientTape() as tape:
        update()
        y = v * 1
    assert [g.item() for g in tape.gradient(y, [v, w], unconnected_gradients="zero")] == slopes
    assert accumulator.jvp(y).item() == accumulator.jvp(v).item() == slopes[0] + 10 * slopes[1]


def test_an_assignment_that_a_tape_does_not_see_ends_the_path():
    v, x = rt.Variable(0.0, trainable=False), rt.Variable(2.0)
    tape = rt.GradientTape(persistent=True)
    with tape:
        v.assign(x * x)
    assert tape.gradient(v, x).item() == 4
    v.assign(7.0)
    with tape:
        y = v * x
    assert tape.gradient(y, x).item() == 7


def test_training_steps_inside_one_persistent_tape_are_not_differentiated():
    w, expected = rt.Variable(1.0), 1.0
    with rt.GradientTape(persistent=True) as tape:
        for _ in range(3):
            w.assign_sub(0.1 * tape.gradient(w**4, w))
            expected -= 0.4 * expected**3
    close(w, expected)


@pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])
def test_views_that_were_taken_before_watching_are_followed(run):
    def both(x):
        head, grid = x[:2], x.reshape(2, 2)
        column, copied = grid.T[1], x * 1
        with rt.ForwardAccumulator(x, WAY) as accumulator, rt.GradientTape() as tape:
            tape.watch(x)
            y = x @ WEIGHTS + (head**2).sum() + 5 * column.sum() + copied.sum()
        return tape.gradient(y, x), accumulator.jvp(y)

    expected = WEIGHTS + 2 * X * [1, 1, 0, 0] + [0, 5, 0, 5]
    gradient, tangent = run(both)(rt.asarray(X))
    close(gradient, expected)
    close(tangent, expected @ WAY)


@pytest.mark.parametrize("order", [1, -1])
def test_a_view_and_its_base_are_watched_in_either_order(order):
    x = rt.asarray(X)
    head = x[:2]
    first = head[:1]
    tape = rt.GradientTape()
    tape.watch([x, head][::order])
    with tape:
        y = x @ WEIGHTS + 2 * head.sum() + 5 * first.sum()
    by_x, by_head = tape.gradient(y, [x, head])
    close(by_x, WEIGHTS + np.array([7, 2, 0, 0]))
    close(by_head, [7, 2])


DRAWS = {
    "poisson": lambda rng, p: rng.poisson(p, 4),
    "binomial": lambda rng, p: rng.binomial(5, p, 4),
    "choice": lambda rng, p: rng.choice(2, 4, p=[p, 1 - p]),
    "in a loop": lambda rng, p: rt.scan(lambda s, _: (s * p, rng.poisson(s)), 1.0, length=4)[1],
    "in a branch": lambda rng, p: rt.cond(p > 0, lambda: rng.poisson(p, 4), lambda: rng.poisson(1.0, 4)),
    "mapped": lambda rng, p: rt.vmap(rng.poisson, randomness="different")(p * rt.ones(4)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_discrete_draw_refuses_a_derivative_in_a_trace_too(name):
    rng, p = rt.random.default_rng(0), rt.asarray(0.4)
    draw = rt.function(lambda p: DRAWS[name](rng, p))
    for f in rt.grad(lambda p: p + draw(p).mean()), lambda p: rt.jvp(lambda p: p + draw(p), (p,), (1.0,)):
        for each in f, rt.function(f), rt.function(rt.grad(lambda p: p + DRAWS[name](rng, p).mean())):
            with pytest.raises(errors.NoGradientError, match="discrete draw"):
                each(p)


def test_a_draw_whose_parameters_are_not_differentiated_is_a_constant(tmp_path):
    rng = rt.random.default_rng(0)
    f = rt.function(lambda w, rate: w * (rng.poisson(rate) + rng.poisson(rt.stop_gradient(w))))
    value, gradient = rt.value_and_grad(f)(rt.asarray(2.0), rt.asarray(30.0))
    assert value.item() == 2 * gradient.item() > 0
    rt.save_function(tmp_path / "f", f.lower(value, gradient))
    assert rt.load_function(tmp_path / "f")(rt.asarray(2.0), rt.asarray(30.0)).item() > 0


def row_jacobians(f, x):
    with rt.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.batch_jacobian(y, x)


ROWS = np.random.default_rng(1).normal(size=(18, 2))
COUPLED = {
    "centred": lambda x: rt.sin(x - x.mean(axis=0)),
    "weakly": lambda x: x + 1e-5 * x.sum(axis=0),
    "one distant pair": lambda x: rt.concat([x[:1] * x[16:17], x[1:]]),
}


@pytest.mark.parametrize("name", COUPLED)
def test_batch_jacobian_of_rows_that_depend_on_each_other(name, mode):
    close(
        row_jacobians(COUPLED[name], rt.asarray(ROWS)), np.einsum("iaib->iab", rt.jacobian(COUPLED[name])(ROWS).numpy())
    )


def test_a_traced_batch_jacobian_refuses_such_rows_and_no_others():
    traced = rt.function(row_jacobians)
    close(traced(rt.exp, rt.asarray(ROWS)), np.exp(ROWS)[:, :, None] * np.eye(2))
    with pytest.raises(errors.ArgumentError, match="depends on other rows"):
        traced(COUPLED["centred"], rt.asarray(ROWS)).numpy()


@pytest.fixture
def parallel():
    with rt.Context("cpu", logical_cpus=2):
        yield rt.ParallelDevice(["cpu:0", "cpu:1"])


@pytest.mark.parametrize(
    ("how", "is_in_block"), [("eager", False), ("eager", True), ("traced", True), ("of a trace", True)]
)
def test_a_model_that_is_not_replicated_trains_as_one_that_is(parallel, how, is_in_block):
    model, x = nn.Linear(2, 1), np.float32(ROWS[:4])
    optimizer, before = rt.optim.SGD(model, lr=1.0), model.weight.numpy()

    def loss(x):
        return (model(x) ** 2).mean() + (2 * model.weight).sum()

    def step(x):
        inner = rt.function(loss) if how == "of a trace" else loss
        gradients = rt.grad(lambda _: inner(x))(model)
        optimizer.update(all_reduce({name: 0.5 * g for name, g in gradients.items()}, "mean"))

    expected, shares = rt.grad(lambda _: loss(x))(model)["weight"].numpy(), parallel.split(x)
    with parallel if is_in_block else rt.Context("cpu", logical_cpus=2):
        (rt.function(step) if how == "traced" else step)(shares)
    np.testing.assert_allclose(before - model.weight.numpy(), 0.5 * expected, rtol=1e-4)


def test_a_plain_tensors_gradient_is_the_sum_and_is_not_reduced_again(parallel):
    shares = parallel.split(X)
    gradient = rt.grad(lambda w: (w * shares).sum())(2.0)
    close(gradient, X.sum())
    with pytest.raises(errors.PlacementError, match="sum over the components already"):
        all_reduce(gradient, "mean")


def variable_slope(how, v, f):
    if how == "jvp":
        return rt.jvp(lambda _: f(), (v,), (WAY,))[1]
    if how == "grad":
        return rt.grad(lambda _: f())(v) @ WAY
    with rt.GradientTape(watch_accessed_variables=how == "tape") as tape:
        if how == "watch":
            tape.watch(v)
        y = f()
    return tape.gradient(y, v) @ WAY


@pytest.mark.parametrize("how", ["tape", "watch", "grad", "jvp"])
@pytest.mark.parametrize("run", ["eager", "traced", "traced loss"])
def test_slices_of_a_variable_are_followed_until_it_changes(how, run):
    v = rt.Variable(X - 1)

    def slope():
        old = v[:2]
        v.assign_add(1)
        written = v[2:]
        written += 0
        tail = v.reshape(2, 2).T[1]

        def loss():
            return (tail * tail * old).sum() + written.sum() + v @ WEIGHTS

        return variable_slope(how, v, rt.function(loss) if run == "traced loss" else loss)

    slope = rt.function(slope) if run == "traced" else slope
    for x in (X, X + 1):
        close(slope(), (2 * x[1::2] * (x[:2] - 1)) @ WAY[1::2] + WAY[2:].sum() + WEIGHTS @ WAY)


def test_a_traced_update_or_a_later_one_in_the_call_leaves_a_slice_behind():
    v = rt.Variable(X)
    step = rt.function(lambda: v.assign(v * 2).sum())
    for _ in range(3):
        part = v[1:]
        step()
        close(variable_slope("tape", v, lambda part=part: part.sum() + v.sum()), WAY.sum())
    old, _, new = rt.function(lambda: (v[:1], step(), v[3:]))()
    close(variable_slope("tape", v, lambda: old.sum() + new.sum()), WAY[3])


def test_a_traced_derivative_follows_a_slice_from_outside():
    v = rt.Variable(X)
    part = v[1:]
    for how, f in (("grad", lambda _: part.sum() + v.sum()), ("tape", lambda x: x.sum() + v.sum())):

        def slope(x, how=how, f=f):
            return variable_slope(how, v, lambda: f(x))

        with pytest.warns(errors.PerformanceWarning, match="slice of it"):
            close(rt.function(slope)(part), slope(part).numpy())
        with pytest.raises(errors.TracingError, match="slice inside"):
            rt.function(slope, strict=True)(part)
    close(rt.function(lambda: variable_slope("tape", v, v.sum))(), WAY.sum())


def test_the_base_of_a_watched_view_does_not_depend_on_it():
    torch = pytest.importorskip("torch")
    base, theirs = rt.asarray(X), torch.tensor(X)
    view = theirs[1:].requires_grad_()
    ((view * theirs[:-1]).sum() + theirs.sum()).backward()
    close(on_a_tape(lambda view: (view * base[:-1]).sum() + base.sum(), base[1:]), view.grad.numpy())


RESCALINGS = {
    "scaled": lambda g: -(0.5 * g) / rt.linalg.vector_norm(g),
    "accumulated": lambda g: g + g * 2,
    "clipped": lambda g: rt.optim.clip_by_value(rt.optim.clip_by_global_norm([g], 0.1), 0.01)[0],
}


@pytest.mark.parametrize("run", [lambda f: f, rt.function])
@pytest.mark.parametrize("change", RESCALINGS)
def test_a_summed_gradient_is_not_reduced_after_scaling_either(parallel, change, run):
    w, shares = rt.asarray(X), parallel.pack([WAY, WEIGHTS])
    gradient = rt.grad(lambda w: (w * shares).sum())
    with pytest.raises(errors.PlacementError, match="sum over the components"):
        all_reduce(run(lambda: RESCALINGS[change](gradient(w)))())
    with parallel, pytest.raises(errors.PlacementError, match="sum over the components"):
        run(lambda: all_reduce(RESCALINGS[change](gradient(w))))()
    close(all_reduce((w - gradient(w)) * shares), (X - WAY - WEIGHTS) * (WAY + WEIGHTS))


@pytest.mark.parametrize("run", [lambda f: f, rt.function])
@pytest.mark.parametrize("change", RESCALINGS)
def test_a_gradient_in_a_list_knows_its_variable_after_scaling(change, run):
    own, other = rt.Variable(X), rt.Variable(X)
    optimizer = rt.optim.SGD([own], lr=1)
    gradients = run(lambda v: [RESCALINGS[change](g) for g in rt.grad(lambda vs: vs[0] @ WAY)([v])])
    for _ in range(3):
        with pytest.raises(errors.ArgumentError, match="another variable"):
            optimizer.update(gradients(other))
    optimizer.update(gradients(own))
    optimizer.update([g.copy() for g in gradients(other)])
    close(own, X - 2 * RESCALINGS[change](rt.asarray(WAY)).numpy())


def test_a_rule_in_numpy_that_clips_far_out_gives_the_true_tangent():
    @rt.custom_gradient
    def f(x):
        return rt.sin(x), lambda g: rt.asarray(np.clip(g.numpy() * np.cos(X), -100, 100))

    close(rt.jvp(f, (X,), (1e4 * WAY,))[1], 1e4 * WAY * np.cos(X))


@pytest.mark.parametrize("name", ["in_axes", "out_axes"])
def test_deep_axes_of_any_container_are_refused(name):
    axes = 0
    for _ in range(5000):
        axes = collections.deque([axes])
    with pytest.raises(errors.ArgumentError, match="deep"):
        rt.vmap(rt.sin, **{name: axes})(X)
