"""Tensors in NumPy's own functions and beside its arrays, as text, and in pickles."""

import copy
import operator
import pickle

import numpy as np
import pytest
import scipy.special

import tensorrt_lite as rt
import tensorrt_lite.numpy as tnp
from tensorrt_lite.errors import GradientCutError, PlacementWarning, UnsupportedError
from tests.support import ROOT, assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

OPERATORS = [
    getattr(operator, name)
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "eq", "ne", "ge", "gt"]
]
OPERATORS += [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]
NUMBERS = np.array([[1.0, 2.0], [3.0, 5.0]])


@pytest.mark.parametrize("other", [np.array([2, 3]), np.array(2), np.int8(2), np.True_], ids=repr)
def test_numpys_arrays_and_scalars_go_on_either_side(other):
    array = np.array([[1, 2], [3, 4]], np.int16)
    for function in OPERATORS:
        assert_close(function(rt.asarray(array), other), function(array, other))
        assert_close(function(other, rt.asarray(array)), function(other, array))
    assert_equal(rt.stack(divmod(other, rt.asarray(array))), np.stack(divmod(other, array)))
    assert_equal(array @ rt.asarray(array), array @ array)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sum(np.sin(x) * np.float64(2)),
        lambda x: np.linalg.solve(x, NUMBERS),
        lambda x: np.linalg.norm(NUMBERS @ x),
        lambda x: np.fft.fftshift(np.fft.fft2(x)),
        lambda x: np.concatenate([NUMBERS, x]),
        scipy.special.erf,
        scipy.special.digamma,
        lambda x: scipy.special.xlogy(NUMBERS, x),
    ],
)
def test_numpys_and_scipys_functions_stay_on_the_device_and_the_tape(function):
    x = rt.asarray(NUMBERS)
    assert function(x).device is x.device
    assert_close(function(x), function(NUMBERS), floor=1)
    assert_close(function(rt.Variable(x)), function(NUMBERS), floor=1)
    rt.check_gradients(function, [x], modes=["reverse"], traced=False)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (np.roots, "numpy.roots"),
        (np.frexp, "frexp"),
        (np.emath.sqrt, "sqrt"),
        (scipy.special.airy, "airy"),
        (lambda x: np.sin.at(x, 0), "sin.at"),
        (lambda x: scipy.special.xlogy.reduce(x), "xlogy.reduce"),
        (lambda x: scipy.special.erf(x, where=True), "where"),
    ],
)
def test_what_is_not_supported_is_named(call, name):
    with pytest.raises(UnsupportedError, match=name):
        call(rt.ones(2))


def test_another_librarys_array_gets_its_turn():
    class Other:
        def __array_ufunc__(self, *args, **kwargs):
            return "ufunc"

        def __array_function__(self, *args):
            return "function"

    assert (np.add(rt.ones(2), Other()), np.concatenate([rt.ones(2), Other()])) == ("ufunc", "function")


WRITES = [
    operator.iadd,
    lambda array, x: np.multiply(x, 2, out=array, where=NUMBERS > 2),
    lambda array, x: np.cumsum(x, 0, out=array),
    lambda array, x: np.add.at(array, [0, 0], x),
    lambda array, x: scipy.special.erf(x, out=array),
    np.copyto,
]


@pytest.mark.parametrize("write", WRITES)
def test_a_numpy_array_is_written_to_unless_that_cuts_a_gradient(write):
    array, expected = np.ones((2, 2), np.float32), np.ones((2, 2), np.float32)
    result = write(array, rt.asarray(NUMBERS))
    assert result is (array if write(expected, NUMBERS) is expected else None)
    np.testing.assert_array_equal(array, expected)
    with pytest.raises(GradientCutError, match="NumPy array"):
        rt.grad(lambda x: (write(array, x), x.sum())[1])(rt.asarray(NUMBERS))
    np.testing.assert_array_equal(array, expected)
    traced = rt.function(lambda x: (write(made := np.ones((2, 2), np.float32), x), made)[1])
    np.testing.assert_allclose(traced(rt.asarray(NUMBERS)), expected, rtol=1e-6)


