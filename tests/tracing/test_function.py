"""A traced call against the same call made eagerly: arguments, results, errors, caches and devices."""

import collections
import copy
import dataclasses
import gc
import math
import types
import warnings
import weakref

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._tracing import function as function_module
from tensorrt_lite._tracing.call.arguments import Arguments
from tensorrt_lite.errors import PerformanceWarning, PlacementError, PlacementWarning
from tests.support import assert_equal

pytestmark = pytest.mark.usefixtures("mode")

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    data: object
    scale: float


def vector(dtype="float64"):
    return rt.asarray([1, 2, 3], dtype=dtype)


def count_traces(f, calls):
    """Check each call against eager code."""
    traced = rt.function(f)
    for args in calls:
        assert_equal(traced(*args), f(*args))
    return traced.trace_count


def test_shapes_dtypes_and_ints_pick_a_trace_and_numbers_do_not():
    x = vector()
    assert count_traces(lambda a, n: a * n, [(x, 2), (x + 1, 2), (x, 3), (x, 2), (vector("float32"), 2)]) == 3
    assert count_traces(lambda a: a * 2, [(x,), (x[:2],), (x[1:],)]) == 2


def test_pytrees_go_in_and_come_out():
    @rt.function
    def f(batch, *, extra):
        return {"pair": Pair(batch.data * batch.scale, extra["k"]), "batch": Batch([None, "text"], batch.scale / 2)}

    for scale in (2.0, 4.0):
        result = f(Batch(vector(), scale), extra={"k": 7})
        assert_equal(result["pair"].left, vector() * scale)
        assert (result["pair"].right, result["batch"]) == (7, Batch([None, "text"], scale / 2))
        assert type(result["batch"].scale) is float
    assert f.trace_count == 1


def test_arrays_are_inputs_and_are_copied():
    f, source = rt.function(lambda a: a * 2), np.ones(3)
    first = f(source)
    source[:] = 4
    assert_equal(f(source), [8.0] * 3)
    assert_equal(first, [2.0] * 3)
    assert f.trace_count == 1


def test_each_instance_has_its_own_state_in_a_traced_method():
    @dataclasses.dataclass
    class Model:
        k: float

        @rt.function
        def apply(self, x):
            return x * self.k

    first, second = Model(2.0), Model(3.0)
    for model in (first, second, first, second):
        assert_equal(model.apply(vector()), vector() * model.k)
    assert first.apply.trace_count == 2
    assert "multiply" in str(first.apply.lower(vector()).graph)


def test_a_deep_copy_of_a_model_traces_its_own_state():
    class Model:
        def __init__(self):
            self.k, self.apply = 2.0, rt.function(self.forward)

        def forward(self, x):
            return x * self.k

    first = Model()
    first.apply(vector())
    second = copy.deepcopy(first)
    second.k = 3.0
    for model in (first, second):
        assert_equal(model.apply(vector()), vector() * model.k)


def test_fusion_keeps_shapes():
    doubled, total = rt.function(lambda a, b: (a * 2, a * 2 + b))(vector(), rt.ones((2, 3)))
    assert_equal(doubled, [2.0, 4.0, 6.0])
    assert_equal(total, [[3.0, 5.0, 7.0]] * 2)


def test_fusion_keeps_dtypes_and_constants():
    third, x = 1 / 3, vector("float32")
    assert count_traces(lambda a, p, q: a * (p * q), [(x, 0.1, 0.7), (x, 1e200, 1e-190)]) == 1
    assert count_traces(lambda a: a * third, [(x,), (vector(),)]) == 2


def test_no_unsafe_simplification():
    assert_equal(rt.function(lambda a: a * 0)(rt.asarray([math.inf, math.nan, 2])), [math.nan, math.nan, 0])
    assert_equal(rt.function(lambda a: 1 / (a + 0.0))(rt.asarray([-0.0] * 3)), [math.inf] * 3)


def test_equal_scalars_of_other_types_or_signs_get_their_own_results():
    mask = rt.asarray([True, False, True])
    assert count_traces(lambda a, k: a * k, [(mask, k) for k in (1, 1.0, True, 0.0, -0.0)]) == 3
    assert count_traces(lambda a, k: a * math.copysign(1, k), [(vector(), 0.0), (vector(), -0.0)]) == 2


