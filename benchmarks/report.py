"""Describes the machine, and lays results out as Markdown tables."""

import json
import os
import platform
import re
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from .figures import Figure
from .race import Race


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine(packages: list[str]) -> dict[str, str]:
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    facts = {"machine": f"{processor}, {cores()} cores, {platform.system()}"}
    facts["python"] = platform.python_version()
    for package in "tensorrt-lite", "numpy", *packages:
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            facts[package] = "not installed"
    return facts


def heading(setup: dict[str, str]) -> str:
    return "; ".join(f"{key}: {value}" for key, value in setup.items())


def write_json(path: Path, setup: dict[str, str], races: list[Race], **sections: Any) -> None:
    rows = [asdict(race) | {"seconds": race.seconds, "ratio": race.ratio} for race in races]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": 1, "setup": setup, "races": rows, **sections}, indent=2) + "\n")


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def time_of(race: Race, contender: str) -> str:
    if contender in race.errors:
        return race.labels.get(contender, "cannot run")
    seconds = race.seconds.get(contender)
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _status(race: Race) -> str:
    if race.failed:
        return "FAILED"
    if race.ratio is None:
        return "unchecked" if race.seconds and not race.checked else "-"
    if race.workload.reach is None or race.workload.aim is None:
        return "checked"
    if race.ratio >= race.workload.aim:
        return "aim met"
    return "reached" if race.ratio >= race.workload.reach else "missed"


def notes_of(race: Race) -> list[str]:
    # A busy machine, or a heap that hands its pages back after every call, can triple a round's time.
    unsteady = [
        f"{name} was unsteady, with rounds from {min(times) * 1e3:.3g} to {max(times) * 1e3:.3g} ms"
        for name, times in race.rounds.items()
        if times and max(times) > 2 * min(times)
    ]
    return [*race.errors.values(), *race.mismatches, *unsteady]


def race_table(races: list[Race], contenders: list[str]) -> str:
    rows, notes = [], []
    goals = ["Over the limit", "Reach", "Aim"] if any(race.workload.reach for race in races) else []
    for race in races:
        workload, ratio = race.workload, "-" if race.ratio is None else f"{race.ratio:.2f}"
        times = [time_of(race, contender) for contender in contenders]
        targets = [race.distance, f"{workload.reach:.1f}", f"{workload.aim:.1f}"] if goals else []
        rows.append([workload.name, *times, race.fastest_peer or "-", ratio, *targets, _status(race)])
        notes += [f"- {workload.name}: {note}" for note in notes_of(race)]
    header = ["Workload", *contenders, "Fastest peer", "Ratio", *goals, "Status"]
    return "\n".join([table(header, rows), "", *notes]).rstrip()


def _figure_row(figure: Figure) -> list[str]:
    if figure.value is None:
        return [figure.name, "-", "-", "FAILED", figure.detail]
    limit = status = "-"
    if figure.limit is not None:
        limit = f"{figure.limit:.1f} {figure.unit}"
        status = "reached" if figure.value <= figure.limit else "missed"
    return [figure.name, f"{figure.value:.2f} {figure.unit}", limit, status, figure.detail]


def figure_table(figures: list[Figure]) -> str:
    return table(["Other figure", "Ours", "Reach", "Status", "Detail"], [_figure_row(f) for f in figures])
