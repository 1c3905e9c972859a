"""Layers against PyTorch's: names, values, gradients and running statistics."""

import numpy as np
import pytest
import torch

import tensorrt_lite as rt
from tensorrt_lite import nn
from tests.support import MODES, assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

LOOKS = np.random.default_rng(0).random((2, 1, 3, 5)) < 0.7
LOOKS[..., 0] = True


def plain(name, arguments, shapes, **options):
    return name, arguments, options, shapes, lambda layer, *xs: layer(*xs), lambda layer, *xs: layer(*xs)


def attending(shapes, options, ours, theirs):
    def oracle(layer, *xs):
        layer.batch_first = True
        return layer(*(xs + xs[-1:] * 2)[:3], **theirs)[0]

    return "MultiheadAttention", (6, 2), options, shapes, lambda layer, *xs: layer(*xs, **ours), oracle


CASES = {
    "linear": plain("Linear", (4, 3), [(2, 5, 4)]),
    "linear-vector": plain("Linear", (4, 3), [(4,)], bias=False),
    "embedding": plain("Embedding", (5, 3), [np.array([[4, 0], [4, 2]])]),
    "layer_norm": plain("LayerNorm", ((3, 4),), [(2, 3, 4)], eps=0.1),
    "layer_norm-bare": plain("LayerNorm", ((3, 4),), [(2, 3, 4)], elementwise_affine=False),
    "rms_norm": plain("RMSNorm", (4,), [(2, 3, 4)], eps=0.1),
    "rms_norm-bare": plain("RMSNorm", (4,), [(3, 4)], elementwise_affine=False),
    "batch_norm": plain("BatchNorm2d", (3,), [(2, 3, 2, 4)], momentum=0.3),
    "batch_norm-average": plain("BatchNorm1d", (3,), [(5, 3)], momentum=None, affine=False),
    "batch_norm-untracked": plain("BatchNorm1d", (3,), [(2, 3, 4)], track_running_stats=False),
    "self-attention": attending([(2, 3, 6)], {}, {"causal": True}, {"attn_mask": ~torch.ones(3, 3).tril().bool()}),
    "cross-attention": attending(
        [(2, 3, 6), (2, 5, 6)], {}, {"mask": LOOKS}, {"attn_mask": torch.tensor(~LOOKS.repeat(2, 1).reshape(4, 3, 5))}
    ),
    "attention-widths": attending([(3, 6), (5, 4), (5, 2)], {"kdim": 4, "vdim": 2, "bias": False}, {}, {}),
}


@pytest.fixture(autouse=True)
def seeded(mode):
    rt.random.seed(0)


def compare(name, dtype, run, modes):
    kind, arguments, options, shapes, call, call_oracle = CASES[name]
    random = np.random.default_rng(0)
    layer, oracle = getattr(nn, kind)(*arguments, **options), getattr(torch.nn, kind)(*arguments, **options)
    assert list(layer.state_dict()) == list(oracle.state_dict())
    assert all(x.dtype == np.float32 for x in layer.parameters().values())
    layer, oracle = layer.astype(dtype), oracle.double()

    def draw(shape):
        return random.standard_normal(shape).astype(dtype)

    for parameter in oracle.parameters():
        parameter.data = torch.tensor(draw(parameter.shape) / 2).double()
    layer.load_state_dict({key: x.numpy() for key, x in oracle.state_dict().items()})

    @run
    def both(inputs, upstream):
        with rt.GradientTape() as tape:
            tape.watch(inputs)
            result = call(layer, *inputs)
        return result, *tape.gradient(result, (layer, [x for x in inputs if x.dtype == dtype]), upstream)

    for training in modes:
        layer.train(training), oracle.train(training), oracle.zero_grad()
        arrays = [draw(shape) if type(shape) is tuple else shape for shape in shapes]
        inputs = [torch.tensor(x).double().requires_grad_() if x.dtype == dtype else torch.tensor(x) for x in arrays]
        expected = call_oracle(oracle, *inputs)
        upstream = draw(expected.shape)
        expected.backward(torch.tensor(upstream).double())
        result, by_name, by_input = both(list(map(rt.asarray, arrays)), upstream)
        assert list(by_name) == [key for key, _ in oracle.named_parameters()]
        wanted = [expected.detach(), *[x.grad for x in (*oracle.parameters(), *inputs) if x.requires_grad]]
        for actual, right in zip([result, *by_name.values(), *by_input], wanted, strict=True):
            assert_close(actual, right.numpy().astype(dtype), ulps=4 if dtype == "float16" else 32)
        for actual, right in zip(layer.state_dict().values(), oracle.state_dict().values(), strict=True):
            assert_close(actual, right.numpy().astype(actual.dtype))