def test_later_calls_leave_earlier_results_alone():
    add_one = rt.function(lambda a: a + 1)
    results = [add_one(rt.full(3, float(n))) for n in (1, 2, 3, 4)]
    assert [result.tolist() for result in results] == [[n] * 3 for n in (2, 3, 4, 5)]


@pytest.mark.parametrize(
    ("scale", "traces"),
    [
        (lambda k: k, 1),
        (lambda k: 1 - abs(-k) ** 2 / 3, 1),
        (lambda k: k if isinstance(k, float) else 0.0, 1),
        (lambda k: 2.0 if k > 1 else k, 2),
        (lambda k: max(k, 0.3), 2),
        (lambda k: math.exp(k), 3),
        (lambda k: float(int(k)), 2),
        (lambda k: float(f"{k:.1f}"), 3),
        (lambda k: np.sqrt(k), 3),
        (lambda k: np.float32(2) * k, 3),
        (lambda k: np.ones(3, np.float32) * k, 3),
        (lambda k: np.array([k, 1, 2]), 3),
        (lambda k: rt.asarray([k, 1, 2]), 1),
    ],
)
def test_a_float_is_a_run_time_value_until_its_number_is_needed(scale, traces):
    x = vector("float32")
    assert count_traces(lambda a, k: a * scale(k), [(x, k) for k in (0.25, 0.5, 1.5, 0.25)]) == traces


def test_a_float_is_weak_and_a_numpy_scalar_is_not():
    calls = [(vector("float32"), k) for k in (0.1, np.float64(0.1), np.float64(0.2), 0.2)]
    assert count_traces(lambda a, k: a * k, calls) == 2


def test_float_arithmetic_fails_as_in_python():
    f = rt.function(lambda a, k: a * (1 / k))
    f(vector(), 2.0)
    with pytest.raises(ZeroDivisionError):
        f(vector(), 0.0)
    assert_equal(f(vector(), 0.5), [2.0, 4.0, 6.0])


@pytest.mark.parametrize("use", [bool, float, lambda t: t.item(), lambda t: 1 if t > 0 else 0])
def test_strict_code_cannot_branch_on_a_traced_value(use):
    with pytest.raises(TypeError, match=r"cond.*while_loop.*scan"):
        rt.function(lambda a: use(a.sum()), strict=True)(vector())


def test_a_value_that_is_kept_has_each_calls_numbers():
    kept = []
    f = rt.function(lambda a: kept.append(a * 2))
    f(vector())
    f(vector() + 1)
    assert [x.tolist() for x in kept] == [[2, 4, 6], [4, 6, 8]]


def test_state_that_is_rebound_to_a_traced_value_goes_from_call_to_call():
    state = types.SimpleNamespace(h=vector())

    @rt.function(strict=True)
    def step(a):
        state.h = state.h * a

    for _ in range(3):
        step(vector())
    assert (state.h.tolist(), step.trace_count) == ([1, 16, 81], 1)


def test_a_shape_error_is_raised_at_the_call_and_leaves_the_function_usable():
    f = rt.function(lambda a, b: a * b)
    with pytest.raises(rt.errors.ShapeError):
        f(vector(), rt.ones(2))
    assert_equal(f(vector(), vector()), [1.0, 4.0, 9.0])


@pytest.mark.parametrize("is_used", [True, False])
def test_a_failing_op_names_its_line_even_if_unused(is_used):
    @rt.function
    def f(a, positions):
        picked = a[positions]
        return picked if is_used else None

    f(vector(), rt.asarray([0, 1, 2]))
    with pytest.raises(IndexError, match=r"picked = a\[positions\]"):
        f(vector(), rt.asarray([0, 1, 9]))
        rt.synchronize()


def test_repeated_retracing_warns_once_and_names_the_argument():
    f = rt.function(lambda batch: None)
    with pytest.warns(PerformanceWarning, match=r"batch\['x'\] was .*4.* and is now .*5") as caught:
        for size in range(1, 9):
            f({"x": rt.ones(size)})
    assert [warning.filename for warning in caught] == [__file__]


