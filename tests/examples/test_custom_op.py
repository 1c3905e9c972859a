"""The example of a custom op: both of its kernels, its adjoint, and what it restores."""

import re
import runpy

import matplotlib.image
import numpy as np
import pytest
import scipy.signal

import tensorrt_lite as rt
from tensorrt_lite._compiler.cuda import nvrtc
from tests.support import ROOT, assert_close, run_python

SCRIPT = ROOT / "examples" / "custom_op.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(SCRIPT), run_name="custom_op")


def test_the_kernels_and_their_adjoints_are_scipys_filter(example, mode):
    x, g = np.random.default_rng(0).standard_normal((2, 70, 9)).astype(np.float32)
    matrix = scipy.signal.lfilter([0.25], [1, -0.75], np.eye(9)).astype(np.float32)
    for run in (lambda f: f, rt.function):
        y, pullback = rt.vjp(run(lambda x: example["afterglow"](x, decay=0.75)), x)
        assert y.device is rt.current_context().device
        assert_close(y, x @ matrix)
        assert_close(pullback(g)[0], g @ matrix.T)


def test_the_cuda_kernel_compiles(example):
    assert nvrtc.compile_source(example["SOURCE"], "sm_90", [])[0].startswith(b"\x7fELF")


def test_a_bare_raw_kernel_is_refused_with_the_way_out(example, gpu):
    with pytest.raises(TypeError, match="launches the kernel"):
        rt.define_op("bare", gpu=gpu.RawKernel(example["SOURCE"], "afterglow"))


def test_it_restores_the_scene_and_draws_it(tmp_path):
    code = f"import runpy; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    result = run_python(code, cwd=tmp_path, env={"MPLBACKEND": "Agg"})
    assert result.returncode == 0, result.stderr
    _, measured, restored = map(float, re.findall(r"error (\S+)", result.stdout))
    assert restored < measured / 5
    assert matplotlib.image.imread(tmp_path / "custom_op.png").std() > 0.1
