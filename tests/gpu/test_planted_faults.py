"""The checks that stand in for a card would notice each of these faults in the product."""

import re
import sys

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._compiler.cuda import kernels, nvrtc
from tensorrt_lite._compiler.cuda import program as cuda_program
from tensorrt_lite._compiler.cuda.schedule import has_graphs, has_kernels
from tensorrt_lite._runtime import failures
from tensorrt_lite._runtime.gpu import streams
from tests.doubles import emulator
from tests.gpu import test_memory
from tests.gpu.programs import KERNELS, OPS
from tests.gpu.test_kernels import check
from tests.support import run_python

pytestmark = pytest.mark.not_core

PROGRAMS = {program.name: program for program in KERNELS}


@pytest.fixture
def trusting(cupy, gpu):
    """The double, after the self-checks have passed, so that they do not catch the fault first."""
    device = rt.current_context().device
    assert has_kernels(device, device._backend) and has_graphs(device, device._backend)
    yield cupy
    cupy.double.clear_faults()
    cupy.double.reset_counters()
    device._backend.streams.held.clear()
    failures.forget_unseen()


def plant(monkeypatch, pattern, replacement, occurrence=0):
    """Change one match in each generated source that has it."""
    complete = kernels.with_prelude

    def faulty(writer):
        source = complete(writer)
        matches = list(re.finditer(pattern, source))
        if len(matches) <= occurrence:
            return source
        return source[: matches[occurrence].start()] + replacement + source[matches[occurrence].end() :]

    monkeypatch.setattr(kernels, "with_prelude", faulty)


@pytest.mark.parametrize("name", ["rows-float32-21x1024", "reductions-float32-3x40000", "reductions-float32-9000x3"])
def test_a_missing_barrier(trusting, monkeypatch, name):
    plant(monkeypatch, r"__syncthreads\(\);", "")
    with pytest.raises(AssertionError):
        check(PROGRAMS[name], trusting)


def test_a_misaligned_pack(trusting, monkeypatch):
    trusting.double.sanitize = "undefined"
    plant(monkeypatch, r"at\d \+ j\);", "1 + j);")
    with pytest.raises(rt.errors.DeviceLostError, match=r"misaligned|mismatch"):
        check(PROGRAMS["pointwise-1027"], trusting)


def test_a_scalar_of_the_wrong_width(trusting, monkeypatch):
    load = nvrtc.load

    def narrow(kernel):
        return lambda grid, block, args: kernel(grid, block, (np.uint32(args[0] & 0xFFFFFFFF),))

    monkeypatch.setattr(nvrtc, "load", lambda *args: {text: narrow(kernel) for text, kernel in load(*args).items()})
    with pytest.raises(rt.errors.KernelError, match=r"\[8\] bytes, not \[4\]"):
        check(PROGRAMS["pointwise-3"], trusting)


def test_a_run_time_float_of_the_wrong_width(trusting, monkeypatch):
    monkeypatch.setattr(
        cuda_program, "as_bytes", lambda host: streams.as_bytes(host.astype(np.float64))[: host.itemsize]
    )
    assert rt.function(lambda x, scale: x * scale)(rt.ones(2, dtype=rt.float32), 2.0).tolist() != [2, 2]


SCENARIOS = {
    "upload": lambda cupy: test_memory.round_trips(),
    "peer": lambda cupy: test_memory.peer_copies(),
    "borrow": lambda cupy: test_memory.borrow_from_cupy(cupy, lambda x: rt.asarray(x, copy=False)),
    "lend": lambda cupy: test_memory.lend_to_cupy(cupy, lambda x: x.cupy(copy=False)),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_missing_event_wait(trusting, monkeypatch, scenario):
    monkeypatch.setattr(trusting.cuda.Stream, "wait_event", lambda self, event: None)
    with pytest.raises(AssertionError):
        SCENARIOS[scenario](trusting)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_an_early_free(trusting, monkeypatch, scenario):
    hold = streams.Streams.hold
    monkeypatch.setattr(streams.Streams, "hold", lambda self, stream, things, nbytes=0: hold(self, stream, None))
    monkeypatch.setattr(streams._Lease, "__del__", lambda self: None)
    with pytest.raises(AssertionError):
        SCENARIOS[scenario](trusting)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("program", [*OPS, *KERNELS[:30]])
def test_no_kernel_has_undefined_behaviour(cupy, gpu, program):
    cupy.double.sanitize = "undefined"
    check(program, gpu)


def run_on_exact_buffers(name, overrun):
    """Launch a program's kernels on heap blocks of exactly their sizes, which the pool's padding would hide."""
    from tensorrt_lite._compiler.cuda.schedule import schedule

    program = PROGRAMS[name]
    graph = rt.function(program.function).lower(*program.tensors()).graph._builder.snapshot()
    for launch in schedule(graph).steps:
        arrays = [np.zeros(buffer.size - (overrun and buffer.size > 1), buffer.dtype) for buffer, _ in launch.args]
        table = np.array([x.ctypes.data + at * x.itemsize for x, (_, at) in zip(arrays, launch.args, strict=True)])
        (kernel,) = emulator.build([launch.source], sanitize="address")
        kernel.launch((launch.blocks,), (256,), [emulator.pointer(table)])


@pytest.mark.skipif(sys.platform != "linux", reason="preloads AddressSanitizer")
@pytest.mark.parametrize("overrun", [False, True], ids=["sound", "planted"])
def test_no_kernel_reaches_past_its_buffers(overrun):
    names = ["pointwise-1027", "rows-float32-37x10", "rows-float32-5x1031", "reductions-float32-130x67", "stencil"]
    code = f"from {__name__} import *\nfor name in {names}: run_on_exact_buffers(name, {overrun})"
    result = run_python(code, env=emulator.address_environment())
    assert ("heap-buffer-overflow" in result.stderr, result.returncode != 0) == (overrun, overrun), result.stderr
