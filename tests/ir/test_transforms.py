"""The one recorder, and the transforms of a graph that traced calls, branches and loops share."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._autodiff import graph_transforms
from tensorrt_lite._compiler import body
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import wrap
from tensorrt_lite._ir.recorder import GraphRecorder, interpret

X = np.array([0.5, 1.5, 2.0])

# Each is the cube of a positive x.
CUBES = {
    "call": lambda x: x * x * x,
    "cond": lambda x: rt.cond(x > 0, lambda: x * x * x, lambda: x),
    "scan": lambda x: rt.scan(lambda y, _: (y * x, None), x, length=2)[0],
    "while": lambda x: rt.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * x), (0, x))[1],
}
TRANSFORMS = {
    "vjp": (lambda f, xs: rt.grad(f)(xs[1]), 3 * X[1] ** 2),
    "jvp": (lambda f, xs: rt.jvp(f, (xs[1],), (xs[2],))[1], 3 * X[1] ** 2 * X[2]),
    "vmap": (lambda f, xs: rt.vmap(f)(xs), X**3),
}


def counted(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or real(*args))
    return calls


def test_a_recorded_graph_takes_what_it_closed_over_as_an_input_and_drops_dead_ops():
    recorder, outside = GraphRecorder(), rt.asarray(X)
    x = wrap(recorder.placeholder(outside, outside.device))
    with Override(interpreter=recorder):
        rt.cos(x)
        y = rt.sin(x) * outside
    graph = recorder.finish([recorder.symbol_of(z._value) for z in (y, x)], outside.device)
    assert [node.op.name for node in graph.nodes] == ["sin", "multiply", "copy"]
    product, same = map(wrap, interpret(graph, [rt.asarray(X + 1)._value, rt.asarray(X * 3)._value]))
    np.testing.assert_allclose(product.numpy(), np.sin(X + 1) * X * 3, rtol=1e-14)
    np.testing.assert_array_equal(same.numpy(), X + 1)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("cube", CUBES)
def test_a_transformed_graph_is_recorded_once(cube, transform, monkeypatch):
    f, (run, expected) = rt.function(CUBES[cube]), TRANSFORMS[transform]
    recorded = counted(monkeypatch, graph_transforms, "GraphRecorder")
    run(f, rt.asarray(X + 1)).numpy()
    assert recorded
    recorded.clear()
    np.testing.assert_allclose(run(f, rt.asarray(X)).numpy(), expected, rtol=1e-14)
    assert not recorded


def test_tangents_from_another_device_add_no_stage_there(monkeypatch):
    compiled = counted(monkeypatch, body, "Executable")
    with rt.Context("cpu", logical_cpus=2):
        f, x = rt.function(lambda x: rt.sin(x.to_device("cpu:1"))), rt.asarray(X)
        np.testing.assert_allclose(rt.jvp(f, (x,), (x,))[1].numpy(), np.cos(X) * X, rtol=1e-14)
    assert [str(device) for _, device in compiled] == ["cpu:1"]


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_per_example_gradients_of_a_traced_call_that_draws_and_counts(randomness):
    rng, twin, calls = rt.random.default_rng(0), rt.random.default_rng(0), rt.Variable(0.0)

    @rt.function
    def noisy(x):
        calls.assign(calls + 1)
        return rt.sin(x) * rng.normal()

    for _ in range(2):
        noise = rt.vmap(lambda _: twin.normal(), randomness=randomness)(rt.asarray(X)).numpy()
        gradients = rt.vmap(rt.grad(noisy), randomness=randomness)(rt.asarray(X))
        np.testing.assert_allclose(gradients.numpy(), np.cos(X) * noise, rtol=1e-12)
    assert calls.item() == 2
