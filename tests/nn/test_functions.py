"""The functions of `nn`, and their gradients, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tensorrt_lite as rt
from tensorrt_lite import nn
from tests.support import assert_all_close, assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

LABELS = np.array([[4, 0, 4], [1, 2, 3]])
QKV = [(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3)]
CASES = {
    "relu": (nn.relu, F.relu, [(3, 5)]),
    "gelu": (nn.gelu, F.gelu, [(3, 5)]),
    "gelu-tanh": (lambda x: nn.gelu(x, True), lambda x: F.gelu(x, approximate="tanh"), [(3, 5)]),
    "softmax": (lambda x: nn.softmax(x, 0), lambda x: F.softmax(x, 0), [(3, 5)]),
    "log_softmax": (nn.log_softmax, lambda x: F.log_softmax(x, -1), [(3, 5)]),
    "layer_norm": (nn.layer_norm, lambda x, w, b: F.layer_norm(x, (3, 5), w, b), [(2, 3, 5), (3, 5), (3, 5)]),
    "layer_norm-bare": (
        lambda x: nn.layer_norm(x, None, None, 0.1),
        lambda x: F.layer_norm(x, (5,), eps=0.1),
        [(3, 5)],
    ),
    "cross_entropy": (
        lambda x: nn.cross_entropy(x, LABELS),
        lambda x: F.cross_entropy(x.movedim(-1, 1), torch.from_numpy(LABELS)),
        [(2, 3, 5)],
    ),
    "attention": (nn.attention, F.scaled_dot_product_attention, QKV),
    "attention-causal": (
        lambda *xs: nn.attention(*xs, causal=True),
        lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=True),
        QKV,
    ),
}


def alike(name, shapes, **options):
    return (lambda *xs: getattr(nn, name)(*xs, **options), lambda *xs: getattr(F, name)(*xs, **options), shapes)


def labelled(name, labels, **options):
    return (
        lambda x: getattr(nn, name)(x, labels, **options),
        lambda x: getattr(F, name)(x, torch.tensor(labels), **options),
        [(3, 5)],
    )


PAIR = [(3, 5), (3, 5)]
EAGER_CASES = {
    **{name: alike(name, [(3, 5)]) for name in ("sigmoid", "silu", "softplus")},
    "leaky_relu": alike("leaky_relu", [(3, 5)], negative_slope=0.3),
    "elu": alike("elu", [(3, 5)], alpha=0.5),
    "mse": alike("mse_loss", PAIR),
    "l1": alike("l1_loss", PAIR, reduction="sum"),
    "huber": alike("huber_loss", PAIR, delta=1.5, reduction="none"),
    "binary": alike("binary_cross_entropy_with_logits", PAIR),
    "binary-weighted": (
        lambda *xs: nn.binary_cross_entropy_with_logits(*xs, pos_weight=np.arange(5, dtype=np.int8)),
        lambda *xs: F.binary_cross_entropy_with_logits(*xs, pos_weight=torch.arange(5)),
        PAIR,
    ),
    "probabilities": alike("cross_entropy", PAIR, label_smoothing=0.2),
    "ignored-none": labelled("cross_entropy", [1, 4, 0], ignore_index=4, reduction="none"),
    "ignored-sum": labelled("cross_entropy", np.uint8([1, 4, 0]), ignore_index=-100, reduction="sum"),
    "nll": labelled("nll_loss", [1, -1, 0], ignore_index=-1),
}
SHARES = np.random.default_rng(1).dirichlet(np.ones(3), (2, 3, 4))
BLANKED = SHARES * (np.arange(4) > 0)[:, None]


def soft(shares, axis, **options):
    """`shares` has its classes last, and they are given on `axis`."""
    return (
        lambda x: nn.cross_entropy(x, np.moveaxis(shares, -1, axis), **options).astype(x.dtype),
        lambda x: F.cross_entropy(x.movedim(axis, 1), torch.tensor(shares).movedim(-1, 1), **options),
        [np.moveaxis(shares, -1, axis).shape],
    )


CASES["soft-images"] = soft(SHARES, 1, label_smoothing=0.1)
CASES["axis"] = (
    lambda x: nn.cross_entropy(x, LABELS, axis=1),
    lambda x: F.cross_entropy(x, torch.tensor(LABELS)),
    [(2, 5, 3)],
)
SOFT_CASES = {
    "soft-sequences": soft(SHARES, -1),
    "soft-each": soft(SHARES, -1, reduction="none"),
    "soft-blank": soft(BLANKED, 1, reduction="sum"),
    "soft-one-pixel": soft(np.eye(3)[:, None, None], 1),
}
CASES["smoothed"] = labelled("cross_entropy", [1, -100, 0], ignore_index=-100, label_smoothing=0.2)


@pytest.mark.parametrize(
    ("name", "dtype", "is_traced"),
    [(name, dtype, False) for name in CASES | EAGER_CASES for dtype in ("float64", "float16")]
    + [(name, "float64", False) for name in SOFT_CASES]
    + [(name, "float32", True) for name in CASES],
)
def test_values_and_gradients(name, dtype, is_traced):
    ours, theirs, shapes = (CASES | EAGER_CASES | SOFT_CASES)[name]
    random = np.random.default_rng(0)
    arrays = [(2 * random.standard_normal(shape)).astype(dtype) for shape in shapes]
    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    expected = theirs(*inputs)
    upstream = np.asarray(random.standard_normal(expected.shape), dtype)
    expected.backward(torch.tensor(upstream, dtype=torch.float64))

    def both(tensors):
        with rt.GradientTape() as tape:
            tape.watch(tensors)
            result = ours(*tensors)
        return [result, *tape.gradient(result, tensors, upstream)]

    results = (rt.function(both) if is_traced else both)([rt.asarray(array) for array in arrays])
    for actual, wanted in zip(results, [expected.detach(), *[x.grad for x in inputs]], strict=True):
        assert_close(actual, wanted.numpy().astype(dtype), ulps=1 if dtype == "float16" else 16)


@pytest.mark.cpu_only
def test_the_other_cases_in_one_trace():
    def everything(*xs):
        pulled = [rt.vjp(ours, *xs[: len(shapes)]) for ours, _, shapes in EAGER_CASES.values()]
        return [part for result, pullback in pulled for part in (result, *pullback(result))]

    xs = np.random.default_rng(0).standard_normal((2, 3, 5), np.float32)
    assert_all_close(rt.function(everything)(*xs), everything(*xs))


@pytest.mark.sampled(only={"default"})
@pytest.mark.parametrize("name", ["gelu", "softmax", "log_softmax", "layer_norm-bare", "cross_entropy"])
def test_second_derivatives(name):
    ours, _, (shape,) = CASES[name]
    rt.check_gradients(ours, [np.random.default_rng(0).standard_normal(shape)], order=2)


def test_soft_labels_that_do_not_show_their_axis_need_to_be_told():
    images = np.moveaxis(SHARES, -1, 1)
    for labels, reduction in [(images / 2, "mean"), (images, "none")]:
        with pytest.raises(rt.errors.ArgumentError, match="axis="):
            nn.cross_entropy(images, labels, reduction=reduction).numpy()
        expected = F.cross_entropy(torch.tensor(images), torch.tensor(labels), reduction=reduction)
        assert_close(nn.cross_entropy(images, labels, axis=1, reduction=reduction), expected.numpy())
    masked, labels = np.array([[[0, -np.inf]] * 3]), np.array([[[1.0, 0]] * 3])
    assert_equal(rt.grad(nn.cross_entropy)(masked, labels), np.zeros((1, 3, 2)))


def test_extreme_logits():
    logits = np.float32([[1e4, 0, -np.inf], [-1e30, -1e30, -np.inf]])
    assert_equal(nn.softmax(logits), np.float32([[1, 0, 0], [0.5, 0.5, 0]]))
    assert_equal(nn.log_softmax(logits)[0], np.float32([0, -1e4, -np.inf]))
    loss, gradient = rt.value_and_grad(nn.cross_entropy)(logits, [1, 0])
    assert_close(loss, np.float32((1e4 + np.log(2)) / 2))
    assert_close(gradient, np.float32([[0.5, -0.5, 0], [-0.25, 0.25, 0]]))


def test_extremes_give_finite_gradients():
    x = np.float32([-1e4, 0, 1e4])
    for f, slopes in [(nn.elu, [0, 1, 1]), (nn.silu, [0, 0.5, 1]), (nn.softplus, [0, 0.5, 1])]:
        assert rt.vmap(rt.grad(f))(x).tolist() == slopes
    loss, slopes = rt.value_and_grad(nn.binary_cross_entropy_with_logits)(x, [True, True, True], reduction="sum")
    assert_close(loss, np.float32(1e4 + np.log(2)))
    assert slopes.tolist() == [-1, -0.5, 0]
    assert nn.cross_entropy([0, -np.inf], [1.0, 0.0]) == 0


def test_a_mean_over_no_labels_is_nan_and_has_a_gradient_of_zero():
    loss, gradient = rt.value_and_grad(nn.cross_entropy)(np.ones((1, 2)), [7], ignore_index=7)
    assert rt.isnan(loss) and gradient.tolist() == [[0, 0]]


def test_layer_norm_keeps_its_digits_far_from_zero():
    assert_close(nn.layer_norm(np.float32([9999, 10001]), None, None, eps=0), np.float32([-1, 1]))


def test_integers_and_empty_inputs():
    assert_equal(nn.relu(np.int8([-1, 2])), np.int8([0, 2]))
    assert_equal(nn.softmax([3, 3]), [0.5, 0.5])
    assert nn.softmax(rt.zeros((2, 0))).shape == nn.log_softmax(rt.zeros((2, 0))).shape == (2, 0)


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda x: nn.cross_entropy(x, [0, 3]), IndexError),
        (lambda x: nn.cross_entropy(x, [0, -1]), IndexError),
        (lambda x: rt.function(nn.cross_entropy)(x, np.array([0, 3])), IndexError),
        (lambda x: nn.cross_entropy(x, [0.0, 1.0]), TypeError),
        (lambda x: nn.cross_entropy(x, [[0], [1]]), ValueError),
        (lambda x: nn.cross_entropy(x, [0, -1], ignore_index=-100), IndexError),
        (lambda x: nn.cross_entropy(x, x, ignore_index=0), ValueError),
        (lambda x: nn.cross_entropy(x, [0, 1], label_smoothing=2), ValueError),
        (lambda x: nn.nll_loss(x, [0, 1], reduction="average"), ValueError),
        (lambda x: nn.mse_loss(x, x[:, :1]), ValueError),
        (lambda x: nn.binary_cross_entropy_with_logits(x, x, pos_weight=np.ones((2, 1, 1))), ValueError),
        (lambda x: nn.layer_norm(x, np.ones(2), None), ValueError),
        (lambda x: nn.layer_norm(x, np.ones(3), np.ones(1)), ValueError),
        (lambda x: nn.attention(x, x, x.T), ValueError),
        (lambda x: nn.softmax(x, 2), IndexError),
        (lambda x: nn.gelu(x * 1j), TypeError),
    ],
)
def test_bad_inputs(call, kind):
    with pytest.raises(kind) as raised:
        call(rt.ones((2, 3))).numpy()
    assert isinstance(raised.value, rt.errors.Error)
