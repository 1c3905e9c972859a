"""Race tensorrt_lite against PyTorch and JAX on the CPU. The ratio is the fastest peer's time over ours.

The exit status is 1 if results differ or tensorrt_lite cannot run. A missed target is only reported.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from . import report
from .contenders import CONTENDERS, OURS
from .figures import measure_figures
from .race import run_race
from .workloads import NAMES, select


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--odd", action="store_true", help="use nearby odd sizes")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender (default: 7)")
    parser.add_argument("--no-other", action="store_true", help="skip the table of other figures")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results to this file")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in NAMES]:
        parser.error(f"unknown workload {unknown[0]!r}: choose from {', '.join(NAMES)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    workloads = [select(name, odd=arguments.odd) for name in arguments.workloads or NAMES]
    contenders = [name for name in CONTENDERS if name in arguments.contenders]
    setup = report.describe_machine()
    setup |= {"sizes": "odd" if arguments.odd else "standard", "rounds": str(arguments.rounds)}

    races = []
    for workload in workloads:
        print(f"Racing {workload.name}", file=sys.stderr)
        races.append(run_race(workload, contenders, arguments.rounds))
    print("; ".join(f"{key}: {value}" for key, value in setup.items()), end="\n\n")
    print(report.race_table(races, contenders), end="\n\n", flush=True)

    figures = []
    if OURS in contenders and not arguments.no_other:
        print("Measuring the other figures", file=sys.stderr)
        figures = list(measure_figures([race.workload for race in races if not race.failed]))
        print(report.figure_table(figures))

    if arguments.json:
        rows = [asdict(race) | {"seconds": race.seconds, "ratio": race.ratio} for race in races]
        document = {"version": 1, "setup": setup, "races": rows, "figures": [asdict(f) for f in figures]}
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(document, indent=2) + "\n")
    return int(any(race.failed for race in races) or any(figure.value is None for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
