"""The ways round dispatch give the very bits that dispatch gives, and step aside when they must."""

import contextlib
import copy
import functools
import itertools
import operator
import types

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._autodiff import backward
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._compiler import recipes
from tensorrt_lite._core import dispatch, eager
from tensorrt_lite._core.op import REGISTRY
from tests.support import assert_equal
from tests.support.examples import CASES, call, sample

# A recipe is written at the second call, and only from the third on does nothing else happen.
CALLS = 3


def by_dispatch():
    """Under a cancellation manager every op takes the general path, though on the caller."""
    return rt.CancellationManager()


def assert_same_bits(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert (one is None) == (other is None)
        if one is not None:
            assert (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
            assert one.numpy().tobytes() == other.numpy().tobytes()


def assert_repeats_dispatch(compute):
    with by_dispatch():
        expected = compute()
    for _ in range(CALLS):
        assert_same_bits(compute(), expected)


def with_gradients(f, tensors, watched=None, asked=None):
    watched = tensors if watched is None else watched
    with rt.GradientTape() as tape:
        tape.watch(watched)
        result = f(*tensors)
    if not dtypes.is_differentiable(result.dtype):
        return [result]
    upstream = np.random.default_rng(1).normal(size=result.shape).astype(result.dtype)
    return [result, *tape.gradient(result, watched if asked is None else asked, upstream, "none")]


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: (calls.append(args), function(*args))[1])
    return calls


@pytest.mark.sampled(only={"float32"})
@pytest.mark.parametrize("dtype", ["float32", "float16", "complex128"])
def test_every_op_and_its_rules(dtype):
    checked = 0
    for case in [case.as_dtype(np.dtype(dtype)) for case in CASES if not case.op.many_outputs]:
        tensors, op = [rt.asarray(x) for x in sample(case, dtype)], functools.partial(call, case)
        try:
            with by_dispatch():
                rt.synchronize(with_gradients(op, tensors))
        except (TypeError, rt.errors.KernelError):
            continue
        for watched in [tensors, *[[x] for x in tensors if len(tensors) > 1]]:
            try:
                assert_repeats_dispatch(functools.partial(with_gradients, op, tensors, watched))
            except AssertionError as error:
                error.add_note(case.name)
                raise
        checked += 1
    assert checked > len(CASES) // 3


def test_no_param_is_a_float():
    """Signatures compare params with `==`, which takes -0.0 for 0.0."""
    leaves = [leaf for case in CASES if not case.op.many_outputs for leaf in tree.flatten(case.params)[0]]
    assert leaves
    assert not [leaf for leaf in leaves if isinstance(leaf, float | complex | np.inexact)]


def network(x, w, b, labels):
    hidden = rt.nn.layer_norm(rt.tanh(x @ w + b), b, b)
    return rt.nn.cross_entropy(rt.nn.relu(hidden) * hidden / (2 + hidden * hidden), labels)


def network_inputs(rows=64, dtype=np.float32):
    random = np.random.default_rng(0)
    floats = [rt.asarray(random.normal(size=shape).astype(dtype)) for shape in [(rows, 5), (5, 32), (32,)]]
    return [*floats, rt.asarray(random.integers(0, 32, rows))]


@pytest.mark.parametrize("asked", [slice(3), slice(1), slice(1, 3)])
def test_a_network_with_temporaries_large_enough_to_reuse(asked):
    tensors = network_inputs()
    before = [x.numpy() for x in tensors]
    assert_repeats_dispatch(lambda: with_gradients(network, tensors, tensors[:3], tensors[asked]))
    for tensor, array in zip(tensors, before, strict=True):
        assert_equal(tensor, array)


def test_a_warm_step_dispatches_nothing(monkeypatch):
    x, w, b, labels = network_inputs()
    variables = [rt.Variable(w), rt.Variable(b)]
    optimizer = rt.optim.Adam(variables)

    def step():
        with rt.GradientTape() as tape:
            loss = network(x, *variables, labels)
        optimizer.update(tape.gradient(loss, variables))

    for function in [step, rt.function(step)]:
        for _ in range(CALLS):
            function()
        with monkeypatch.context() as patch:
            ops, rules = count_calls(patch, eager, "run_op"), count_calls(patch, backward, "_by_rules")
            function()
            assert (ops, rules) == ([], [])
            with by_dispatch():
                function()
            assert ops


def test_broadcasts_and_dtypes_that_differ_only_in_one_operand_have_their_own_recipes():
    x = rt.asarray(np.linspace(1, 2, 6, dtype=np.float32).reshape(2, 3))
    others = [x[0], x[:, :1], x[0, 0], rt.astype(x, "float64"), rt.astype(x, "float16"), rt.astype(x, "int32"), x]
    for y in others:
        for pair in [(x, y), (y, x)]:
            for watched in [list(pair), [pair[0]], [pair[1]]]:
                assert_repeats_dispatch(lambda pair=pair, watched=watched: with_gradients(rt.divide, pair, watched))


@pytest.mark.parametrize("f", [rt.sin, rt.tanh, rt.sqrt])
def test_a_reused_temporary_leaves_the_order_of_a_later_sum_alone(f):
    random = np.random.default_rng(0)
    x, upstream = (rt.asarray(random.uniform(size=(48, 48)).astype(np.float32)) for _ in range(2))
    assert_repeats_dispatch(lambda: [rt.sum(rt.vjp(f, x.T)[1](upstream)[0], axis=0)])


def test_an_op_of_very_many_inputs_leaves_no_signature_behind():
    x, constants = rt.ones(1), [rt.ones(1)] * 2000
    assert_repeats_dispatch(lambda: with_gradients(lambda x: rt.concat([x, *constants]), [x]))
    assert max(map(len, dispatch._kernels)) < 100


def test_the_gradients_of_large_views_are_added_in_the_queue(monkeypatch):
    with rt.Context(inline_below=8):
        x, upstream = rt.ones(8), [rt.ones((2, 4)), rt.ones((4, 2))]
        rt.synchronize(x, upstream)
        slope = rt.vjp(lambda x: [rt.reshape(x, (2, 4)), rt.reshape(x, (4, 2))], x)[1]
        queued = count_calls(monkeypatch, eager, "_submit")
        for _ in range(CALLS):
            assert_equal(slope(upstream)[0], np.full(8, 2.0))
    assert [task.call.name for task, *_ in queued].count("add") == CALLS


def test_the_backward_pass_stops_at_a_source_that_is_one_of_many_outputs():
    x, without_derivative = rt.ones(3), rt.define_op("without_derivative", cpu=lambda x: x * 2)
    with rt.GradientTape() as tape:
        tape.watch(x)
        y = without_derivative(x)
        z = rt.sum(y * y)
    assert_equal(tape.gradient(z, y), np.full(3, 4.0))


def test_a_gradient_that_another_tape_follows_is_still_recorded():
    x = rt.asarray([0.5, 2.0])
    slope = rt.grad(lambda x: rt.sum(x * x * x))
    for _ in range(CALLS):
        assert_equal(slope(x), [0.75, 12.0])
    assert_equal(rt.grad(lambda x: rt.sum(slope(x)))(x), [3.0, 12.0])


def test_a_failed_total_spreads_past_a_recipe():
    x, bad = rt.asarray([1.0, 2.0]), rt.asarray([0, 7])

    @rt.custom_gradient
    def failing(x):
        return x + 0, lambda g: g[bad]

    for _ in range(CALLS):
        gradient = rt.grad(lambda x: rt.sum(x * x * x + failing(x)))(x)
        with pytest.raises(IndexError):
            gradient.numpy()


def test_a_persistent_tape_calls_a_gradient_function_once_for_each_gradient():
    calls, x = [], rt.asarray([1.0])

    @rt.custom_gradient
    def counted(x):
        return x + 0, lambda g: (calls.append(g), g)[1]

    with rt.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = counted(x)
    for _ in range(CALLS):
        tape.gradient(y, x)
    assert len(calls) == CALLS


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
@pytest.mark.parametrize(
    "make",
    [
        lambda params: rt.optim.SGD(params, 0.1),
        lambda params: rt.optim.SGD(params, lambda step: 0.1 / (1 + step), momentum=0.9, nesterov=True),
        lambda params: rt.optim.Adam(params, weight_decay=0.1, no_decay=lambda name, _: name == "1"),
        lambda params: rt.optim.AdamW(params, 0.01),
    ],
)
def test_optimizers(make, dtype):
    def train():
        random = np.random.default_rng(0)
        shapes = [(40, 40), (40, 40), ()]
        params = [rt.Variable(rt.astype(rt.asarray(random.normal(size=shape)), dtype)) for shape in shapes]
        optimizer = make(params)
        for _ in range(CALLS + 1):
            grads = [rt.astype(rt.asarray(random.normal(size=shape)), dtype) for shape in shapes]
            optimizer.update(grads)
        twin_params, twin = copy.deepcopy((params, optimizer))
        twin.update(grads)
        return [rt.asarray(x) for x in (*params, *twin_params, *grads)]

    with by_dispatch():
        expected = train()
    assert_same_bits(train(), expected)


def test_code_that_needs_numbers_or_state_gets_no_recipe():
    x, variable = rt.ones(3), rt.Variable(1.0)
    for code in [lambda x: [x * rt.sum(x).item()], lambda x: [x * variable], lambda y: [x * y]]:
        (recipe := recipes.Recipe("code")).write(code, [x], x.device)
        assert recipe.attempt([x._value], x.device, 100, may_queue=True) is None
    (recipe := recipes.Recipe("code")).write(lambda x: [x * 2], [x], x.device)
    assert recipe.attempt([x._value], x.device, 100, may_queue=True)[0].data.tolist() == [2, 2, 2]


def test_a_traced_call_that_fails_changes_no_variable_and_names_its_index():
    total = rt.Variable(0.0)

    @rt.function
    def step(scores, labels):
        total.assign_add(1)
        return rt.nn.cross_entropy(scores, labels)

    for _ in range(CALLS):
        step(rt.ones((2, 3)), rt.asarray([0, 1]))
    with pytest.raises(IndexError, match="Index 9"):
        step(rt.ones((2, 3)), rt.asarray([0, 9])).item()
    assert total.item() == CALLS


def test_a_traced_call_takes_strided_inputs_and_gives_distinct_results():
    both = rt.function(lambda x: (y := x + 1, rt.reshape(y * 1, (-1,)), rt.sum(y)))
    array = np.arange(6.0).reshape(2, 3)
    for x in [rt.asarray(array)] * CALLS + [rt.asarray(array.T).T, rt.broadcast_to(rt.asarray(array[0]), (2, 3))]:
        expected = x.numpy() + 1
        for actual, wanted in zip(both(x), [expected, expected.ravel(), expected.sum()], strict=True):
            assert_equal(actual, wanted)


def test_a_repeated_traced_call_follows_what_is_replaced_between_calls():
    x = rt.asarray([1.0, 2.0])
    model = types.SimpleNamespace(scale=rt.ones(2), pair=(rt.ones(2), 2), total=rt.Variable(np.zeros(2)))

    @rt.function
    def step(x):
        model.total.assign_add(x * model.scale + model.pair[0] * model.pair[1])

    changes = [{"scale": x + 1}, {"pair": (x + 2, 2)}, {"pair": (x + 2, 3)}, {"total": rt.Variable(x)}, {"scale": x}]
    for change in changes:
        vars(model).update(change)
        for _ in range(CALLS):
            before = rt.asarray(model.total)
            step(x)
            assert_equal(model.total - before, x * model.scale + model.pair[0] * model.pair[1])


def awkward(dtype):
    """Arrays and elements of `dtype`, its extremes among them."""
    if dtype.kind in "iu":
        numbers = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 3, 100]
    else:
        numbers = [0.1, -0.0, np.inf, -np.inf, 0.5, 1e4 / 3]
    with np.errstate(all="ignore"):
        array = np.array(numbers) * (1.1 + 0.7j if dtype.kind == "c" else 1) if dtype.kind in "fc" else numbers
        return rt.asarray(np.array(array, dtype))


