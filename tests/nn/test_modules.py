"""Modules: their names and state, and what transforms and traced functions make of them."""

import copy
import dataclasses
import functools
import itertools
import pickle

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import nn
from tests.support import assert_all_close, assert_close, assert_equal

X = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)


class Net(nn.Module):
    def __init__(self):
        self.first = nn.Linear(3, 3)
        self.rest = {"h": [nn.Sequential(nn.BatchNorm1d(3), nn.silu, nn.Dropout(rng=rt.random.default_rng(1)))]}
        self.last = nn.Linear(3, 3, bias=False)
        self.last.weight = self.first.weight

    def forward(self, x):
        return self.last(self.rest["h"][0](self.first(x)))


NAMES = ["first.weight", "first.bias", "rest.h.0.0.weight", "rest.h.0.0.bias"]
STATISTICS = [f"rest.h.0.0.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")]


def loss(model, x=X):
    return (model(x) ** 2).sum()


def assert_same(actual, expected, ulps=64):
    assert list(actual) == list(expected)
    assert_all_close(actual.values(), expected.values(), ulps, floor=1)


@pytest.fixture(autouse=True)
def seeded():
    rt.random.seed(0)


@pytest.fixture
def uncompiled(monkeypatch):
    """Guards do not depend on the compiler, which would take most of these tests' time."""
    monkeypatch.setattr("tensorrt_lite._compiler.executable._for_cpu", lambda graph: None)


def test_names():
    model = Net()
    model.first.parent = model
    assert list(model.parameters()) == NAMES
    assert list(model.state_dict()) == [*NAMES, *STATISTICS, "last.weight"]
    assert list(model._cells()) == [*model.state_dict(), "rest.h.0.2.rng.state"]
    assert list(model.modules()) == ["", "first", "rest.h.0", "rest.h.0.0", "rest.h.0.2", "last"]
    model.rest["h.0"] = nn.Sequential(nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"rest\.h\.0\.0\.weight"):
        model.parameters()


def test_repr():
    model = Net()
    model.gain = rt.Variable(rt.ones(3))
    assert repr(model).splitlines() == [
        "Net(",
        "  first: Linear(in_features=3, out_features=3)",
        "  rest.h.0: Sequential(",
        "    0: BatchNorm1d(num_features=3)",
        "    1: silu",
        "    2: Dropout()",
        "  )",
        "  last: Linear(in_features=3, out_features=3, bias=False)",
        "  gain: float64[3]",
        ")",
    ]


def test_state_goes_in_and_out():
    source, model = Net(), Net()
    source(X)
    state = source.state_dict()
    source.first.bias.assign(7)
    model.load_state_dict(state)
    assert_same(model.state_dict(), state, 0)
    assert (model.first.bias != 7).all()
    model.load_state_dict({name: x.numpy() for name, x in state.items() if name != "first.weight"})
    model.load_state_dict({"first.bias": np.ones(3), "other": 0}, strict=False)
    assert_equal(model.first.bias, np.ones(3, np.float32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first.bias": None, "bias": X[0]}, "lacks 'first.bias', and should not have 'bias'"),
        ({STATISTICS[1]: X[0, :1]}, r"running_var is float32\[3\], but the state has float32\[1\]"),
        ({STATISTICS[2]: 0.5}, "num_batches_tracked is int64"),
        ({"last.weight": X[:3]}, "first.weight and last.weight are one variable"),
        ({"last.weight": "text"}, "last.weight"),
    ],
)
def test_a_bad_state_changes_nothing(change, message):
    model = Net()
    before = model.state_dict()
    with pytest.raises(rt.errors.Error, match=message):
        model.load_state_dict({name: x for name, x in (Net().state_dict() | change).items() if x is not None})
    assert_same(model.state_dict(), before, 0)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: m.to_device("cpu:0"), lambda m: m.astype("f4")],
)
def test_a_copy_is_independent_and_keeps_its_ties(duplicate):
    model = Net()
    twin = duplicate(model)
    assert twin.last.weight is twin.first.weight and list(twin.parameters()) == NAMES
    assert not set(twin._cells().values()) & set(model._cells().values())
    assert_equal(twin(X), model(X))


def test_conversions_reach_plain_tensors(gpu):
    model = Net().eval()
    model.table = rt.ones(2)
    replica, half = model.to_device("cpu"), model.astype("float16")
    assert {str(x.device) for x in (replica.table, *replica.state_dict().values())} == {"cpu:0"}
    assert str(model.first.weight.device) == str(half.first.weight.device) == "gpu:0" and not replica.training
    assert [x.dtype.name for x in half.state_dict().values()][3:7] == ["float16", "float32", "float32", "int64"]
    assert half.table.dtype == np.float16
    replica.load_state_dict(model.state_dict())


