"""Every function of the drop-in against NumPy's."""

import inspect
import re
import warnings

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.numpy as tnp
from tensorrt_lite._ops.handles.views import acts_as_scalar, root_of
from tests.numpy.calls import ARRAYS, CALLS, Call
from tests.support import assert_close

NAMES = [name for name in tnp.__all__ if hasattr(np, "matvec") or name not in ("matvec", "vecmat")]
OURS = {name: thing for name in NAMES if (thing := getattr(tnp, name)) is not getattr(np, name, None)}
UFUNCS = [name for name, thing in OURS.items() if isinstance(thing, tnp.ufunc)]
ELEMENTWISE = sorted({OURS[name].__name__ for name in UFUNCS if getattr(np, name).signature is None})
# They have tests of their own, in `test_edges.py`.
ELSEWHERE = "errstate seterr save savez savez_compressed savetxt load fromfile ufunc"


def leaves(result):
    return [leaf for part in result for leaf in leaves(part)] if isinstance(result, tuple | list) else [result]


def by_numpy(call):
    arrays = {name: array.copy() for name, array in call.arrays.items()}
    with warnings.catch_warnings(action="ignore"):
        return call.run(np, arrays), arrays


def as_tensors(call, device=None):
    return {name: rt.asarray(array, device=device) for name, array in call.arrays.items()}


def assert_same_numbers(actual, expected):
    for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
        if isinstance(ours, rt.Tensor):
            assert_close(ours, theirs, ulps=4 if ours.dtype.itemsize == 2 else 64)
        else:
            assert not isinstance(theirs, np.ndarray)
            assert ours == theirs


def is_writable(x):
    try:
        x[...] = x
    except ValueError:
        return False
    return True


def assert_like_numpy(call, module, device=None):
    (expected, arrays), tensors = by_numpy(call), as_tensors(call, device)
    actual = call.run(module, tensors)
    assert isinstance(actual, list) == isinstance(expected, list)
    assert_same_numbers([actual, *tensors.values()], [expected, *arrays.values()])
    pairs = [pair for pair in zip(leaves(actual), leaves(expected), strict=True) if isinstance(pair[0], rt.Tensor)]
    for ours, theirs in pairs:
        assert str(ours.device) == (device or str(rt.current_context().device))
        assert acts_as_scalar(ours) == (not isinstance(theirs, np.ndarray)), "a scalar on one side only"
        for tensor, array in zip(tensors.values(), arrays.values(), strict=True):
            assert (ours is tensor) == (theirs is array) or np.shares_memory(theirs, array)
            assert (root_of(ours) is tensor) == np.shares_memory(theirs, array) or not ours.size, "view or copy"
        if isinstance(theirs, np.ndarray) and any(root_of(ours) is x for x in tensors.values()):
            assert is_writable(ours) == theirs.flags.writeable
        else:
            assert is_writable(ours) or not theirs.flags.writeable


@pytest.mark.parametrize("call", CALLS)
def test_a_call_gives_what_numpy_gives(call):
    assert_like_numpy(call, tnp)
    if "@" not in call.marks and "r_[" not in call.name and call.arrays:
        # Away from the default device, anything that is made in the wrong place is an error.
        with rt.Context("cpu:0", logical_cpus=2, placement="explicit"):
            assert_like_numpy(call, np, "cpu:1")


def for_each(calls, check):
    for call in calls:
        try:
            check(call)
        except Exception as error:
            error.add_note(f"In {call.name}")
            raise


def test_every_call_gives_the_same_on_a_gpu(gpu):
    for_each([call for call in CALLS if "from_dlpack" not in call.name], lambda call: assert_like_numpy(call, tnp))


def test_every_call_takes_numpy_arrays_and_writes_to_them():
    def check(call):
        (expected, arrays), given = by_numpy(call), {name: array.copy() for name, array in call.arrays.items()}
        actual = [rt.asarray(x) if isinstance(x, np.ndarray) else x for x in leaves(call.run(tnp, given))]
        assert_same_numbers([actual, *map(rt.asarray, given.values())], [expected, *arrays.values()])

    for_each([call for call in CALLS if re.match(r"\w{2,}[(\[.]", call.name) and "up." not in call.name], check)


def with_writes(call, names):
    """The call as a function of the tensors `names`, which gives its results and what became of those."""

    def function(*xs):
        tensors = as_tensors(call) | {name: x.copy() for name, x in zip(names, xs, strict=True)}
        return [x for x in leaves([call.run(tnp, tensors), *tensors.values()]) if isinstance(x, rt.Tensor)]

    return function


