"""Reading and printing graphs, and a graph's and a session's names, limits and threads."""

import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tensorrt_lite._session import session as sessions
from tests.support import run_python

AWKWARD = 'a"b\\N\\"];\n}<b>&lt;é\x1b'


def halve(u):
    return rt.cond(u[0] > 1, lambda: u / 2, lambda: u)


def model(u):
    u, _ = rt.scan(lambda u, _: (halve(u), None), u, length=5)
    return rt.sum(u * np.arange(6.0))


@pytest.fixture
def lowered():
    return rt.function(model).lower(rt.ones(6)).graph


def test_bodies_are_indented_and_constants_summarised(lowered):
    lines = str(lowered).splitlines()
    starts = [re.match(r" *\w+", line).group() for line in lines]
    wanted = {"graph": 0, "scan": 4, "body": 8, "cond": 12, "if_true": 16, "divide": 20, "if_false": 16, "sum": 4}
    assert [start for start in starts if start.strip() in wanted] == [" " * n + word for word, n in wanted.items()]
    assert "    multiply: float64[6] = multiply(scan, float64[6]{0.0, 1.0, 2.0, 3.0, ...})  # cpu:0" in lines
    assert "length=5" in lines[1]
    assert "test_graphs.py" not in str(lowered)
    assert re.search(r"divide\(.*test_graphs.py:\d+: return rt.cond", lowered.to_text(sources=True))


def test_nodes_tell_what_they_are_and_where_they_were_made(lowered):
    node = lowered.nodes[-1]
    assert (node.name, node.op, str(node.device)) == ("sum", "sum", "cpu:0")
    assert (node.inputs, node.outputs) == ((("multiply", (6,), np.float64),), lowered.outputs)
    assert lowered.inputs == (("x0", (6,), np.float64),)
    branch = lowered.node("scan").bodies["body"].node("cond").bodies["if_true"]
    assert [frame.name for frame in branch.node("divide").stack[-4:]] == ["model", "<lambda>", "halve", "<lambda>"]
    with pytest.raises(AttributeError):
        node.op = "max"
    with lowered, pytest.raises(errors.StateError, match="finalized"):
        rt.ones(2)
    assert rt.Session(lowered).run("sum", {"x0": np.full(6, 4.0)}) == 15


@pytest.fixture
def awkward():
    graph, v = rt.Graph(), rt.Variable(0.0)
    x = graph.placeholder((6,), "float64", AWKWARD)
    with graph.update(AWKWARD):
        v.assign(eval(compile("model(x) + 1", AWKWARD, "eval"), {"model": model, "x": x}))
    return graph


def test_users_text_stays_text(awkward):
    text = awkward.to_text(sources=True)
    assert repr(AWKWARD) in text
    assert text.endswith(" sets variable to add")
    assert all(line.isprintable() for line in text.split("\n"))
    bare = re.sub(r'"(?:[^"\\\n]|\\.)*"', "TEXT", awkward.to_dot(sources=True))
    statement = r"n\d+ \[label=TEXT, shape=\w+\];|n\d+ -> n\d+( \[.*\])?;|subgraph cluster_n\d+ \{|label=TEXT;|\}"
    assert all(re.fullmatch(statement, line.strip()) for line in bare.splitlines()[3:])
    assert bare.count("subgraph") + 1 == bare.count("}") == 4
    declared = re.findall(r"(n\d+) \[label", bare)
    assert sorted(declared) == sorted(set(re.findall(r"\bn\d+", bare)))


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_users_text_as_it_is_printed(awkward):
    drawn = subprocess.run(["dot", "-Tsvg"], input=awkward.to_dot(sources=True).encode(), capture_output=True)
    assert drawn.returncode == 0
    texts = [element.text for element in ElementTree.fromstring(drawn.stdout).iterfind(".//{*}text")]
    assert {f"{AWKWARD!r}: float64[6]", "body of scan", "if_true of cond"} <= set(texts)


def test_the_library_refuses_the_names_of_ops_that_are_not_imported_yet():
    names = run_python("""
        import tensorrt_lite as rt
        from tensorrt_lite._core import op
        rt.function
        before = set(op.op_names())
        rt.cond, rt.scan, rt.while_loop
        print(set(op.op_names()) - before)
    """)
    assert names.stdout == "set()\n"


def test_names_are_unique_and_can_be_looked_up():
    with rt.Graph() as graph:
        tensors = [graph.placeholder((), "float64", name) for name in ("x", "x_1", "x", "add", None)]
        y = tensors[0] + 1
        pair = rt.scan(lambda s, _: (s + 1, s), y, length=2)
        assert [graph.set_name(y, name) for name in ("x", "y", "y")] == ["x_3", "y", "y"]
        z = graph.tensor("y") * 2
    assert list(map(graph.name_of, [*tensors, y])) == ["x", "x_1", "x_2", "add", "placeholder", "y"]
    assert graph.node("y").name == "add_1"
    run = rt.Session(graph).run
    assert run([z, "add_1", "scan.0", pair[0]], {graph.tensor("x"): 1}) == [4, 2, 4, 4]
    with pytest.raises(errors.NotFoundError, match="Did you mean 'placeholder'"):
        run("placeholdr")
    with pytest.raises(errors.ArgumentError, match=r"has 2 results. Name one, such as 'scan.0'"):
        graph.tensor("scan")


