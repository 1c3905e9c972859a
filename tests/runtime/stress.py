"""`python -m tests.runtime.stress MODE[,MODE] SEED ROUNDS`: eight threads share tensors, variables and functions.

A seed chooses what the threads do, but not how they interleave. Each counts what it was told had worked, and at the end
of a round the shared state must agree with those counts. A hang ends the process with the stack of every thread.
"""

import contextlib
import faulthandler
import itertools
import os
import random
import re
import signal
import sys
import threading
import traceback
import warnings
from collections import Counter

import numpy as np

import tensorrt_lite as rt
from tests.doubles import cupy_double

THREADS, TURNS, PATIENCE = 8, 25, 120
# Variables have an element for each thread, and one for the updates that race with a cancellation.
SPARE = THREADS
MODES = {
    "inline": {"device": "cpu:0"},
    "queued": {"device": "cpu:0", "inline_below": 0, "max_in_flight": 6},
    "mixed": {"device": "cpu:0", "inline_below": SPARE},
    "gpu": {"device": "gpu:0"},
    "gpu-queued": {"device": "gpu:0", "inline_below": 0},
}
INJECTED = (IndexError, rt.errors.CancelledError)
# Each injected failure has a bad index of its own, which its message repeats.
bad_indices = itertools.count(1000)


class World:
    """All that the threads share. It is new in each round, so that first calls collide too."""

    def __init__(self, seed, other_device):
        self.units = [rt.asarray(row) for row in np.eye(SPARE + 1)]
        self.one, self.point = rt.ones(1), rt.arange(SPARE + 1.0)
        self.board = rt.zeros((THREADS, 1 << 11), dtype=rt.int64)
        self.total = rt.Variable(np.zeros(SPARE + 1))
        self.params = [rt.Variable(np.zeros(SPARE + 1), device=name) for name in (None, other_device)]
        self.optimizer = rt.optim.SGD(self.params, lr=1.0)
        self.seed, self.generator = seed, rt.random.default_rng(seed)
        self.traced_step, self.traced_view = rt.function(self.step), rt.function(self.view)
        self.traced_cube = rt.function(lambda x: x * x * x)
        self.letter = 0, self.point * 0
        self.cancellations = []
        self.start = threading.Barrier(THREADS)

    def step(self, unit, index):
        """A bad `index` spoils the second gradient alone."""
        self.optimizer.update([-unit, -unit * rt.take(self.one, index)])

    def view(self):
        return [*[param + 0 for param in self.params], self.optimizer.step_count]

    def draw(self):
        return self.generator.random(dtype=rt.float64)


def whole_steps(view):
    first, second, count = (x.numpy() for x in view)
    assert (first == second).all() and first.sum() == count, f"half a step: {first}, {second}, {count}"
    return first


