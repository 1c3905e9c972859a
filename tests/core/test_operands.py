"""A nested sequence that holds tensors is the tensor that `asarray` makes of it, wherever it is an operand."""

import collections
import contextlib
import inspect
import itertools
import re
from typing import Any

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.numpy as tnp
from tensorrt_lite._ir.recorder import interpret
from tensorrt_lite._ops.methods import OPERATORS
from tests.numpy.calls import CALLS, Call
from tests.numpy.test_functions import ELEMENTWISE, OURS, leaves

Pair = collections.namedtuple("Pair", "first second")


class Homemade:
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, place):
        return self.items[place]


def nested(x, kinds=(collections.deque, list, tuple)):
    return kinds[0](nested(row, (*kinds[1:], kinds[0])) for row in x) if x.ndim else x


def traced(f, step):
    # Compiling a thousand graphs would take minutes, and tell no more.
    graph = rt.function(f).lower(step)._routine.runner.graph
    return interpret(graph, [step._value] * len(graph.inputs))[0].result()


TRANSFORMS = {
    "grad": lambda f, step: rt.grad(f)(step),
    "jvp": lambda f, step: rt.jvp(f, (step,), (1.0,))[1],
    "vmap": lambda f, step: rt.vmap(f, randomness="same")(rt.stack([step, step + 1e-3])),
    "function": traced,
}


def total(results):
    """One number that each element has a say in."""
    tensors = [x for x in leaves(results) if isinstance(x, rt.Tensor)]
    weighted = [rt.where(rt.isfinite(x), x, 0).reshape(-1) @ np.cos(1 + np.arange(x.size)) for x in tensors]
    return sum((x.real + x.imag for x in weighted), rt.zeros(()))


def outcome(transform, call, arrays, form):
    def f(step):
        return total(call(*[form(x + step * x if x.dtype.char in "dD" else rt.asarray(x)) for x in arrays]))

    try:
        return np.asarray(transform(f, rt.asarray(0.0)))
    except rt.errors.Error as error:
        return type(error)


def assert_pytrees_act_as_tensors(call, arrays, form=nested, names=tuple(TRANSFORMS)):
    for name in names:
        transform = TRANSFORMS[name]
        expected, actual = (outcome(transform, call, arrays, each) for each in (lambda x: x, form))
        if isinstance(expected, type) or isinstance(actual, type):
            assert actual is expected, name
        else:
            np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-12, err_msg=name)


SQUARE, ROW = np.array([[0.9, 0.2], [0.2, 0.6]]), np.array([0.3, 0.7])
CUBE = np.stack([SQUARE, SQUARE**2])
GUESSES = [SQUARE, ROW, np.array([1, 0]), np.array([True, False]), CUBE[:1], CUBE, CUBE[None], CUBE[:, None]]
GUESSES += [np.array([2, 3]), np.array([0.3, 0.7, 0.4]), np.array([[1, 0], [0, 0]]), np.stack([CUBE, CUBE])]
GUESSES += [np.array(0.4)]
# For the parameters that have no default and are no operands.
SETTINGS = {"shape": (2, 2), "axes": (1, 0), "axis": 0, "dtype": "float32", "device": "cpu", "n": 2, "num": 3}
SETTINGS |= {"source": 0, "destination": 1, "shift": 1, "repetitions": 2, "pad_width": 1, "index": 0, "p": 0.5}
SETTINGS |= {"kernel_size": 1, "output_size": 1, "newshape": (4,), "k": 1, "num_segments": 2}
RANDOM = {name: getattr(rt.random.Generator, name) for name in dir(rt.random.Generator) if name[0] != "_"}
FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (rt, rt.linalg, rt.fft, rt.special, rt.nn, tnp.linalg, tnp.fft)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
} | {f"random.{name}": method for name, method in RANDOM.items() if name != "shuffle"}


def operands_of(name):
    """The parameters that take an array. The drop-in does not say, and has them first."""
    parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
    if ".numpy." in name:
        return [p for p in parameters if p.default is p.empty and p.annotation is not int and p.name != "arrays"]
    return [p for p in parameters if p.annotation in (Any, Any | None) and p.name not in ("dtype", "stream")]


