"""Attention, whole and in blocks of queries, against PyTorch."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tensorrt_lite as rt
from tensorrt_lite import nn
from tensorrt_lite._attention import blocks
from tensorrt_lite._ops.linalg.products import MATMUL
from tests.support import assert_all_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

RANDOM = np.random.default_rng(0)
QKV = [RANDOM.standard_normal(shape) for shape in [(2, 2, 7, 4), (2, 1, 6, 4), (2, 1, 6, 3)]]
UPSTREAM = RANDOM.standard_normal((2, 2, 7, 3))
# Query 1 sees nothing, and with `causal` neither does query 0.
VISIBLE = (RANDOM.random((2, 1, 7, 6)) < 0.7) & (np.arange(7) != 1)[:, None] & (np.arange(6) != 0)
BIAS = np.where(VISIBLE[0, 0], RANDOM.standard_normal((7, 6)), -np.inf)
MASKS = {"none": None, "bool": VISIBLE, "float": BIAS, "keys": VISIBLE[:, :, :1], "one axis": BIAS[0]}


def use_blocks(monkeypatch, queries=3):
    monkeypatch.setattr(blocks, "MAX_SCORES", 1)
    monkeypatch.setattr(blocks, "MIN_QUERIES", queries)
    monkeypatch.setattr(blocks, "MIN_STAGE_QUERIES", 2)
    monkeypatch.setattr(blocks, "MIN_STAGE_SCORES", 1)


def with_gradients(f):
    def both(*arrays):
        result, pull = rt.vjp(f, *arrays)
        return [result, *pull(rt.asarray(UPSTREAM))]

    return both


def compare_with_pytorch(mask, causal, transform=lambda f: f):
    learned = [mask] if mask is not None and mask.dtype != bool else []
    inputs = [torch.tensor(array, requires_grad=True) for array in (*QKV, *learned)]
    theirs = inputs[3] if learned else torch.tensor(True if mask is None else mask)
    theirs = theirs if learned else torch.where(theirs, 0.0, -np.inf).double()
    theirs = theirs + torch.full((7, 6), -np.inf if causal else 0.0).triu(1)
    expected = F.scaled_dot_product_attention(*inputs[:3], attn_mask=theirs, scale=0.3)
    expected.backward(torch.tensor(UPSTREAM))
    ours = with_gradients(lambda q, k, v, mask=mask: nn.attention(q, k, v, causal, mask=mask, scale=0.3))
    results = transform(ours)(*map(rt.asarray, (*QKV, *learned)))
    assert_all_close(results, [expected.detach().numpy(), *[x.grad.numpy() for x in inputs]])


@pytest.mark.parametrize("block", [3, 7])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", MASKS)
def test_values_and_gradients(monkeypatch, mask, causal, block):
    use_blocks(monkeypatch, block)
    compare_with_pytorch(MASKS[mask], causal)


@pytest.mark.sampled(without={"sync"})
def test_traced_blocks(monkeypatch):
    use_blocks(monkeypatch)
    compare_with_pytorch(BIAS, True, rt.function)


def test_dropout_drops_weights_and_scales_the_rest():
    q, v = rt.zeros((4, 50, 1)), rt.eye(50)
    rng = rt.random.default_rng(0)
    weights = nn.attention(q, q, v, dropout=0.25, rng=rng).numpy()
    np.testing.assert_allclose(np.unique(weights), [0, 1 / 50 / 0.75])
    assert np.mean(weights == 0) == pytest.approx(0.25, abs=0.02)
    assert len(np.unique(weights.reshape(-1, 50), axis=0)) == 200
    assert not np.array_equal(weights, nn.attention(q, q, v, dropout=0.25, rng=rng).numpy())
    assert_equal(nn.attention(q, q, v, dropout=1.0), np.zeros((4, 50, 50)))


@pytest.mark.parametrize(
    ("transform", "causal"), [(lambda f: f, True), pytest.param(rt.function, False, marks=pytest.mark.cpu_only)]
)
def test_blocks_and_their_gradients_drop_the_same_weights(monkeypatch, transform, causal):
    def run(transform):
        attention = partial(nn.attention, causal=causal, dropout=0.4, rng=rt.random.default_rng(1))
        return transform(with_gradients(attention))(*map(rt.asarray, QKV))

    whole = run(lambda f: f)
    use_blocks(monkeypatch)
    assert_all_close(run(transform), whole)


def derivatives(library, attention, x, direction):
    def loss(x):
        return (attention(x, x * x, x + 1) ** 2).sum()

    gradient = library.grad(loss)
    forward = library.jvp(gradient, (x,), (direction,))[1]
    backward = library.grad(lambda x: (gradient(x) * direction).sum())(x)
    return [library.jvp(loss, (x,), (direction,))[1], forward, backward, library.vmap(gradient)(x)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_blocks_nest_with_other_transforms(monkeypatch):
    use_blocks(monkeypatch)
    arrays = QKV[0][:, 0], QKV[0][:, 1]
    with sdpa_kernel(SDPBackend.MATH):
        theirs = partial(F.scaled_dot_product_attention, is_causal=True)
        expected = derivatives(torch.func, theirs, *map(torch.tensor, arrays))
    ours = derivatives(rt, partial(nn.attention, causal=True), *map(rt.asarray, arrays))
    assert_all_close(ours, [x.numpy() for x in expected], ulps=64)


@pytest.mark.cpu_only
def test_a_long_trace_is_small_and_has_no_whole_scores():
    def nodes(graph):
        bodies = [node.params["body"].graph for node in graph.nodes if "body" in node.params]
        return [*graph.nodes, *(node for body in bodies for node in nodes(body))]

    def traced(length):
        gradient = rt.grad(lambda x: rt.sum(nn.attention(x, x, x, True, dropout=0.1) ** 2))
        return nodes(rt.function(gradient).lower(rt.zeros((length, 2), dtype=rt.float32))._routine.runner.graph)

    short, long = traced(5_000), traced(50_000)
    assert len(short) == len(long)
    assert max(y.size for node in long for y in node.outputs) <= blocks.MAX_SCORES


@pytest.mark.cpu_only
@pytest.mark.parametrize("length", [512, 4096])
def test_causal_attention_leaves_out_most_masked_scores(length):
    def multiplications(graph):
        products = sum(node.inputs[0].size * node.outputs[0].shape[-1] for node in graph.nodes if node.op is MATMUL)
        scans = [node for node in graph.nodes if "body" in node.params]
        return products + sum(node.outputs[-1].shape[0] * multiplications(node.params["body"].graph) for node in scans)

    program = rt.function(lambda x: nn.attention(x, x, x, True)).lower(rt.zeros((4, length, 2), dtype=rt.float32))
    assert multiplications(program._routine.runner.graph) == 5 / 8 * (2 * 4 * length * length * 2)


def test_no_keys_give_zeros():
    assert_equal(nn.attention(rt.ones((3, 2)), rt.ones((0, 2)), rt.ones((0, 4)), True), np.zeros((3, 4)))


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"mask": np.ones((7, 6), int)}, TypeError, "bool or float mask"),
        ({"mask": np.ones((6, 7), bool)}, ValueError, "mask"),
        ({"mask": np.ones((3, 2, 2, 7, 6), bool)}, ValueError, "mask"),
        ({"dropout": 1.5}, ValueError, "dropout"),
        ({"dropout": np.nan}, ValueError, "dropout"),
    ],
)
def test_bad_options(options, kind, words):
    with pytest.raises(kind, match=words) as raised:
        nn.attention(*QKV, **options)
    assert isinstance(raised.value, rt.errors.Error)
