"""Runs a range of seeds on every target, and prints the counts."""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from tests.doubles import cupy_double, emulator
from tests.generated import sanitizers, targets

# Libraries are never unloaded and a sanitizer's finding is fatal, so each few batches get a process.
BATCHES_A_PROCESS = 10
# The file in which that process says what it is about to run.
MARKER = "running"


def batches(first, count):
    starts = [first, *range(first - first % targets.BATCH + targets.BATCH, first + count, targets.BATCH)]
    return list(zip(starts, [*starts[1:], first + count], strict=True))


def logged(options):
    entries = map(json.loads, options.log.read_text().splitlines() if options.log.exists() else [])
    return {tuple(entry["seeds"]): entry["counts"] for entry in entries if entry["sanitize"] == options.sanitize}


def work(options):
    warnings.simplefilter("error")
    gpu, marker = cupy_double.install(devices=1).double, Path(os.environ["EMULATOR_CACHE"], MARKER)
    if options.sanitize:
        sanitizers.install(gpu)
    gc.freeze()
    for seeds in json.loads(options.worker):
        marker.write_text(f"among seeds {seeds[0]} to {seeds[1] - 1}")
        counts, reports = targets.check(
            range(*seeds),
            gpu,
            lambda run: marker.write_text(f"on {run.target}, at seed {run.program.seed}\n{run.program}"),
        )
        print(*(f"{report}\n" for report in reports), sep="", end="", flush=True)
        with options.log.open("a") as file:
            print(json.dumps({"seeds": seeds, "sanitize": options.sanitize, "counts": counts}), file=file)


def supervise(options, folder):
    options.log = options.log or Path(folder, "log")
    environment = emulator.address_environment() if options.sanitize else dict(os.environ)
    environment |= {"TENSORRT_LITE_CACHE": folder, "EMULATOR_CACHE": folder}
    command = [sys.executable, "-m", __package__, *sys.argv[1:], "--log", options.log, "--worker"]
    wanted, crashed, marker = batches(options.first, options.count), [], Path(folder, MARKER)

    def remaining():
        skipped = {*logged(options), *crashed}
        return [seeds for seeds in wanted if seeds not in skipped]

    while left := remaining():
        marker.write_text("at its start")
        if status := subprocess.run([*command, json.dumps(left[:BATCHES_A_PROCESS])], env=environment).returncode:
            print(f"The process ended with status {status} {marker.read_text()}", flush=True)
            crashed.append((remaining() or left)[0])
    counts = sum((Counter(counts) for seeds, counts in logged(options).items() if seeds in wanted), Counter())
    print(
        f"{counts['programs']} programs ran on NumPy and as {', '.join(targets.TARGETS)}; {counts['optimised']} "
        f"with the library's own C flags. {counts['failed']} failed, and {len(crashed)} batches crashed. "
        f"Of their values, {counts['exact']} had to be exact, {counts['bounded']} had a bound, "
        f"and {counts['unjudged']} could not be judged."
    )
    return bool(counts["failed"] or crashed)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.generated", description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--sanitize", action="store_true", help="build with AddressSanitizer and UBSan")
    parser.add_argument("--log", type=Path, help="add each finished batch to this file, and skip those that it has")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first < 0 or options.count < 1:
        parser.error("--first must be at least 0, and --count at least 1")
    if options.worker:
        return work(options)
    with tempfile.TemporaryDirectory() as folder:
        return supervise(options, folder)


if __name__ == "__main__":
    sys.exit(main())
