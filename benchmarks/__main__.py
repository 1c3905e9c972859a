"""Race tensorrt_lite against PyTorch and JAX on the CPU, or with --gpu against bare CuPy and PyTorch.

The ratio is the fastest peer's time over ours. Beside it on the CPU is our time over the machine's limit. The exit
status is 1 if results differ, if tensorrt_lite cannot run, or if a GPU target cannot be measured. A missed target is
only reported.
"""

import argparse
import sys
from dataclasses import asdict, astuple
from pathlib import Path

from . import report
from .contenders import CONTENDERS, GPU_CONTENDERS, OURS
from .figures import measure_figures
from .gpu import run as gpu_run
from .gpu import workloads as gpu_workloads
from .limits import Rates, limit_of, measure_rates
from .publish import publish
from .race import run_race
from .worker import ROOT
from .workloads import NAMES, select


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    gpu_only = ", ".join(name for name in gpu_workloads.NAMES if name not in NAMES)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(NAMES)}; with --gpu also {gpu_only}")
    parser.add_argument("--gpu", action="store_true", help="race on the first GPU, and fail if there is none")
    parser.add_argument("--odd", action="store_true", help="use nearby odd sizes")
    parser.add_argument("--contenders", nargs="+", choices=list(dict.fromkeys(CONTENDERS + GPU_CONTENDERS)))
    parser.add_argument("--rounds", type=int, help="turns for each contender (default: 7, or 5 with --gpu)")
    parser.add_argument("--minutes", type=float, default=8, help="with --gpu, the time to finish in (default: 8)")
    parser.add_argument("--no-other", action="store_true", help="skip the CPU's table of other figures")
    parser.add_argument("--json", type=Path, metavar="PATH", help="default: build/bench.json; the chart goes beside it")
    arguments = parser.parse_args()
    arguments.json = arguments.json or ROOT / "build" / f"bench{'-gpu' * arguments.gpu}{'-odd' * arguments.odd}.json"
    names, contenders, rounds = (gpu_workloads.NAMES, GPU_CONTENDERS, 5) if arguments.gpu else (NAMES, CONTENDERS, 7)
    for kind, chosen, known in (
        ("workload", arguments.workloads, names),
        ("contender", arguments.contenders, contenders),
    ):
        if unknown := [name for name in chosen or () if name not in known]:
            parser.error(f"unknown {kind} {unknown[0]!r}: choose from {', '.join(known)}")
    arguments.workloads = arguments.workloads or names
    arguments.contenders = [name for name in contenders if name in (arguments.contenders or contenders)]
    arguments.rounds = rounds if arguments.rounds is None else arguments.rounds
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not arguments.minutes >= 1:
        parser.error("--minutes must be at least 1")
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    contenders = arguments.contenders
    options = {"sizes": "odd" if arguments.odd else "standard", "rounds": str(arguments.rounds)}
    if arguments.gpu:
        workloads = gpu_workloads.select(arguments.workloads, odd=arguments.odd)
        return gpu_run.main(workloads, contenders, arguments.rounds, 60 * arguments.minutes, options, arguments.json)
    workloads = [select(name, odd=arguments.odd) for name in arguments.workloads]
    setup = report.describe_machine(["torch", "jax"]) | options

    races, rates = [], [measure_rates(report.cores())]
    for workload in workloads:
        print(f"Racing {workload.name}", file=sys.stderr)
        races.append(run_race(workload, contenders, arguments.rounds))
        rates.append(measure_rates(report.cores()))
    # The best of each, since a busy moment would make the limit look near.
    best = Rates(*map(max, *map(astuple, rates)))
    for race in races:
        race.limit = limit_of(race.workload, best)
    print(f"{report.heading(setup)}; limits: {best}", end="\n\n")
    print(report.race_table(races, contenders), end="\n\n", flush=True)

    figures = []
    if OURS in contenders and not arguments.no_other:
        print("Measuring the other figures", file=sys.stderr)
        figures = list(measure_figures([race.workload for race in races if not race.failed]))
        print(report.figure_table(figures))

    report.write_json(arguments.json, setup, races, rates=asdict(best), figures=list(map(asdict, figures)))
    publish([arguments.json], chart := arguments.json.with_suffix(".svg"))
    print(f"Wrote {arguments.json} and {chart}", file=sys.stderr)
    return int(any(race.failed for race in races) or any(figure.value is None for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
