"""Real CuPy over a stubbed CUDA runtime, driver and cuBLAS, so that its host side runs with no GPU.

Device memory is host memory, and work is done the moment it is queued: races are for `tests.doubles.cupy_double`.
Copies, memsets, cuBLAS products and kernels named `rt_kernel` give true values. CuPy's own kernels are
compiled and logged but do not run. The stubs rest on private interfaces of the pinned CuPy version.
"""

import json
import os
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from tests.doubles.dry_cupy import capsules, cublas, scratch, thrust
from tests.doubles.dry_cupy.driver import Driver
from tests.doubles.dry_cupy.log import Log
from tests.doubles.dry_cupy.runtime import Runtime

_ROOT = Path(__file__).parents[3]


def install(devices=2):
    """Put the stubs under CuPy for the rest of this process, and return their log."""
    if "cupy" in sys.modules:
        raise RuntimeError("CuPy is already imported, and has bound the real CUDA functions.")
    # CUB's reductions are precompiled, so they would go round the stubs and the log.
    os.environ.update(CUPY_ACCELERATORS="", CUPY_CACHE_DIR=str(scratch.folder() / "cupy"))
    log = Log()
    runtime = Runtime(log, devices)
    versions = ["check_status", "runtimeGetVersion", "_getCUDAMajorVersion", "get_build_version"]
    capsules.replace("cupy_backends.cuda.api.runtime", runtime, keep=versions)
    capsules.replace("cupy_backends.cuda.api.driver", Driver(runtime.streams), keep=versions)
    cublas.install(runtime.streams, runtime.memory)
    thrust.install()
    _precompile_headers()
    return log


def _precompile_headers():
    """Half the time of compiling one of CuPy's kernels goes into its headers."""
    from cupy.cuda import compiler

    flags = ("--Ofast-compile=max", "--pch", f"--pch-dir={mkdtemp(dir=scratch.folder())}")
    plain = compiler._NVRTCProgram.compile
    compiler._NVRTCProgram.compile = lambda self, options=(), *log: plain(self, (*options, *flags), *log)


def run(target, *args, devices=2, env=None, timeout=300):
    """Return `function(log, *args)` from a new process on dry CuPy, where `target` is "module:function".

    The arguments and the result travel as JSON. Warnings are errors. In `env`, a value of None unsets.
    """
    if not PathFinder.find_spec("cupy"):
        raise ModuleNotFoundError("Dry runs need CuPy.", name="cupy")
    folder = scratch.folder()
    # A cubin that was built elsewhere has no known source to emulate, so dry runs have a cache of their own.
    defaults = {
        scratch.VARIABLE: str(folder),
        "TENSORRT_LITE_CACHE": str(folder / "kernels"),
        "PYTHONWARNINGS": "error",
    }
    environment = {name: value for name, value in (os.environ | defaults | (env or {})).items() if value is not None}
    with TemporaryDirectory() as directory:
        result = Path(directory) / "result.json"
        child = subprocess.run(
            [sys.executable, "-X", "faulthandler", "-m", __name__, target, str(devices), result],
            input=json.dumps(args),
            capture_output=True,
            text=True,
            cwd=_ROOT,
            env=environment,
            timeout=timeout,
        )
        print(child.stdout, end="")
        if child.returncode or not result.exists():
            raise AssertionError(f"{target} ended with status {child.returncode} on dry CuPy:\n{child.stderr}")
        print(child.stderr, end="", file=sys.stderr)
        return json.loads(result.read_text())
