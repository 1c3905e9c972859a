"""Generated CUDA under the real compiler, for the A100 and the H100."""

import functools
import re

import pytest

import tensorrt_lite as rt
from tensorrt_lite._attention.fused import fused
from tensorrt_lite._compiler.cpu.toolchain import BuildError
from tensorrt_lite._compiler.cuda import nvrtc
from tests.gpu.programs import DTYPES, KERNELS, OPS, Program, every_elementwise_op
from tests.gpu.test_kernels import cuda_of
from tests.support.programs import pointwise, rows

pytestmark = pytest.mark.not_core

ARCHITECTURES = ["sm_80", "sm_90"]


@functools.cache
def spilled_bytes(source, architecture, *options):
    binary, log = nvrtc.compile_source(source, architecture, ["--ptxas-options=-v", *options])
    assert binary.startswith(b"\x7fELF")
    spills = re.findall(r"(\d+) bytes spill", log)
    assert spills, log
    return sum(map(int, spills))


def ptx_of(source):
    library = nvrtc._nvrtc()
    program = library.createProgram(source, "kernel.cu", [], [])
    try:
        library.compileProgram(program, nvrtc.options_for(source, "compute_90"))
        return library.getPTX(program).decode()
    finally:
        library.destroyProgram(program)


def assert_builds_without_spills(sources):
    for source in sources:
        assert [spilled_bytes(source, architecture) for architecture in ARCHITECTURES] == [0, 0], source


@pytest.mark.sampled(7)
@pytest.mark.parametrize("program", [*OPS, *KERNELS])
def test_a_program_builds_without_spills(program: Program):
    assert_builds_without_spills(program.sources())


@pytest.mark.sampled(0)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_elementwise_op_builds_without_spills(dtype):
    assert_builds_without_spills(every_elementwise_op(dtype)[1].sources())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("workload", ["pointwise", "rows", "huge"])
def test_the_workloads_move_128_bits_at_a_time_and_keep_rows_in_registers(workload, dtype):
    f, shapes = {
        "pointwise": (rt.grad(pointwise), [(4 << 20,)]),
        "rows": (rt.grad(rows, (0, 1, 2)), [(2048, 1024), (1024,), (1024,), (2048, 1024)]),
        "huge": (rt.nn.softmax, [(1 << 21, 2048)]),
    }[workload]
    sources = cuda_of(f, *shapes, dtype=getattr(rt, dtype))
    assert_builds_without_spills(sources)
    ptx = ptx_of(sources[0])
    for access in ("ld", "st"):
        assert re.search(rf"{access}\.global(\.nc)?\.(v4\.[fub]32|v2\.[fub]64)", ptx), access
    assert ".local" not in ptx


def attention_sources(dtype, width):
    x = rt.zeros((2, 64, width), dtype=dtype)
    gradient = rt.grad(lambda q, k, v, scale: fused(q, k, v, scale, causal=True).sum(), (0, 1, 2))
    sources = rt.function(gradient).lower(x, x + 1, x + 2, rt.ones((), dtype=rt.float32)).kernels("cuda")
    return [source for source in sources if "#define PART" in source]


@pytest.mark.parametrize(("dtype", "width"), [("float16", 64), ("bfloat16", 96), ("float32", 32)])
def test_attention_builds_without_spills_and_multiplies_halves_on_tensor_cores(dtype, width):
    sources = attention_sources(dtype, width)
    assert len(sources) == 3 and [spilled_bytes(source, "sm_90") for source in sources] == [0, 0, 0]
    assert ("mma.sync" in ptx_of(sources[0])) == (dtype != "float32")


def test_attention_builds_for_a_card_from_before_ampere():
    assert spilled_bytes(attention_sources("float16", 32)[0], "sm_75") == 0


def test_a_spill_would_be_noticed():
    (source, _) = cuda_of(rt.grad(rows, (0, 1, 2)), (64, 4096), (4096,), (4096,), (64, 4096))
    assert spilled_bytes(source.replace("__launch_bounds__(256, 1)", "__launch_bounds__(256, 8)"), "sm_90") > 0


def test_a_source_that_only_a_host_compiler_takes_is_refused():
    (source,) = cuda_of(rt.exp, (8,))
    with pytest.raises(BuildError, match="int64_t"):
        spilled_bytes(source.replace("typedef i32 ix;", "typedef int64_t ix;"), "sm_90")
