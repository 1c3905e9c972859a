"""Users' kernels as ops. `tests/extension/test_libraries.py` covers loading them."""

import threading

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tensorrt_lite._ir.graph import Symbol
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

RUNS = pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def both(name, kernel, **rest):
    return rt.define_op(name, cpu=kernel, gpu=kernel, **rest)


def cube_times(x, y, scale=1.0):
    return x * x * x * y * scale


RULES = {
    "vjp": {"vjp": lambda g, x, y, out, scale=1.0: (3 * g * out / x, g * x**3 * scale)},
    "jvp": {"jvp": lambda t, x, y, scale=1.0: (3 * t[0] * y + t[1] * x) * x * x * scale},
}
RULES["both"] = RULES["vjp"] | RULES["jvp"]


@pytest.mark.sampled(without={"sync"})
@pytest.mark.parametrize("rules", RULES)
def test_either_rule_gives_every_derivative(rules):
    op, x, y = both("cube_times", cube_times, **RULES[rules]), noise(2, 2), noise(2, 2, seed=1)
    rt.check_gradients(lambda x, y: op(x, y, scale=2), [x, y], order=2, modes=("reverse", "forward"), traced=True)
    assert_close(rt.vmap(op, (1, None))(x, y[0]), x.T**3 * y[0])
    assert_close(rt.jacobian(rt.function(op))(x[0], y[0]), np.diag(3 * x[0] ** 2 * y[0]))


def decimate(x, weights, step):
    return x[::step] * weights


def spread_out(g, weights, step, shape):
    result = np.zeros(shape, g.dtype)
    result[::step] = g * weights.conj()
    return result


@pytest.mark.parametrize("unit", [1, 1 + 0.5j], ids=["real", "complex"])
def test_an_adjoint_gives_every_derivative(unit):
    op = rt.define_op("decimate", decimate, like=lambda x, weights, step: (weights.shape, complex), adjoint=spread_out)
    weights = np.array([2, 1j, -1])
    rt.check_gradients(
        lambda x: op(x, weights, step=2) ** 2, [noise(5) * unit], order=2, modes=("reverse", "forward"), traced=True
    )
    with pytest.raises(errors.NoGradientError, match="input 1"):
        rt.grad(lambda w: op(noise(5), w, step=2).real.sum())(weights)


def test_several_outputs_and_integer_inputs():
    op = both(
        "scaled_and_signs",
        lambda x, n: (x * n, x > 0, x * x),
        like=lambda x, n: [x, (x.shape, bool), x],
        vjp=lambda g, x, n: (g[0] * n + 2 * g[2] * x, None),
    )
    scaled, signs, _ = op(np.float32([-1, 2]), 3)
    assert_equal(scaled, np.float32([-3, 6]))
    assert signs.tolist() == [False, True]
    rt.check_gradients(lambda x: op(x, 3)[0] + 1, [noise(3)], order=2, modes=("reverse", "forward"))


@RUNS
def test_an_op_with_no_derivative_fails_only_where_one_is_needed(run):
    op = run(both("bare", lambda x: x * 2))
    for derivative in (lambda f: rt.grad(f)(1.0), lambda f: rt.jvp(f, (1.0,), (1.0,))[1]):
        assert derivative(lambda x: x * rt.stop_gradient(op(x))) == 2
        with pytest.raises(errors.NoGradientError, match="bare has no derivative"):
            derivative(lambda x: op(x) + x)


def test_constants_that_are_equal_in_python_are_told_apart():
    op = rt.define_op("sign_of_constant", lambda x, k: x * np.copysign(1, k[0]) + isinstance(k[0], bool))
    results = rt.function(lambda x: [op(x, k=[k]) for k in (0.0, -0.0, 1, True)])(rt.ones(()))
    assert [y.item() for y in results] == [1, -1, 1, 2]
    assert [rt.function(lambda x, k: op(x, k=[k]))(rt.ones(()), k).item() for k in (1.0, -1.0)] == [1, -1]
    with pytest.raises(errors.ArgumentTypeError, match="by position"):
        op(1.0, k=np.ones(2))


def test_kernels_get_contiguous_arrays_and_cannot_spoil_a_tensor():
    workspace = np.zeros((3, 2))

    def into_workspace(x):
        assert x.flags.c_contiguous
        workspace[...] = x
        return workspace

    op, x = rt.define_op("into_workspace", into_workspace), rt.ones((2, 3))
    first, second = op(x.T), op(2 * x.T)
    assert (second.sum().item(), first.sum().item()) == (12, 6)
    with pytest.raises(errors.KernelError, match="read-only"):
        rt.define_op("in_place", lambda x: np.add(x, 1, out=x))(x).numpy()
    assert x.sum() == 6


@RUNS
@pytest.mark.parametrize(
    ("kernel", "text"),
    [
        (lambda x: x[:1], r"returned float64\[1\], but like.*float64\[2\]"),
        (lambda x: x * 1j, "returned complex128"),
        (lambda x: None, "got NoneType"),
        (lambda x: (x, x), "returned 2 arrays"),
        (lambda x: 1 / 0, r"(?s)ZeroDivisionError.*op\(x\) \+ 1"),
    ],
)
def test_a_faulty_kernel_is_named_with_the_line_that_called_it(run, kernel, text):
    op = rt.define_op("faulty", kernel)
    with pytest.raises(errors.KernelError, match=text):
        run(lambda x: op(x) + 1)(rt.ones(2)).numpy()


