"""A composite runs as one recipe and leaves one node, and nothing but the time that it takes shows that."""

import functools

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import nn
from tensorrt_lite._autodiff.backward import ancestors
from tensorrt_lite._compiler import recipes
from tensorrt_lite._compiler.cpu.program import CpuProgram
from tensorrt_lite._core.op import REGISTRY
from tests.core.test_shortcuts import CALLS, assert_repeats_dispatch, assert_same_bits, by_dispatch, with_gradients
from tests.support import assert_equal

LABELS = np.array([0, 4, 2, 2])
FUNCTIONS = {
    "leaky_relu": lambda x, y: nn.leaky_relu(x, 0.2),
    "elu": lambda x, y: nn.elu(x),
    "silu": lambda x, y: nn.silu(x),
    "softplus": lambda x, y: nn.softplus(x),
    "gelu": lambda x, y: nn.gelu(x) + nn.gelu(x, approximate=True),
    "softmax": lambda x, y: nn.softmax(x, axis=(0, 1)) * nn.softmax(x.T).T,
    "log_softmax": lambda x, y: nn.log_softmax(x, 0),
    "linear": lambda x, y: nn.linear(x, y, y[:, 0]) + nn.linear(x, x),
    "layer_norm": lambda x, y: nn.layer_norm(x, y[0], y[1]) * nn.rms_norm(x),
    "cross_entropy": lambda x, y: nn.cross_entropy(x, rt.asarray(LABELS), ignore_index=4, label_smoothing=0.1),
    "probabilities": lambda x, y: nn.cross_entropy(x[None], nn.softmax(y)[None]),
    "nll_loss": lambda x, y: nn.nll_loss(x, rt.asarray(LABELS), reduction="sum"),
    "distances": lambda x, y: nn.mse_loss(x, y) + nn.l1_loss(x, y) + nn.huber_loss(x, y, reduction="none"),
    "binary": lambda x, y: nn.binary_cross_entropy_with_logits(x, y, pos_weight=y),
}


def draw(*shape, dtype="float32", seed=0):
    return rt.asarray(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def warm(compute):
    return [compute() for _ in range(CALLS)][-1]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)
def test_values_and_gradients_have_the_bits_of_the_ops(f, dtype):
    x, y = draw(4, 5, dtype=dtype), draw(4, 5, dtype=dtype, seed=1)

    # With other uses before and after, the order in which cotangents are added shows.
    def model(x, y):
        return rt.sum(rt.sin(x) * y) * rt.sum(f(x, y) ** 2) + rt.sum(rt.cos(x) * y)

    for watched, asked in [([x, y], [x, y]), ([x, y], [y]), ([x], [x])]:
        assert_repeats_dispatch(functools.partial(with_gradients, model, [x, y], watched, asked))
    assert_repeats_dispatch(lambda: [f(x, y)])


def test_one_node_is_left_on_the_tape():
    x, labels = draw(4, 5), rt.asarray(LABELS)

    def count_nodes():
        with rt.GradientTape() as tape:
            tape.watch(x)
            return len(ancestors(nn.cross_entropy(x, labels)._value.marks))

    assert warm(count_nodes) == 2
    with by_dispatch():
        assert count_nodes() > 5


def test_every_transform_sees_through_a_composite_that_is_warm():
    x = draw(3, dtype="float64")
    p = np.exp(x.numpy()) / np.exp(x.numpy()).sum()
    slopes = np.diag(p) - np.outer(p, p)

    def total(x):
        return x[0] - nn.log_softmax(x)[0]

    def by_its_own_tape():
        with rt.GradientTape(persistent=True) as tape:
            tape.watch(x)
            slope = tape.gradient(total(x), x)
        return tape.jacobian(slope, x)

    for compute in [
        lambda: rt.jacobian(nn.softmax)(x),
        lambda: rt.jacobian(lambda x: rt.concat([nn.softmax(x)] * 3))(x)[:3],
        lambda: rt.hessian(total)(x),
        lambda: rt.vmap(lambda t: rt.jvp(nn.softmax, (x,), (t,))[1])(rt.eye(3)),
        by_its_own_tape,
    ]:
        np.testing.assert_allclose(warm(compute).numpy(), slopes, rtol=1e-12)


def test_settings_that_are_equal_in_python_have_recipes_of_their_own():
    x = rt.asarray([-1.0])
    for slope in [0.0, -0.0]:
        assert np.signbit(warm(functools.partial(nn.leaky_relu, x, slope)).item()) == np.signbit(-1.0 * slope)


def test_a_bad_label_is_reported_when_the_composite_is_warm():
    x = draw(4, 5)
    warm(lambda: nn.cross_entropy(x, rt.asarray(LABELS)))
    with pytest.raises(IndexError, match="Index 5"):
        nn.cross_entropy(x, rt.asarray(LABELS + 1)).item()


def test_a_write_to_an_argument_or_to_the_result_leaves_the_gradient_alone():
    def gradient():
        x, weight = draw(100, 100), rt.Variable(draw(100, 100, seed=1))
        with rt.GradientTape() as tape:
            y = nn.linear(x, weight)
            loss = rt.sum(y * 2)
            x[0], y[0] = 7.0, 7.0
        return [tape.gradient(loss, weight)]

    assert_repeats_dispatch(gradient)


