"""Tensors in other libraries."""

import einops
import einops.array_api
import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import tensorrt_lite as rt
from tests.support import assert_close, assert_equal, run_python

NUMBERS = np.random.default_rng(0).uniform(0.1, 0.9, (4, 6))


def test_scipy_and_scikit_learn():
    # SciPy reads the variable when it is imported.
    code = "import pytest; raise SystemExit(pytest.main(['-q', '-p', 'no:cacheprovider', 'tests/numpy/ecosystem.py']))"
    result = run_python(code, env={"SCIPY_ARRAY_API": "1"}, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "call",
    [
        lambda library, x: library.rearrange(x, "a (b c) -> c (a b)", b=2),
        lambda library, x: library.reduce(x, "a (b c) -> b a", "max", b=2),
        lambda library, x: library.repeat(x, "a b -> (k a) b", k=2),
        lambda library, x: library.pack([x, x[:, 0]], "a *")[0],
    ],
)
def test_einops(call):
    assert_close(call(einops.array_api, rt.asarray(NUMBERS)), call(einops, NUMBERS))
    rt.check_gradients(lambda x: call(einops.array_api, x), [NUMBERS], modes=["reverse"], traced=False)


def pixels(x):
    figure = Figure((6, 3), dpi=40)
    panels = iter(figure.subplots(2, 4).flat)
    next(panels).plot(x[0], x.T, "o-")
    next(panels).imshow(x, vmin=x.min(), vmax=x.max() / 2)
    next(panels).hist(x.ravel(), 5, weights=x.ravel())
    next(panels).scatter(x[0], x[1], c=x[2], s=x[3] * 50)
    next(panels).bar(x[0] * 9, x[1])
    next(panels).contourf(x)
    next(panels).errorbar(x[0], x[1], yerr=x[2])
    next(panels).fill_between(x[0], x[1], x[2])
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())


def test_matplotlib_draws_tensors_as_it_draws_arrays(gpu):
    expected = pixels(NUMBERS)
    for device in ("cpu", "gpu"):
        np.testing.assert_array_equal(pixels(rt.asarray(NUMBERS, device=device)), expected)


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "complex128"])
def test_dlpack_goes_both_ways(library, dtype):
    array = (NUMBERS * 3).astype(dtype)
    for part in (np.s_[...], np.s_[::2, 1:], np.s_[1, 2, ...], np.s_[:0]):
        theirs = library.from_dlpack(rt.asarray(array)[part])
        np.testing.assert_array_equal(np.asarray(theirs), array[part], strict=True)
        assert_equal(rt.from_dlpack(theirs), array[part])
    with pytest.raises(rt.errors.GradientCutError, match="DLPack"):
        rt.grad(lambda x: library.from_dlpack(x).sum())(NUMBERS)
