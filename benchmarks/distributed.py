"""Time remote ops and an all-reduce on a local cluster of two workers, beside PyTorch's Gloo on two processes.

Run it as `python -m benchmarks.distributed`. A missed target is only reported.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from statistics import median
from time import perf_counter

import numpy as np

import tensorrt_lite as rt

MIN_OPS_A_SECOND = 20_000
MAX_TIMES_GLOO = 2.5
CHAIN_STEPS = 5000
ELEMENTS = 4_000_000
CALLS = 10


def _seconds(run: Callable[[], object], calls: int = 1) -> float:
    start = perf_counter()
    for _ in range(calls):
        run()
    return (perf_counter() - start) / calls


def _values(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).standard_normal(ELEMENTS, np.float32)


def _chain(xp: object, x: object, y: object) -> object:
    for _ in range(CHAIN_STEPS):
        x = xp.tanh(x * y + y)
    return x


def _ops_a_second(device: rt.Device, rounds: int) -> float:
    given = np.random.default_rng(0).uniform(-1.2, -0.8, (2, 16)).astype(np.float32)
    x, y = (rt.asarray(row, device=device) for row in given)
    np.testing.assert_allclose(_chain(rt, x, y).numpy(), _chain(np, *given), rtol=1e-6)
    return 3 * CHAIN_STEPS / median(_seconds(lambda: _chain(rt, x, y).numpy()) for _ in range(rounds))


def _gloo_rank(rank: int, file: str, pipe: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch
    import torch.distributed

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    x = torch.from_numpy(_values(rank))
    torch.distributed.all_reduce(x)
    np.testing.assert_array_equal(x.numpy(), _values(0) + _values(1))
    while pipe.recv():
        x.normal_()
        torch.distributed.barrier()
        pipe.send(_seconds(lambda: torch.distributed.all_reduce(x), CALLS))
    torch.distributed.destroy_process_group()


def _all_reduce_seconds(parallel: rt.ParallelDevice, rounds: int) -> tuple[float, float]:
    """Ours and Gloo's, in turns. Each call is waited for."""
    x, spawning = parallel.pack([_values(0), _values(1)]), multiprocessing.get_context("spawn")
    np.testing.assert_array_equal(rt.distributed.all_reduce(x).numpy(), _values(0) + _values(1))
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        pipes = [spawning.Pipe() for _ in range(2)]
        ranks = [
            spawning.Process(target=_gloo_rank, args=(rank, f"{folder}/store", far), daemon=True)
            for rank, (_, far) in enumerate(pipes)
        ]
        for rank, (_, far) in zip(ranks, pipes, strict=True):
            rank.start()
            far.close()
        for is_wanted in [True] * rounds + [False]:
            for near, _ in pipes:
                near.send(is_wanted)
            if is_wanted:
                theirs.append(max(near.recv() for near, _ in pipes))
                ours.append(_seconds(lambda: rt.synchronize(rt.distributed.all_reduce(x)), CALLS))
        for rank in ranks:
            rank.join()
    return median(ours), median(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distributed", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    with rt.Context("cpu"), rt.distributed.connect(jobs=2, gpus_per_task=0) as cluster:
        rate = _ops_a_second(cluster.devices[0], rounds)
        x = rt.ones(16, device=cluster.devices[0])
        trip = median(_seconds(lambda: (x + x).numpy(), 50) for _ in range(rounds))
        ours, gloo = _all_reduce_seconds(rt.ParallelDevice(cluster.devices), rounds)
    verdicts = ["met" if is_met else "missed" for is_met in (rate >= MIN_OPS_A_SECOND, ours <= MAX_TIMES_GLOO * gloo)]
    print(f"Pipelined small remote ops: {rate:,.0f} a second (at least {MIN_OPS_A_SECOND:,}: {verdicts[0]})")
    print(f"One remote op and its result: {1e3 * trip:.2f} ms")
    print(
        f"All-reduce of 16 MB: {1e3 * ours:.1f} ms, Gloo {1e3 * gloo:.1f} ms, {ours / gloo:.2f} times "
        f"(at most {MAX_TIMES_GLOO}: {verdicts[1]})"
    )


if __name__ == "__main__":
    main()