@pytest.fixture
def compiled_calls(monkeypatch):
    """Large stretches are compiled at once. This lists the calls of their C."""
    calls, call = [], CpuProgram.__call__
    monkeypatch.setattr(recipes, "_COMPILED_AFTER_WORK", 0)
    monkeypatch.setattr(recipes, "_COMPILED_AFTER_CALLS", 1)
    monkeypatch.setattr(CpuProgram, "__call__", lambda self, inputs: (calls.append(self), call(self, inputs))[1])
    return calls


def train(make, dtype, order="C"):
    random = np.random.default_rng(0)
    weight = rt.Variable(random.normal(size=(191, 183)).astype(dtype))
    optimizer, info = make(weight), np.finfo(dtype)
    for _ in range(CALLS + 2):
        g = (random.normal(size=weight.shape) * 10.0 ** random.integers(-20, 20, weight.shape)).astype(dtype)
        g[0, :4] = 0.0, -0.0, info.smallest_subnormal, info.max / 64
        optimizer.update(rt.asarray(g.T.copy()).T if order == "F" else rt.asarray(g))
    return [rt.asarray(weight), rt.sum(weight, axis=0)]


@pytest.mark.parametrize(
    ("make", "dtype", "order", "inline_below"),
    [
        (lambda x: rt.optim.SGD(x, 0.1, momentum=0.9, weight_decay=0.3), "float32", "F", 1 << 18),
        (lambda x: rt.optim.AdamW(x, 0.1), "float32", "C", 100),
        (lambda x: rt.optim.Adam(x, 0.1), "float64", "F", 1 << 18),
    ],
)
def test_compiled_steps_have_the_bits_of_numpy(make, dtype, order, inline_below, compiled_calls):
    with by_dispatch():
        expected = train(make, dtype, order)
    assert not compiled_calls
    with rt.Context(inline_below=inline_below):
        assert_same_bits(train(make, dtype, order), expected)
    assert compiled_calls


def test_compiled_composites_and_rules_have_the_bits_of_numpy(compiled_calls):
    x, weight = draw(133, 127), draw(127, seed=1)

    def model(x, weight):
        return nn.relu(nn.leaky_relu(nn.layer_norm(x, weight, weight))) / (3 + rt.sqrt(abs(x)))

    assert_repeats_dispatch(lambda: warm(lambda: with_gradients(model, [x, weight])))
    assert compiled_calls


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_op_that_is_called_exact_is_so_at_the_edges(dtype):
    info = np.finfo(dtype)
    sizes = [0.0, info.smallest_subnormal, info.tiny, 0.1, 1 / 3, 1.0, info.max**0.5, info.max, np.inf, np.nan]
    edges = np.array([*sizes, *np.negative(sizes)], dtype)
    x, y = map(rt.asarray, np.meshgrid(edges, edges))
    special = {"where": (x > 0, x, y), "keep_where": (x > 0, y), "add_square": (x, 0.1, y)}
    exact = [op for op in REGISTRY.values() if op.is_exact]

    def results():
        for op in exact:
            operands = special.get(op.name, (x, y)[: len(op.input_names)])
            yield op(*operands, **({"dtype": np.dtype("float32")} if op.name == "astype" else {}))

    for op, eager, compiled in zip(exact, results(), rt.function(lambda: list(results()))(), strict=True):
        # A NaN has no sign to speak of.
        one, other = (np.where(np.isnan(z.numpy()), np.nan, z.numpy()) for z in (eager, compiled))
        assert one.tobytes() == other.tobytes(), op.name


def test_a_clipped_gradient_has_the_bits_of_the_ops_and_still_knows_its_variable():
    mine, other = rt.Variable(draw(300)), rt.Variable(draw(300))
    gradient = rt.grad(lambda x: rt.sum(x * x))
    for inline_below in [100, 1 << 18]:
        with rt.Context(inline_below=inline_below):
            assert_repeats_dispatch(lambda: [rt.optim.clip_by_global_norm(gradient(mine), 0.5)])
            with pytest.raises(rt.errors.ArgumentError, match="another variable"):
                rt.optim.SGD(other, 0.1).update(rt.optim.clip_by_global_norm(gradient(mine), 0.5))


def test_with_no_compiler_numpy_goes_on_without_a_word(compiled_calls, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    optimizer = rt.optim.SGD(weight := rt.Variable(rt.zeros(20_000)), 0.5)
    for _ in range(6):
        optimizer.update(rt.ones(20_000))
    assert_equal(weight, np.full(20_000, -3.0))
    assert not compiled_calls


def test_a_step_that_is_seldom_taken_starts_no_compiler(monkeypatch):
    built = []
    monkeypatch.setattr(CpuProgram, "__init__", lambda *args, **kwargs: built.append(args))
    optimizer = rt.optim.Adam(weight := rt.Variable(rt.zeros(200_000, dtype="float32")))
    for _ in range(5):
        optimizer.update(rt.ones_like(weight))
    assert weight[0].item() == pytest.approx(-5e-3) and not built
