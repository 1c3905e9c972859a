"""Draw the chart and print the Markdown tables from the JSON files of earlier runs. Nothing is timed.

Runs at standard and at odd sizes are shown side by side. Where two files have the same row, the later one counts.
"""

import argparse
import json
from pathlib import Path

from . import chart, report
from .contenders import OURS
from .figures import Figure
from .limits import Limit, Rates
from .race import Race
from .worker import ROOT
from .workloads import NAMES, Workload

_SIZES = ("standard", "odd")


def _cells(race: Race | None) -> list[str]:
    if race is None or race.failed or race.ratio is None:
        return ["-", "-", "FAILED" if race and race.failed else "-", "-"]
    peer, ratio = race.fastest_peer, f"{race.ratio:.2f}"
    is_missed = race.ratio < race.workload.reach
    times = [report.time_of(race, OURS), f"{peer}, {report.time_of(race, peer)}"]
    return [*times, f"**{ratio}**" if is_missed else ratio, race.distance]


def _table(rows: dict[str, dict[str, Race]]) -> str:
    first, *others = [sizes for sizes in _SIZES if any(sizes in races for races in rows.values())]
    lines = []
    for name, races in rows.items():
        workload = next(iter(races.values())).workload
        beside = [cell for sizes in others for cell in _cells(races.get(sizes))[2:]]
        lines.append([name, *_cells(races.get(first)), *beside, f"{workload.reach:.1f}", f"{workload.aim:.1f}"])
    odd = ["Ratio at odd sizes", "Over the limit"] * len(others)
    return report.table(["Workload", "Ours", "Fastest peer", "Ratio", "Over the limit", *odd, "Reach", "Aim"], lines)


def publish(files: list[Path], chart_path: Path) -> str:
    """Write the chart, and give the text."""
    races, figures, headings, machines = {}, {}, [], {}
    for file in files:
        run = json.loads(file.read_text())
        if "rates" not in run:
            raise ValueError(f"{file} is not from a run on the CPU")
        sizes = run["setup"]["sizes"]
        headings.append(f"- {report.heading(run['setup'])}; limits: {Rates(**run['rates'])}")
        machines[run["setup"]["machine"]] = None
        figures |= {figure["name"]: Figure(**figure) for figure in run["figures"] if sizes == "standard"}
        for row in run["races"]:
            workload, limit = Workload(**row["workload"]), Limit(**row["limit"])
            outcome = {key: row[key] for key in ("rounds", "errors", "labels", "mismatches", "checked")}
            races[workload.name, sizes] = Race(workload, limit=limit, **outcome)
    rows = {name: {sizes: races[name, sizes] for sizes in _SIZES if (name, sizes) in races} for name in NAMES}
    rows = {name: row for name, row in rows.items() if row}
    chart_path.write_text(chart.draw(rows, "; ".join(machines)), encoding="utf-8")
    notes = [f"- {name}, {sizes}: {note}" for (name, sizes), race in races.items() for note in report.notes_of(race)]
    others = report.figure_table(list(figures.values())) if figures else ""
    return "\n\n".join(filter(None, ["\n".join(headings), _table(rows), "\n".join(notes), others]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "race.svg", help="default: docs/race.svg")
    arguments = parser.parse_args()
    try:
        print(publish(arguments.files, arguments.chart))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
