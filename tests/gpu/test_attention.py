"""Attention's own kernels, against the same call in float64 on the CPU, which `tests/nn` holds to PyTorch."""

import ml_dtypes
import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import nn
from tensorrt_lite._attention import cuda
from tensorrt_lite._compiler.cuda import custom_call
from tests.gpu.programs import in_each_order
from tests.support import assert_all_close, assert_equal

pytestmark = pytest.mark.not_core


def with_gradients(q, k, v, g, seed=None, **options):
    rng = None if seed is None else rt.random.default_rng(seed)
    out, pull = rt.vjp(lambda q, k, v: nn.attention(q, k, v, rng=rng, **options), q, k, v)
    return [out, *pull(g)]


def draw(dtype, batch, queries, keys, depth, width):
    random = np.random.default_rng(queries + keys)
    shapes = (queries, depth), (keys, depth), (keys, width), (queries, width)
    return [random.standard_normal((*batch, *shape)).astype(getattr(rt, dtype)) for shape in shapes]


def check(arrays, way=lambda f: f, view=lambda x: x, **options):
    with rt.Context("cpu"):
        expected = [x.numpy() for x in with_gradients(*[view(rt.asarray(x.astype(float))) for x in arrays], **options)]
    results = way(lambda *xs: with_gradients(*map(view, xs), **options))(*map(rt.asarray, arrays))
    dtype = arrays[0].dtype
    # A half's weights are rounded once before each product, and its results once more.
    assert_all_close(results, [x.astype(dtype) for x in expected], ulps=2 if dtype.itemsize == 2 else 16)


@pytest.mark.parametrize(
    ("dtype", "sizes", "causal"),
    [
        ("bfloat16", (70, 131, 16, 8), True),
        ("float16", (67, 65, 5, 19), False),
        ("float32", (131, 70, 20, 4), True),
        ("float32", (3, 97, 7, 3), False),
        ("float64", (65, 65, 2, 34), True),
    ],
)
def test_lengths_and_widths_that_fill_no_tile(gpu, dtype, sizes, causal):
    for _ in in_each_order(gpu):
        check(draw(dtype, (2,), *sizes), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("row_bytes", [64, 128, 160, 256, 512])
def test_the_sizes_of_real_models(gpu, real_gpus, dtype, row_bytes, causal):
    if real_gpus is None:
        pytest.skip("too slow for the emulator")
    width = row_bytes // np.dtype(getattr(rt, dtype)).itemsize
    check(draw(dtype, (2, 3), 517, 517, width, width), rt.function, causal=causal)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_mask_and_dropout_in_a_traced_call_on_strided_heads(gpu, dtype):
    mask = (np.random.default_rng(0).random((2, 1, 9, 70)) < 0.7) & (np.arange(9) != 1)[:, None]
    arrays = [x.swapaxes(1, 2).copy() for x in draw(dtype, (2, 2), 9, 70, 8, 8)]
    check(arrays, view=lambda x: x.swapaxes(1, 2), mask=mask, dropout=0.25, seed=1)
    check(arrays, rt.function, lambda x: x.swapaxes(1, 2), mask=mask)


def test_views_that_start_out_of_alignment_or_run_backwards(gpu):
    check(draw("float32", (), 9, 12, 9, 9), view=lambda x: x[::-1, 1:])


def test_a_row_that_is_masked_by_a_huge_number_has_equal_weights_in_the_gradient_too(gpu):
    q, k, v, g = map(rt.asarray, draw("float32", (), 3, 5, 4, 4))
    out, _, _, by_v = with_gradients(q, k, v, g, mask=rt.full((3, 5), ml_dtypes.finfo(np.float32).min))
    assert_all_close([out, by_v], [np.tile(v.numpy().mean(0), (3, 1)), np.tile(g.numpy().sum(0) / 5, (5, 1))])


def test_a_nan_spoils_the_queries_that_see_it_and_no_others(gpu):
    q, k, v, _ = draw("float32", (), 6, 6, 4, 4)
    k[3, 0] = np.nan
    assert_equal(rt.isnan(nn.attention(q, k, v, True)), np.tile(np.arange(6)[:, None] >= 3, 4))


def test_a_function_that_was_saved_on_a_gpu_runs_on_the_cpu(gpu, tmp_path):
    arrays = draw("float32", (2,), 5, 6, 4, 4)
    traced = rt.function(lambda *xs: with_gradients(*xs, causal=True))
    rt.save_function(tmp_path / "f", traced.lower(*map(rt.asarray, arrays)))
    with rt.Context("cpu"):
        tensors = [rt.asarray(x) for x in arrays]
        assert_all_close(rt.load_function(tmp_path / "f")(*tensors), traced(*tensors))


@pytest.mark.parametrize("way", [lambda f: f, rt.function], ids=["eager", "traced"])
def test_kernels_that_fail_their_self_check_cost_one_warning_and_no_wrong_number(cupy, gpu, monkeypatch, way):
    read = cuda.read_source
    monkeypatch.setattr(
        cuda, "read_source", lambda *names: read(*names).replace("by_weight - summary", "by_weight + summary")
    )
    monkeypatch.setattr(custom_call, "_program", custom_call._program.__wrapped__)
    mask = np.arange(6) != 2
    with pytest.warns(rt.errors.PerformanceWarning, match="attention's kernels failed") as caught:
        check(draw("float32", (2,), 5, 6, 4, 4), way, causal=True, mask=mask)
    assert len(caught) == 1


def lowered(dtype, *shape):
    x = rt.broadcast_to(rt.zeros((), dtype=dtype), shape)
    return rt.function(lambda *xs: with_gradients(*xs, causal=True)).lower(x, x + 1, x + 2, x + 3)


def test_a_gradient_is_the_same_three_kernels_at_any_length_and_holds_no_scores(gpu):
    short, long = lowered(rt.bfloat16, 1, 2, 64, 64), lowered(rt.bfloat16, 2, 1, 4096, 64)
    assert len(short.kernels("cuda")) == 3 and short.kernels("cuda") == long.kernels("cuda")
    assert max(y.size for node in long._routine.runner.graph.nodes for y in node.outputs) == 2 * 4096 * (64 + 2)
