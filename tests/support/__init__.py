import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np

import tensorrt_lite as rt

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Mode:
    name: str
    settings: dict = field(default_factory=dict)

    @property
    def on_gpu(self):
        return self.settings.get("device") == "gpu:0"

    def context(self, **changes):
        return rt.Context(**{"device": "cpu:0", "logical_cpus": 2, **self.settings, **changes})


MODES = [
    Mode("default"),
    Mode("queued", {"inline_below": 0}),
    Mode("sync", {"execution": "sync"}),
    Mode("gpu", {"device": "gpu:0"}),
]


def assert_equal(actual, expected):
    """The same shape, dtype and numbers. NaN equals NaN, and the signs of zeros must agree."""
    actual, expected = actual.numpy(), expected.numpy() if isinstance(expected, rt.Tensor) else np.asarray(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)
    if expected.dtype.kind == "f":
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), "signs of zeros")


def assert_close(actual, expected, ulps=16, floor=0):
    """The same shape and dtype, and numbers within `ulps` roundings of the largest finite one, or of `floor`."""
    actual, expected = actual.numpy(), expected.numpy() if isinstance(expected, rt.Tensor) else np.asarray(expected)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, strict=True)
        return
    eps = float(ml_dtypes.finfo(expected.dtype).eps)
    if expected.dtype.itemsize == 2:
        assert actual.dtype == expected.dtype
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=floor)
    bound = float(scale) * ulps * eps
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, strict=True)


def assert_all_close(actual, expected, ulps=16, floor=0, label=""):
    for place, (one, other) in enumerate(zip(actual, expected, strict=True)):
        try:
            assert_close(one, other, ulps, floor)
        except AssertionError as error:
            error.add_note(f"In result {place}. {label}")
            raise


def code_of(page):
    """The Python blocks of a page of the manual, as one script."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def search_path(*folders):
    """A child's PYTHONPATH. The parent's stays on it, since some of its packages may be found only there."""
    return os.pathsep.join(map(str, filter(None, [ROOT, *folders, os.environ.get("PYTHONPATH")])))


def run_python(code, *, env=None, timeout=120, cwd=ROOT):
    """Run `code` in a new interpreter, on the CPU unless `env` says otherwise. A value of None unsets."""
    merged = os.environ | {"PYTHONPATH": search_path(), "TENSORRT_LITE_DEVICE": "cpu"} | (env or {})
    environment = {name: value for name, value in merged.items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment, cwd=cwd)


def keep_only(config, items, chosen):
    """For a hook of pytest's: deselect the other tests, and keep the order."""
    chosen = set(chosen)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
