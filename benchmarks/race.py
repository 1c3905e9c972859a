"""Checks the contenders against each other on one workload, then times them in turn."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from time import monotonic
from typing import NamedTuple

from . import checking, probes
from .contenders import OURS, Case, enters
from .inputs import Array
from .limits import Limit
from .worker import DeadlineError, Worker, WorkerError
from .workloads import Workload


class Deadlines(NamedTuple):
    prepare: float  # Seconds for each contender to start, compile and give the results that are checked.
    end: float  # The `monotonic` time after which nothing more is timed.

    def turn(self) -> float:
        # A turn takes under a second, unless the contender has hung.
        return max(0, min(15, self.end - monotonic()))


@dataclass
class Race:
    workload: Workload
    rounds: dict[str, list[float]] = field(default_factory=dict)  # Each round's median, in seconds.
    errors: dict[str, str] = field(default_factory=dict)  # Why a contender could not run.
    labels: dict[str, str] = field(default_factory=dict)  # What to show for it, if not "cannot run".
    mismatches: list[str] = field(default_factory=list)
    checked: bool = False
    limit: Limit | None = None

    @property
    def seconds(self) -> dict[str, float]:
        return {name: median(times) for name, times in self.rounds.items() if name not in self.errors}

    @property
    def fastest_peer(self) -> str | None:
        return min(self.seconds.keys() - {OURS}, key=self.seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        peer = self.fastest_peer
        return self.seconds[peer] / self.seconds[OURS] if peer and OURS in self.seconds else None

    @property
    def distance(self) -> str:
        """Our time over the machine's limit, and what sets that limit."""
        if self.limit is None or OURS not in self.seconds:
            return "-"
        return f"{self.seconds[OURS] / self.limit.seconds:.1f} ({self.limit.bound})"

    @property
    def failed(self) -> bool:
        return bool(self.mismatches) or OURS in self.errors

    def retire(self, name: str, error: WorkerError) -> None:
        self.errors[name] = str(error)
        if isinstance(error, DeadlineError):
            self.labels[name] = "deadline"


def _results(race: Race) -> Callable[[Case], list[Array]]:
    return partial(checking.results, calls=race.workload.checked_calls)


def _check(race: Race, workers: dict[str, Worker], deadlines: Deadlines | None) -> None:
    """With deadlines, the workers have begun already."""
    results = {}
    for name, worker in workers.items():
        try:
            results[name] = worker.finish(deadlines.prepare) if deadlines else worker.ask(_results(race))
        except WorkerError as error:
            race.retire(name, error)
    names = sorted(results, key=lambda name: name != OURS)
    for other in names[1:]:
        race.checked = True
        try:
            checking.check(race.workload, results[names[0]], results[other])
        except checking.MismatchError as error:
            race.mismatches.append(f"{names[0]} differs from {other}: {error}")


def _time(race: Race, workers: dict[str, Worker], rounds: int, deadlines: Deadlines | None) -> None:
    names = list(workers)
    for _ in range(0 if race.mismatches else max(rounds // 2, 1) if race.workload.is_slow else rounds):
        for name in [name for name in names if name not in race.errors]:
            try:
                seconds = workers[name].ask(probes.steady_time, deadlines.turn() if deadlines else None)
                race.rounds.setdefault(name, []).append(seconds)
            except WorkerError as error:
                race.retire(name, error)
        names = names[1:] + names[:1]  # Nobody always goes first.


def run_races(
    workloads: list[Workload], contenders: list[str], rounds: int, deadlines: Deadlines | None = None
) -> list[Race]:
    """All are checked before any is timed, and then only one process runs at a time."""
    # New processes for each workload keep one row's heap and caches from affecting the next.
    with ExitStack() as stack:
        fields = [
            (Race(w), {name: stack.enter_context(Worker(name, w)) for name in contenders if enters(name, w)})
            for w in workloads
        ]
        # Compiling is not timed, so contenders that are short of time may all do it at once.
        for race, workers in fields if deadlines else ():
            for worker in workers.values():
                worker.begin(_results(race))
        for race, workers in fields:
            _check(race, workers, deadlines)
        for race, workers in fields:
            _time(race, workers, rounds, deadlines)
        for _, workers in fields:
            for worker in workers.values():
                worker.dismiss()
    return [race for race, _ in fields]


def run_race(workload: Workload, contenders: list[str], rounds: int, deadlines: Deadlines | None = None) -> Race:
    return run_races([workload], contenders, rounds, deadlines)[0]
