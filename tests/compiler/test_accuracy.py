"""The promises of docs/accuracy.md."""

import re

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.compiler import accuracy
from tests.support import ROOT, assert_equal


def stated_bounds(dtype):
    rows = re.findall(r"^\| (`.*`) \| ([\d.]+) \| ([\d.]+) \|", (ROOT / "docs/accuracy.md").read_text(), re.MULTILINE)
    return {name: float(row[1 + (dtype == "float64")]) for row in rows for name in re.findall(r"\w+", row[0])}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math_functions_keep_their_stated_bounds_over_the_whole_range(dtype):
    if dtype == "float64" and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("needs a float that is wider than float64")
    bounds, errors = stated_bounds(dtype), accuracy.sampled_errors(accuracy.NAMES, dtype, 100_000)
    assert bounds.keys() == errors.keys()
    assert {name: found for name, found in errors.items() if not 0.4 < found[0] <= bounds[name]} == {}


@pytest.mark.parametrize(
    ("x", "result", "error"),
    [(4, 2 + 2**-21, 2), (4, 2 - 2**-23, 0.5), (-0.0, 0, np.inf), (-1, 0, np.inf), (4, np.nan, np.inf)],
)
def test_the_measure_of_errors(x, result, error):
    compare = accuracy.comparers(accuracy.NAMES, "float32")[accuracy.NAMES.index("sqrt")]
    assert compare([np.float32([x])], np.float32([result]))[0] == error


def totals(x):
    return {
        "full": x.sum(),
        "mean": x.mean(),
        "rows": x.reshape(4, -1).sum(1),
        "columns": x.reshape(-1, 4).sum(0),
        "mean of columns": x.reshape(-1, 256).mean(0),
        "strided": x[::3].sum(),
        "columns of a transpose": x.reshape(4, -1).T.sum(0),
        "middle axis": x.reshape(2, -1, 4).sum(1),
    }


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_long_float32_sums_are_as_accurate_as_numpys_and_repeat(device, request):
    if device == "gpu":
        request.getfixturevalue("gpu")
    length, fused = 1 << (23 if device == "cpu" else 19), rt.function(totals)
    # Equal terms are the worst case, since their rounding errors do not cancel.
    for x in np.random.default_rng(0).random(length, np.float32), np.full(length, 0.1, np.float32):
        exact, numpys = totals(x.astype(np.float64)), totals(x)
        for run in (totals, fused):
            results, again = run(rt.asarray(x)), run(rt.asarray(x))
            for name, result in results.items():
                ours, theirs = (np.abs(y / exact[name] - 1).max() * 2**23 for y in (result.numpy(), numpys[name]))
                assert ours <= max(theirs, 4), name
                assert_equal(result, again[name])
