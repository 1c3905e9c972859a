"""`profile` and `trace_range`, held to the Trace Event Format."""

import asyncio
import contextlib
import json
import linecache
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._diagnosis import capture
from tensorrt_lite._ops.families import Elementwise
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, StateError
from tests.support import run_python
from tests.support.gates import Gate
from tests.support.planted import planted_line, planted_place


class Trace:
    """A trace file, which is checked as it is read."""

    def __init__(self, path):
        self.file = json.loads(path.read_text())
        self.events = self.file["traceEvents"]
        self.tracks = {e["tid"]: e["args"]["name"] for e in self.events if e["name"] == "thread_name"}
        spans, pairs = defaultdict(list), defaultdict(list)
        for event in self.events:
            assert {"ph", "cat", "name", "ts", "pid", "tid"} <= event.keys() and event["ph"] in "XMCbesfi"
            assert event["ts"] >= 0 and event.get("dur", 0) >= 0
            if event["ph"] == "X":
                start = round(event["ts"] * 1000)
                spans[event["tid"]].append((start, start + round(event["dur"] * 1000)))
            elif "id" in event:
                pairs[event["id"]].append(event)
        assert spans.keys() <= self.tracks.keys()
        for track in spans.values():
            assert not any(a < c < b < d for a, b in track for c, d in track), "spans overlap without nesting"
        for first, second in pairs.values():
            assert first["ph"] + second["ph"] in ("be", "sf") and first["ts"] <= second["ts"]
            assert (first["name"], first["cat"]) == (second["name"], second["cat"])

    def find(self, category, name=None):
        return [e for e in self.events if e["cat"] == category and name in (None, e["name"]) and e["ph"] != "e"]

    def track_of(self, event):
        return self.tracks[event["tid"]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def holds(outer, inner):
    return outer["tid"] == inner["tid"] and outer["ts"] <= inner["ts"] <= outer["ts"] + outer["dur"]


def wave(x):
    return rt.sin(x)  # planted


def test_ops_have_shapes_and_lines_in_the_trace_and_the_table(mode, path, capsys):
    x = rt.ones((2, 3))
    with rt.profile(path) as profile:
        for _ in range(3):
            wave(x)
        rt.grad(lambda x: rt.sum(wave(x)))(x)
    trace, device = Trace(path), str(x.device)
    sines, (cosine,) = trace.find("op", "sin"), trace.find("op", "cos")
    assert len(sines) == 4
    assert sines[0]["args"]["inputs"] == sines[0]["args"]["outputs"] == ["float64[2, 3]"]
    assert all(event["args"]["source"].startswith(planted_place(wave)) for event in (*sines, cosine))
    assert cosine["args"]["gradient"]
    assert trace.track_of(sines[0]) == ("executor cpu:0" if mode.name == "queued" else "MainThread")
    assert all(type(event["args"]["bytes"]) is int for event in trace.find("memory"))
    assert trace.find("memory", f"memory {device}")[-1]["args"]["bytes"] > 0

    (row,) = [row for row in profile.rows if row.op == "sin"]
    assert (row.calls, row.device, row.file, row.line) == (4, device, __file__, planted_line(wave))
    timed = trace.find("gpu" if mode.on_gpu else "op", "sin")
    assert row.total == pytest.approx(4 * row.mean) == pytest.approx(sum(e["dur"] for e in timed) / 1e6, abs=1e-7)
    assert [row.total for row in profile.rows] == sorted((row.total for row in profile.rows), reverse=True)
    assert capsys.readouterr().out == f"{profile}\n"
    assert f"test_profile.py:{planted_line(wave)}  return rt.sin(x)" in str(profile)
    assert "cos (gradient)" in str(profile)


def test_a_queued_op_has_its_wait_and_an_arrow_and_is_waited_for(path):
    with rt.Context("cpu", inline_below=0):
        x = rt.ones(2)
        with rt.profile(path), Gate() as gate:
            y = wave(gate.hold(x))
        assert y.is_ready()
    trace = Trace(path)
    (run,), (submit,) = trace.find("op", "sin"), trace.find("submit", "submit sin")
    (wait,) = [event for event in trace.find("queue") if event["args"]["op"] == "sin"]
    assert wait["ts"] + run["args"]["queue_wait_us"] == pytest.approx(run["ts"])
    (tail,) = [event for event in trace.find("flow") if event["ph"] == "s" and holds(submit, event)]
    (head,) = [event for event in trace.find("flow") if event["ph"] == "f" and event["id"] == tail["id"]]
    assert (head["tid"], head["ts"]) == (run["tid"], pytest.approx(run["ts"], abs=0.002))


def test_small_ops_are_seen_in_a_thread_whose_block_is_older_and_are_fast_again_after(path, monkeypatch):
    x, meeting = rt.ones(2), threading.Barrier(2, timeout=60)

    def work():
        with rt.device("cpu:0"):
            meeting.wait()
            meeting.wait()
            wave(x)

    with ThreadPoolExecutor(thread_name_prefix="loader") as pool:
        done = pool.submit(work)
        meeting.wait()
        with rt.profile(path):
            meeting.wait()
            done.result()
    trace = Trace(path)
    assert [trace.track_of(event) for event in trace.find("op")] == ["loader_0"]
    monkeypatch.setattr(Elementwise, "__call__", None)
    assert wave(x).shape == (2,)


def test_compilation_and_fused_calls_show(mode, path):
    def step(x):
        return rt.sort(x * 2 + 1)  # planted

    function = rt.function(step)
    with rt.profile(path):
        function(function(rt.ones(3)))
    trace = Trace(path)
    assert len(trace.find("trace", "trace step")) == len(trace.find("compile", "compile")) == 1
    calls = trace.find("op", "fused call")
    assert len(calls) == 2
    inner = trace.find("unfused")[-1]
    assert holds(calls[-1], inner) and inner["args"]["source"].startswith(planted_place(step))


def test_copies_have_their_bytes(cupy, gpu, path):
    with rt.Context("gpu:0", logical_cpus=2), rt.profile(path):
        x = rt.asarray(np.ones(100, np.float32))
        x.to_device("gpu:1")[:10].to_device("cpu:0").to_device("cpu:1")
        x.numpy()
    assert Counter((event["name"], event["args"]["bytes"]) for event in Trace(path).find("copy")) == {
        ("copy host to gpu:0", 400): 1,
        ("copy gpu:0 to gpu:1", 400): 1,
        ("copy gpu:1 to host", 40): 1,
        ("copy cpu:0 to cpu:1", 40): 1,
        ("copy gpu:0 to host", 400): 1,
    }


def test_gpu_times_have_their_own_track_and_cost_no_wait(cupy, gpu, path):
    x, function = rt.ones(3), rt.function(lambda x: rt.sum(rt.exp(x)) * x)
    rt.synchronize(function(x))
    cupy.double.reset_counters()
    with rt.profile(path):
        for _ in range(3):
            x = function(wave(x))
        assert cupy.double.syncs == cupy.double.event_waits == [0, 0]
    trace = Trace(path)
    assert [(trace.track_of(event), event["name"]) for event in trace.find("gpu")] == [
        ("gpu:0 stream", "sin"),
        ("gpu:0 stream", "fused call"),
    ] * 3


def test_a_lost_gpu_leaves_the_hosts_times(cupy, gpu, path):
    with rt.profile(path):
        wave(rt.ones(3))
        cupy.double.inject_fault()
    assert len(Trace(path).find("op", "sin")) == 1


def test_ranges_nest_decorate_and_interleave(path):
    x = rt.ones(2)

    @rt.trace_range('a "name"\n')
    def decorated():
        """Its own words."""
        return wave(x)

    @rt.trace_range("task")
    async def task():
        await asyncio.sleep(0)

    async def both():
        await asyncio.gather(task(), task())

    with rt.profile(path):
        with rt.trace_range("outer"):
            assert decorated().shape == (2,)
        asyncio.run(both())
    trace = Trace(path)
    (outer,), (inner,), (op,) = trace.find("range", "outer"), trace.find("range", 'a "name"\n'), trace.find("op")
    assert holds(outer, inner) and holds(inner, op)
    assert len(trace.find("range", "task")) == 2
    assert decorated.__doc__ == "Its own words."


def test_a_decorated_function_keeps_its_guards_when_traced():
    scale = 2

    @rt.function
    @rt.trace_range("scaled")
    def scaled(x):
        return x * scale

    assert scaled(rt.ones(())).item() == 2
    scale = 3
    assert scaled(rt.ones(())).item() == 3


def test_a_range_goes_to_nvtx_with_no_profile_once_a_gpu_is_in_use(cupy):
    with rt.trace_range("before"):
        rt.ones(1, device="gpu:0")
    with contextlib.suppress(KeyError), rt.trace_range("step"), rt.trace_range("inner"):
        raise KeyError
    assert cupy.double.ranges == ["step", "inner", None, None]


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_the_file_is_written_if_the_block_raises(path, kind):
    with pytest.raises(kind), rt.profile(path):
        wave(rt.ones(2))
        raise kind
    assert len(Trace(path).find("op", "sin")) == 1


def test_an_ops_error_waits_for_its_reader(path):
    with rt.profile(path):
        bad = rt.ones(2)[rt.asarray([5])]
    with pytest.raises(IndexError):
        bad.numpy()


def test_a_second_profile_is_refused_and_touches_no_file(path):
    with rt.profile(path) as profile:
        with pytest.raises(StateError, match="already running"), rt.profile(path.with_name("other")):
            pass
        with pytest.raises(StateError, match="after its block"):
            _ = profile.rows
        wave(rt.ones(2))
    assert list(path.parent.iterdir()) == [path]
    assert len(Trace(path).find("op", "sin")) == 1


def test_bad_arguments_are_refused_before_the_work(path):
    for bad in (path.parent, path / "absent" / "trace.json", "", "a\0b"):
        with pytest.raises(ArgumentError, match="cannot write"), rt.profile(bad):
            pytest.fail("the block ran")
    for call in (lambda: rt.profile(3), lambda: rt.trace_range(wave), lambda: rt.trace_range("a")(lambda: (yield))):
        with pytest.raises(ArgumentTypeError):
            call()
    with rt.profile(path) as profile:
        pass
    assert (str(profile), Trace(path).find("op")) == ("No op ran.", [])


def test_a_full_profile_says_so(path, monkeypatch, capsys):
    monkeypatch.setattr(capture, "MAX_RECORDS", 30)
    x = rt.ones(2)
    with rt.profile(path):
        for _ in range(100):
            wave(x)
    trace = Trace(path)
    assert len(trace.find("op")) + len(trace.find("memory")) == 30
    (notice,) = trace.find("profile")
    assert "incomplete" in notice["name"] == trace.file["otherData"]["overflow"]
    assert notice["name"] in capsys.readouterr().out


def test_a_forked_child_leaves_the_profile_to_its_parent(path):
    result = run_python(f"""
        import os, sys, tensorrt_lite as rt
        with rt.profile({str(path)!r}):
            if os.fork() == 0:
                rt.cos(rt.ones(2))
                sys.exit()
            os.wait()
            rt.sin(rt.ones(2))
    """)
    assert (result.returncode, result.stdout.count("total ms")) == (0, 1), result.stderr
    assert [event["name"] for event in Trace(path).find("op")] == ["full", "sin"]


def test_a_loaded_function_is_reported_by_its_saved_lines_and_not_by_the_files_it_names(path, caplog):
    script, saved, namespace = path.with_name("model.py"), path.with_name("model"), {"rt": rt}
    script.write_text("def f(x): return rt.sum(rt.log(rt.linalg.inv(x)))\n")
    exec(compile(script.read_text(), str(script), "exec"), namespace)
    x = rt.asarray([[2.0, -1], [-1, 2]])
    rt.save_function(saved, rt.function(namespace["f"]).lower(x), with_source=True)
    script.write_text("something else\n")
    linecache.clearcache()
    loaded = rt.load_function(saved)
    with rt.profile(path) as profile, rt.transfer_guard("log"):
        rt.jvp(rt.vmap(loaded), (x[None],), (x[None],))
        loaded(x)
    with pytest.raises(rt.errors.NumericsError, match=r"log made nan(.|\n)*model\.py:1: def f"), rt.check_numerics():
        loaded(-x)
    for text in (path.read_text(), caplog.messages[-1]):
        assert "def f(x)" in text
    assert "something else" not in path.read_text() + caplog.text + str(profile)