def test_repeated_retracing_names_the_state():
    config = types.SimpleNamespace()
    f = rt.function(lambda: config.rate)
    with pytest.warns(PerformanceWarning, match="config.rate was 3 and is now 4"):
        for config.rate in range(5):
            assert f() == config.rate


@pytest.mark.parametrize("is_argument", [True, False])
def test_caches_are_bounded(is_argument):
    f = rt.function(lambda given=0: rt.ones(2) * (given + number), strict=True)
    with warnings.catch_warnings(action="ignore", category=PerformanceWarning):
        for number in range(function_module.MAX_TRACES + 10):
            f(number) if is_argument else f()
    limit = function_module.MAX_TRACES if is_argument else function_module.MAX_TRACES_OF_A_SIGNATURE
    assert sum(map(len, f._traces.values())) == limit


def test_a_body_whose_guards_never_hold_is_not_traced_at_each_call():
    config = types.SimpleNamespace()
    f = rt.function(lambda a: a * config.rate)
    with pytest.warns(PerformanceWarning, match="config.rate"):
        for config.rate in range(100):
            assert_equal(f(vector()), vector() * config.rate)
    count = f.trace_count
    for _ in range(100):
        f(vector())
    assert count < 10 and f._find(Arguments((vector(),), {}, current_scope()), current_scope()).routine


def test_a_trace_keeps_no_tensor_alive():
    w, x = vector(), vector()
    f = rt.function(lambda a: (a * w, a[1:]))
    references = [weakref.ref(t) for t in (w, x, *f(x))]
    w = x = None
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_a_nested_function_joins_the_outer_graph():
    inner = rt.function(lambda a, k: a * k)
    outer = rt.function(lambda a, k: inner(a, k) + 1)
    for k in (2.0, 3.0):
        assert_equal(outer(vector(), k), vector() * k + 1)
    assert (outer.trace_count, inner.trace_count) == (1, 0)


@pytest.mark.cpu_only
def test_lower_shows_the_simplified_graph_and_runs_nothing():
    count = rt.Variable(vector())

    @rt.function
    def f(a):
        rt.exp(a)
        count.assign_add(a * a + a * a)

    program = f.lower(vector())
    assert [node.op for node in program.graph.nodes] == ["multiply", "add", "add"]
    assert len(program.kernels("c")) == 1
    assert_equal(count, vector())
    f(vector())
    assert f.trace_count == 1
    with pytest.raises(ValueError, match="no target 'fortran'"):
        program.kernels("fortran")


def test_the_device_scope_and_the_context_are_guards(mode):
    f, x = rt.function(lambda: rt.ones(3) * 2), vector()
    for _ in range(2):
        assert f().device == x.device
        with rt.device("cpu:1"):
            assert str(f().device) == "cpu:1"
        with mode.context(device="cpu:1"):
            assert str(f().device) == "cpu:1"
    assert f.trace_count == 2


def there_and_back(a):
    doubled = a * 2
    with rt.device("cpu:1"):
        far = doubled + 1
    return far, far.to_device(a.device) * doubled


def test_a_graph_can_span_devices():
    for actual, expected in zip(rt.function(there_and_back)(vector()), there_and_back(vector()), strict=True):
        assert_equal(actual, expected)
        assert actual.device == expected.device


def test_the_copy_policy_holds_in_a_trace(mode):
    f, x = rt.function(there_and_back), vector()
    f(x)
    with mode.context(placement="explicit"), pytest.raises(PlacementError, match="add runs on cpu:1"):
        f(x)
    with mode.context(placement="warn"), pytest.warns(PlacementWarning, match="add runs on cpu:1"):
        f(x)


def test_a_float_stays_a_run_time_value_in_numpys_functions():
    f, x = rt.function(lambda x, rate: np.where(x > 0, np.multiply(rate, x), rate)), rt.asarray([2.0, -1.0])
    assert ([f(x, rate).tolist() for rate in (0.5, 3.0)], f.trace_count) == ([[1, 0.5], [6, 3]], 1)
