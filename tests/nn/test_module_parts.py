"""Whatever a module holds, and however it changes, is trained and saved."""

import collections
import copy
import functools
import pickle
import types

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import nn, optim
from tensorrt_lite._checkpoints import document
from tensorrt_lite.nn import _traversal
from tests.support import assert_all_close, assert_close, assert_equal

X = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)
pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture
def uncompiled(monkeypatch):
    rt.random.seed(0)
    monkeypatch.setattr("tensorrt_lite._compiler.executable._for_cpu", lambda graph: None)


def loss(model):
    return (model(X) ** 2).mean()


def numbers(model):
    return [x.numpy() for x in model.state_dict().values()]


class Box:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


class SlottedBox:
    __slots__ = ("layer",)
    __init__, __call__ = Box.__init__, Box.__call__


def through(holder, key):
    return Box(lambda x: holder[key](x))


HOLDERS = {
    "closure": lambda layer: lambda x: layer(x),
    "default": lambda layer: lambda x, f=layer: f(x),
    "method": lambda layer: layer.forward,
    "method of an object": lambda layer: Box(layer).__call__,
    "partial": lambda layer: functools.partial(lambda f, x: f(x), layer),
    "object": Box,
    "slots": SlottedBox,
    "wrapped closure": lambda layer: rt.recompute_grad(lambda x: layer(x)),
    "traced closure": lambda layer: rt.function(lambda x: layer(x)),
    "closure in a partial": lambda layer: functools.partial(lambda fs, x: fs[0](x), (lambda x: layer(x),)),
    "deque": lambda layer: through(collections.deque([layer]), 0),
    "mapping": lambda layer: through(collections.UserDict(a=layer), "a"),
    "array": lambda layer: through(np.array([Box(layer)]), 0),
    "namespace": lambda layer: (lambda space: lambda x: space.layer(x))(types.SimpleNamespace(layer=layer)),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_layer_is_trained_saved_and_copied_wherever_it_is_held(hold, tmp_path):
    plain = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    first, second = copy.deepcopy(list(plain))
    model = nn.Sequential(first, hold(second))
    twin, before = copy.deepcopy(model), model(X)
    for one in (plain, model):
        optim.SGD(one, 0.1).update(rt.grad(loss)(one))
    assert_all_close([second.weight, model(X), twin(X)], [plain[1].weight, plain(X), before])
    assert not model.eval().training and not second.training
    rt.save(tmp_path / "model", model)
    assert_equal(rt.load(tmp_path / "model", like=twin)(X), model(X))


def test_only_what_a_function_uses_is_a_part_and_a_parent_never_is():
    class Parent(nn.Module):
        def __init__(self, other):
            self.child = nn.Sequential(lambda x: self.head(x), nn.LayerNorm(3), self.forward)
            self.head = nn.Linear(3, 3)
            self.borrowed = lambda x: other.used(x) * other.width

    other = types.SimpleNamespace(used=nn.Linear(3, 3, bias=False), unused=nn.Linear(3, 3), width=3)
    model = Parent(other)
    model.trainer = Box(nn.Linear(1, 1))
    model.trainer.optimizer = optim.SGD(model.trainer.layer, 0.1)
    model.child.freeze()
    assert list(model.parameters()) == ["head.weight", "head.bias", "borrowed.other.used.weight"]
    model.blocks = {nn.Linear(1, 1)}
    with pytest.raises(rt.errors.ArgumentTypeError, match="blocks is a set"):
        model.parameters()


@pytest.mark.parametrize("run", [lambda f: f, rt.function])
def test_numbers_that_are_set_in_a_variables_place_go_into_it(run):
    layer = nn.Linear(3, 2)
    weight, expected = layer.weight, layer.weight.numpy()

    @run
    def shrink():
        layer.weight = layer.weight * 0.5
        layer.weight += 1

    for _ in range(3):
        shrink()
        expected = expected * 0.5 + 1
    layer.bias = [1, 2]
    assert layer.parameters()["weight"] is weight and getattr(shrink, "trace_count", 1) == 1
    assert_all_close(layer.parameters().values(), [expected, np.float32([1, 2])])
    layer.weight = X.astype(float)
    assert_equal(layer.parameters()["weight"], X)


def test_what_would_lose_a_variable_is_refused():
    layer = nn.Linear(3, 2)
    with pytest.raises(rt.errors.GradientCutError, match="del the attribute"):
        rt.grad(lambda bias: setattr(layer, "bias", bias))(rt.ones(2))
    kept, layer.bias = layer.bias, rt.zeros(2)
    with pytest.raises(rt.errors.StateError, match="is put back"):
        layer.bias = kept
    layer.gains = [rt.Variable(1.0)]
    layer.gains[0] = layer.gains[0] * 0.5
    with pytest.raises(rt.errors.StateError, match=r"gains\.0 was a variable"):
        layer.parameters()
    boxed = nn.Sequential(Box(rt.Variable(1.0)))
    boxed[0].layer = boxed[0].layer * 0.5
    with pytest.raises(rt.errors.StateError, match=r"0\.layer was a variable"):
        boxed.parameters()


def test_freezing_holds_for_the_variables_that_were_there():
    layer = nn.Linear(3, 2).freeze()
    gradient = rt.function(rt.grad(lambda layer: loss(layer) * layer.gain))
    layer.gain, layer.bias = rt.Variable(2.0), rt.Variable(layer.bias)
    assert list(gradient(layer)) == list(copy.deepcopy(layer).parameters()) == ["bias", "gain"]
    assert list(pickle.loads(pickle.dumps(layer)).parameters()) == ["bias", "gain"]
    assert gradient(layer.freeze()) == {}


class Features(nn.Module):
    def __init__(self):
        self.projection, self.head = nn.init.normal((3, 5)), nn.Linear(5, 1)
        self.shifts = (rt.random.default_rng().normal(size=5).numpy(), nn.init.normal(()))
        self.last, self.history = None, []

    def forward(self, x):
        self.last = self.seen = rt.asarray(x)
        return self.head(rt.sin(self.last @ self.projection + self.shifts[0]) + self.shifts[1])


def by_manager(path, source, target):
    manager = rt.CheckpointManager(path)
    manager.save(1, {"model": source})
    manager.restore({"model": target})


@pytest.mark.parametrize(
    "carry",
    [
        lambda path, source, target: target.load_state_dict(source.state_dict()),
        lambda path, source, target: (rt.save(path, source), rt.load(path, like=target)),
        lambda path, source, target: (rt.save(path, source), target.load_state_dict(rt.load(path))),
        by_manager,
    ],
)
def test_tensors_and_arrays_are_saved_though_they_come_and_change_shape(carry, tmp_path):
    source, fresh, used = Features(), Features(), Features()
    source.history += [loss(source), loss(source) + 1]
    used(X[:1])
    kept = used.last
    for number, target in enumerate((fresh, used)):
        carry(tmp_path / str(number), source, target)
        assert_all_close([target.last, target.seen, *target.history], [X, X, *source.history])
        assert_equal(target(X), source(X))
        assert type(target.shifts[0]) is np.ndarray
    assert_equal(kept, X[:1])


def test_what_a_traced_call_leaves_in_an_attribute_is_saved_as_after_an_eager_one(tmp_path):
    model = Features()
    twin = copy.deepcopy(model)
    rt.function(model)(X)
    twin(X)
    rt.save(tmp_path / "model", model)
    assert_equal(rt.load(tmp_path / "model")["last"], twin.last)


def test_a_traced_function_copies_one_models_tensors_to_another():
    source, target = Features(), Features()
    rt.function(source)(X)
    rt.function(lambda: target.load_state_dict(source.state_dict()))()
    assert_equal(target(X), source(X))


def test_a_file_of_the_first_release_lacks_tensors_and_held_layers(tmp_path, monkeypatch):
    def state(held):
        model = nn.Linear(3, 2)
        vars(model).update(held)
        return {"model": model, "optimizer": optim.Adam(model)}

    old = state({})
    rt.save(tmp_path / "new", old)
    with monkeypatch.context() as patch:
        patch.setattr(document, "_ATTRIBUTES_KEY", "other")
        rt.save(tmp_path / "old", old)
    assert_equal(rt.load(tmp_path / "old", like=state({"table": rt.ones(2)}))["model"](X), old["model"](X))
    with pytest.warns(RuntimeWarning, match="lacks 'model.box.layer.weight'"):
        loaded = rt.load(tmp_path / "old", like=state({"box": Box(nn.Linear(1, 1))}))
    assert_equal(loaded["model"](X), old["model"](X))
    with pytest.raises(rt.errors.ArgumentError, match=r"lacks 'model\.box\.layer\.weight'"):
        rt.load(tmp_path / "new", like=state({"box": Box(nn.Linear(1, 1))}))


def test_a_loose_load_says_what_it_passed_over():
    report = nn.Linear(3, 2).load_state_dict({"bias": X[0, :2], "model.weight": X[:2]}, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["weight"], ["model.weight"])


def by_tape(model):
    with rt.GradientTape() as tape:
        value = loss(model)
    return tape.gradient(value, model.parameters())


@pytest.mark.parametrize("run", [lambda f: f, rt.function])
@pytest.mark.parametrize(
    "gradient",
    [
        by_tape,
        rt.function(rt.grad(loss)),
        lambda model: {name: g / 2 for name, g in optim.clip_by_global_norm(rt.grad(loss)(model), 1.0).items()},
    ],
)
def test_an_optimizer_refuses_the_gradients_of_a_twin(gradient, run):
    model = nn.Linear(3, 2)
    optimizer = optim.SGD(model, 1.0)
    update = run(lambda grads: optimizer.update(grads))
    update(gradient(model))
    before, foreign = numbers(model), gradient(copy.deepcopy(model))
    for misuse in (update, optim.LossScaler(optimizer).update):
        with pytest.raises(rt.errors.ArgumentError, match=r"params\['weight'\] was taken for another variable"):
            misuse(foreign)
    update({str(name): g for name, g in foreign.items()})
    assert_close(model.weight, before[0] - foreign["weight"])


def test_gradients_are_told_apart_in_any_pytree():
    a, b = nn.Linear(3, 2), nn.Linear(3, 2)
    with pytest.raises(rt.errors.ArgumentError, match="another variable"):
        optim.SGD([a, b], 0.1).update([rt.grad(loss)(b), rt.grad(loss)(a)])
    with pytest.raises(rt.errors.ArgumentError, match="another variable"):
        optim.SGD({"w": [a.bias]}, 0.1).update(rt.grad(lambda p: p["w"][0].sum())({"w": [b.bias]}))
    optimizer, foreign = optim.SGD(a.parameters().values(), 1.0), list(rt.grad(loss)(b).values())
    with pytest.raises(rt.errors.ArgumentError, match="another variable"):
        optimizer.update(foreign)
    expected = a.bias - foreign[1]
    optimizer.update([g.copy() for g in foreign])
    assert_equal(a.bias, expected)


@pytest.mark.filterwarnings("ignore::tensorrt_lite.errors.PerformanceWarning")
@pytest.mark.parametrize("run", [lambda f: f, rt.function])
def test_an_optimizer_follows_its_model_and_its_settings(run):
    torch = pytest.importorskip("torch")
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    optimizer, oracle = optim.SGD(model, 0.1), torch.optim.SGD([torch.zeros(1)], 0.1)
    step, twins = run(lambda: optimizer.update(rt.grad(loss)(model))), {}

    def tune(**settings):
        oracle.param_groups[0].update(settings)
        for name, value in settings.items():
            setattr(optimizer, name, value)

    for change in [
        lambda: tune(momentum=0.5),
        lambda: model.__setitem__(1, nn.Linear(3, 2)),
        model[0].freeze,
        lambda: tune(weight_decay=0.3, nesterov=True),
        model.unfreeze,
        lambda: tune(momentum=0),
    ]:
        change()
        for _ in range(2):
            params = [twins.setdefault(x._cell, torch.tensor(x.numpy())) for x in model.parameters().values()]
            for param, g in zip(params, rt.grad(loss)(model).values(), strict=True):
                param.grad = torch.tensor(g.numpy())
            oracle.param_groups[0]["params"] = params
            oracle.step(), step()
            assert_all_close(model.parameters().values(), [x.numpy() for x in params], 16, floor=1)


def test_a_checkpoint_has_the_slots_of_a_new_layer_and_of_a_frozen_one(tmp_path):
    def state():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
        return model, optim.Adam(model, 0.1)

    (model, optimizer), (twin, its_optimizer) = state(), state()
    model[1] = nn.Linear(3, 2)
    optimizer.betas, optimizer.eps = its_optimizer.betas, its_optimizer.eps = (0.5, 0.6), 0.1
    optimizer.update(rt.grad(loss)(model))
    model[0].freeze()
    rt.save(tmp_path / "state", (model, optimizer))
    rt.load(tmp_path / "state", like=(twin, its_optimizer))
    optimizer.update(rt.grad(loss)(model.unfreeze()))
    its_optimizer.update(rt.grad(loss)(twin))
    assert_all_close(twin.state_dict().values(), numbers(model), 0)


@pytest.mark.parametrize(
    ("make", "name", "words"),
    [
        (lambda v: optim.Adam(v), "learning_rate", "choices are: lr, weight_decay, no_decay, betas, eps"),
        (lambda v: optim.Adam(v), "momentum", "Adam has no setting 'momentum'"),
        (lambda v: optim.SGD(v, 1), "weightdecay", "Did you mean 'weight_decay'"),
        (lambda v: optim.SGD(v, 1), "momentum", "less than 1"),
        (lambda v: optim.LossScaler(optim.SGD(v, 1)), "growth", "no setting"),
        (lambda v: rt.CheckpointManager("memory://run"), "max_to_keep", "choices are: keep"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(make, name, words):
    with pytest.raises(rt.errors.Error, match=words):
        setattr(make(rt.Variable(0.0)), name, 5)


def test_a_loaded_function_is_trained_as_a_layer(tmp_path):
    layer = nn.Linear(3, 2)
    rt.save_function(tmp_path / "layer", rt.function(layer).lower(X))
    gradient = rt.grad(loss)(nn.Sequential(rt.load_function(tmp_path / "layer")))
    assert_all_close([gradient["0.weight"], gradient["0.bias"]], rt.grad(loss)(layer).values())


OUTSIDE = {"layers": []}
DATA = rt.ones(3)


def through_a_global(x):
    return OUTSIDE["layers"][0](x * DATA)


def with_layers_outside():
    OUTSIDE["layers"][:] = [nn.Linear(3, 3)]
    enclosed = nn.Linear(3, 3)

    class Base(nn.Module):
        shared = nn.Linear(3, 3)

        def inner(self, x):
            return self.shared(x)

    class InClass(Base):
        def forward(self, x):
            return self.inner(x)

    class ByType(Base):
        def forward(self, x):
            return type(self).shared(x)

    class Enclosing(nn.Module):
        def forward(self, x):
            return enclosed(x)

    class Global(nn.Module):
        def forward(self, x):
            return through_a_global(x)

    layers = Base.shared, Base.shared, enclosed, OUTSIDE["layers"][0]
    return list(zip((InClass(), ByType(), Enclosing(), Global()), layers, strict=True))


@pytest.mark.parametrize("which", range(4))
def test_a_layer_that_only_the_code_names_is_trained_saved_and_never_shared_unseen(which, tmp_path):
    module, layer = with_layers_outside()[which]
    model, x, before = nn.Sequential(module), np.random.default_rng(0).normal(size=3), layer.weight.numpy()
    assert len(model.state_dict()) == 2
    rt.save(tmp_path / "model", model)
    optimizer = rt.optim.SGD(model, lr=1)
    rt.function(lambda: optimizer.update(rt.grad(lambda model: model(x).sum())(model)))()
    np.testing.assert_allclose(layer.weight.numpy(), before - x, atol=1e-6)
    rt.load(tmp_path / "model", model)
    np.testing.assert_array_equal(layer.weight.numpy(), before)
    if which:
        with pytest.raises(rt.errors.StateError, match="would share"):
            copy.deepcopy(model)
        layer.freeze()
    twin = copy.deepcopy(model)
    assert list(twin.state_dict()) == list(model.state_dict())
    assert not {id(x) for x in twin.parameters().values()} & {id(layer.weight)}


def test_a_parent_that_a_child_names_is_no_part_of_the_child():
    class Child(nn.Module):
        def forward(self, x):
            return parent[0](x)

    parent = nn.Sequential(nn.Linear(3, 3), Child())
    assert list(parent.parameters()) == ["0.weight", "0.bias"] and not parent[1].parameters()


class Recurrent(nn.Module):
    def __init__(self, wrap):
        self.state, self.wrap = None, wrap
        self.first = rt.Variable([0.5, -1.0])

    def forward(self, rows):
        self.state = self.wrap(self.first)
        for row in rows:
            self.state = self.wrap(rt.asarray(self.state).reshape(2) * row)
        return rt.sum(self.state)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,)])
def test_a_state_that_starts_from_a_learned_one_does_not_write_to_it(wrap):
    model, rows = Recurrent(wrap), np.random.default_rng(0).normal(size=(3, 2))
    for _ in range(2):
        np.testing.assert_allclose(model(rows).item(), rows.prod(0) @ [0.5, -1])
        np.testing.assert_allclose(rt.grad(lambda model: model(rows))(model)["first"].numpy(), rows.prod(0))
    model.state = wrap(model.first)
    model.first = model.first * 2
    assert [x.tolist() for x in model.parameters().values()] == [[1, -2]]


def test_a_variable_that_was_renamed_is_still_assigned_to():
    layer = nn.Linear(1, 1)
    layer.offset = bias = layer.bias
    del layer.bias
    layer.offset = rt.asarray([3.0])
    assert layer.offset is bias and bias.tolist() == [3]


def test_views_of_every_class_are_saved(tmp_path):
    def made(table):
        layer = nn.Linear(1, 1)
        layer.table, layer.rows = rt.numpy.asarray(table), list(rt.zeros((12, 2)))
        layer.rows[0][...] = table
        return layer

    mine, other = np.array([1.0, 2.0]), np.zeros(2)
    rt.save(tmp_path / "layer", made(mine))
    loaded = rt.load(tmp_path / "layer", like=made(other))
    assert loaded.table.tolist() == loaded.rows[0].tolist() == [1, 2] and not other.any()


def test_a_vocabulary_is_not_walked_item_by_item(monkeypatch):
    layer, visits, visit = nn.Linear(1, 1), [], _traversal.Search._visit
    layer.words = types.SimpleNamespace(merges=[(str(i), b"a") for i in range(1000)])
    monkeypatch.setattr(_traversal.Search, "_visit", lambda *args: visits.append(visit(*args)))
    assert len(layer.parameters()) == 2 and len(visits) < 10
    layer.words.merges[500] = ("a", nn.Linear(1, 1))
    assert len(layer.parameters()) == 4
