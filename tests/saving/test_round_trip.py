"""A loaded function does what the Python function does."""

import collections
import dataclasses
import linecache
import os
import stat

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._base import tree
from tensorrt_lite._compiler import executable
from tensorrt_lite._extension.library import DEFINED
from tests.saving import samples
from tests.saving.samples import SAMPLES, drawn, opened, save
from tests.support import assert_all_close, assert_close, assert_equal, run_python
from tests.support.examples import CASES, results, sample


@pytest.fixture
def path(tmp_path):
    return tmp_path / "f.safetensors"


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(executable, "_for_cpu", lambda graph: None)


def assert_same(actual, expected):
    (actual, structure), (expected, wanted) = tree.flatten(actual), tree.flatten(expected)
    assert structure == wanted
    for one, other in zip(actual, expected, strict=True):
        if isinstance(other, rt.Tensor):
            assert_close(one, other, ulps=256)
        else:
            assert type(one) is type(other) and np.array_equal(one, other)


def for_loaded(loaded, arguments):
    return [loaded.variables["scale"] if isinstance(x, rt.Variable) else x for x in arguments]


@pytest.mark.parametrize("make", SAMPLES)
def test_calls_give_what_eager_calls_give_also_after_saving_again(make, path):
    (f, arguments), (twin, own) = make(), make()
    loaded = rt.load_function(save(path, f, *arguments))
    for _ in range(2):
        assert_same(loaded(*for_loaded(loaded, arguments)), twin(*own))
        assert_same(arguments, own)
        rt.save_function(path, loaded)
        loaded, nodes = rt.load_function(path), len(loaded.graph.nodes)
        assert len(loaded.graph.nodes) == nodes


@pytest.mark.parametrize("make", [samples.windows, samples.loops, samples.custom_gradients, samples.users_op])
def test_transforms_give_what_they_give_of_the_python_function(make, path, uncompiled):
    f, (x, *rest) = make()
    loaded = rt.load_function(save(path, f, x, *rest))

    def transformed(function):
        def loss(x):
            return sum(rt.sin(y).sum() for y in tree.flatten(function(x, *rest))[0])

        second = rt.grad(lambda x: (rt.grad(loss)(x) ** 2).sum())
        batch = rt.stack([x, x / 2])
        return (
            rt.grad(loss)(x),
            rt.jvp(loss, (x,), (x,)),
            rt.vmap(loss)(batch),
            rt.function(rt.grad(loss))(x),
            second(x),
        )

    assert_same(transformed(loaded), transformed(f))


@pytest.mark.parametrize("case", CASES)
def test_every_example_of_every_op_survives(case, path, uncompiled):
    tensors = list(map(rt.asarray, sample(case)))

    def f(*xs):
        return results(case, *xs)

    assert_all_close(rt.load_function(save(path, f, *tensors))(*tensors), f(*tensors))


def test_a_new_process_runs_and_differentiates_it_and_names_the_line_without_the_source(tmp_path, path):
    source = tmp_path / "model.py"
    source.write_text(
        "import tensorrt_lite as rt\n"
        "weight = rt.Variable([1.0, -2.0, 3.0])\n"
        "def pick(x, at):\n"
        "    return rt.nn.relu(x * weight)[at] ** 2  # planted\n"
    )
    saving = f"""
        import model, numpy as np, tensorrt_lite as rt
        rt.save_function({str(path)!r}, rt.function(model.pick).lower(np.ones(3), np.zeros(2, int)))
    """
    assert run_python(saving, cwd=tmp_path).stderr == ""
    source.write_text("private\n" * 9)
    done = run_python(f"""
        import numpy as np, tensorrt_lite as rt
        f = rt.load_function({str(path)!r})
        x, at = rt.asarray([2.0, 1.0, 1.0]), np.array([0, 2])
        print(f.name, f(x, at).tolist(), (rt.grad(lambda x: f(x, at).sum())(x) + 0).tolist())
        print(rt.grad(lambda variables: f(x, at).sum())(f.variables)["weight"].tolist())
        f(x, at + 1).numpy()
    """)
    assert done.stdout == "pick [4.0, 9.0] [4.0, 0.0, 18.0]\n[8.0, 0.0, 6.0]\n"
    assert "Index 3 is out of range" in done.stderr and "private" not in done.stderr
    assert "called at model.py:4\n" in done.stderr
    assert not any(text.encode() in path.read_bytes() for text in ("planted", "relu(", tmp_path.name))