def caller(name, chosen):
    function = FUNCTIONS[name]
    parameters = inspect.signature(function).parameters.values()

    def call(*operands):
        given, args, kwargs = dict(zip([p.name for p in chosen], operands, strict=True)), [], {}
        for p in parameters:
            if p.name == "self":
                args.append(rt.random.default_rng(0))
            elif p.name == "rng":
                kwargs["rng"] = rt.random.default_rng(0)
            elif p.name in given or (p.default is p.empty and p.kind is not p.VAR_KEYWORD):
                value = given[p.name] if p.name in given else SETTINGS[p.name]
                is_by_position = p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)
                args.append(value) if is_by_position else kwargs.update({p.name: value})
        return function(*args, **kwargs)

    return call


def works(call, arrays):
    with contextlib.suppress(rt.errors.Error):
        total(call(*map(rt.asarray, arrays))).item()
        return True
    return False


def valid_calls(name):
    """A call with the operands that are needed, and one with each further one that some guess suits."""
    operands = operands_of(name)
    needed = [p for p in operands if p.default is p.empty]
    guesses = itertools.chain(([x] * len(needed) for x in GUESSES), itertools.product(GUESSES, repeat=len(needed)))
    arrays = next((xs for xs in itertools.islice(guesses, 200) if works(caller(name, needed), xs)), None)
    assert arrays is not None, "No guess is a valid call. Add one."
    yield caller(name, needed), arrays
    for extra in [p for p in operands if p not in needed]:
        call = caller(name, [*needed, extra])
        yield from itertools.islice(((call, [*arrays, x]) for x in GUESSES if works(call, [*arrays, x])), 1)


# These take functions, pytrees, files, shapes or dtypes, where the annotation is the same.
NO_OPERANDS = {"benchmark", "can_cast", "cond", "define_op", "finfo", "from_dlpack", "function", "identity_n", "iinfo"}
NO_OPERANDS |= {"load", "result_type", "save", "scan", "stop_gradient", "synchronize", "vjp", "vmap", "while_loop"}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", [n for n in FUNCTIONS if operands_of(n) and n.split(".")[-1] not in NO_OPERANDS])
def test_a_function_takes_nested_operands(name):
    for call, arrays in valid_calls(name):
        assert_pytrees_act_as_tensors(call, arrays)


@pytest.mark.parametrize("name", [*OPERATORS, "divmod", "lt", "le", "gt", "ge", "eq", "ne"])
def test_an_operator_takes_a_nested_operand(name):
    array = np.array([[3, 1], [2, 1]]) if name in ("and", "or", "xor", "lshift", "rshift") else SQUARE
    methods = [method for side in ("", "r", "i") if hasattr(rt.Tensor, method := f"__{side}{name}__")]

    def call(other):
        return [getattr(rt.asarray(array[::-1]), method)(other) for method in methods]

    assert_pytrees_act_as_tensors(call, [array])


DROP_IN = CALLS + [Call(f"{name}({'p, v' if OURS[name].nin == 2 else 'p'})", "") for name in ELEMENTWISE]


def takes_pytrees(call, name):
    """Whether NumPy gives for a list what it gives for the array. It does not for `out`, or `self` of a method."""

    def by_numpy(form):
        arrays = {key: x.copy() for key, x in call.arrays.items()}
        with np.errstate(all="ignore"):
            result = call.run(np, arrays | {name: form(arrays[name])})
        return repr((result, [x for key, x in arrays.items() if key != name]))

    with contextlib.suppress(Exception):
        return call.arrays[name].size > 1 and by_numpy(lambda x: nested(x, (list,))) == by_numpy(np.copy)
    return False


@pytest.mark.sampled(5)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", [call for call in DROP_IN if call.arrays and not re.search(r"\* m|share", call.name)])
def test_the_drop_in_takes_nested_operands_where_numpy_does(call):
    names = [name for name in call.arrays if takes_pytrees(call, name)]

    def run(*operands):
        tensors = {name: rt.asarray(x) for name, x in call.arrays.items() if name not in names}
        return [call.run(tnp, tensors | dict(zip(names, operands, strict=True))), *tensors.values()]

    if names:
        # Most functions have several calls, among which the transforms take turns.
        turn = list(TRANSFORMS)[DROP_IN.index(call) % 4]
        assert_pytrees_act_as_tensors(run, [call.arrays[name] for name in names], lambda x: nested(x, (list,)), [turn])