def test_it_is_placed_and_queued_like_any_op(mode):
    threads = []
    op = both("note_thread", lambda x: threads.append(threading.current_thread().name) or x + 1)
    assert str(op(rt.ones(2, device="cpu:1")).device) == "cpu:1"
    with mode.context(inline_below=0, rules=[{"device": "cpu:1", "op": "note_thread"}]):
        assert op(1.0) == 2
    assert threads[-1] == "executor cpu:1"


def test_an_op_runs_where_it_has_a_kernel(gpu):
    def on_the_gpu(x):
        assert gpu.cuda.get_current_stream().ptr == rt.current_context().device._backend.streams.compute.ptr
        return gpu.sin(x)

    x = rt.zeros(2)
    for_cpu, for_gpu = rt.define_op("for_cpu", np.cos, adjoint=np.sin), rt.define_op("for_gpu", gpu=on_the_gpu)
    assert [str(y.device) for y in (for_cpu(x), for_gpu(x.to_device("cpu")))] == ["cpu:0", "gpu:0"]
    assert rt.grad(lambda x: for_cpu(x).sum())(x).device is x.device
    with rt.Context("gpu:0", placement="explicit"), pytest.raises(errors.PlacementError, match="for_cpu runs on cpu:0"):
        for_cpu(x)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: rt.define_op("two words", np.sin), "identifier"),
        (lambda: rt.define_op("nothing"), "expected a kernel"),
        (lambda: rt.define_op("number", 3), "must be a function"),
        (lambda: rt.define_op("twofold", np.sin, vjp=np.sin, adjoint=np.sin), "Leave out"),
        (lambda: rt.define_op("vague", np.sin, like=lambda x: x.shape)(np.ones(2)), "like must return"),
        (lambda: rt.grad(rt.define_op("short", np.add, vjp=lambda g, x, y: g))(1.0, 2.0), "2 gradients"),
        (lambda: rt.grad(rt.define_op("wide", np.sin, vjp=lambda g, x: g[None]))(1.0), r"vjp of wide.*shape \(\)"),
    ],
)
def test_a_wrong_definition_is_explained(call, text):
    with pytest.raises(errors.Error, match=text):
        call()


def test_defining_a_name_again_leaves_the_old_op_working_and_retraces():
    ops = {"f": both("again", lambda x: x + 1)}
    old, traced = ops["f"], rt.function(lambda x: ops["f"](x))
    assert traced(rt.ones(())) == 2
    ops["f"] = both("again", lambda x: x + 2)
    assert (traced(rt.ones(())).item(), old(1.0).item()) == (3, 2)


@pytest.mark.parametrize("wrong", ["vjp", "jvp"])
def test_check_gradients_names_the_mode_and_the_worst_element(wrong):
    rules = {name: lambda g, x: 2 * g * x for name in ("vjp", "jvp")}
    rules[wrong] = lambda g, x: 2 * g * x * np.array([1.001, 1, 1.5])
    claim = "the gradient is" if wrong == "vjp" else "forward mode gives"
    with pytest.raises(errors.GradientCheckError, match=rf"args\[0\]\[2\]: {claim}"):
        rt.check_gradients(both("wrong_square", lambda x: x * x, **rules), [np.ones(3)])


def test_check_gradients_finds_a_fault_of_the_traced_form():
    def f(x):
        return x * (np.array([1, 2]) if isinstance(x._value.data, Symbol) else 1)

    rt.check_gradients(f, [np.ones(2)], traced=False)
    with pytest.raises(errors.GradientCheckError, match=r"traced derivative.*\[1\]: the \w+ is .* eager code gives"):
        rt.check_gradients(f, [np.ones(2)])
    rt.check_gradients(lambda x: x[x > 0], [np.ones(2)])
    with pytest.raises(errors.TracingError):
        rt.check_gradients(lambda x: x[x > 0], [np.ones(2)], traced=True)


def test_a_rule_reads_what_it_closes_over_afresh_in_traced_code():
    two, x = rt.asarray(2.0), rt.asarray(1.0)
    double = both("doubled", lambda x: x * 2, vjp=lambda g, x: g * two)
    looped = rt.function(lambda x: rt.scan(lambda c, _: (double(c), None), x, length=3)[0])
    assert rt.grad(rt.function(double))(x) == 2
    assert rt.grad(looped)(x) == rt.jvp(looped, (x,), (x,))[1] == 8
    slopes = [rt.grad(rt.function(double)), rt.function(rt.grad(double))]
    assert [slope(x) for slope in slopes] == [2, 2]
    two += 1
    assert [slope(x) for slope in (*slopes, rt.grad(looped))] == [3, 3, 27]
    two = rt.Variable(4.0)
    assert [slope(x) for slope in slopes] == [4, 4]
    with pytest.raises(errors.TracingError, match="as an input"):
        rt.grad(looped)(x)


def test_a_kernel_cannot_return_integers_that_would_wrap_around():
    with pytest.raises(errors.KernelError, match="int64"):
        both("widened", lambda x: x.astype(np.int64) * 100)(np.int8([3])).numpy()
