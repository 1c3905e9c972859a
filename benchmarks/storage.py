"""`python -m benchmarks.storage [MiB]`: the time and peak memory of `save` and `load`, beside safetensors' own.

Each is measured in a new process, on files in the page cache. Both libraries' saves are synced. Needs Linux.
"""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import safetensors.numpy

import tensorrt_lite as rt

from .probes import _status_bytes

# The most that ours may hold beyond the data, as a share of it.
MAX_EXTRA = 0.1
ROUNDS = 3


def arrays_of(size: int) -> dict[str, np.ndarray]:
    """Half of the bytes are one array, as with a small model's embedding."""
    rng = np.random.default_rng(0)
    return {f"w{n}": rng.random((size // 8192 // (64 if n else 1), 1024), np.float32) for n in range(65)}


def save_theirs(path: Path, arrays: dict[str, np.ndarray]) -> None:
    safetensors.numpy.save_file(arrays, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def checkpoint(path: Path, tensors: dict[str, rt.Tensor]) -> None:
    rt.CheckpointManager(path).save(0, tensors)


# Each has a file, and what is done with it. A save is given the data, and a load must return it.
SAVES = {
    "rt.save": ("ours", rt.save),
    "CheckpointManager.save, until it returns": ("checkpoints", checkpoint),
    "safetensors save_file": ("theirs", save_theirs),
}
LOADS = {
    "rt.load, our file": ("ours", rt.load),
    "rt.load, their file": ("theirs", rt.load),
    "rt.load, .npz": ("numpy.npz", rt.load),
    "safetensors load_file": ("theirs", safetensors.numpy.load_file),
}


def measure(name: str, folder: Path, size: int) -> tuple[float, float]:
    """The seconds of a call, and how far it raises the peak resident size beyond the data, as a share of that."""
    file, call = (SAVES | LOADS)[name]
    data = [arrays_of(size)] if name in SAVES else []
    if data and call is not save_theirs:
        data = [{key: rt.asarray(array, device="cpu", copy=False) for key, array in data[0].items()}]
    rt.save(folder / "first", rt.ones(1))  # Imports are not what is measured.
    Path("/proc/self/clear_refs").write_text("5")
    baseline, times = _status_bytes("VmRSS"), []
    for _ in range(ROUNDS):
        start = perf_counter()
        with rt.device("cpu"):
            result = call(folder / file, *data)
        times.append(perf_counter() - start)
        rt.CheckpointManager(folder / "checkpoints").wait()
        assert data or sum(x.nbytes for x in result.values()) == size
        del result
    return median(times), (_status_bytes("VmHWM") - baseline) / size - (not data)


def main(mebibytes: int = 512) -> int:
    size, misses = mebibytes << 20, 0
    print(f"{mebibytes} MiB in 65 float32 arrays\n{'':<42}{'ms':>8}{'MiB/s':>10}{'memory beyond the data':>25}")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "numpy.npz"), **arrays_of(size))
        os.sync()
        for name in SAVES | LOADS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, extra = process.submit(measure, name, Path(folder), size).result()
            misses += (is_miss := extra > MAX_EXTRA and not name.startswith("safetensors"))
            speed = "" if name.startswith("Checkpoint") else f"{mebibytes / seconds:,.0f}"
            print(f"{name:<42}{1000 * seconds:>8.1f}{speed:>10}{extra:>25.1%}{'  over the target' * is_miss}")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
