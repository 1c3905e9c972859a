"""The drop-in on arrays that NumPy leaves to their own methods."""

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.numpy as tnp
from tests.support import assert_equal

NUMBERS = np.array([[4.0, np.nan], [1, 7], [np.nan, 2]])
NAMES = ["sum", "prod", "mean", "std", "var", "min", "amax", "argmax", "cumsum", "around", "sqrt", "median", "ravel"]


def assert_same(actual, expected):
    if type(expected) is np.ndarray or isinstance(expected, np.generic):
        assert_equal(actual, expected)
    else:
        assert repr(actual) == repr(expected)


@pytest.mark.parametrize("name", NAMES)
def test_pandas_skips_its_gaps(name):
    frame = pytest.importorskip("pandas").DataFrame(NUMBERS)
    for given in (frame[0], frame):
        assert_same(getattr(tnp, name)(given), getattr(np, name)(given))


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("name", NAMES)
def test_a_masked_array_keeps_its_mask(name):
    given = np.ma.masked_invalid(NUMBERS)
    assert_same(getattr(tnp, name)(given), getattr(np, name)(given))
    with pytest.raises(rt.errors.DTypeError, match="mask"):
        tnp.add(given, rt.ones(2))


def test_labels_align_and_a_tensor_keeps_its_gradient():
    series = pytest.importorskip("pandas").Series([1.0, 4], index=["a", "b"])
    assert tnp.add(series, series[::-1]).tolist() == [2, 8]
    assert_equal(tnp.asarray(series), [1.0, 4])
    assert_equal(rt.grad(lambda w: tnp.sum(tnp.sqrt(series) * w) + tnp.dot(series, w))(rt.ones(2)), [2.0, 6])


def test_any_object_with_the_method_is_asked():
    class Reading:
        def mean(self, **_):
            return "asked"

    assert tnp.mean(Reading()) == np.mean(Reading()) == "asked"
