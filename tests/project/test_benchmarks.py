"""As much of the benchmarks as runs with no GPU: their math, their deadlines, their report and their refusal."""

import contextlib
import importlib
import json
import subprocess
import sys
import time
import types
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import checking, contenders, figures, limits, probes, publish, workloads
from benchmarks.gpu import card, run
from benchmarks.gpu import workloads as gpu_workloads
from benchmarks.race import Deadlines, Race, run_race
from benchmarks.worker import DeadlineError, Worker
from tests.doubles import dry_cupy
from tests.support import ROOT, run_python

pytestmark = pytest.mark.not_core

SMALL = {
    "chain": {"steps": 5},
    "chain_gradient": {"steps": 5},
    "copy": {"elements": 33},
    "multiply_add": {"elements": 33},
    "pointwise": {"elements": 33},
    "mixed_ops": {"width": 5, "steps": 3},
    "stencil": {"shape": (5, 7), "steps": 4},
    "product": {"shape": (2, 5, 5), "dtype": "float32"},
    "rows": {"count": 5, "width": 7},
    "sgd_step": {"widths": (6, 5, 4, 3), "batch": 7},
    "wave": {"shape": (5, 7), "steps": 4},
}
ON_GPU = {workload.name: workload for workload in gpu_workloads.select(gpu_workloads.NAMES)}
BARE = {w.program: w.resized(**SMALL[w.program]) for w in ON_GPU.values() if contenders.enters("cupy", w)}


def results(contender, workload):
    return checking.results(contenders.build(contender, workload, workload.make_inputs()), workload.checked_calls)


def compare_with_pytorch():
    """Run where PyTorch, a stand-in CuPy and the contenders' warning filters can reach no other test."""
    cupy = sys.modules["cupy"] = types.ModuleType("cupy")
    stream = types.SimpleNamespace(synchronize=lambda: None)
    cupy.__getattr__ = partial(getattr, np)
    cupy.asarray = cupy.asnumpy = np.array
    cupy.cuda = types.SimpleNamespace(get_current_stream=lambda: stream)
    importlib.import_module("benchmarks.contenders.cupy")
    del sys.modules["cupy"]  # Or tensorrt_lite would take NumPy's arrays for CuPy's.
    for program, workload in BARE.items():
        print(program)
        workload = replace(workload, gpu=False)
        expected = [workload.make_inputs()["x"]] if program == "copy" else results("torch", workload)
        for contender in "cupy", "ours":
            if contender in workload.entrants:
                checking.check(workload, results(contender, workload), expected)
        with pytest.raises(checking.MismatchError):
            checking.check(workload, [*expected[:-1], expected[-1] * 1.001], expected)
    for name, shape in ("attention", (2, 2, 5, 4)), ("convolution", (2, 3, 5, 4)), ("bfloat16-product", (5, 5)):
        workload = replace(ON_GPU[name].resized(shape=shape), gpu=False)
        checking.check(workload, results("ours", workload), results("torch", workload))
    for name in "element-read", "element-write", "slice-update", "scalar-ops", "tiny-grad":
        workload = workloads.select(name, odd=True)
        checking.check(workload, results("ours", workload), results("torch", workload))


def test_the_contenders_compute_what_pytorch_does():
    result = run_python(f"from {__name__} import compare_with_pytorch; compare_with_pytorch()")
    assert (result.returncode, result.stdout.split()) == (0, list(BARE)), result.stderr
    assert BARE.keys() == SMALL.keys()


def compare_operation_counts():
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    for name, sizes, more in [
        ("mlp", {"widths": (6, 5, 4, 3), "batch": 7}, 0),
        ("resnet", {"widths": (3, 4, 5, 6), "classes": 7, "batch": 2, "image": (37, 45)}, 0),
        # PyTorch also computes the scores above the diagonal: 10 of 25, in six products.
        ("transformer", {"batch": 2, "length": 5, "width": 12, "heads": 3}, 6 * 2 * 2 * 10 * 12),
    ]:
        workload = workloads.select(name).resized(**sizes)
        case = contenders.build("torch", workload, workload.make_inputs())
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as mode:
            case.run()
        assert mode.get_total_flops() == limits.least_work(workload).arithmetic + more, name