class Worker(threading.Thread):
    def __init__(self, world, number, seed):
        super().__init__(name=f"worker {number}", daemon=True)
        self.world, self.number, self.random = world, number, random.Random(seed)
        self.added = self.stepped = self.written = self.draws_begun = 0
        self.draws, self.done, self.problem = [], Counter(), None
        self.injected, self.due, self.caught = set(), set(), set()

    def run(self):
        actions = [self.add, self.step, self.view, self.draw, self.differentiate, self.write, self.post] * 3
        actions += [self.spoil_add, self.spoil_step, self.fail_alone, self.race_a_cancellation, self.cancel, self.wait]
        try:
            self.world.start.wait()
            for turn in range(TURNS):
                is_fork = hasattr(os, "fork") and self.random.random() < 0.015
                action = self.fork if is_fork else self.random.choice(actions if turn else actions[:5])
                action()
                self.done[action.__name__] += 1
            self.wait()
        except BaseException:
            self.problem = traceback.format_exc()

    @contextlib.contextmanager
    def sharing_state(self):
        """Whoever next uses a variable gets the error of its failed update, and then has changed nothing."""
        try:
            yield
        except INJECTED as error:
            self.caught.add(index_in(error))

    @contextlib.contextmanager
    def injecting(self):
        """A call that meets an earlier failure raises that one, and need not report its own."""
        self.injected.add(index := next(bad_indices))
        with self.sharing_state():
            yield index
            self.due.add(index)

    def add(self):
        with self.sharing_state():
            self.world.total.assign_add(self.world.units[self.number])
            self.added += 1

    def spoil_add(self):
        with self.injecting() as index:
            self.world.total.assign_add(rt.take(self.world.point, rt.asarray([index])))

    def take_step(self, element, index):
        step = self.random.choice([self.world.step, self.world.traced_step])
        step(self.world.units[element], rt.asarray([index]))

    def step(self):
        with self.sharing_state():
            self.take_step(self.number, 0)
            self.stepped += 1

    def spoil_step(self):
        with self.injecting() as index:
            self.take_step(self.number, index)

    def view(self):
        with self.sharing_state():
            assert whole_steps(self.world.traced_view())[self.number] == self.stepped, "a step was lost"

    def draw(self):
        self.draws_begun += 1
        with self.sharing_state():
            self.draws.append(self.world.draw().item())

    def differentiate(self):
        x, weight = self.world.point, self.random.randrange(100)
        cube = self.random.choice([self.world.traced_cube, lambda x: x * x * x])
        if self.random.random() < 0.3:
            slope = rt.jvp(cube, (x,), (rt.ones_like(x) * weight,))[1]
        else:
            with rt.GradientTape() as tape:
                tape.watch(x)
                y = cube(x) * weight
            slope = tape.gradient(y, x)
        assert slope.tolist() == [3 * weight * n * n for n in range(SPARE + 1)]

    def write(self):
        before = self.world.board.copy()
        self.written += 1
        self.world.board[self.number] = self.written
        assert (before[self.number].numpy() == self.written - 1).all(), "a write was lost, or reached a copy"

    def post(self):
        """Use a tensor that another thread may have only queued, and leave one."""
        (factor, letter), mine = self.world.letter, self.random.randrange(100)
        self.world.letter = mine, self.world.point * mine
        assert (letter + 1).tolist() == [factor * n + 1 for n in range(SPARE + 1)]

    def fail_alone(self):
        """No other thread can meet this failure, so this one must get it, and once."""
        index = next(bad_indices)
        self.injected.add(index)
        rt.take(self.world.point, rt.asarray([index])) + 1
        assert self.wait().count(index) == 1

    def race_a_cancellation(self):
        world = self.world
        with rt.CancellationManager() as manager, self.sharing_state():
            world.cancellations.append(manager)
            self.draws_begun += 1
            draw = world.draw()
            world.total.assign_add(world.units[SPARE])
            self.take_step(SPARE, 0)
            if self.random.random() < 0.5:
                manager.cancel()
            self.draws.append(draw.item())

    def cancel(self):
        for manager in self.world.cancellations[-THREADS:]:
            manager.cancel()

    def wait(self):
        indices = []
        while True:
            try:
                rt.synchronize()
            except INJECTED as error:
                indices.append(index_in(error))
                assert indices[-1] is None or indices[-1] in self.injected - self.caught, f"not due here: {error}"
                self.caught.add(indices[-1])
            else:
                return indices

    def fork(self):
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0, "a forked child failed"
            return
        try:
            self.carry_on_in_child()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def carry_on_in_child(self):
        watch_for_a_hang()
        if str(self.world.point.device) != "cpu:0":
            with rt.Context("cpu", inline_below=0):
                assert (rt.ones(3) + 1).sum().item() == 6
            return
        # The first try may get the error of an update that it has inherited.
        for _ in range(2):
            self.add()
            self.step()
            self.draw()
        self.differentiate()
        self.write()
        assert whole_steps(self.world.view())[self.number] == self.stepped
        assert self.world.total.numpy()[self.number] == self.added


def index_in(error):
    return int(re.search(r"Index (\d+)", str(error))[1]) if isinstance(error, IndexError) else None


def watch_for_a_hang():
    # Unlike faulthandler's timer, an alarm survives a fork with no thread or lock left behind.
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(PATIENCE)


def run_round(seed, other_device):
    watch_for_a_hang()
    world = World(seed, other_device)
    workers = [Worker(world, number, seed * THREADS + number) for number in range(THREADS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert not (problems := [worker.problem for worker in workers if worker.problem]), "\n".join(problems)
    assert world.total.tolist()[:SPARE] == [worker.added for worker in workers], "an update was lost"
    assert whole_steps(world.view()).tolist()[:SPARE] == [worker.stepped for worker in workers], "a step was lost"
    assert world.board[:, -1].tolist() == [worker.written for worker in workers], "a write was lost"
    caught = set().union(*(worker.caught for worker in workers))
    assert all(worker.due <= caught for worker in workers), "an error was lost"
    assert max(f.trace_count for f in (world.traced_step, world.traced_view, world.traced_cube)) <= 1
    draws = Counter(draw for worker in workers for draw in worker.draws)
    world.generator = rt.random.default_rng(seed)
    stream = Counter(world.draw().item() for _ in range(sum(worker.draws_begun for worker in workers)))
    assert draws <= stream, "a draw came twice"
    rt.synchronize()
    return sum((worker.done for worker in workers), Counter())


def main(modes, first_seed, rounds):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    warnings.filterwarnings("ignore", category=rt.errors.PlacementWarning)
    if any("gpu" in mode for mode in modes):
        cupy_double.install()
    sys.setswitchinterval(1e-6)
    done = Counter()
    for seed, mode in itertools.product(range(first_seed, first_seed + rounds), modes):
        rt.set_default_context(rt.Context(logical_cpus=2, **MODES[mode]))
        try:
            done += run_round(seed, "cpu:1" if seed % 2 else None)
        except AssertionError as error:
            error.add_note(f"In mode {mode}, with seed {seed}.")
            raise
    print(*(f"{name}={count}" for name, count in sorted(done.items())))


if __name__ == "__main__":
    main(sys.argv[1].split(","), int(sys.argv[2]), int(sys.argv[3]))