on_each_backend = pytest.mark.parametrize("mode", [MODES[0], MODES[-1]], indirect=True)


@on_each_backend
@pytest.mark.parametrize("name", CASES)
def test_eager(name):
    compare(name, "float64", lambda f: f, [True, True, False])
    compare(name, "float16", lambda f: f, [True, False])


@on_each_backend
@pytest.mark.parametrize("name", ["embedding", "batch_norm", "self-attention"])
def test_traced(name):
    compare(name, "float32", rt.function, [True, True, False])


def test_halves_are_summed_in_single_precision():
    x = rt.asarray(np.tile([[299.0], [301.0]], (2048, 1)), dtype="bfloat16")
    layer = nn.BatchNorm1d(1, momentum=1.0).astype("bfloat16")
    assert_equal(layer(x)[:2].astype("float32"), np.float32([[0], [0]]))
    assert_equal(layer.running_mean, np.float32([300]))
    assert_equal(nn.rms_norm(np.full(4096, 300, np.float16)), np.ones(4096, np.float16))


def test_dropout():
    layer, x = nn.Dropout(0.25, rng=rt.random.default_rng(0)), rt.full((100, 100), 3, dtype="float16")
    total, gradient = rt.value_and_grad(lambda x: layer(x).astype("float32").sum())(x)
    assert set(gradient.numpy().flat) == {0, np.float16(4 / 3)}
    kept = np.count_nonzero(gradient.numpy())
    assert total == 4 * kept and abs(kept - 7500) < 200
    assert (layer(x) != layer(x)).any()
    assert_equal(layer.eval()(x), x)
    assert_equal(nn.dropout([np.inf, -1.0], 1), [0.0, 0.0])
    rt.random.seed(3)
    assert_equal(nn.dropout(x, 0.5), nn.dropout(x, 0.5, rng=rt.random.default_rng(3)))


def test_attention_drops_weights_only_in_training():
    layer, x = nn.MultiheadAttention(4, 2, dropout=0.5), nn.init.normal((2, 5, 4))
    assert (layer(x) != layer(x)).any()
    assert_equal(layer.eval()(x), layer(x))


def test_parameters_lie_on_the_current_device():
    with rt.device("cpu:1"):
        model = nn.Sequential(nn.Embedding(3, 4), nn.MultiheadAttention(4, 2), nn.BatchNorm1d(4))
    assert {str(x.device) for x in model.state_dict().values()} == {"cpu:1"}
    assert str(model([0, 2]).device) == "cpu:1"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.Linear(2, 3)(x), r"\(2, 3\) and \(3, 2\)"),
        (lambda x: nn.linear(x, x, rt.ones(1)), "bias"),
        (lambda x: nn.Linear(0, 3), "in_features"),
        (lambda x: nn.embedding([-1], x), "Index -1"),
        (lambda x: nn.embedding(np.uint8([2]), x), "Index 2"),
        (lambda x: rt.function(nn.embedding)(np.array([-1]), x), "Index -1"),
        (lambda x: nn.embedding([True], x), "integer"),
        (lambda x: nn.Dropout(1.5), "from 0 to 1"),
        (lambda x: nn.dropout(x, 0.5, rng=np.random.default_rng()), "default_rng"),
        (lambda x: nn.LayerNorm(2, elementwise_affine=False)(x), "last axes"),
        (lambda x: nn.BatchNorm2d(3)(x), "4 axes"),
        (lambda x: nn.BatchNorm1d(3)(x[:1]), "at least 2"),
        (lambda x: nn.batch_norm(x, None, None), "training"),
        (lambda x: nn.batch_norm(x, x[0], x[0], training=True), "variables"),
        (lambda x: nn.batch_norm(x, x[0], x[0, :1]), "running_var"),
        (lambda x: nn.MultiheadAttention(3, 2), "multiple"),
        (lambda x: nn.MultiheadAttention(2, 2)(x), "widths"),
        (lambda x: nn.MultiheadAttention(3, 1)(x[None], mask=rt.ones((1, 2, 2))), "each head"),
        (lambda x: nn.Sequential([nn.relu]), "each as an argument"),
        (lambda x: nn.Sequential(nn.relu)[1], "out of range"),
        (lambda x: nn.Module()(x), "forward"),
    ],
)
def test_bad_inputs(call, message):
    with pytest.raises(rt.errors.Error, match=message):
        call(rt.ones((2, 3))).numpy()
