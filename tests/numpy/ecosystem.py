"""Tensors in libraries that follow the array API standard. `test_ecosystem.py` runs this with SCIPY_ARRAY_API=1."""

import numpy as np
import pytest
import sklearn
from scipy import fft, special, stats
from sklearn import decomposition, discriminant_analysis, linear_model, metrics, model_selection, preprocessing

import tensorrt_lite as rt

NUMBERS = np.random.default_rng(0).uniform(0.1, 0.9, (3, 4))
IN_THE_NAMESPACE = {
    **{f.__name__: f for f in (fft.fft, fft.rfft2, fft.irfft, fft.ifftn, fft.fftshift)},
    **{f.__name__: f for f in (special.erf, special.gammaln, special.expit, special.logsumexp, special.softmax)},
    **{f.__name__: f for f in (stats.zscore, stats.skew, stats.gmean, stats.entropy, stats.iqr)},
    "betainc": lambda x: special.betainc(2.0, 3.0, x),
    "pearsonr": lambda x: stats.pearsonr(x[0], x[1]).statistic,
    "ttest": lambda x: stats.ttest_ind(x[0], x[1]).pvalue,
}


def assert_same(tensor, array):
    assert tensor.device is rt.current_context().device
    np.testing.assert_allclose(tensor.numpy(), array, rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize("name", IN_THE_NAMESPACE)
def test_scipy_stays_on_the_tape(name):
    function = IN_THE_NAMESPACE[name]
    assert_same(function(rt.asarray(NUMBERS)), function(NUMBERS))
    rt.check_gradients(function, [NUMBERS], modes=("reverse", "forward"), traced=False)


@pytest.mark.parametrize("name", IN_THE_NAMESPACE)
def test_scipy_stays_on_the_gpu(name, gpu):
    assert_same(IN_THE_NAMESPACE[name](rt.asarray(NUMBERS)), IN_THE_NAMESPACE[name](NUMBERS))


@pytest.mark.parametrize("function", [fft.dct, special.k0, stats.norm.pdf])
def test_scipys_compiled_code_gives_values_but_may_not_cut_a_gradient(function):
    np.testing.assert_array_equal(np.asarray(function(rt.asarray(NUMBERS))), function(NUMBERS))
    with pytest.raises(rt.errors.GradientCutError):
        rt.grad(lambda x: function(x).sum())(NUMBERS)


@pytest.mark.parametrize(
    "fit",
    [
        lambda x, y: decomposition.PCA(2, svd_solver="full").fit_transform(x),
        lambda x, y: preprocessing.StandardScaler().fit_transform(x),
        lambda x, y: linear_model.Ridge(solver="svd").fit(x, x[:, 0]).predict(x),
        lambda x, y: discriminant_analysis.LinearDiscriminantAnalysis().fit(x, y).predict_proba(x),
        lambda x, y: metrics.pairwise.rbf_kernel(x),
        lambda x, y: model_selection.train_test_split(x, y, random_state=0)[2],
    ],
)
def test_scikit_learn_computes_with_tensors(fit):
    points = np.random.default_rng(0).standard_normal((30, 4))
    labels = (points[:, 0] + points[::-1, 1] > 0).astype(int)
    expected = fit(points, labels)
    with sklearn.config_context(array_api_dispatch=True):
        assert_same(fit(rt.asarray(points), rt.asarray(labels)), expected)