def test_a_tied_weight_gets_the_sum_of_its_gradients():
    model = Net()
    untied = copy.deepcopy(model)
    untied.last.weight = copy.copy(untied.first.weight)
    apart = rt.grad(loss)(untied)
    apart["first.weight"] += apart.pop("last.weight")
    assert_same(rt.grad(loss)(model), apart)


def test_modules_in_a_pytree_share_a_variable_under_its_first_name():
    model = Net()
    pytree = {"a": model.first, "b": [model.last, rt.Variable(2.0)]}
    gradient = rt.grad(lambda p: p["b"][0](p["a"](X)).sum() * p["b"][1])(pytree)
    assert (list(gradient["a"]), gradient["b"][0]) == (["weight", "bias"], {})
    expected = model.first.weight - gradient["a"]["weight"]
    rt.optim.SGD(pytree, 1.0).update(gradient)
    assert_close(model.last.weight, expected)


def by_tape(model):
    with rt.GradientTape() as tape:
        value = loss(model)
    return tape.gradient(value, model)


def in_a_scan(model):
    return rt.scan(lambda total, x: (total + loss(model, x), None), np.float32(0), X[None])[0]


@pytest.mark.parametrize(
    "gradient",
    [
        by_tape,
        lambda m: rt.vjp(loss, m)[1](np.float32(1))[0],
        rt.jacobian(loss),
        rt.grad(rt.recompute_grad(loss)),
        rt.grad(rt.function(loss)),
        rt.function(rt.grad(rt.recompute_grad(loss))),
        lambda m: rt.grad(lambda m: loss(rt.function(m)))(m),
        rt.function(rt.grad(in_a_scan)),
        lambda m: rt.function(rt.grad(lambda m, p: rt.cond(p, loss, lambda m: -loss(m), m)))(m, rt.asarray(True)),
    ],
)
def test_every_way_gives_one_gradient_and_advances_the_state_once(gradient, uncompiled):
    model = Net()
    twin, plain = copy.deepcopy(model), copy.deepcopy(model)
    for _ in range(2):
        assert_same(gradient(model), rt.grad(loss)(twin))
        plain(X)
    assert_same(model.state_dict(), plain.state_dict())
    assert_close(model(X), plain(X))


def test_forward_mode_and_second_derivatives():
    model = Net().eval().astype("float64")
    tangents = {name: nn.init.normal(x.shape, dtype="float64") for name, x in reversed(model.parameters().items())}
    gradient, along = rt.jvp(rt.grad(loss), (model,), (tangents,))
    slope = sum((gradient[name] * tangents[name]).sum() for name in NAMES)
    assert_close(rt.jvp(loss, (model,), (tangents,))[1], slope)
    rows = rt.hessian(loss)(model)
    products = {a: sum(rt.tensordot(rows[a][b], t, axes=t.ndim) for b, t in tangents.items()) for a in NAMES}
    assert_same(along, products)


def test_per_example_gradients():
    model = Net().eval()
    each = rt.vmap(rt.grad(loss), in_axes=(None, 0))(model, X[:, None])
    assert_same({name: g[2] for name, g in each.items()}, rt.grad(loss)(model, X[2:3]))
    with pytest.raises(ValueError, match="None in in_axes"):
        rt.vmap(loss)(model, X)
    with pytest.raises(TypeError, match="another value from each member"):
        rt.vmap(model.train())(X.reshape(2, 2, 3))


def test_check_gradients_varies_the_parameters(uncompiled):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    before = model.state_dict()
    rt.check_gradients(lambda m, x: m(x) * sum(p.sum() for p in m.parameters().values()), (model, X))
    rt.check_gradients(lambda m: rt.tanh(m(X[0])), (model[1],), order=2, traced=False)
    with pytest.raises(rt.errors.GradientCheckError, match=r"args\[0\]\['1.bias'\]"):
        rt.check_gradients(lambda m: m(X) + rt.stop_gradient(m[1].bias), (model,), traced=False)
    assert_same(model.state_dict(), before, 0)


def test_frozen_variables_are_not_parameters():
    model = Net()
    model.last.freeze()
    model.first.bias = rt.Variable(model.first.bias, trainable=False)
    assert list(rt.grad(loss)(model)) == NAMES[2:]
    assert list(model.unfreeze().parameters()) == [NAMES[0], *NAMES[2:]]