def test_files_that_it_names_are_never_read(path, monkeypatch):
    rt.save_function(path, rt.function(lambda x, at: x[at]).lower(drawn(2), np.array([0])), with_source=True)
    loaded = rt.load_function(path)
    asked = []
    monkeypatch.setattr(linecache, "getlines", lambda file, *_: asked.append(file) or [])
    site = loaded._routine.runner.graph.nodes[0].site
    assert "lambda x, at: x[at]" in str(site) and len(list(map(str, site.callers))) > 2
    with pytest.raises(IndexError, match=r"lambda x, at: x\[at\]"):
        loaded(drawn(2), np.array([2])).numpy()
    rt.save_function(path, loaded)
    assert "gather" in str(loaded.graph) and not asked
    assert b"x[at]" not in path.read_bytes() and b"site-packages" not in path.read_bytes()


def test_its_variables_are_its_own(path):
    class Model:
        def __init__(self):
            self.weight, self.calls = rt.Variable([1.0, 2.0]), rt.Variable(0, trainable=False)

        @rt.function
        def apply(self, x):
            self.calls.assign_add(1)
            return x * self.weight

    model = Model()
    rt.save_function(path, model.apply.lower(drawn(2)))
    loaded = rt.load_function(path)
    assert {name: x.trainable for name, x in loaded.variables.items()} == {"self.weight": True, "self.calls": False}
    loaded.variables["self.weight"].assign(5)
    assert loaded(np.ones(2)).tolist() == [5, 5] and loaded.variables["self.calls"].item() == 1
    assert model.weight.tolist() == [1, 2] and model.calls.item() == 0


def test_records_come_back_plain(path):
    Pair = collections.namedtuple("Pair", "first second")

    @dataclasses.dataclass
    class Box:
        content: object

    loaded = rt.load_function(save(path, lambda box, *, by: Box(Pair(box.content[0] * by, 1)), Box([drawn()]), by=1.0))
    for box in (Box([rt.asarray(2.0)]), {"content": [rt.asarray(2.0)]}):
        assert_same(loaded(box, by=3.0), {"content": (rt.asarray(6.0), 1)})


def test_floats_stay_variable_within_their_guards(path):
    loaded = rt.load_function(save(path, lambda x, a: x * (1 / a - 2) if a > 0 else x, drawn(2, dtype="float32"), 1.0))
    assert_equal(loaded(np.ones(2, np.float32), 0.125), np.full(2, 6, np.float32))
    for refused in (-1.0, 0.0):
        with pytest.raises(TypeError, match=f"a was 1.0 and is now {refused}"):
            loaded(np.ones(2, np.float32), refused)


def test_writes_travel_through_the_views_that_it_returns(path):
    def f(z, at):
        return z[1:].T.reshape(2, 2, 1), z.imag[at]

    z, expected, at = rt.zeros((3, 2), dtype=complex), np.zeros((3, 2), complex), rt.asarray([1, 0]).argmax()
    loaded = rt.load_function(save(path, f, z, at))
    for first, second in (loaded(z, at), f(expected, 0)):
        first[0] = 1
        second[1] = 2
    assert_equal(z, expected)


def test_only_the_tensors_that_it_uses_are_stored(path):
    tensors = {"used": drawn(2), "idle": drawn(1000)}
    save(path, lambda: min(tensors.values(), key=len) + 1)
    assert sum(array.size for array in opened(path)[1]) == 3


@pytest.mark.parametrize("make", [samples.training, samples.loops_gradient, samples.users_op, samples.halves])
def test_it_moves_between_a_gpu_and_the_cpu(make, path, gpu):
    for saved_on, loaded_on in (("gpu:0", "cpu:0"), ("cpu:0", "gpu:0")):
        with rt.Context(saved_on):
            f, arguments = make()
            save(path, f, *arguments)
            expected = f(*arguments)
        with rt.Context(loaded_on):
            loaded = rt.load_function(path)
            actual = loaded(*make()[1])
        assert_same(actual, expected)
        assert {str(x.device) for x in tree.flatten([actual, loaded.variables])[0]} == {loaded_on}
    assert {str(node.device) for node in rt.load_function(path, device="cpu").graph.nodes} == {"cpu:0"}


