"""The example that inverts a long simulation."""

import re

import matplotlib.image

from tests.support import ROOT, run_python


def test_it_finds_the_velocity_field_and_draws_it(tmp_path):
    script = ROOT / "examples" / "wave_inversion.py"
    code = (
        f"import runpy, sys; sys.argv[1:] = ['--iterations=10']; runpy.run_path({str(script)!r}, run_name='__main__')"
    )
    result = run_python(code, cwd=tmp_path, env={"MPLBACKEND": "Agg"}, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    before, after = map(float, re.findall(r": (\S+)", result.stdout))
    assert after < before / 3
    assert matplotlib.image.imread(tmp_path / "wave_inversion.png").std() > 0.05
