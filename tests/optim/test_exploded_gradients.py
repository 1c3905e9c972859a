"""Optimizers and clipping where the squares of gradients leave the range of their dtype."""

from decimal import Decimal

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.support.planted import eager_and_traced

pytestmark = pytest.mark.usefixtures("mode")


def adam_in_decimals(gradients, rate, first_decay, second_decay):
    x = mean = power = Decimal(0)
    rate, a, b = map(Decimal, (rate, first_decay, second_decay))
    for step, g in enumerate(map(Decimal, gradients), 1):
        mean, power = a * mean + (1 - a) * g, b * power + (1 - b) * g * g
        x -= rate * mean / (1 - a**step) / ((power / (1 - b**step)).sqrt() + Decimal("1e-8"))
    return float(x)


@eager_and_traced
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 2.0**-40)])
def test_adam_takes_its_true_steps_through_spikes(wrap, dtype, betas):
    top = float(np.finfo(dtype).max)
    gradients = np.random.default_rng(0).uniform(-1, 1, (12, 5))
    gradients[1] *= [1, 5 * top**0.5, top**0.6, top**0.8, top]
    gradients[2, 2:] *= [top**0.7, top**0.8, top]
    gradients = gradients.astype(dtype)
    x = rt.Variable(np.zeros(5, dtype))
    optimizer = rt.optim.Adam([x], 0.1, betas=betas)
    step = wrap(lambda g: optimizer.update([g]))
    for g in gradients:
        step(g)
    expected = [adam_in_decimals(column, 0.1, *betas) for column in gradients.T.tolist()]
    np.testing.assert_allclose(x.numpy(), expected, atol=20 * np.finfo(dtype).eps)


@eager_and_traced
@pytest.mark.parametrize(
    ("size", "dtype"),
    [(1e20, "float32"), (8e37, "float32"), (8e37, "complex64"), (1e200, "float64"), (4e307, "float64")],
)
def test_clipping_keeps_the_direction(wrap, size, dtype):
    grads = [np.array([3 * size, 0], dtype), np.array(-4 * size, dtype), np.zeros(0, "float32")]
    clipped = wrap(lambda grads: rt.optim.clip_by_global_norm(grads, 1e-3))(grads)
    np.testing.assert_allclose(np.hstack([g.numpy() for g in clipped]), [6e-4, 0, -8e-4], rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("size", "dtype"), [(1e20, "float32"), (1e-30, "float32"), (1e200, "f8"), (1e-200, "f8")])
def test_the_global_norm_has_the_range_of_its_dtype(size, dtype):
    assert rt.optim.global_norm([np.array([3, 4], dtype) * size]).item() / size == pytest.approx(5, rel=1e-6)
    assert rt.optim.clip_by_global_norm(np.zeros(2, dtype), 1).tolist() == [0, 0]
