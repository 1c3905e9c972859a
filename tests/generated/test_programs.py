"""The first seeds on every target, and planted faults that show what the comparison would catch."""

import functools
import re
import sys

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._core.op import REGISTRY
from tests.doubles import emulator
from tests.generated import targets
from tests.generated.generator import generate
from tests.support import run_python

pytestmark = pytest.mark.not_core

# One of these batches gets the library's own C flags.
SEEDS = range(50, 250)
program_of = functools.cache(generate)


@pytest.mark.parametrize("first", SEEDS[:: targets.BATCH])
def test_every_target_stays_within_the_oracles_bounds(first, cupy):
    counts, reports = targets.check(range(first, first + targets.BATCH), cupy.double)
    assert not reports, "\n".join(reports)
    assert counts["unjudged"] < (counts["exact"] + counts["bounded"]) / 10


def first_report(text, chosen, gpu):
    programs = (program for program in map(program_of, SEEDS) if text in program.text)
    return next(targets.report(*found, gpu) for p in programs for found in targets.failures([p], gpu, chosen))


def scaled_gradients(grad, f, argnums):
    return lambda *xs: [x * 1.001 for x in grad(f, argnums)(*xs)]


FAULTS = {
    "tanh": lambda tanh, x: (y := tanh(x)) * (1 + 32 * rt.finfo(y.dtype).eps),
    "sum": lambda total, x, **kwargs: total(rt.where(rt.arange(x.size).reshape(x.shape) == 99, False, x), **kwargs),
    "where": lambda where, mask, x, y: where(mask, x, y) + False,
    "clip": lambda clip, x, *bounds: clip(rt.where(x != x, False, x), *bounds),
    "roll": lambda roll, x, shift, **kwargs: roll(x, np.abs(shift).tolist(), **kwargs),
    "grad": scaled_gradients,
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_reported(name, cupy, monkeypatch):
    monkeypatch.setattr(rt, name, functools.partial(FAULTS[name], getattr(rt, name)))
    report = first_report(f"xp.{name}(", ["eager"], cupy.double)
    assert re.match(r"Seed \d+ fails.\nOn eager: v\d+ is wrong in", report) and f"xp.{name}(" in report


def test_a_fault_in_generated_code_is_reported_for_c_and_cuda_alone(cupy, monkeypatch):
    monkeypatch.setattr(REGISTRY["hypot"], "scalar", "fabs{f}({x}) + fabs{f}({y})")
    report = first_report("xp.hypot(", targets.TARGETS, cupy.double)
    assert re.findall(r"^On (\w+): v\d+ is wrong", report, re.MULTILINE) == ["c", "cuda"]


@pytest.mark.sampled(0)
@pytest.mark.skipif(sys.platform != "linux", reason="preloads AddressSanitizer")
@pytest.mark.parametrize(
    ("target", "fault", "finding"),
    [
        ("c", "short", "heap-buffer-overflow"),
        ("cuda", "short", "use-after-poison"),
        ("c", "shift", "shift exponent"),
        ("cuda", "shift", "shift count"),
    ],
)
def test_the_sanitizers_catch_a_planted_fault(target, fault, finding):
    code = f"""
        import numpy as np
        from tensorrt_lite._compiler.passes import liveness
        from tensorrt_lite._core.op import REGISTRY
        from tests.doubles import cupy_double
        from tests.generated import sanitizers, targets
        from tests.generated.program import Program

        sanitizers.install(gpu := cupy_double.install(1).double)
        steps = "v1 = xp.sum(a0 << a0, axis=0)", "v2 = xp.sum(v1[::-1] * a0, axis=1)"
        program = Program(0, {{"a0": (np.arange(90).reshape(10, 9), "x")}}, steps, ("v2",))
        print([said for _, said in targets.failures([program], gpu, ["{target}"])], flush=True)
        if "{fault}" == "short":
            # Only the temporary v1 has this size. It starts one element late.
            place = liveness.BufferAssignment.place
            liveness.BufferAssignment.place = lambda self, x, start: place(self, x, start + (x.size == 9))
        else:
            REGISTRY["left_shift"].scalar = "(u64){{x}} << {{y}}"
        print([said for _, said in targets.failures([program], gpu, ["{target}"])])
    """
    done = run_python(code, env=emulator.address_environment() | {"PYTHONWARNINGS": "error"})
    assert done.stdout.startswith("[]\n") and finding in done.stdout + done.stderr, done.stdout + done.stderr
