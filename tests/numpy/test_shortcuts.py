"""A drop-in function's shortcut cannot be told from its general path."""

import itertools

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.numpy as tnp
from tensorrt_lite._core import dispatch
from tensorrt_lite._numpy.shortcuts import SHORTCUTS
from tensorrt_lite._ops.handles.views import acts_as_scalar, root_of
from tests.core.test_memory_order import axes_in_memory
from tests.core.test_shortcuts import by_dispatch
from tests.numpy.calls import parse

FOLDS = "sum prod max min all any argmax argmin mean var std"
OPTIONS = "(x)", "(x, 0)", "(x, axis=-1, keepdims=True)", "(x, (0, -1))", "(x, 1.0)", "(x * 0 - 0.0)"
CALLS = parse(";".join(map("".join, itertools.product(FOLDS.split(), OPTIONS))))
CALLS += parse("""
concatenate([x, x]); concatenate((x, x > 0), axis=-1); concatenate([x, x], None); hstack([x, x]); hstack([x], 0)
stack([x, x], 1); stack([x]); vstack((x, x * 0.5)); clip(x, 0, 1); clip(x, -0.5, -0.0); x.clip(2, 1e300); copy(x)
x.copy(); cumsum(x); x.cumsum(-1); diff(x); diff(x, axis=0); dot(x, x.T); dot(x, 2); dot(2.5, x); x.T.dot(x)
empty(x.shape, x.dtype); empty_like(x); ones(x.shape, dtype=x.dtype); ones_like(x, int); zeros(x.size); zeros(-1)
zeros(2, str); zeros(2, ">f4"); zeros_like(x); flip(x); flip(x, 0); outer(x, x[..., None][:2]); outer(x, 2**70)
repeat(x, 2); x.repeat(3, -1); repeat(x, -1); roll(x, 5); roll(x, -1, 0); roll(x, 0.5); roll(x, 1, (0, -1))
swapaxes(x, 0, -1); transpose(x); x.transpose(1, 0); transpose(x, (2, 0, 1)); tril(x); triu(x, 1); triu(x, 0.5)
where(x > 0, x, 0); where(x, 300, x); where(x > 0, 1e300, x); where(x > 0, 1, 2.5); where(True, x, -1); where(x)
arange(x.size); arange(9, 2, -3); arange(1, 5, 0); arange(); array([x, x]); array([x.sum(), 1]); array((x.sum(), 0.5))
array([]); array([2**64]); array([True, 1j]); cross(x.ravel()[:3], x.T.ravel()[-3:] * 0.3); trace(x); linalg.norm(x)
linalg.norm(x, axis=0); linalg.norm(x, axis=(0, 1, 2)); ravel(x); reshape(x, -1); x.reshape(1, -1); x.reshape(-2)
x.reshape(x.shape[::-1]); x.reshape(-1, 3); reshape(x, (-1, 1), "F"); x.reshape(()); x.reshape(1.0, -1)
""")
PARTS = ["x", "x.T", "x[1]", "x[0].T", "x[:, ::-2, 1]", "x[1, :, 2]", "x[:1, :, 1:2]", "x[0, 0, 0]", "x[0, :0]"]
DTYPES = ["float64", "float32", "float16", "complex128", "int8", "uint64", "bool"]


def numbers_of(dtype):
    numbers = np.random.default_rng(0).normal(size=(2, 11, 9)) * 3
    numbers = numbers * (1 + 0.7j) if dtype == "complex128" else abs(numbers) if dtype == "uint64" else numbers
    return numbers.astype(dtype)


def outcome(call, numbers, part):
    whole = rt.asarray(numbers)
    try:
        made = call.run(tnp, {"x": eval(part, {"x": whole})})
        result = made[0] if isinstance(made, tuple) else made
        # NaNs differ in their signs, which `repr` leaves out.
        facts = result.dtype, result.shape, repr(result.tolist()), acts_as_scalar(result)
        return *facts, result.size and (axes_in_memory(result), root_of(result) is whole)
    except (rt.errors.Error, TypeError) as error:
        return type(error), str(error)


@pytest.mark.parametrize("name", sorted(SHORTCUTS))
def test_a_shortcut_gives_what_the_general_path_does(name):
    calls = [call for call in CALLS if call.name.partition("(")[0].rpartition(".")[2] == name]
    assert calls
    for call, (part, dtype) in itertools.product(calls, itertools.product(PARTS, DTYPES)):
        given = numbers_of(dtype)
        with by_dispatch():
            expected = outcome(call, given, part)
        assert outcome(call, given, part) == expected, (call.name, part, dtype)


def test_a_shortcut_runs_no_op(monkeypatch):
    x = rt.asarray(np.arange(6.0).reshape(2, 3))
    monkeypatch.setattr(dispatch, "current_scope", None)
    assert tnp.hstack([tnp.flip(x, 0).mean(0), tnp.zeros(1), x.sum(1)]).tolist() == [1.5, 2.5, 3.5, 0, 3, 12]