def test_methods_that_write_reach_a_variable():
    v = rt.Variable([3 + 1j, 1, 2])
    v.sort()
    v.imag = [7, 8, 9]
    v.real += 1
    v.flat[0] = 5
    np.multiply(v, 2, out=v)
    np.add.at(v, [1, 1], 1)
    assert v.tolist() == [10, 8 + 16j, 8 + 18j]
    v.fill(1)
    assert v.tolist() == [1, 1, 1]


def test_a_float_argument_of_a_traced_function_stays_variable_and_weak():
    def scaled(x, rate):
        return np.where(x > 0, np.multiply(x, rate), rate) + tnp.fmax(rate, x) + np.clip(x, rate, 9)

    traced, array = rt.function(scaled), np.array([-1, 2], np.float32)
    for rate in (0.5, 1.5):
        assert_close(traced(rt.asarray(array), rate), scaled(rt.asarray(array), rate))
        assert traced(rt.asarray(array), rate).dtype == rt.float32
    assert traced.trace_count == 1


@pytest.mark.parametrize("shape", [(), (3,), (0,), (2, 0), (1001,), (2, 7, 90), (40, 40)])
@pytest.mark.parametrize("options", [{}, {"precision": 2, "threshold": 2, "edgeitems": 1}, {"edgeitems": 8}])
def test_text_is_numpys(shape, options):
    array = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    x = rt.asarray(array)
    with np.printoptions(**options):
        assert str(x) == f"{x}" == str(array)
        numbers = np.array2string(array, separator=", ", prefix="Tensor(")
        shown = (
            f"shape={shape}, "
            if "..." in numbers or shape == (2, 0) or array.size > options.get("threshold", 1000)
            else ""
        )
        assert repr(x) == f"Tensor({numbers}, {shown}dtype=float32, device='{x.device}')"


def test_formats_are_those_of_numbers():
    assert (
        f"{rt.asarray(2 / 3):8.3f}|{rt.asarray(7):03d}|{rt.asarray(0.5, dtype='bfloat16'):.1e}"
        == "   0.667|007|5.0e-01"
    )
    assert (round(rt.asarray(2.5)), round(rt.asarray(0.126), 2).item()) == (2, 0.13)
    with pytest.raises(TypeError, match="printoptions"):
        format(rt.ones(2), ".2f")


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "float64", "complex64"])
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_and_pickles_are_equal_and_apart(dtype, clone):
    for x in (rt.asarray(NUMBERS, dtype=dtype, device="cpu:1").T, rt.Variable(NUMBERS, False, dtype=dtype)):
        other = clone(x)
        assert (type(other), other.device) == (type(x), x.device)
        assert getattr(other, "trainable", False) is False
        assert_equal(other, x)
        other[0] = 0
        assert x.all()
    assert clone(rt.zeros((0, 2), dtype=dtype)).shape == (0, 2)


def test_pickling_is_no_way_round_the_tape():
    with pytest.raises(GradientCutError, match="Pickling"):
        rt.grad(lambda x: pickle.loads(pickle.dumps(x)))(1.0)
    assert rt.grad(lambda x: copy.deepcopy(x) * 2)(1.0) == 2


def test_the_first_pickled_form_still_opens():
    with pytest.warns(PlacementWarning, match="pickled on gpu:7"):
        found = pickle.loads((ROOT / "tests/fixtures/tensors-v1.pickle").read_bytes())
    assert_equal(found["matrix"], NUMBERS.astype(np.float32))
    assert_equal(found["bfloat16"], np.array([1.5, -2], rt.bfloat16))
    assert_equal(found["elsewhere"], np.array([1 + 2j]))
    assert (str(found["matrix"].device), found["elsewhere"].device) == ("cpu:0", rt.current_context().device)
    assert (tnp.isscalar(found["scalar"]), found["scalar"].item()) == (True, 3)
    assert (type(found["variable"]), found["variable"].trainable, found["variable"].tolist()) == (
        rt.Variable,
        True,
        [7],
    )
    rebuild, (version, fields) = rt.ones(1).__reduce__()
    with pytest.raises(ValueError, match="Upgrade"):
        rebuild(version + 1, fields)
