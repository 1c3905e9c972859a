"""`ctx.functions`."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tests.support import assert_equal

pytestmark = pytest.mark.usefixtures("mode")


@pytest.fixture
def library(mode):
    return rt.current_context().functions


def lowered(f, *args):
    return rt.function(f, name="f").lower(*args or [rt.ones(2)])


def test_adding_again_is_counted(library):
    program = lowered(rt.exp)
    assert [library.add(program), library.add(lowered(rt.exp)), library.add(program, "a")] == ["f", "f", "a"]
    assert library.list() == ["a", "f"]
    library.remove("f")
    assert library.get("f") is program
    library.remove("f")
    assert "f" not in library
    assert rt.Context("cpu").functions.list() == []


def clipped(bound):
    return rt.custom_gradient(lambda x: (x + 1, lambda g: g * bound))


def test_definitions_are_told_apart_by_all_that_they_do(library):
    v, w, t, u = rt.Variable(1.0), rt.Variable(1.0), rt.ones(2), rt.ones(2)
    makers = [
        *[lambda c=c: lowered(lambda x: x * c) for c in (0.0, -0.0, np.nan, v, w, t, u, np.ones(2), np.zeros(2))],
        *[lambda c=c: lowered(lambda x: rt.scan(lambda x, _: (x * c, None), x, length=2)) for c in (1, 2)],
        *[lambda c=c: lowered(lambda x, rate: x * (rate + c), rt.ones(2), float(np.random.rand())) for c in (1, 2)],
        *[lambda c=c: lowered(lambda x, rate: x * (1 + (rate > 0)), rt.ones(2), c) for c in (1.0, -1.0)],
        *[lambda c=c: lowered(lambda x: (x + 1, c)) for c in (1, True, "1")],
        *[lambda c=c: lowered(clipped(c)) for c in (2, 3)],
        *[lambda c=c: lowered(lambda x: c.assign(x[0]) is None) for c in (v, w)],
        *[lambda c=c: lowered(lambda x, y: (x, y)[c] - (y, x)[c], rt.ones(2), rt.ones(2)) for c in (0, 1)],
        lambda: lowered(rt.exp, rt.ones(3)),
        lambda: lowered(rt.exp),
    ]
    twins = [make() for make in makers]
    for place, make in enumerate(makers):
        name = library.add(make(), f"f{place}")
        library.add(twins[place], name)
        for other in twins[:place]:
            with pytest.raises(errors.ArgumentError, match="another definition has the name"):
                library.add(other, name)


def test_bad_names_and_entries_are_refused(library):
    library.add(lowered(rt.exp), "propagate")
    for call in (library.get, library.remove):
        with pytest.raises(errors.NotFoundError, match=r"no 'propogate'. Did you mean 'propagate'"):
            call("propogate")
        with pytest.raises(TypeError, match="a string as the name"):
            call(["propagate"])
    with pytest.raises(errors.ArgumentError, match="Pass another"):
        library.add(lowered(rt.exp), "")
    for thing in (rt.function(rt.exp), rt.Session(lowered(rt.exp).graph), None):
        with pytest.raises(TypeError, match="expected a Program"):
            library.add(thing)


def test_an_entry_keeps_its_stacks_and_differentiates_inside_another_function(library):
    def cube(x):
        return x * x * x

    library.add(lowered(cube))
    assert library.get("f").graph.node("multiply").stack[-1].line == "return x * x * x"
    library.add(rt.function(lambda x: library.get("f")(x).sum(), name="outer").lower(rt.ones(2)))
    assert_equal(rt.function(rt.grad(library.get("outer")))(rt.asarray([1.0, 2.0])), [3.0, 12.0])


def test_a_trace_that_reads_the_library_does_not_go_stale(library, mode):
    gain, x = rt.ones(2), rt.ones(2)
    f = rt.function(lambda x: rt.current_context().functions.get("f")(x))
    library.add(lowered(lambda x: x * gain))
    assert [f(x).tolist(), f(x).tolist(), f.trace_count] == [[1, 1], [1, 1], 1]
    gain += 1
    assert f(x).tolist() == [2, 2]
    library.remove("f")
    library.add(lowered(rt.negative))
    assert f(x).tolist() == [-1, -1]
    with mode.context(), pytest.raises(errors.NotFoundError):
        f(x)


def test_only_what_is_added_is_kept(library):
    program = lowered(rt.exp)
    assert library.list() == []
    reference = weakref.ref(program)
    library.remove(library.add(program))
    del program
    gc.collect()
    assert reference() is None


def test_threads_lose_no_count(library):
    program = lowered(rt.exp)

    def churn(_):
        for _ in range(20):
            library.add(program)
            assert rt.current_context().functions.get("f") is program
            library.remove("f")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert library.list() == []