def test_misuse_gets_a_clear_error():
    graph, other = rt.Graph(), rt.Graph()
    x, foreign, run = graph.placeholder((2,), "float32", "x"), other.placeholder((), "int8"), rt.Session(graph).run
    with other.update() as update:
        pass
    for error, message, call in [
        (errors.ShapeError, "every length must be known.*input_signature", lambda: graph.placeholder((None,), "int8")),
        (TypeError, "as the name", lambda: graph.placeholder((), "int8", 3)),
        (TypeError, "expected a Graph", lambda: rt.Session(None)),
        (TypeError, r"feed for 'x' should be float32\[2\], got float32\[3\]", lambda: run(x, {x: [1, 2, 3]})),
        (TypeError, "a dict as the feeds", lambda: run(x, [1, 2])),
        (TypeError, "got ndarray", lambda: run(np.ones(2))),
        (TypeError, "unhashable", lambda: hash(rt.ones(2))),
        (ValueError, "'x' is fed twice", lambda: run(x, {x: [1, 2], "x": [1, 2]})),
        (ValueError, "not of this graph", lambda: run(foreign)),
        (ValueError, "not of this graph", lambda: run(rt.ones(2))),
        (ValueError, "of another graph", lambda: run(update)),
        (errors.TracingError, "Session.run", lambda: x + 1),
        (errors.TracingError, "Session.run", x.numpy),
        (errors.TracingError, "cannot be part of a graph", rt.function(lambda: run([]), strict=True)),
        (errors.TracingError, "cannot be part of a graph", rt.function(graph.__enter__, strict=True)),
    ]:
        with pytest.raises(error, match=message):
            call()
    with graph.update() as unfinished:
        for error, message, call in [
            (errors.TracingError, "only Session.run gives", lambda: bool(x[0])),
            (errors.TracingError, "used outside it", lambda: foreign + 1),
            (errors.StateError, "still open", lambda: run(unfinished)),
            (errors.StateError, "do not nest", graph.update().__enter__),
        ]:
            with pytest.raises(error, match=message):
                call()


def test_a_finalized_graph_runs_and_a_closed_session_does_not():
    with rt.Graph() as graph:
        y = rt.ones(2) + 1
    graph.finalize()
    for change in (lambda: y * 2, lambda: graph.placeholder((), "int8"), lambda: graph.set_name(y, "y")):
        with graph, pytest.raises(errors.StateError, match="finalized"):
            change()
    with rt.Session(graph) as session:
        assert session.run([y, rt.Variable(3)])[0].tolist() == [2, 2]
    with pytest.raises(errors.StateError, match="closed"):
        session.run(y)


def test_each_combination_is_compiled_once_in_a_bounded_cache(monkeypatch):
    made, real = [], sessions.Runner
    monkeypatch.setattr(sessions, "Runner", lambda graph: made.append(graph) or real(graph))
    monkeypatch.setattr(sessions, "MAX_PLANS", 2)
    with rt.Graph() as graph:
        x = graph.placeholder((), "int64")
        a, b = x + 1, x + 2
    run = rt.Session(graph).run
    assert [run([a, b], {x: 1}), run((b, a), {x: 2}), len(made)] == [[2, 3], (4, 3), 1]
    assert [run(a, {x: 1}), run([a, b], {x: 0}), run(b, {x: 1}), run([a, b], {x: 0}), len(made)][-1] == 3
    assert [run(a, {x: 1}), len(made)] == [2, 4]


def test_threads_add_and_run_at_once():
    graph, count, rng = rt.Graph(), rt.Variable(0), rt.random.default_rng(0)
    x, run, start = graph.placeholder((), "int64"), rt.Session(graph).run, threading.Barrier(4)

    def work(number):
        start.wait()
        drawn = []
        for step in range(10):
            with graph:
                y, draw = x + (number * 100 + step), rng.random()
            with graph.update() as update:
                count.assign_add(1)
            assert rt.ones(()).item() == 1
            total, _, sample = run([y, update, draw], {x: 1})
            assert total == number * 100 + step + 1
            assert graph.name_of(y) in str(graph)
            drawn.append(float(sample))
        return drawn

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            drawn = [sample for samples in pool.map(work, range(4)) for sample in samples]
    finally:
        sys.setswitchinterval(interval)
    twin = rt.random.default_rng(0)
    assert sorted(drawn) == sorted(twin.random().item() for _ in range(40))
    assert count.item() == 40
    assert len({node.name for node in graph.nodes}) == len(graph.nodes)
