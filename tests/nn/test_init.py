"""Initialisers, against PyTorch's and SciPy's distributions."""

import numpy as np
import pytest
import torch
from scipy import stats

import tensorrt_lite as rt
from tensorrt_lite import nn
from tests.support import assert_close, assert_equal


def assert_alike(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, np.float32)
    assert stats.ks_2samp(ours.numpy().ravel(), theirs.detach().numpy().ravel()).pvalue > 1e-3


@pytest.fixture(autouse=True)
def seeded():
    rt.random.seed(0)
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("uniform", (-1, 3), {}),
        ("normal", (1, 3), {}),
        ("trunc_normal", (1, 2, -1, 2), {}),
        ("xavier_uniform", (), {"gain": 2}),
        ("xavier_normal", (), {}),
        ("kaiming_uniform", (), {"a": 2}),
        ("kaiming_normal", (), {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal", (), {"gain": 2}),
    ],
)
def test_distributions(name, args, options):
    shape, draw = (40, 90, 3, 2), getattr(nn.init, name)
    assert_alike(
        draw(shape, *args, **options), getattr(torch.nn.init, f"{name}_")(torch.empty(shape), *args, **options)
    )
    first, again = (draw((3, 2), *args, rng=rt.random.default_rng(1), dtype="float16") for _ in range(2))
    assert first.dtype == np.float16
    assert_equal(first, again)


@pytest.mark.parametrize(
    ("name", "args"), [("Linear", (30, 900)), ("Embedding", (90, 90)), ("MultiheadAttention", (90, 2))]
)
def test_layers_start_as_pytorchs_do(name, args):
    theirs = getattr(torch.nn, name)(*args).state_dict()
    for key, ours in getattr(nn, name)(*args).state_dict().items():
        assert_alike(ours, theirs[key])


def test_a_large_draw_is_made_of_independent_blocks():
    block = nn.init._BLOCK
    x = nn.init.normal((2, block + 3), 1, 2, rng=rt.random.default_rng(0))
    assert_alike(x, torch.randn(x.shape) * 2 + 1)
    assert abs(np.corrcoef(x.numpy().ravel()[: 2 * block].reshape(2, block))[0, 1]) < 0.01
    assert_equal(x, nn.init.normal(x.shape, 1, 2, rng=rt.random.default_rng(0)))
    assert (nn.init.normal(block) != nn.init.normal(block)).mean() > 0.99


@pytest.mark.parametrize(("a", "b"), [(9, 10), (-np.inf, -9), (0, np.inf)])
def test_truncation_in_a_tail(a, b):
    x = nn.init.trunc_normal(5000, a=a, b=b, dtype="float64").numpy()
    assert stats.kstest(x, stats.truncnorm(a, b).cdf).pvalue > 1e-3


def test_orthogonal_matrices_have_no_favoured_sign():
    tall, wide = nn.init.orthogonal((5, 3)), nn.init.orthogonal((3, 5))
    for product in (tall.T @ tall, wide @ wide.T):
        assert_close(product, np.eye(3, dtype=np.float32))
    assert abs(np.diagonal(nn.init.orthogonal((100, 100)).numpy()).mean()) < 0.03


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.init.normal(3, std=-1), "std"),
        (lambda: nn.init.uniform(3, 1, 0), "high"),
        (lambda: nn.init.uniform(3, dtype=int), "float"),
        (lambda: nn.init.trunc_normal(3, a=50, b=51), "no mass"),
        (lambda: nn.init.trunc_normal(3, a=3), "a < b"),
        (lambda: nn.init.xavier_normal((3,)), "outputs, inputs"),
        (lambda: nn.init.kaiming_normal((3, 3), mode="fanin"), "fan_in"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(rt.errors.Error, match=message):
        call()