@pytest.mark.sampled(0)
def test_a_model_races_its_peer_on_equal_results_and_pytorch_agrees_on_the_least_work():
    code = """
        from benchmarks import checking, workloads
        from tests.project.test_benchmarks import compare_operation_counts, results

        compare_operation_counts()
        for name in "gpt2-decode", "gpt2-train":
            workload = workloads.select(name, odd=True).resized(layers=1, width=22, words=101)
            expected = results("torch", workload)
            checking.check(workload, results("ours", workload), expected)
            print(len(set(expected[-1].flat)) > 5)
    """
    result = run_python(code)
    assert (result.returncode, result.stdout.split()) == (0, ["True"] * 2), result.stderr


def test_tokens_must_be_equal():
    with pytest.raises(checking.MismatchError):
        checking.check(workloads.select("gpt2-decode"), [np.array([60_000])], [np.array([60_001])])


def calls_of_bare_cupy(log):
    calls = {}
    for program, workload in BARE.items():
        case = contenders.build("cupy", workload, workload.make_inputs())
        log.clear()
        outputs = case.run()
        calls[program] = {"kinds": log.kinds, "copies": sorted({copy["direction"] for copy in log.copies})}
        assert {array.dtype.name for array in case.read(outputs)} == {"float32"}
    return calls


def test_bare_cupy_waits_once_at_the_end_and_stays_on_the_device():
    calls = dry_cupy.run(f"{__name__}:calls_of_bare_cupy")
    for program, call in calls.items():
        assert call["kinds"].index("sync") == len(call["kinds"]) - 1, program
        assert call["copies"] in ([], ["d2d"]), program
    assert calls["copy"]["kinds"] == ["copy", "sync"]
    assert calls["chain"]["kinds"].count("launch") == 3 * SMALL["chain"]["steps"]


def facts_of_the_card(log):
    scope = {}
    exec(card._QUESTIONS["cupy"], scope)
    return scope["facts"]


def test_the_card_is_named():
    facts = dry_cupy.run(f"{__name__}:facts_of_the_card")
    assert list(facts.values())[:3] == ["Dry GPU, sm_90, 50 MiB of L2", "80 GiB", "13.0"]