def outcome(f, *operands):
    try:
        result = f(*operands)
        # NaNs differ in their signs.
        return result.dtype, result.shape, repr(result.tolist())
    except rt.errors.Error as error:
        return type(error)


WORDS = "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift lt le eq ne iadd imul itruediv iand"


@pytest.mark.parametrize("word", WORDS.split())
def test_operators_on_arrays_elements_and_numbers(word):
    random, operate = np.random.default_rng(0), getattr(operator, word)
    numbers = [True, 2, -1, 300, 2**63, 2**70, 0.5, 1e300, 1.5j, np.float32(0.5), np.uint8(3), np.complex64(2 + 1j)]
    tensors = [awkward(dtype) for dtype in dtypes.ALL]

    def draw():
        x, place = tensors[random.integers(len(tensors))], int(random.integers(6))
        number = numbers[random.integers(len(numbers))]
        return [lambda: x * True, lambda: x[place], lambda: x[place], lambda: number][random.integers(4)]

    for left, right in [(draw(), draw()) for _ in range(250)]:
        if isinstance(left(), rt.Tensor) or isinstance(right(), rt.Tensor):
            operands = left(), right()
            with by_dispatch():
                expected = outcome(operate, *operands)
            assert outcome(operate, left(), right()) == expected, (left(), right())


