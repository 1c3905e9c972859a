"""An error shows the user's frames and names the user's line."""

import inspect
import pickle
import traceback
import types

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.numpy as rnp
from tensorrt_lite._base.callsite import PACKAGE_FOLDER

pytestmark = pytest.mark.usefixtures("mode")


def mismatch(x):
    return x + rt.ones(5)


def own_fault(x):
    raise KeyError("mine") from ValueError("its cause")


CALLS = [
    mismatch,
    lambda x: x[7],
    lambda x: x.reshape(7),
    lambda x: x.mT,
    lambda x: float(x),
    lambda x: rt.sum(x, axis=3),
    lambda x: rt.sum(x, nonsense=3),
    lambda x: rt.einsum("ij", x),
    lambda x: rt.linalg.inv(rt.zeros((2, 2))),
    lambda x: rt.fft.fft(x, axis=3),
    lambda x: rt.special.softmax(x, axis=3),
    lambda x: rt.nn.softmax(x, axis=3),
    lambda x: rt.random.default_rng(0).normal(size=-1),
    lambda x: rt.optim.SGD([x], 0.1),
    lambda x: rnp.add(x, [1, 2, 3]),
    lambda x: rnp.linalg.norm(x, axis=3),
    lambda x: np.add(x, [1, 2, 3]),
    lambda x: np.dot(x, [1, 2, 3]),
    lambda x: rt.Variable(x).assign([1, 2, 3]),
    lambda x: rt.GradientTape().gradient(x, x),
    lambda x: rt.Context(placement="nonsense"),
    lambda x: x[np.array([7])].numpy(),
    *[lambda x, f=f: f(mismatch)(x) for f in (rt.grad, rt.jacobian, rt.function, rt.recompute_grad)],
    lambda x: rt.vmap(mismatch)(x[None]),
    lambda x: rt.function(lambda x: rt.scan(lambda s, _: (own_fault(s), None), x, length=2))(x),
]


def frames_of(call):
    with pytest.raises(Exception) as caught:
        call(rt.ones(2))
    return caught.value, traceback.extract_tb(caught.value.__traceback__)


@pytest.mark.parametrize("number", range(len(CALLS)))
def test_no_frame_is_ours(number, monkeypatch):
    _, frames = frames_of(CALLS[number])
    assert len(frames) >= 2 and not any(frame.filename.startswith(PACKAGE_FOLDER) for frame in frames)
    monkeypatch.setenv("TENSORRT_LITE_FULL_TRACEBACK", "1")
    assert any(frame.filename.startswith(PACKAGE_FOLDER) for frame in frames_of(CALLS[number])[1])


@pytest.mark.parametrize("transform", [rt.grad, rt.function, lambda f: rt.function(rt.grad(rt.function(f)))])
def test_the_users_frames_and_causes_stay(transform):
    error, frames = frames_of(lambda x: transform(own_fault)(x))
    assert [frame.name for frame in frames] == ["frames_of", "<lambda>", "own_fault"]
    assert (error.args, str(error.__cause__)) == (("mine",), "its cause")
    error, _ = frames_of(lambda x: transform(mismatch)(x))
    assert str(error).count("return x + rt.ones(5)") == 1
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize("run", [lambda f: f, rt.function], ids=["eager", "traced"])
def test_a_fault_of_a_gradient_rule_names_the_forward_line(run):
    op = rt.define_op("with_a_bad_rule", np.sin, vjp=lambda g, x: [g, g])

    def f(x):
        return op(x).sum()

    error, _ = frames_of(lambda x: run(rt.grad(f))(x))
    assert "return op(x).sum()" in "".join(traceback.format_exception_only(error))


def functions_in(module):
    members = [getattr(module, name) for name in module.__all__]
    for member in members:
        if isinstance(member, types.ModuleType) and member.__name__.startswith("tensorrt_lite"):
            yield from functions_in(member)
    yield from (
        f for f in members if isinstance(f, types.FunctionType) and f.__code__.co_filename.startswith(PACKAGE_FOLDER)
    )


@pytest.mark.cpu_only
def test_every_public_function_is_an_entry_point_and_pickles():
    functions = [*functions_in(rt), *functions_in(rnp)]
    assert [f for f in functions if not getattr(f, "_trims", False)] == []
    assert [pickle.loads(pickle.dumps(f)) for f in functions] == functions


@pytest.mark.cpu_only
def test_every_public_method_that_takes_arguments_is_an_entry_point():
    modules = rt, rt.nn, rt.optim, rt.random, rnp.random
    members = [getattr(module, name) for module in modules for name in module.__all__]
    bases = {base for kind in members if isinstance(kind, type) for base in kind.__mro__}
    methods = {
        f"{base.__name__}.{name}": f
        for base in bases
        for name, f in vars(base).items()
        if inspect.isfunction(f) and f.__code__.co_filename.startswith(PACKAGE_FOLDER)
        if not name.startswith("_") or name in ("__init__", "__call__", "__getitem__", "__setitem__", "__iadd__")
    }
    bare = {name for name, f in methods.items() if not getattr(f, "_trims", False) and f.__code__.co_argcount > 1}
    # These two are for users to write.
    assert len(methods) > 100 and bare == {"CustomDevice.copy_in", "CustomDevice.copy_out"}
