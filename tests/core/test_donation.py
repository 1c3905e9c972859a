"""A queued ufunc reuses the buffer of an operand that nothing else holds, and no other."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._core import donation
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._ops.families import Elementwise
from tests.support.gates import Gate

SHAPE = (5, 67)
UFUNCS = [
    op
    for op in REGISTRY.values()
    if isinstance(op, Elementwise) and isinstance(op.on_numpy, np.ufunc) and op.refuses is None
]


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(donation, "MIN_DONATED_SIZE", 0)
    with rt.Context("cpu", inline_below=0):
        yield


def drawn(seed=0, dtype=np.float64):
    parts = np.random.default_rng(seed).normal(size=(2, *SHAPE)) * 3
    parts[0, 0, :5] = 0.0, -0.0, np.inf, -np.inf, np.nan
    with np.errstate(all="ignore"):
        return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def queued(compute, *arrays):
    """The result of ops that start only once they have all been called, and whether it lies where an input lay."""
    tensors = [rt.asarray(array) for array in arrays]
    places = [tensor.numpy(copy=False).ctypes.data for tensor in tensors]
    with Gate() as gate:
        gate.hold(rt.ones(1))
        results = compute(*tensors)
        del tensors
    result = (results[0] if isinstance(results, tuple) else results).numpy(copy=False)
    return results, result.ctypes.data in places


def test_a_chain_of_ufuncs_works_in_one_buffer():
    result, is_reused = queued(lambda x: rt.exp(x * x + 1) / 2, drawn())
    assert is_reused
    np.testing.assert_array_equal(result, np.exp(drawn() * drawn() + 1) / 2)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "complex128", "int32"])
def test_every_ufunc_gives_the_bits_of_a_plain_call(dtype):
    reused = 0
    for op in UFUNCS:
        arrays = [drawn(seed, dtype) for seed in range(op.ufunc.nin)]
        try:
            with np.errstate(all="ignore"):
                expected = op.ufunc(*arrays)
        except TypeError:
            continue
        result, is_reused = queued(op, *arrays)
        reused += is_reused
        assert result.numpy().tobytes() == expected.tobytes(), op
    assert reused > 10


HOLDERS = {
    "the tensor": lambda x: x,
    "a view": lambda x: x[1:],
    "a later op": lambda x: x - 1,
    "a variable": rt.Variable,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("make", [lambda x: x, lambda x: x * 2], ids=["finished", "queued"])
def test_an_operand_that_is_still_needed_is_left_alone(hold, make):
    def compute(x):
        x = make(x)
        return x + 5, hold(x)

    (result, held), _ = queued(compute, drawn())
    np.testing.assert_array_equal(result, make(drawn()) + 5)
    np.testing.assert_array_equal(held, hold(make(drawn())))


def test_an_array_that_was_handed_out_is_left_alone():
    x = rt.asarray(drawn())
    shared = x.numpy(copy=False)
    with Gate() as gate:
        gate.hold(rt.ones(1))
        x = x + 1
    rt.synchronize()
    np.testing.assert_array_equal(shared, drawn())


def test_a_tape_keeps_its_residuals():
    x = np.linspace(0, 1, 300)
    slope, _ = queued(rt.grad(lambda x: rt.sum(rt.sin(rt.exp(x * 2)) * 3)), x)
    np.testing.assert_allclose(slope, 6 * np.exp(2 * x) * np.cos(np.exp(2 * x)), rtol=1e-14)


@pytest.mark.parametrize("other", [lambda y: y.T, lambda y: y[::-1], lambda y: y[0], lambda y: y])
def test_the_layout_is_that_of_a_plain_call(other):
    x, y = drawn()[:, 5:10].copy(), drawn(1)[:, 5:10].copy()
    result, _ = queued(lambda x, y: x.T + other(y), x, y)
    expected = x.T + other(y)
    assert result.numpy(copy=False).strides == expected.strides and (result.numpy() == expected).all()