def test_products_of_strided_operands():
    random = np.random.default_rng(0)
    for dtype in ["float16", "float32", "float64", "complex64", "int8", "bool"]:
        x = rt.asarray((random.normal(size=(40, 40)) * 3).astype(dtype))
        parts = [x[3], x[:, 5], x[2, ::-1], x, x.T, x[::-1], x[:1], x[:, :1], x[0, :1] * -0.0, x[0, :1], x[None]]
        for left, right in itertools.product(parts, parts):
            with by_dispatch():
                expected = outcome(operator.matmul, left, right)
            assert outcome(operator.matmul, left, right) == expected


def test_a_ufunc_gives_new_memory():
    """Its result is written to in place, with no look at who else holds it."""
    for op in [op for op in REGISTRY.values() if getattr(op, "on_numpy", None)]:
        for dtype in dtypes.ALL:
            x = np.ones(3, dtype)
            with contextlib.suppress(TypeError), np.errstate(all="ignore"):
                assert not np.shares_memory(op.on_numpy(*[x] * len(op.input_names)), x), op


@pytest.mark.parametrize("number", [2**63, -(2**63), 2**70])
def test_a_function_of_a_huge_integer_alone(number):
    with by_dispatch():
        expected = outcome(rt.negative, number)
    assert outcome(rt.negative, number) == expected
