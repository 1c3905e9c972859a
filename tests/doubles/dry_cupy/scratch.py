"""The folder that a test run's dry processes share, and the C libraries that they build in it."""

import functools
import hashlib
import os
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

VARIABLE = "DRY_CUPY_FOLDER"

_own_folder = functools.cache(TemporaryDirectory)


def folder():
    if VARIABLE in os.environ:
        return Path(os.environ[VARIABLE])
    # Under pytest this cache is temporary, and is the same for all workers.
    if "PYTEST_CURRENT_TEST" in os.environ and "TENSORRT_LITE_CACHE" in os.environ:
        path = Path(os.environ["TENSORRT_LITE_CACHE"]).with_name("dry-cupy")
        path.mkdir(parents=True, exist_ok=True)
        return path
    return Path(_own_folder().name)


def store(path, data):
    """Write so that another process sees all of the file or none."""
    with NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(data)
    os.replace(file.name, path)


def build_library(source, *flags):
    path = folder() / f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()}.so"
    if not path.exists():
        with TemporaryDirectory() as directory:
            output = Path(directory) / "library.so"
            command = ["gcc", "-shared", "-fPIC", *flags, "-o", output, "-x", "c", "-"]
            subprocess.run(command, input=source, text=True, check=True)
            store(path, output.read_bytes())
    return str(path)
