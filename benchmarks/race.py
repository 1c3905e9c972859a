"""Checks the contenders against each other on one workload, then times them in turn."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import median

from . import checking, probes
from .contenders import OURS, enters
from .worker import Worker, WorkerError
from .workloads import Workload


@dataclass
class Race:
    workload: Workload
    rounds: dict[str, list[float]] = field(default_factory=dict)  # Each round's median, in seconds.
    errors: dict[str, str] = field(default_factory=dict)  # Why a contender could not run.
    mismatches: list[str] = field(default_factory=list)
    checked: bool = False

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
    def failed(self) -> bool:
        return bool(self.mismatches) or OURS in self.errors


def _check(race: Race, workers: dict[str, Worker]) -> None:
    results = {}
    for name, worker in workers.items():
        try:
            results[name] = worker.ask(checking.results)
        except WorkerError as error:
            race.errors[name] = str(error)
    names = sorted(results, key=lambda name: name != OURS)
    for other in names[1:]:
        race.checked = True
        try:
            checking.check(race.workload, results[names[0]], results[other])
        except checking.MismatchError as error:
            race.mismatches.append(f"{names[0]} differs from {other}: {error}")


def run_race(workload: Workload, contenders: list[str], rounds: int) -> Race:
    race = Race(workload)
    # New processes for each workload keep one row's heap and caches from affecting the next.
    with ExitStack() as stack:
        names = [name for name in contenders if enters(name, workload)]
        workers = {name: stack.enter_context(Worker(name, workload)) for name in names}
        _check(race, workers)
        for _ in range(0 if race.mismatches else rounds):
            for name in [name for name in names if name not in race.errors]:
                try:
                    race.rounds.setdefault(name, []).append(workers[name].ask(probes.steady_time))
                except WorkerError as error:
                    race.errors[name] = str(error)
            names = names[1:] + names[:1]  # Nobody always goes first.
    return race