def test_a_dataclass_module_is_not_taken_apart():
    @dataclasses.dataclass
    class Scaled(nn.Module):
        gain: rt.Variable

        def forward(self, x):
            return self.gain * x

    assert rt.grad(loss)(Scaled(rt.Variable(3.0)), 1.0) == {"gain": 6}


CHANGES = {
    "eval": lambda m: m.eval(),
    "one layer's mode": lambda m: m.rest["h"][0][2].eval(),
    "p": lambda m: setattr(m.rest["h"][0][2], "p", 0.1),
    "generator": lambda m: setattr(m.rest["h"][0][2], "rng", rt.random.default_rng(2)),
    "eps": lambda m: setattr(m.rest["h"][0][0], "eps", 1.0),
    "momentum": lambda m: setattr(m.rest["h"][0][0], "momentum", None),
    "variable": lambda m: setattr(m.last, "weight", rt.Variable(X[:3])),
    "tensor": lambda m: setattr(m.last, "weight", rt.asarray(X[:3])),
    "bias": lambda m: setattr(m.last, "bias", rt.Variable(X[0])),
    "layer": lambda m: setattr(m, "last", nn.LayerNorm(3)),
    "function": lambda m: m.rest["h"][0].__setitem__(1, nn.relu),
    "forward": lambda m: setattr(m.last, "forward", nn.relu),
    "unused variable": lambda m: setattr(m.first, "extra", rt.Variable(1.0)),
    "unused layer": lambda m: m.rest["h"].append(nn.LayerNorm(3)),
    "frozen": lambda m: m.first.freeze(),
}


class Trainer(nn.Module):
    def __init__(self, model):
        self.model = model

    @rt.function
    def gradient(self):
        return rt.grad(loss)(self.model)


@pytest.mark.parametrize(("change", "way"), list(zip(CHANGES, itertools.cycle(["argument", "closure", "self"]))))
def test_no_state_goes_stale(change, way, uncompiled):
    model = Net()
    twin, of_argument = copy.deepcopy(model), rt.function(rt.grad(loss))
    traced = {
        "argument": lambda: of_argument(model),
        "closure": rt.function(lambda: rt.grad(loss)(model)),
        "self": rt.function(Trainer(model).gradient.__wrapped__),
    }[way]
    assert_same(traced(), rt.grad(loss)(twin))
    for one in (model, twin):
        CHANGES[change](one)
    assert_same(traced(), rt.grad(loss)(twin))
    assert_same(model.state_dict(), twin.state_dict())


def test_the_settings_of_spatial_layers_are_guards(uncompiled):
    model, image = nn.Sequential(nn.Conv2d(1, 1, 2), nn.MaxPool2d(1)), X[None, None]
    traced = rt.function(model)
    for layer, stride in [(0, (1, 1)), (0, (2, 1)), (1, (1, 2))]:
        model[layer].stride = stride
        assert_close(traced(image), model(image))


def test_both_modes_keep_their_traces(uncompiled):
    model = Net()
    traced = rt.function(model)
    for training in (True, False) * 3:
        model.train(training)
        model.load_state_dict(Net().state_dict())
        twin = copy.deepcopy(model)
        assert_close(traced(X), twin(X))
    assert traced.trace_count == 2


def test_a_mode_that_is_set_in_a_traced_function_is_set_at_every_call(uncompiled):
    model = Net()
    evaluate = rt.function(lambda: model.eval()(X))
    for _ in range(3):
        model.train()
        assert_close(evaluate(), model(X))
        assert not any(part.training for part in model.modules().values())
    assert evaluate.trace_count == 1


