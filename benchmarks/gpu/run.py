"""Runs the GPU's races within a budget of time, and reports them."""

import sys
from dataclasses import asdict
from pathlib import Path
from time import monotonic

from .. import report
from ..contenders import OURS, enters
from ..race import Deadlines, Race, run_races
from ..worker import DeadlineError
from ..workloads import Workload
from . import card
from .targets import measure_targets, target_table

_CLOSING = 20  # Seconds kept for starting and ending processes, and for the report.
_TURN = 0.35  # One contender's time in one round.
_START = 15  # What a contender with little to compile needs before it can be timed.
_LONGEST = 100  # So that one slow compile cannot use up the time of all the others.
_CORES_EACH, _GIB_EACH = 3, 12  # For the contenders of one workload.


def _deadlines(groups: list[list[Workload]], rounds: int, end: float) -> Deadlines:
    """For the first of the groups that remain: the time that the others can spare, or else an equal share."""
    left = end - monotonic() - sum(rounds * _TURN * len(w.entrants or ()) for group in groups for w in group)
    return Deadlines(min(_LONGEST, max(left - _START * (len(groups) - 1), left / len(groups))), end)


def _races(
    group: list[Workload], contenders: list[str], missing: dict[str, str], rounds: int, limits: Deadlines
) -> list[Race]:
    has_time = limits.prepare > 0
    races = run_races(group, [name for name in contenders if name not in missing and has_time], rounds, limits)
    for race in races:
        for name in (name for name in contenders if enters(name, race.workload)):
            if name in missing:
                race.errors[name], race.labels[name] = f"{name} is missing: {missing[name]}", "missing"
            elif not has_time:
                race.retire(name, DeadlineError(f"{name} was not started, because no time was left"))
    return races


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

    # Starting and compiling take most of the time, so as many workloads do it together as the machine has room for.
    size = max(min(report.cores() // _CORES_EACH, int(setup["gpu memory"].split()[0]) // _GIB_EACH), 1)
    groups = [workloads[start : start + size] for start in range(0, len(workloads), size)]
    races, targets = [], []
    for index, group in enumerate(groups):
        print(f"Racing {', '.join(workload.name for workload in group)}", file=sys.stderr)
        races += _races(group, contenders, missing, rounds, _deadlines(groups[index:], rounds, end))
        targets = list(measure_targets(races))
        # A run that is cut short keeps what it has measured.
        report.write_json(json_path, setup, races, targets=[asdict(t) | {"status": t.status} for t in targets])
    print(report.heading(setup), report.race_table(races, contenders), target_table(targets), sep="\n\n")
    unchecked = any(OURS in race.seconds and not race.checked for race in races)
    return int(unchecked or any(race.failed for race in races) or any(target.value is None for target in targets))
