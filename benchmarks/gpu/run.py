"""Runs the GPU's races within a budget of time, and reports them."""

import sys
from dataclasses import asdict
from pathlib import Path
from time import monotonic

from .. import report
from ..contenders import OURS, enters
from ..race import Deadlines, Race, run_race
from ..worker import DeadlineError
from ..workloads import Workload
from . import card
from .targets import measure_targets, target_table

_CLOSING = 20  # Seconds kept for starting and ending processes, and for the report.
_TURN = 0.35  # One contender's time in one round.
_START = 15  # What a contender with little to compile needs before it can be timed.
_LONGEST = 100  # So that one slow compile cannot use up the time of all the others.


def _deadlines(workloads: list[Workload], rounds: int, end: float) -> Deadlines:
    """For the first of the workloads that remain: the time that the others can spare, or else an equal share."""
    left = end - monotonic() - sum(rounds * _TURN * len(workload.entrants or ()) for workload in workloads)
    return Deadlines(min(_LONGEST, max(left - _START * (len(workloads) - 1), left / len(workloads))), end)


def _race(workload: Workload, contenders: list[str], missing: dict[str, str], rounds: int, limits: Deadlines) -> Race:
    entrants = [name for name in contenders if enters(name, workload)]
    present = [name for name in entrants if name not in missing]
    if limits.prepare > 0:
        race = run_race(workload, present, rounds, limits)
    else:
        race = Race(workload)
        for name in present:
            race.retire(name, DeadlineError(f"{name} was not started, because no time was left"))
    for name in entrants:
        if name in missing:
            race.errors[name], race.labels[name] = f"{name} is missing: {missing[name]}", "missing"
    return race


def main(
    workloads: list[Workload],
    contenders: list[str],
    rounds: int,
    seconds: float,
    options: dict[str, str],
    json_path: Path,
) -> int:
    end = monotonic() + seconds - _CLOSING
    try:
        setup = card.ask("cupy") | card.ask(OURS)
    except card.UnusableError as error:
        print(f"No usable GPU, so nothing was measured: {error}", file=sys.stderr)
        return 1
    setup |= report.describe_machine(["torch"]) | options | {"tf32": "off"}
    missing = {}
    if from_torch := [name for name in contenders if name.startswith("torch")]:
        try:
            card.ask("torch")
        except card.UnusableError as error:
            missing = dict.fromkeys(from_torch, str(error))

    races = []
    for index, workload in enumerate(workloads):
        print(f"Racing {workload.name}", file=sys.stderr)
        races.append(_race(workload, contenders, missing, rounds, _deadlines(workloads[index:], rounds, end)))
    targets = list(measure_targets(races))
    print(report.heading(setup), report.race_table(races, contenders), target_table(targets), sep="\n\n")
    report.write_json(json_path, setup, races, targets=[asdict(t) | {"status": t.status} for t in targets])
    unchecked = any(OURS in race.seconds and not race.checked for race in races)
    return int(unchecked or any(race.failed for race in races) or any(target.value is None for target in targets))
