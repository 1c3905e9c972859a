"""Convolution and pooling, and their gradients, against PyTorch."""

import tracemalloc
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tensorrt_lite as rt
from tensorrt_lite import nn
from tensorrt_lite._ops.nn import convolution as convolution_op
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError
from tests.support import MODES, assert_all_close, assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

FAMILIES = ["conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool"]


def weights_like(y):
    return np.random.default_rng(1).integers(-3, 4, tuple(y.shape))


def ours(name, options, *arrays):
    """The result, and the gradients of a weighted sum of it."""
    y, pullback = rt.vjp(lambda *xs: getattr(nn, name)(*xs, **options), *map(rt.asarray, arrays))
    return [y, *pullback(rt.asarray(weights_like(y), dtype=y.dtype))]


def theirs(name, options, *arrays):
    xs = [torch.tensor(array, requires_grad=True) for array in arrays]
    with warnings.catch_warnings(action="ignore"):
        y = getattr(F, name)(*xs, **options)
    return [x.detach().numpy() for x in (y, *torch.autograd.grad(y, xs, torch.tensor(weights_like(y), dtype=y.dtype)))]


def random_call(family, random):
    rank = int(random.choice([1, 2, 2, 2]))

    def sizes(low, high):
        drawn = random.integers(low, high + 1, rank).tolist()
        return drawn[0] if random.random() < 0.3 else tuple(drawn)

    groups, inputs, outputs = random.integers(1, 4, 3).tolist()
    shapes = [(*random.integers(1, 4, int(random.random() < 0.9)), groups * inputs, *random.integers(1, 14, rank))]
    options = {"stride": sizes(1, 3), "padding": sizes(0, 2)}
    if family.startswith("conv"):
        channels = (groups * outputs, inputs) if family == "conv" else (groups * inputs, outputs)
        shapes += [(*channels, *random.integers(1, 5, rank)), (groups * outputs,)][: random.integers(1, 3)]
        options |= {"groups": groups, "dilation": sizes(1, 3)}
        if family == "conv_transpose":
            options["output_padding"] = sizes(0, 1)
        elif random.random() < 0.3:
            options |= {"stride": 1, "padding": str(random.choice(["same", "valid"]))}
    elif family == "adaptive_avg_pool":
        options = {"output_size": sizes(1, 5)}
    else:
        options |= {"kernel_size": sizes(2, 5), "ceil_mode": bool(random.integers(2))}
        options |= {"dilation": sizes(1, 2)} if family == "max_pool" else {"count_include_pad": random.random() < 0.5}
    # Few values, so that max pooling meets ties.
    return f"{family}{rank}d", options, *[random.integers(-4, 5, shape) / 4 for shape in shapes]


def assert_like_pytorch(calls, *, traced, ulps=16):
    def run(inputs):
        return [ours(*call[:2], *arrays) for call, arrays in zip(calls, inputs, strict=True)]

    inputs = [[rt.asarray(array) for array in call[2:]] for call in calls]
    for call, results in zip(calls, (rt.function(run) if traced else run)(inputs), strict=True):
        assert_all_close(results, theirs(*call), ulps, label=f"{call[:2]} on {[x.shape for x in call[2:]]}")


@pytest.mark.sampled(2, without={"sync"})
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls_give_what_pytorch_gives_or_are_refused_as_there(family, traced, mode):
    # Each mode has eager calls of its own. The traced ones are the same, so that they are compiled once.
    random, calls = np.random.default_rng([FAMILIES.index(family), len(MODES) if traced else MODES.index(mode)]), []
    while len(calls) < (15 if not traced else 2 if mode.on_gpu else 8):
        call = random_call(family, random)
        try:
            theirs(*call)
        except RuntimeError:
            with pytest.raises((ArgumentError, ShapeError), match=call[0]):
                ours(*call)
        else:
            calls.append(call)
    assert_like_pytorch(calls, traced=traced)


def normal(*shapes, dtype=np.float32):
    random = np.random.default_rng(2)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


@pytest.mark.cpu_only
def test_sizes_that_take_several_blocks_of_the_compiled_kernels():
    calls = [
        ("conv2d", {"padding": 1}, *normal((3, 40, 11, 9), (290, 40, 3, 3))),
        ("conv2d", {"padding": 3, "stride": 2}, *normal((2, 3, 64, 64), (13, 3, 7, 7))),
        ("conv2d", {"padding": 1, "groups": 50}, *normal((2, 50, 20, 21), (50, 1, 3, 3))),
        ("conv_transpose2d", {"padding": 1, "stride": 2}, *normal((2, 70, 17, 16), (70, 9, 4, 4))),
        ("max_pool2d", {"kernel_size": 3, "stride": 2, "padding": 1}, *normal((3, 7, 9, 601))),
        ("max_pool2d", {"kernel_size": 12, "stride": 5}, *normal((2, 2, 30, 30))),
    ]
    assert_like_pytorch(calls, traced=True, ulps=32)
    assert_like_pytorch(calls, traced=False, ulps=32)


