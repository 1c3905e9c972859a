"""The library as users get it: installed outside the checkout, with only its declared dependencies."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.not_core

TRAIN = """
import importlib.resources, numpy as np, tensorrt_lite as rt

assert "site-packages" in rt.__file__ and (importlib.resources.files(rt) / "py.typed").is_file()
assert len(rt.devices()) == 2
x = rt.asarray(np.random.default_rng(0).standard_normal((200, 2)))
labels = (x[:, 0] * x[:, 1] > 0).astype(rt.int64)
rng = rt.random.default_rng(0)
params = [rt.Variable(rng.normal(size=shape)) for shape in [(2, 16), (16, 2)]]
optimizer = rt.optim.Adam(params, lr=0.05)
loss = lambda p: rt.nn.cross_entropy(rt.nn.gelu(x @ p[0]) @ p[1], labels)
step = rt.function(lambda: optimizer.update(rt.grad(loss)(params)))
for _ in range(200):
    step()
print(loss(params).item())
"""


def run(*command, **options):
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.network
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_with_and_without_a_compiler(source, tmp_path):
    project = tmp_path / "project"
    for folder in ("tensorrt_lite", "devices"):
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", project, "--outdir", tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            run(*git, *command)
        requirement = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement)
    shutil.rmtree(project)

    env = {"TENSORRT_LITE_CACHE": str(tmp_path / "cache"), "TENSORRT_LITE_CONFIG": "two-cpus"}
    fused = run(python, "-c", TRAIN, cwd=tmp_path, env=env | {"PATH": os.environ["PATH"]})
    replayed = run(python, "-c", TRAIN, cwd=tmp_path, env=env | {"PATH": str(python.parent)})
    assert fused.stderr == ""
    assert replayed.stderr.count("no C compiler is on the PATH") == 1
    assert float(fused.stdout) < 0.05
    assert float(replayed.stdout) == pytest.approx(float(fused.stdout), rel=1e-6)
    assert "CuPy is not installed" in run(python, "-m", "tensorrt_lite", "info", cwd=tmp_path, env=env).stdout