def test_a_users_op_has_to_be_registered_and_to_agree(path, monkeypatch):
    f, (x,) = samples.users_op()
    save(path, f, x)
    monkeypatch.delitem(DEFINED, "saved_stretch")
    with pytest.raises(rt.errors.NotFoundError, match="'saved_stretch', which is not registered"):
        rt.load_function(path)
    fitting = {"like": lambda x, gain, times: ((3 * times,), x.dtype), "adjoint": np.negative}
    for definition, text in [
        ({"cpu": np.copy}, r"expected float64\[6\] among the results .* got float64\[3\]"),
        ({"cpu": np.copy, "like": lambda x: x}, "like raised TypeError"),
        ({"cpu": np.copy, "like": fitting["like"]}, "has no adjoint"),
        ({"gpu": np.copy, **fitting}, "kernel for GPUs only"),
    ]:
        rt.define_op("saved_stretch", **definition)
        with pytest.raises(rt.errors.Error, match=text):
            rt.load_function(path)


def unsavable():
    base, x = rt.zeros(4), drawn(3)
    view, seen = base[1:], rt.ones(())
    untraced = rt.custom_gradient(lambda x: (x, lambda g: g.numpy()))

    def write_to_view(x):
        view[...] = x

    def count(x):
        seen[...] = seen.item() + 1

    return [
        (untraced, [x], "custom gradient as a graph"),
        (lambda x, model: x, [x, object()], "the argument model is a object"),
        (lambda x: len, [x], "a result is a builtin_function"),
        (lambda a, b: a + b, [x, x], "a tensor of its own for each"),
        (lambda xs: xs.append(1), [[x]], "changes a list"),
        (write_to_view, [x], "is a view or has views"),
        (count, [x], "has read the numbers of a tensor"),
        (lambda: rt.ones((1,) * 33), [], "number of axes is 33, and the limit is 32"),
    ]


def test_what_a_file_cannot_hold_is_refused_and_an_earlier_file_stays(path):
    earlier = save(path, rt.sin, drawn(2)).read_bytes()
    for f, arguments, text in unsavable():
        with pytest.raises(ValueError, match=text):
            save(path, f, *arguments)
    with pytest.raises(TypeError, match=r"Pass function\(f\).lower"):
        rt.save_function(path, rt.function(rt.sin))
    assert path.read_bytes() == earlier


@pytest.mark.parametrize(("step", "error"), [("fsync", OSError), ("replace", OSError), ("fsync", KeyboardInterrupt)])
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(path, monkeypatch, step, error):
    def fail(*_):
        raise error

    earlier = save(path, rt.sin, drawn(2)).read_bytes()
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(error):
        save(path, rt.cos, drawn(2))
    assert path.read_bytes() == earlier and list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_permissions(path):
    save(path, rt.sin, drawn(2)).chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    save(link, rt.cos, drawn(2))
    assert link.is_symlink() and rt.load_function(path).name == "cos" and stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(ValueError, match="is a folder"):
        save(path.parent, rt.cos, drawn(2))
    with pytest.raises(FileNotFoundError, match="absent/f"):
        save(path.parent / "absent" / "f", rt.cos, drawn(2))


def test_a_loaded_discrete_draw_refuses_a_gradient_for_its_parameter(tmp_path):
    rng, one = rt.random.default_rng(0), rt.asarray(1.0)
    traced = rt.function(lambda rate, x: rng.poisson(rate) + rate + x**2)
    rt.save_function(tmp_path / "f", traced.lower(one, one.copy()))
    loaded = rt.load_function(tmp_path / "f")
    assert rt.grad(loaded, 1)(one, 3.0) == 6
    with pytest.raises(rt.errors.NoGradientError, match="discrete draw"):
        rt.grad(loaded)(one, rt.asarray(3.0))


def test_a_state_with_plain_tensors_is_an_argument_like_any_dict(tmp_path):
    layer = rt.nn.Linear(2, 2)
    layer.scale = rt.asarray([2.0, 3.0])
    state = layer.state_dict()
    rt.save_function(tmp_path / "f", rt.function(lambda state: state["scale"] * state["bias"]).lower(state))
    assert_close(rt.load_function(tmp_path / "f")(state), np.array([2.0, 3.0]) * layer.bias.numpy())