@pytest.mark.parametrize("kind", [list, tuple, collections.deque, collections.UserList, Homemade, Pair._make])
def test_any_kind_of_sequence_keeps_its_gradient(kind, mode):
    weights = np.random.default_rng(0).normal(size=(2, 2))

    def f(x):
        rows, written = kind([kind([x, 2.0]), kind([np.float32(1), x * x])]), rt.zeros((2, 2))
        written[...] = rows
        return (rt.asarray(weights) * rows).sum() + rt.mean(rows) + (written * weights).sum()

    slope = 2 * (weights[0, 0] + 6 * weights[1, 1]) + 7 / 4
    x = rt.asarray(3.0)
    for got in rt.grad(f)(x), rt.jvp(f, (x,), (1.0,))[1], rt.function(rt.grad(f))(x), rt.vmap(rt.grad(f))(x[None]):
        assert got.item() == pytest.approx(slope)


def test_variables_in_a_list_are_followed():
    u, w = rt.Variable(2.0), rt.Variable(5.0)
    with rt.GradientTape() as tape:
        y = rt.prod([u, w]) + u + w
    assert [g.item() for g in tape.gradient(y, [u, w])] == [6, 3]


class Wrapper:
    def __init__(self, x):
        self.x = x

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.x)


def in_object_array(x):
    holder = np.empty(1, object)
    holder[0] = x
    return holder


@pytest.mark.parametrize("hide", [Wrapper, lambda x: [Wrapper(x)], in_object_array])
@pytest.mark.parametrize("convert", [rt.sum, lambda x: rt.asarray(x, dtype="float64").sum()])
def test_a_tensor_that_an_object_hides_is_refused(hide, convert):
    with pytest.raises((rt.errors.GradientCutError, rt.errors.DTypeError)):
        rt.grad(lambda x: x + convert(hide(x)))(3.0)


@pytest.mark.parametrize("leaf", [1.0, "tensor"])
@pytest.mark.parametrize("use", [rt.asarray, rt.sum, tnp.array, lambda x: rt.ones(1) + x, tnp.shape, tnp.block])
def test_a_cyclic_or_very_deep_operand_is_refused(leaf, use):
    leaf = rt.asarray(1.0) if leaf == "tensor" else leaf
    cyclic, deep = [leaf], leaf
    cyclic += [cyclic, cyclic]
    for _ in range(5000):
        deep = [deep]
    for operand in cyclic, deep:
        with pytest.raises(rt.errors.ShapeError, match="contains itself, or is nested more than 64 deep"):
            use(operand)


TAKE_PYTREES = {
    "grad": lambda pytree, _: rt.grad(lambda x: 1.0)(pytree),
    "function": lambda pytree, _: rt.function(lambda x: 1.0)(pytree),
    "vmap": lambda pytree, _: rt.vmap(lambda x: x)(pytree),
    "scan": lambda pytree, _: rt.scan(lambda state, _: (state, None), pytree, length=1),
    "save": lambda pytree, folder: rt.save(folder / "pytree", pytree),
    "shape": lambda pytree, _: rt.zeros(pytree),
}


@pytest.mark.parametrize("name", TAKE_PYTREES)
def test_a_cyclic_or_very_deep_pytree_is_refused(name, tmp_path):
    cyclic, deep = {"x": rt.ones(1)}, rt.ones(1)
    cyclic["again"] = [cyclic, cyclic]
    for _ in range(2500):
        deep = {"inner": [deep]}
    for pytree in cyclic, deep:
        with pytest.raises(rt.errors.Error, match=r"nested more than 100 deep|depth of the pytree|integer"):
            TAKE_PYTREES[name](pytree, tmp_path)


def test_a_programs_own_endless_recursion_is_reported_as_that():
    def endless(x):
        return endless(x)

    with pytest.raises(RecursionError):
        rt.grad(endless)(1.0)


def test_a_cast_to_an_integer_type_cuts_no_gradient():
    for cast in tnp.int64, tnp.intp, tnp.uint8:
        assert rt.grad(lambda x, cast=cast: x[cast(x)].sum())(np.array([1.2, 1.7, 0.1])).tolist() == [1, 2, 0]


def test_a_module_that_holds_a_very_deep_pytree_is_refused():
    layer, deep = rt.nn.Linear(1, 1), []
    for _ in range(5000):
        deep = [deep]
    with pytest.raises(rt.errors.ArgumentError, match="nested more than 100 deep"):
        layer.extra = deep
        repr(layer)
