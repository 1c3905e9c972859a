"""Schedules, clipping and loss scaling against PyTorch's, and the state of optimizers."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as theirs

import tensorrt_lite as rt
from tensorrt_lite import nn, optim
from tensorrt_lite._core.tensor import wrap
from tests.autodiff.test_gradients import eager_and_traced
from tests.support import assert_all_close, assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")


@pytest.fixture(autouse=True)
def seeded(mode):
    rt.random.seed(0)


def state_of(thing):
    return {name: wrap(cell.snapshot()).numpy() for name, cell in thing._cells().items()}


@pytest.mark.parametrize(
    ("schedule", "oracle"),
    [
        (optim.linear_decay(2, 5, end=0.5), lambda o: theirs.LinearLR(o, 1, 0.25, 5)),
        (optim.cosine_decay(2, 8, end=0.5), lambda o: theirs.CosineAnnealingLR(o, 8, 0.5)),
        (optim.exponential_decay(2, 0.9), lambda o: theirs.ExponentialLR(o, 0.9)),
        (optim.exponential_decay(2, 0.5, every=3), lambda o: theirs.StepLR(o, 3, 0.5)),
        (optim.warmup(2, 4), lambda o: theirs.LambdaLR(o, lambda step: min(step / 4, 1))),
        (optim.warmup(2, 0), lambda o: theirs.ConstantLR(o, 1)),
        (
            optim.warmup(optim.cosine_decay(2, 5), 3, start=1),
            lambda o: theirs.SequentialLR(o, [theirs.LinearLR(o, 0.5, 1, 3), theirs.CosineAnnealingLR(o, 5)], [3]),
        ),
    ],
)
def test_schedules(schedule, oracle):
    scheduler, rates = oracle(torch.optim.SGD([torch.zeros(1)], 2.0)), []
    for _ in range(9):
        rates += scheduler.get_last_lr()
        scheduler.optimizer.step(), scheduler.step()
    assert_close(pickle.loads(pickle.dumps(schedule))(rt.arange(9)), np.float64(rates))


def test_a_cosine_stays_at_its_end():
    assert optim.cosine_decay(2, 4, end=0.5)(7) == 0.5


@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_clipping(limit):
    arrays = [np.random.default_rng(0).standard_normal(shape).astype(np.float32) for shape in [(2, 3), ()]]
    grads = {"a": rt.asarray(arrays[0]), "none": None, "b": rt.asarray(arrays[1], device="cpu:1")}
    for ours, oracle in [(optim.clip_by_value, "clip_grad_value_"), (optim.clip_by_global_norm, "clip_grad_norm_")]:
        params = [torch.zeros(x.shape) for x in arrays]
        for param, x in zip(params, arrays, strict=True):
            param.grad = torch.tensor(x)
        norm, clipped = getattr(torch.nn.utils, oracle)(params, limit), ours(grads, limit)
        assert clipped.pop("none") is None and str(clipped["b"].device) == "cpu:1"
        assert_all_close(clipped.values(), [param.grad.numpy() for param in params])
    assert_close(optim.global_norm(grads), norm.numpy())


def test_norms_of_halves_and_complex_numbers():
    assert_equal(optim.global_norm([np.float16([3000, 4000])]), np.float32(5000))
    assert_equal(optim.clip_by_global_norm(np.float16([3000, 4000]), 5), np.float16([3, 4]))
    assert optim.global_norm([3 + 4j]) == 5 and optim.clip_by_value(3 - 0.5j, 1) == 1 - 0.5j
    assert optim.global_norm({"a": None}) == 0


@eager_and_traced
def test_loss_scaling_follows_pytorchs_policy(run):
    options = {"init_scale": 8.0, "growth_interval": 2, "growth_factor": 4.0}
    params = [rt.Variable(np.float32([1, 2])), rt.Variable(np.float32([3]), device="cpu:1")]
    oracles = [torch.tensor(x.numpy(), requires_grad=True) for x in params]
    scaler = optim.LossScaler(optimizer := optim.AdamW(params, 0.1), **options)
    oracle, oracle_scaler = torch.optim.AdamW(oracles, 0.1), torch.amp.GradScaler("cpu", **options)

    def loss(params, factor):
        return (params[0] ** 2).sum() + (params[1] ** 3 * factor).sum()

    @run
    def step(factor):
        grads = rt.grad(lambda params: scaler.scale(loss(params, factor)))(params)
        return scaler.update(grads, transform=lambda grads: optim.clip_by_value(grads, 3.0))

    for factor in [0.1, np.inf, 0.1, -1.0, 0.2, np.nan, -np.inf, 0.3]:
        before = state_of(optimizer)
        assert step(factor) == np.isfinite(factor)
        if not np.isfinite(factor):
            np.testing.assert_equal(state_of(optimizer), before)
        oracle.zero_grad()
        oracle_scaler.scale(loss(oracles, factor)).backward()
        oracle_scaler.unscale_(oracle)
        torch.nn.utils.clip_grad_value_(oracles, 3)
        oracle_scaler.step(oracle), oracle_scaler.update()
        assert scaler.loss_scale == oracle_scaler.get_scale()
        assert_all_close(params, [x.detach().numpy() for x in oracles])
    assert optimizer.step_count == 5 and getattr(step, "trace_count", 1) == 1


@pytest.mark.parametrize(("scale", "gradient"), [(2.0**127, 0.0), (2.0**-126, np.nan)])
def test_the_scale_stays_positive_and_finite(scale, gradient):
    scaler = optim.LossScaler(optim.SGD(rt.Variable(0.0), 1), init_scale=scale, growth_interval=1)
    scaler.update(gradient)
    assert scaler.loss_scale == scale


def test_scaling_saves_a_gradient_that_float16_would_lose():
    v = rt.Variable(np.float16(0))
    scaler = optim.LossScaler(optim.SGD(v, 2.0**28))
    scaler.update(rt.grad(lambda v: scaler.scale(v.astype("float32") * 2.0**-28))(v))
    assert v == -1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_master_weights_keep_small_steps_and_yield_to_an_assignment(dtype):
    v = rt.Variable([1, 1], dtype=dtype)
    optimizer = optim.SGD(v, 2.0**-13)
    for step in range(32):
        if step == 31:
            v[1] = 5
        optimizer.update(rt.ones(2, dtype=dtype))
    assert v.tolist() == [1 - 2**-8, 5]


def test_the_stored_names():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    slots = [f"{slot}.0.weight" for slot in ("first_moment", "second_moment", "count")]
    for params in (model, model.parameters()):
        assert list(optim.AdamW(params)._cells()) == ["step_count", "lr", *slots]
    scaler = optim.LossScaler(optim.SGD({"net": model.astype("float16")}, optim.warmup(1, 1), momentum=0.5))
    inner = ["step_count", "velocity.net.0.weight", "master.net.0.weight"]
    assert list(scaler._cells()) == ["loss_scale", "good_steps", *[f"optimizer.{name}" for name in inner]]
    with pytest.raises(ValueError, match="named '1'"):
        optim.Adam({1: rt.Variable(0.0), "1": rt.Variable(0.0)})._cells()


def test_some_parameters_are_exempt_from_decay_also_in_a_copy():
    first = nn.LayerNorm(2)
    first.bias.assign(1)
    optimizer = optim.AdamW(first, 0.5, weight_decay=1, no_decay=lambda name, _: name == "bias")
    model, optimizer = copy.deepcopy((first, optimizer))
    optimizer.update({"weight": np.zeros(2), "bias": np.zeros(2)})
    assert (model.weight.tolist(), model.bias.tolist(), first.weight.tolist()) == ([0.5, 0.5], [1, 1], [1, 1])


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_update_is_one_pass_over_each_parameter(dtype):
    params = [rt.Variable(rt.ones(shape, dtype=dtype)) for shape in [(8, 6), (7,), (5, 3)]]
    optimizer = optim.AdamW(params, optim.warmup(optim.cosine_decay(0.1, 9), 2))
    grads = [rt.asarray(x) for x in params]
    # And one kernel for the scalars.
    assert len(rt.function(optimizer.update).lower(grads).kernels("c")) == len(params) + 1


def test_a_new_schedule_reaches_a_traced_step():
    v = rt.Variable(0.0)
    optimizer = optim.SGD(v, optim.exponential_decay(1, 0.5))
    step = rt.function(optim.LossScaler(optimizer, init_scale=1).update)
    step(-1.0), step(-1.0)
    optimizer.lr = 4
    step(-1.0)
    assert (v.item(), step.trace_count) == (5.5, 2)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda v: optim.SGD(v, 1, nesterov=True), "momentum"),
        (lambda v: optim.AdamW(v, weight_decay=-1), "weight_decay"),
        (lambda v: optim.AdamW(v, no_decay=["bias"]), "function"),
        (lambda v: optim.AdamW(v, "0.1"), "number"),
        (lambda v: optim.AdamW(nn.Sequential(*[nn.LayerNorm(1) for _ in range(4)])).update({}), "and 3 more"),
        (lambda v: optim.cosine_decay(1, 0), "steps"),
        (lambda v: optim.clip_by_global_norm(v, 0), "above 0"),
        (lambda v: optim.clip_by_value(v, np.nan), "above 0"),
        (lambda v: optim.global_norm({"a": 1}), r"grads\['a'\]"),
        (lambda v: optim.LossScaler(v), "optimizer"),
        (lambda v: optim.LossScaler(optim.Adam(v), backoff_factor=0), "backoff_factor"),
        (lambda v: optim.LossScaler(optim.Adam(v)).update(1.0, transform=lambda g: np.ones(2)), "shape"),
    ],
)
def test_misuse_changes_nothing(misuse, message):
    v = rt.Variable(1.0)
    with pytest.raises(rt.errors.Error, match=message):
        misuse(v)
    assert v == 1