def depthwise_call(random):
    images, groups, filters = random.integers(1, 4, 3).tolist()
    taps, stride, dilation, padding = (tuple(random.integers(1, high, 2).tolist()) for high in (5, 4, 3, 4))
    shapes = (images, groups, *random.choice([7, 8, 17, 33, 70, 131], 2)), (groups * filters, 1, *taps)
    options = {"groups": groups, "stride": stride, "dilation": dilation, "padding": (padding[0] - 1, padding[1] - 1)}
    return "conv2d", options, *[random.integers(-4, 5, shape).astype(np.float32) for shape in shapes]


@pytest.mark.cpu_only
def test_traced_depthwise_convolutions_are_exact_on_whole_numbers():
    random = np.random.default_rng(0)
    assert_like_pytorch([depthwise_call(random) for _ in range(40)], traced=True, ulps=0)


@pytest.mark.cpu_only
def test_an_infinity_reaches_just_the_depthwise_weights_that_meet_it():
    x, weight = np.ones((2, 2, 9, 9), np.float32), np.ones((2, 1, 3, 3), np.float32)
    x[0, 0, 4, -1] = np.inf
    gradient = rt.function(rt.grad(lambda weight, x: rt.sum(nn.conv2d(x, weight, groups=2))))(weight, x)
    expected = np.full_like(weight, 2 * 7 * 7)
    expected[0, 0, :, -1] = np.inf
    assert_equal(gradient, expected)


@pytest.mark.parametrize("limit", [200, 3000])
def test_tiles_of_any_size_give_the_same(limit, monkeypatch):
    monkeypatch.setattr(convolution_op, "CPU_WORKSPACE_BYTES", limit)
    monkeypatch.setattr(convolution_op, "GPU_WORKSPACE_BYTES", limit)
    options = {"stride": (2, 1), "padding": (2, 1), "dilation": (1, 2), "groups": 2}
    assert_like_pytorch([("conv2d", options, *normal((2, 4, 5, 5), (4, 2, 3, 2), dtype=float))], traced=False)


@pytest.mark.cpu_only
@pytest.mark.parametrize("shape", [(1, 2, 300, 300), (500, 2, 14, 14)])
def test_the_workspace_is_bounded_and_the_tape_keeps_no_patches(shape):
    x, weight = map(rt.asarray, normal(shape, (2, 2, 7, 7)))
    gradient = rt.grad(lambda x, weight: rt.sum(nn.conv2d(x, weight, padding=3)), (0, 1))
    tracemalloc.start()
    try:
        rt.synchronize(*gradient(x, weight))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    nbytes = 4 * x.size
    assert peak < convolution_op.CPU_WORKSPACE_BYTES + 4 * nbytes < 49 * nbytes / 2


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_nan_and_infinity_reach_just_the_windows_that_hold_them(traced):
    x, weight = normal((2, 2, 7, 8), (3, 2, 3, 3), dtype=float)
    x[0, 0, 0, :2], x[0, 1, 3, 7], x[1, 0, :3, :3], x[1, 1, 6, 0] = np.nan, np.inf, -np.inf, np.nan
    windows = {"kernel_size": 3, "stride": 2, "padding": 1}
    calls = [("conv2d", {"padding": 1, "stride": 2}, x, weight), ("max_pool2d", windows, x), ("avg_pool2d", windows, x)]
    assert_like_pytorch([*calls, ("adaptive_avg_pool2d", {"output_size": (3, None)}, x)], traced=traced)


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_an_empty_batch(traced):
    x, weight, bias = normal((0, 2, 5, 5), (2, 2, 3, 3), (2,))
    calls = [(name, {"stride": 2}, x, weight, bias) for name in ("conv2d", "conv_transpose2d")]
    calls += [(name, {"kernel_size": 2}, x) for name in ("max_pool2d", "avg_pool2d")]
    assert_like_pytorch([*calls, ("adaptive_avg_pool2d", {"output_size": 2}, x)], traced=traced)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_add_up_in_single_precision(dtype):
    def network(x, weight):
        return nn.conv2d(x, weight), nn.avg_pool2d(x, (40, 64)), nn.max_pool2d(x, 2)

    x, weight = rt.ones((1, 2, 40, 64), dtype=dtype), rt.ones((1, 2, 40, 64), dtype=dtype)
    for function in (network, rt.function(network)):
        total, mean, peaks = function(x, weight)
        assert total.dtype == mean.dtype == peaks.dtype == x.dtype
        assert (total.item(), mean.max().item(), peaks.min().item()) == (5120, 1, 1)


