"""Runs g++, and keeps what it makes in a folder that any number of processes may share."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("EMULATOR_CACHE") or Path(__file__).parents[3] / "build" / "emulator")
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fno-rtti", "-fno-stack-protector"]


class BuildError(Exception):
    """g++ refused the source."""


@functools.cache
def _compiler():
    if (found := shutil.which("g++")) is None:
        raise BuildError("The CUDA emulator needs g++.")
    return found, os.stat(found).st_mtime_ns


def digest(*parts):
    return hashlib.sha256(repr((_compiler(), _FLAGS, parts)).encode()).hexdigest()[:32]


def path_of(key):
    return CACHE / f"{key}.so"


def compile_library(text, flags, keys):
    """Build one library and file it under each key. It appears there whole or not at all."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        made = Path(folder) / "made.so"
        command = [_compiler()[0], *_FLAGS, "-o", made, "-x", "c++", "-", "-x", "none", *flags]
        # A preloaded sanitizer would only slow the compiler down.
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        done = subprocess.run(command, input=text, capture_output=True, text=True, env=environment)
        if done.returncode:
            raise BuildError(done.stderr)
        for key in keys:
            link = made.with_name(key)
            link.hardlink_to(made)
            link.replace(path_of(key))


def library(text, flags=()):
    """The path of a library built from the text."""
    key = digest(text, flags)
    if not path_of(key).exists():
        compile_library(text, flags, [key])
    return path_of(key)


def address_environment():
    """The environment for a Python process that is to run kernels built with `sanitize="address"`."""
    runtime = subprocess.check_output([_compiler()[0], "-print-file-name=libasan.so"], text=True).strip()
    return {**os.environ, "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}


def has_address_sanitizer():
    return hasattr(ctypes.CDLL(None), "__asan_init")
