"""Kills forked children while they save, and checks what they leave. Prints where the kills landed, as JSON."""

import collections
import itertools
import json
import mmap
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np

import tensorrt_lite as rt
from tensorrt_lite._saving import chunks

KEEP = 2
chunks.PIECE_BYTES = 1 << 17


def state_at(step):
    return {"weights": [rt.Variable(np.full(1 << 17, step + part)) for part in range(2)], "step": step}


def child(folder, step, progress, fatal_call):
    """Saves until it is killed. `progress` shows the last step that was begun, and the last that was durable."""
    calls = itertools.count()

    def count(_, event, __):
        if event == "c_call" and next(calls) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)

    threading.setprofile(count)
    manager = rt.CheckpointManager(folder, keep=KEEP)
    while True:
        state = state_at(step := step + 1)
        progress[0] = step
        manager.save(step, state)
        manager.wait()
        progress[1] = step


def calls_of_a_save(manager, step):
    events = []
    threading.setprofile(lambda _, event, __: events.append(event))
    manager.save(step, state_at(step))
    manager.wait()
    threading.setprofile(None)
    return events.count("c_call")


def phase(folder, begun, durable):
    if begun == durable:
        return "between saves"
    if (folder / f"checkpoint-{begun:08}.safetensors").exists():
        return "after the rename"
    return "while writing" if any(folder.glob(f".checkpoint-{begun:08}.*")) else "before writing"


def main(folder, counted, timed):
    """A counted kill comes at a seeded call of the writing thread. A timed one can also land inside a system call."""
    rng, folder = random.Random(0), Path(folder)
    manager, phases = rt.CheckpointManager(folder, keep=KEEP), collections.defaultdict(collections.Counter)
    calls = [calls_of_a_save(manager, step) for step in range(4)][-1]
    progress = np.frombuffer(mmap.mmap(-1, 16), np.int64)
    step = 3
    for kind in ["counted"] * counted + ["timed"] * timed:
        progress[:], fatal_call = step, rng.randrange(calls) if kind == "counted" else None
        if not (process := os.fork()):
            try:
                child(folder, step, progress, fatal_call)
            finally:
                os._exit(1)
        if kind == "timed":
            deadline = time.monotonic() + 60
            while progress[0] == step and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.03))
            os.kill(process, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) == -signal.SIGKILL
        begun, durable = progress.tolist()
        phases[kind][phase(folder, begun, durable)] += 1
        step = manager.restore(state := state_at(-1))
        assert durable <= step <= begun and state["step"] == step
        assert all((x.numpy() == step + part).all() for part, x in enumerate(state["weights"]))
        files = sorted(folder.glob("checkpoint-*"))
        assert len(files) >= KEEP and all(rt.load(file)["step"] == int(file.stem[-8:]) for file in files)
    calls_of_a_save(manager, step + 1)
    assert len(os.listdir(folder)) == KEEP
    print(json.dumps(phases))