def test_with_no_gpu_it_fails_and_says_why(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    arguments = [sys.executable, "-m", "benchmarks", "--gpu", "--json", tmp_path / "out.json"]
    result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("No usable GPU")
    assert "cudaError" in result.stderr
    assert not (tmp_path / "out.json").exists()


def hang(case):
    time.sleep(60)


def test_a_worker_is_stopped_at_its_deadline():
    with Worker("ours", workloads.select("small-ops")) as worker:
        with pytest.raises(DeadlineError, match="ours was stopped at its deadline of 1 s"):
            worker.ask(hang, 1)
        assert worker._process.returncode == -9


@pytest.mark.sampled(0)
def test_a_race_keeps_its_deadlines():
    workload, end = workloads.select("small-ops"), time.monotonic() + 600
    race = run_race(workload, ["ours", "torch"], 1, Deadlines(120, end))
    assert (race.checked, race.failed, sorted(race.seconds)) == (True, False, ["ours", "torch"])
    race = run_race(workload, ["ours"], 1, Deadlines(0.001, end))
    assert (race.failed, race.labels) == (True, {"ours": "deadline"})


def test_a_kernel_is_timed_beside_numpy(monkeypatch):
    calls = []
    case = contenders.Case(lambda: calls.append("kernel"), None)

    def made_up_time(case):
        calls.clear()
        has_product = case.run() is not None
        return 1e-3 * len(calls) + 2e-3 * has_product + 3e-3 * len(calls) * has_product

    monkeypatch.setattr(probes, "sleep", lambda seconds: None)
    monkeypatch.setattr(probes, "steady_time", made_up_time)
    worker = types.SimpleNamespace(ask=lambda probe: probe(case))
    monkeypatch.setattr(figures, "Worker", lambda *args: contextlib.nullcontext(worker))
    (figure,) = figures._beside_numpy(workloads.select("pointwise"))
    assert (figure.value, figure.detail) == (pytest.approx(2), "6.00 ms against 1.00 + 2.00 ms")


def test_a_run_writes_json_and_a_chart_and_two_runs_are_shown_together(monkeypatch, capsys, tmp_path):
    def race(workload, names, rounds):
        ours = 4e-3 if workload.sizes.get("elements", 0) % 2 else 1e-3
        return Race(workload, {"ours": [ours], "torch": [2e-3]}, mismatches=["off"] * (workload.name == "wave"))

    assert min(vars(limits.measure_rates(2, elements=64, side=8)).values()) > 0
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(command, "run_race", race)
    monkeypatch.setattr(command, "measure_rates", lambda cores: limits.Rates(2**25 / 5e-4, 1e12, 3e6))
    for options in [], ["--odd", "pointwise"]:
        monkeypatch.setattr(sys, "argv", ["benchmarks", "--no-other", *options])
        assert command.main() == (not options)
    assert "| 2.00  | 10.0 (calls) " in capsys.readouterr().out
    files = sorted((tmp_path / "build").iterdir())
    assert [file.name for file in files] == ["bench-odd.json", "bench-odd.svg", "bench.json", "bench.svg"]

    text = publish.publish(files[::2], tmp_path / "both.svg")
    rows = {row[0]: row[1:] for line in text.splitlines() if (row := [x.strip() for x in line.split("|")[1:-1]])}
    assert rows["pointwise"][:6] == ["1.00 ms", "torch, 2.00 ms", "2.00", "2.0 (memory)", "**0.50**", "8.2 (memory)"]
    assert rows["wave"][2] == "FAILED" and "- wave, standard: off" in text
    bars = [(x.get("class"), x.get("width")) for x in ElementTree.parse(tmp_path / "both.svg").findall("{*}rect")[1:]]
    width = bars[0][1]
    assert sorted(bars) == [("loss odd", width)] + [("win standard", width)] * (len(workloads.NAMES) - 1)


# In microseconds, and otherwise 1000.
TIMES = {
    ("small-ops", "ours"): 3600,
    ("small-ops", "cupy"): 3000,
    ("mixed-ops", "ours"): 1800,
    ("stencil", "ours"): 250,
    ("copy", "cupy"): 400,
    ("large-multiply-add", "ours"): 500,
    ("large-pointwise", "ours"): 440,
    ("large-rows", "ours"): 750,
    ("product", "ours"): 1020,
    ("batched-product", "ours"): 1040,
    ("mlp", "ours"): 900,
    ("transformer", "ours"): 1100,
}


@pytest.fixture
def made_up(monkeypatch, capsys, tmp_path):
    """Runs the command on made-up timings and a made-up clock, with one contender that may never finish."""
    clock = [0.0]

    def main(*, absent=None, stuck=None, wrong=None):
        def ask(library):
            if library == absent:
                raise card.UnusableError("not built for CUDA")
            return {"gpu": "Made-up card", "gpu memory": "80 GiB"}

        def race(workload, names, rounds):
            names = [name for name in names if contenders.enters(name, workload)]
            times = {name: [1e-6 * TIMES.get((workload.name, name), 1000)] for name in names}
            race = Race(workload, times, checked=len(names) > 1, mismatches=["off"] * (workload.name == wrong))
            clock[0] += rounds * 0.35 * len(names)
            if stuck in names:
                race.retire(stuck, DeadlineError("stopped"))
            return race

        def races(group, names, rounds, deadlines):
            found = [race(workload, names, rounds) for workload in group]
            clock[0] += deadlines.prepare if any(stuck in race.errors for race in found) else 8
            return found

        monkeypatch.setattr(run.report, "cores", lambda: 6)
        monkeypatch.setattr(card, "ask", ask)
        monkeypatch.setattr(run, "run_races", races)
        monkeypatch.setattr(run, "monotonic", lambda: clock[0])
        monkeypatch.setattr(sys, "argv", ["benchmarks", "--gpu", "--json", str(tmp_path / "out.json")])
        status, text = command.main(), capsys.readouterr().out
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
        document = json.loads((tmp_path / "out.json").read_text())
        table = {row[0]: row[1:] for row in rows}
        return types.SimpleNamespace(status=status, text=text, rows=table, json=document, seconds=clock[0])

    return main


def test_the_report_gives_each_target_its_figure(made_up):
    report = made_up()
    assert report.status == 0
    assert "gpu: Made-up card" in report.text
    assert report.rows["small-ops"] == ["3.60 ms", "3.00 ms", "1.00 ms", "-", "torch", "0.28", "checked"]
    expected = {
        "An eager op, above bare CuPy's time: small-ops": ["2.0 µs", "at most 3 µs", "reached"],
        "An eager op, above bare CuPy's time: large-ops": ["0.0 µs", "at most 3 µs", "reached"],
        "An eager op, above bare CuPy's time: mixed-ops": ["4.0 µs", "at most 3 µs", "missed"],
        "Time above PyTorch's: float16-product": ["0.0 %", "at most 3 %", "reached"],
        "Time above PyTorch's: bfloat16-product": ["0.0 %", "at most 3 %", "reached"],
        "Time above PyTorch's: batched-bfloat16-product": ["0.0 %", "at most 3 %", "reached"],
        "Time above bare CuPy's: stencil": ["-75.0 %", "at most 0 %", "reached"],
        "Time above bare CuPy's: wave": ["0.0 %", "at most 0 %", "reached"],
        "Bandwidth, of a device-to-device copy's: large-multiply-add": ["80.0 %", "at least 85 %", "missed"],
        "Bandwidth, of a device-to-device copy's: large-pointwise": ["90.9 %", "at least 85 %", "reached"],
        "Bandwidth, of a device-to-device copy's: large-rows": ["50.0 %", "at least 85 %", "missed"],
        "Time above PyTorch's: product": ["2.0 %", "at most 3 %", "reached"],
        "Time above PyTorch's: batched-product": ["4.0 %", "at most 3 %", "missed"],
        "Time above reduce-overhead's: mlp": ["-10.0 %", "at most 0 %", "reached"],
        "Time above reduce-overhead's: transformer": ["10.0 %", "at most 0 %", "missed"],
        "Time above reduce-overhead's: tiny-mlp": ["0.0 %", "at most 0 %", "reached"],
    }
    assert {name: report.rows[name][:3] for name in expected} == expected
    assert {t["name"]: t["status"] for t in report.json["targets"]} == {name: row[2] for name, row in expected.items()}


def test_a_missing_peer_is_shown_and_its_targets_do_not_pass(made_up):
    report = made_up(absent="torch")
    assert report.status == 1
    assert report.rows["mlp"][2:4] == ["missing", "missing"]
    assert report.rows["transformer"][-1] == "unchecked"
    assert report.rows["Time above PyTorch's: product"][2:] == ["NOT MEASURED", "torch is missing: not built for CUDA"]


def test_compiles_that_never_end_are_shown_and_the_run_ends_in_time(made_up):
    report = made_up(stuck="torch.compile")
    assert report.status == 1
    assert 400 < report.seconds < 470
    assert report.rows["wave"][:4] == ["1.00 ms", "1.00 ms", "1.00 ms", "deadline"]
    assert report.rows["Time above reduce-overhead's: mlp"][2] == "NOT MEASURED"


def test_wrong_results_give_no_figure(made_up):
    report = made_up(wrong="large-rows")
    assert (report.status, report.rows["large-rows"][-1]) == (1, "FAILED")
    assert report.rows["Bandwidth, of a device-to-device copy's: large-rows"][2:] == [
        "NOT MEASURED",
        "the results differ",
    ]