def test_what_a_module_only_counts_or_logs_is_no_guard(uncompiled):
    class Logged(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.gain

    model = Logged(3, 1)
    model.calls, model.gain, model.history = 0, 1, []
    step = rt.function(lambda: (loss(model), rt.optim.global_norm(model.parameters())))
    for _ in range(3):
        model.history.append(step()[0])
    model.gain = 2
    assert step()[0] == 4 * model.history[0] and step.trace_count == 2


def test_a_saved_module_names_its_variables(tmp_path, uncompiled):
    model = Net()
    program = rt.function(model).lower(X)
    assert set(program.variables) == {*NAMES, *STATISTICS}
    assert "model.first.bias" in rt.function(lambda x: model(x)).lower(X).variables
    rt.save_function(tmp_path / "net", program)
    loaded = rt.load_function(tmp_path / "net")
    for _ in range(2):
        assert_close(loaded(X), model(X))
    assert_close(loaded.variables[STATISTICS[0]], model.state_dict()[STATISTICS[0]])


@pytest.mark.parametrize("wrap", [rt.recompute_grad, rt.function, functools.partial, rt.vmap])
def test_a_wrapped_module_is_trained_saved_and_converted(wrap):
    inner, last = nn.Linear(3, 3), nn.Linear(3, 2)
    model, gradient = nn.Sequential(wrap(inner), last), rt.grad(lambda model: rt.sum(model(X) ** 2))
    expected = gradient(nn.Sequential(inner, last))
    assert list(model.state_dict()) == list(gradient(model)) == list(expected)
    assert_all_close(list(gradient(model).values()), list(expected.values()))
    assert "0: Linear" in repr(model) and not model.eval().modules()["0"].training
    double = model.astype("float64")
    inner.weight.assign(0.0)
    assert_close(gradient(double)["0.weight"].astype("float32"), expected["0.weight"])


def test_freezing_a_wrapped_module_traces_again():
    inner = nn.Linear(3, 3)
    model = nn.Sequential(rt.recompute_grad(inner), nn.Linear(3, 2))
    gradient = rt.function(rt.grad(lambda model: rt.sum(model(X))))
    assert "model.0.weight" in gradient.lower(model).variables
    inner.freeze()
    assert list(gradient(model)) == ["1.weight", "1.bias"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: model.to_device("cpu")])
def test_the_functions_of_a_copy_use_the_copy(clone):
    outside = {"gain": 2.0, "layer": nn.Linear(3, 3)}
    outside["itself"] = outside

    class Closing(nn.Module):
        def __init__(self):
            self.layer = layer = nn.Linear(3, 3)
            self.ways = [rt.recompute_grad(self.forward), lambda x: self.layer(x), lambda x, f=layer: f(x)]
            self.inner = nn.Sequential(lambda x: layer(x))
            self.other = lambda x: outside["itself"]["gain"] * x

        def forward(self, x):
            return self.layer(x)

    model = Closing()
    twin, before = clone(model), model(X)
    twin.layer.bias.assign_add(1.0)
    for mine, its in zip([*model.ways, model.inner], [*twin.ways, twin.inner], strict=True):
        assert_all_close([mine(X), its(X)], [before, before + 1])
    assert twin.other is model.other


def test_load_state_dict_takes_what_save_wrote(tmp_path):
    model, other = Net(), Net()
    model(X)
    rt.save(tmp_path / "net", model)
    other.load_state_dict(rt.load(tmp_path / "net"))
    assert_equal(other(X), model(X))


@pytest.mark.parametrize(
    "misuse",
    [
        rt.stop_gradient,
        rt.optim.global_norm,
        lambda model: rt.scan(lambda model, _: (model, None), {"model": model}, length=2),
        lambda model: rt.while_loop(lambda _: False, lambda state: state, (0, model)),
    ],
)
def test_a_module_in_the_place_of_numbers_is_named(misuse):
    with pytest.raises(rt.errors.DTypeError, match=r"got a module \(Sequential\).*close over"):
        misuse(nn.Sequential(nn.Linear(1, 1)))


def test_a_function_is_saved_with_the_module_that_it_closes_over(tmp_path):
    model = Net()
    with pytest.raises(rt.errors.ArgumentError, match=r"argument model is a Net.*close over"):
        rt.save_function(tmp_path / "f", rt.function(lambda model, x: model(x)).lower(model, X))
    rt.save_function(tmp_path / "f", rt.function(lambda x: model(x)).lower(X))
    assert "model.first.bias" in rt.load_function(tmp_path / "f").variables


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: nn.gelu(X, "none"), "True or False as approximate"),
        (lambda: Net().train("eval"), "True or False as mode"),
        (lambda: nn.LayerNorm(3, eps=-5)(X), "eps must be"),
        (lambda: nn.BatchNorm1d(3, eps=np.nan)(X), "eps must be"),
        (lambda: rt.optim.SGD(Net(), rt.asarray(-1.0)), "lr must be at least 0"),
        (lambda: rt.optim.SGD(Net(), rt.ones(2)), "lr must be one number"),
        (lambda: rt.optim.SGD(Net(), rt.Variable(0.1)), "would not follow a variable"),
        (lambda: rt.optim.SGD(Net(), 0.1).update(Net().freeze().parameters()), "needs the module"),
        (lambda: rt.optim.clip_by_value(X, None), "limit must be a number"),
    ],
)
def test_settings_that_would_give_wrong_numbers_are_refused(misuse, words):
    with pytest.raises(rt.errors.Error, match=words):
        misuse()
