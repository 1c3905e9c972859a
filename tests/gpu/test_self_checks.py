"""Each piece that only a card can prove falls back, with one warning, when it is broken."""

import warnings

import pytest

import tensorrt_lite as rt
from tensorrt_lite.__main__ import info
from tests.gpu.training import Trainer, on_the_cpu
from tests.support import assert_close

pytestmark = pytest.mark.not_core

FEATURES = {"gemm": "direct cuBLAS", "module": "fused kernels", "graph": "graph replay"}


@pytest.mark.parametrize("symptom", ["", "-wrong"], ids=["raises", "wrong-numbers"])
@pytest.mark.parametrize("piece", FEATURES)
def test_a_broken_piece_costs_one_warning_and_no_wrong_number(cupy, gpu, piece, symptom, capsys):
    cupy.double.broken = piece + symptom
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for gathers in (False, True):
            trainer = Trainer(gathers=gathers)
            step = rt.function(trainer.step)
            losses = [step(*trainer.batch(number)) for number in range(4)]
            for loss, expected in zip(losses, on_the_cpu(4, gathers=gathers)[0], strict=True):
                assert_close(loss, expected, ulps=64)
    (warning,) = caught
    assert warning.category is rt.errors.PerformanceWarning
    assert f"gpu:0, {FEATURES[piece]} failed" in str(warning.message)
    assert ("other numbers than plain CuPy" in str(warning.message)) == bool(symptom)
    with warnings.catch_warnings(action="ignore"):
        info()
    assert f"{FEATURES[piece]}: off (" in capsys.readouterr().out


def test_info_shows_every_piece_active_on_a_sound_gpu(gpu, capsys):
    assert info() == 0
    report = capsys.readouterr().out
    assert all(f"{feature}: active" in report for feature in FEATURES.values())
    assert ": off (" not in report


def test_a_second_process_would_compile_nothing(cupy, gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORRT_LITE_CACHE", str(tmp_path))
    rt.synchronize(rt.function(rt.exp)(rt.ones(3)))
    compiled = len(cupy.double.compilations)
    assert compiled > 0
    rt.ones(1).device._backend.kernels.clear()
    assert rt.function(rt.exp)(rt.zeros(3)).tolist() == [1, 1, 1]
    assert len(cupy.double.compilations) == compiled