def test_integers_are_promoted_or_keep_their_dtype_in_max_pooling():
    x = np.arange(-9, 9, dtype=np.int8).reshape(1, 2, 3, 3)
    assert_equal(nn.max_pool2d(x, 2, padding=1), F.max_pool2d(torch.tensor(x), 2, padding=1).numpy())
    assert_equal(nn.conv2d(x, x), np.full((1, 1, 1, 1), 489.0))
    assert_equal(nn.conv2d(x, x.astype(np.float32)), np.full((1, 1, 1, 1), 489, np.float32))


def test_a_traced_convolution_reads_views_and_writes_for_a_transposed_reader():
    def network(x, weight):
        images = rt.flip(rt.permute_dims(x, (0, 3, 1, 2)), axis=-1)[:, 1:]
        y = nn.conv2d(images, rt.roll(weight, 1, 0)[..., ::2], padding=1)
        return rt.permute_dims(y, (0, 2, 3, 1)), nn.max_pool2d(images, 2)

    arrays = [rt.asarray(x) for x in normal((2, 6, 7, 4), (5, 3, 2, 5), dtype=float)]
    assert_all_close(rt.function(network)(*arrays), network(*arrays))


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("Conv1d", (4, 6, 3), {"padding": "same", "dilation": 2}),
        ("Conv2d", (4, 60, (3, 2), 2, 1, 1, 2), {}),
        ("ConvTranspose1d", (4, 6, 3, 2), {"bias": False}),
        ("ConvTranspose2d", (4, 60, 3, 2, 1, 1, 2), {"dilation": (1, 2)}),
        ("MaxPool1d", (2,), {"ceil_mode": True}),
        ("MaxPool2d", (3, 2, 1, 2), {}),
        ("AvgPool1d", (3, 1, 1), {"count_include_pad": False}),
        ("AvgPool2d", ((2, 3),), {"ceil_mode": True}),
        ("AdaptiveAvgPool1d", (3,), {}),
        ("AdaptiveAvgPool2d", ((1, 1),), {}),
    ],
)
def test_a_layer_starts_and_computes_as_pytorchs(name, args, options):
    rt.random.seed(0)
    torch.manual_seed(0)
    layer, peer = getattr(nn, name)(*args, **options), getattr(torch.nn, name)(*args, **options)
    state = {key: value.numpy() for key, value in peer.state_dict().items()}
    for key, variable in layer.parameters().items():
        if variable.size >= 60:
            assert rt.abs(variable).max().item() == pytest.approx(abs(state[key]).max(), rel=0.1)
    layer.load_state_dict(state)
    (x,) = normal((2, 4, 7, 8)[: 2 + int(name[-2])])
    assert_close(layer(x), peer(torch.tensor(x)).detach().numpy())


IMAGE, FILTERS = np.ones((1, 4, 5, 5)), np.ones((4, 4, 3, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.conv2d(IMAGE[0, 0], FILTERS), ShapeError, r"conv2d: expected \(batch, channels, height, width\)"),
        (lambda: nn.conv2d(IMAGE[..., :0], FILTERS, padding=2), ShapeError, "at least one pixel"),
        (lambda: nn.conv2d(IMAGE[:, :3], FILTERS), ShapeError, "in_channels=3"),
        (lambda: nn.conv2d(IMAGE, FILTERS[:3, :2], groups=2), ShapeError, "groups=2"),
        (lambda: nn.conv2d(IMAGE, FILTERS, groups=0), ArgumentError, "groups"),
        (lambda: nn.conv2d(IMAGE, FILTERS, np.ones(3)), ShapeError, r"bias of shape \(4,\)"),
        (lambda: nn.conv2d(IMAGE, FILTERS, stride=0), ArgumentError, "stride"),
        (lambda: nn.conv2d(IMAGE, FILTERS, stride=1.5), ArgumentTypeError, "integer"),
        (lambda: nn.conv2d(IMAGE, FILTERS, padding=1 << 40), ArgumentError, "padding"),
        (lambda: nn.conv2d(IMAGE, FILTERS, padding="full"), ArgumentError, "'same' or 'valid'"),
        (lambda: nn.conv2d(IMAGE * 1j, FILTERS), DTypeError, "real numbers"),
        (lambda: nn.max_pool2d(IMAGE * 1j, 2), DTypeError, "max_pool2d: expected real numbers"),
        (lambda: nn.max_pool2d(IMAGE, (2, 2, 2)), ArgumentError, "kernel_size as one integer or two"),
        (lambda: nn.adaptive_avg_pool2d(IMAGE, 0), ArgumentError, "output_size"),
        (lambda: nn.Conv2d(4, 4, 3, 2, "same"), ArgumentError, "Conv2d: padding 'same' needs a stride of 1"),
        (lambda: nn.Conv2d(4, 5, 3, groups=2), ArgumentError, "multiples of groups=2"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