def assert_right_gradients(call):
    names = [name for name, array in call.arrays.items() if array.dtype.char in "dD"]
    # Finite differences need double precision.
    if not names or re.search(r"\b(f|h|float32)\b", call.name):
        return
    function, random, points = with_writes(call, names), np.random.default_rng(1), [ARRAYS[name] for name in names]
    ways = [
        random.normal(size=x.shape) * (np.exp(1j * random.normal(size=x.shape)) if x.dtype == complex else 1)
        for x in points
    ]

    def along_a_random_line(*steps):
        results = function(*[x + step * way for x, step, way in zip(points, steps, ways, strict=True)])
        return [rt.where(rt.isnan(y), 0, y) for y in results]

    rt.check_gradients(along_a_random_line, [0.0] * len(names), modes=("reverse", "forward"), traced=False)


@pytest.mark.parametrize("call", [call for call in CALLS if "~" not in call.marks and "odd" not in call.name])
def test_gradients_are_those_of_finite_differences(call):
    assert_right_gradients(call)


@pytest.mark.parametrize(
    "call", [call for call in CALLS if call.arrays and not re.search("!|share|dlpack", "".join(call))]
)
def test_a_call_can_be_mapped_and_traced(call):
    function, singles = with_writes(call, list(call.arrays)), list(as_tensors(call).values())
    others = [x * 0.75 if x.dtype.kind in "fc" else x for x in singles]
    mapped = rt.vmap(function)(*map(rt.stack, zip(singles, others, strict=True)))
    assert_same_numbers(mapped, [rt.stack(pair) for pair in zip(function(*singles), function(*others), strict=True)])
    assert rt.function(function).lower(*singles).graph is not None


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_a_ufunc_has_the_loops_and_gradients_of_numpys(name):
    assert (OURS[name].nin, OURS[name].nout) == (getattr(np, name).nin, getattr(np, name).nout)
    one, two = (
        ["p", "f", "h", "y", "j", "k", "m", "s"],
        ["a, p", "f, 2", "0.5, h", "z, y", "j, 3", "i, k", "m, m", "k, f"],
    )
    for call in [Call(f"{name}({operands})", "") for operands in (one if OURS[name].nin == 1 else two)]:
        try:
            by_numpy(call)
        except TypeError:
            with pytest.raises(rt.errors.DTypeError):
                call.run(tnp, as_tensors(call))
        else:
            for_each([call], lambda call: (assert_like_numpy(call, tnp), assert_like_numpy(call, np)))
    if name not in ("spacing", "invert") and not re.search("shift|bitwise", name):
        operands = "p + 1" if name == "arccosh" else "p" if OURS[name].nin == 1 else "p, a"
        assert_right_gradients(Call(f"{name}({operands})", ""))


def test_aliases_of_ufuncs_are_numpys():
    assert {name: OURS[name].__name__ for name in UFUNCS} == {name: getattr(np, name).__name__ for name in UFUNCS}


def test_no_function_or_method_is_left_out_of_the_table():
    text = " ".join(call.name for call in CALLS)
    called = {
        *re.findall(r"(?<![\w.])(\w+)[(\[]", text),
        *ELSEWHERE.split(),
        "fft",
        "linalg",
        "random",
        "lib",
        "testing",
    }
    assert {
        name for name in OURS if name not in called and getattr(OURS[name], "__name__", "") not in ELEMENTWISE
    } == set()
    methods = {name for name in dir(np.ndarray) if name[0] != "_" and callable(getattr(rt.Tensor, name, None))}
    assert methods - set(re.findall(r"\.(\w+)\(", text)) == {"to_device", "tofile", "tolist"}


def assert_compatible(ours, theirs, skip=0):
    """Whatever call NumPy's takes, ours takes too, with the same meaning."""
    mine, wanted = (list(inspect.signature(f).parameters.values())[skip:] for f in (ours, theirs))
    by_name = {parameter.name: parameter for parameter in mine}
    for place, parameter in enumerate(wanted):
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        match = by_name[parameter.name] if parameter.kind is parameter.KEYWORD_ONLY else mine[place]
        assert (match.kind is match.VAR_POSITIONAL) == (parameter.kind is parameter.VAR_POSITIONAL)
        assert match.kind is not match.KEYWORD_ONLY or parameter.kind is parameter.KEYWORD_ONLY
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert (match.name, match.kind) == (parameter.name, parameter.kind)
        if parameter.default is np._NoValue:
            assert match.default in (None, False, True, "introselect")
        elif parameter.default is not parameter.empty:
            assert match.default == parameter.default, parameter.name


@pytest.mark.parametrize("name", [name for name in OURS if inspect.isfunction(OURS[name]) and hasattr(np, name)])
def test_a_function_has_numpys_signature(name):
    assert_compatible(OURS[name], getattr(np, name))


@pytest.mark.parametrize("name", [name for name in dir(np.ndarray) if name[0] != "_" and hasattr(rt.Tensor, name)])
def test_a_method_has_numpys_signature(name):
    if callable(getattr(np.ndarray, name)):
        assert_compatible(getattr(rt.Tensor, name), getattr(np.ndarray, name), skip=1)
    else:
        assert isinstance(getattr(rt.Tensor, name), property)
