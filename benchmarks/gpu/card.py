"""Asks each library whether it can use the GPU, in a process of its own so that this one never starts CUDA."""

import json
import os
import subprocess
import sys

from ..contenders import ON_GPU, OURS
from ..worker import ROOT

_SECONDS = 45
# Each must leave `facts`, or raise.
_QUESTIONS = {
    "cupy": """
import cupy
card = cupy.cuda.runtime.getDeviceProperties(0)
memory, cache = card["totalGlobalMem"] / 2**30, card["l2CacheSize"] / 2**20
facts = {
    "gpu": f"{card['name'].decode()}, sm_{card['major']}{card['minor']}, {cache:.0f} MiB of L2",
    "gpu memory": f"{memory:.0f} GiB",
    "cuda driver": "{}.{}".format(*divmod(cupy.cuda.runtime.driverGetVersion() // 10, 100)),
    "cupy": cupy.__version__,
}
""",
    OURS: """
import tensorrt_lite as rt
device = str((rt.asarray([1.0]) + 1).device)
if not device.startswith("gpu"):
    raise RuntimeError(f"tensorrt_lite computes on {device}")
facts = {}
""",
    "torch": """
import torch
torch.ones(1, device="cuda").sum().item()
facts = {}
""",
}


class UnusableError(Exception):
    """The library is not installed, or cannot use a GPU."""


def ask(library: str) -> dict[str, str]:
    command = [sys.executable, "-c", f"{_QUESTIONS[library]}\nimport json; print(json.dumps(facts))"]
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | ON_GPU, capture_output=True, text=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise UnusableError(f"{library} gave no answer in {_SECONDS} s") from None
    if done.returncode:
        # What follows the last frame of a traceback is the exception's text.
        lines = done.stderr.rpartition('\n  File "')[2].splitlines()[1:]
        text = " ".join(line for line in lines if line and not line.startswith("    "))
        raise UnusableError(text or f"{library} ended with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])
