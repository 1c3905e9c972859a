"""The examples that are written with NumPy's names."""

import re
import runpy

import matplotlib.pyplot as plt
import numpy as np
import pytest

import tensorrt_lite as rt
from tests.support import ROOT


@pytest.fixture
def picture(tmp_path, monkeypatch):
    plt.switch_backend("Agg")
    monkeypatch.setattr("sys.argv", ["example", str(tmp_path / "picture.png")])
    yield tmp_path / "picture.png"
    plt.close("all")


def test_the_stencil_is_ported_by_its_import_line(picture, tmp_path, capsys):
    original, ported = ROOT / "examples/stencil.py", tmp_path / "ported.py"
    text, count = re.subn("(?m)^import numpy as np$", "import tensorrt_lite.numpy as np", original.read_text())
    ported.write_text(text)
    arrays, drawn = runpy.run_path(str(original))["main"](), plt.imread(picture)
    picture.unlink()
    tensors = runpy.run_path(str(ported))["main"]()
    assert count == 1 and [type(x) for x in (*arrays, *tensors)] == [np.ndarray] * 2 + [rt.Tensor] * 2
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array)
    np.testing.assert_array_equal(plt.imread(picture), drawn)
    first, second = capsys.readouterr().out.splitlines()
    assert first == second and "row on the screen: 60," in first
    # The paths from the slits differ by half a wavelength about 12 rows from the middle, where it must be dark.
    fringes = arrays[1][:, 130]
    assert 60 + np.argmin(fringes[60:85]) in (71, 72, 73) and fringes[72] < fringes[60] / 10


def test_the_phase_is_retrieved(picture, capsys):
    runpy.run_path(str(ROOT / "examples/phase_retrieval.py"), run_name="__main__")
    phase, error = map(float, re.findall(r"([\d.]+) rad", capsys.readouterr().out))
    assert phase > 0.4 and error < 0.02
    assert plt.imread(picture).std() > 0.1
