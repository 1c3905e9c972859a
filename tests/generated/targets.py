"""Runs programs in each of the library's ways, and compares the results with the oracle's."""

import contextlib
import traceback
from collections import Counter
from unittest import mock

import numpy as np

import tensorrt_lite as rt
from tensorrt_lite._compiler import executable
from tensorrt_lite._compiler.cpu import toolchain
from tensorrt_lite._ir.graph import bodies_in
from tests.doubles import emulator
from tests.generated.bounds import distance
from tests.generated.generator import generate
from tests.generated.program import defined_by

BATCH = 50
# The settings of each target's context, and whether it traces. The last needs the CuPy double to be installed.
TARGETS = {
    "eager": ({"device": "cpu"}, False),
    "queued": ({"device": "cpu", "inline_below": 0}, False),
    "c": ({"device": "cpu"}, True),
    "cuda": ({"device": "gpu:0"}, True),
}
# The double computes eager ops with NumPy, so only a card can tell anything of CuPy's own kernels.
ON_A_CARD = {"cupy": ({"device": "gpu:0"}, False), "cuda": TARGETS["cuda"]}


def difference(result, expected):
    """In words, how an array departs from the oracle's. None if it does not."""
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return f"is {result.dtype}{list(result.shape)}, and should be {expected.dtype}{list(expected.shape)}"
    with np.errstate(all="ignore"):
        wrong = np.argwhere(distance(result, expected.value) > expected.error)
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    return (
        f"is wrong in {len(wrong)} of {result.size} places. At {at} it is {result[at].item()!r}, "
        f"and should be {expected.value[at].item()!r} within {expected.error[at]:.3g}"
    )


class Run:
    """One program on one target."""

    def __init__(self, program, target):
        settings, self.is_traced = (TARGETS | ON_A_CARD)[target]
        self.program, self.target, self.context = program, target, rt.Context(**settings)
        self.function = rt.function(program.function(rt)) if self.is_traced else program.function(rt)
        with self._as_default():
            self.arguments = program.arguments(rt)

    @contextlib.contextmanager
    def _as_default(self):
        before = rt.current_context()
        rt.set_default_context(self.context)
        try:
            yield
        finally:
            rt.set_default_context(before)

    def lowered(self):
        with self._as_default():
            return self.function.lower(*self.arguments)

    def complaint(self):
        """What is wrong with the results, if anything."""
        try:
            with self._as_default():
                results = [result.numpy() for result in self.function(*self.arguments)]
                rt.synchronize()
                after = [x.numpy() for x in self.arguments if type(x) is not float]
        except Exception as error:
            return "".join(traceback.format_exception(error, limit=-3))
        program = self.program
        given = {name: x for name, x in zip(program.inputs, program.given, strict=True) if type(x) is not float}
        checks = zip([*program.outputs, *given], [*results, *after], [*program.expected, *given.values()], strict=True)
        return next((f"{name} {text}" for name, *pair in checks if (text := difference(*pair))), None)


def _prepare(graph):
    executable.Executable(graph, rt.Context("cpu").device)
    for body in (body for node in executable.simplify(graph).nodes for body in bodies_in(node.params)):
        _prepare(body.graph)


def _build_together(runs, sanitize):
    """Starting a compiler costs more than most kernels do, so all of them are built before the first is needed."""
    requests, cuda = [], []

    def note(*groups):
        requests.append(groups)
        return Counter()

    for run in runs:
        # The call will fail again, and be reported.
        with contextlib.suppress(Exception):
            if run.target == "cuda":
                cuda += run.lowered().kernels("cuda")
            elif run.target == "c":
                with mock.patch.object(toolchain, "load", note):
                    for stage in run.lowered()._routine.runner.stages:
                        _prepare(stage.graph)
    if requests:
        with mock.patch.object(toolchain, "cores", lambda: 1), contextlib.suppress(toolchain.BuildError):
            toolchain.load(
                *[[source for group in groups for source in group] for groups in zip(*requests, strict=True)]
            )
    with contextlib.suppress(emulator.BuildError):
        emulator.build(cuda, sanitize)


def failures(programs, gpu, targets=TARGETS, announce=id):
    """Each program that some target gets wrong, with each such target's complaint. `gpu` is the double's machine."""
    runs = [Run(program, target) for program in programs for target in targets]
    _build_together(runs, gpu.sanitize)
    found = {}
    for run in runs:
        announce(run)
        gpu.order = ("forward", "reverse")[run.program.seed % 2]
        # On the CPU, a second call takes the shortcuts that the first has prepared.
        if complaint := run.complaint() or (run.target != "cuda" and run.complaint()):
            found.setdefault(run.program.seed, (run.program, {}))[1][run.target] = complaint
            gpu.clear_faults()
    return list(found.values())


def check(seeds, gpu, announce=id):
    """The counts for a batch of seeds, and a report of each that fails. `announce` is called before each run."""
    programs, command = list(map(generate, seeds)), toolchain._command
    # Optimising takes most of the time, so only some batches get the library's own flags.
    flags = [] if seeds[0] // BATCH % 3 == 0 else ["-O0"]
    with (
        mock.patch.object(toolchain, "_command", lambda *args: [*command(*args), *flags]),
        mock.patch.object(emulator.kernel, "OPTIMISATION", "-O0"),
    ):
        reports = [report(*failure, gpu) for failure in failures(programs, gpu, announce=announce)]
    return census(programs) + Counter(failed=len(reports), optimised=0 if flags else len(programs)), reports


def report(program, complaints, gpu):
    """The failure in words, for the shortest start of the program that has it."""
    names = dict.fromkeys(name for step in program.steps for name in defined_by(step))
    shorter = (found for name in names for found in failures([program.giving([name])], gpu, complaints))
    program, complaints = next(shorter, (program, complaints))
    lines = [f"On {target}: {complaint}" for target, complaint in complaints.items()]
    return "\n".join([f"Seed {program.seed} fails.", *lines, str(program)])


def census(programs):
    """How many of the programs' results have to be exact, have a bound, or have none worth the name."""
    counts = Counter(programs=len(programs))
    for x in (x for program in programs for x in program.expected):
        exact, vague = int((x.error == 0).sum()), int(x.is_vague.sum())
        counts.update(exact=exact, bounded=x.size - exact - vague, unjudged=vague)
    return counts
