"""The GPU's targets, each worked out from the times of the races."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from .. import report
from ..contenders import OURS, sources
from ..race import Race
from .workloads import ARRAYS_MOVED, COPY

# The chain has a product, a sum and a tanh.
_OPS_PER_STEP = {"chain": 3, "mixed_ops": sources.OPS_IN_A_MIXED_STEP}


@dataclass
class Target:
    name: str
    unit: str
    least: float | None = None
    most: float | None = None
    value: float | None = None  # None if it could not be measured.
    detail: str = ""

    @property
    def status(self) -> str:
        if self.value is None:
            return "NOT MEASURED"
        met = self.value <= self.most if self.least is None else self.value >= self.least
        return "reached" if met else "missed"


class _UnmeasuredError(Exception):
    pass


def _seconds(race: Race, contender: str) -> float:
    if race.mismatches:
        raise _UnmeasuredError("the results differ")
    if contender not in race.seconds:
        raise _UnmeasuredError(race.errors.get(contender, f"{contender} did not run {race.workload.name}"))
    if contender == OURS and not race.checked:
        raise _UnmeasuredError("no peer checked the results")
    return race.seconds[contender]


def _bandwidth(race: Race, contender: str) -> float:
    """In GB/s. Only the traffic that cannot be avoided counts, so that a second pass lowers the figure."""
    elements = math.prod(race.workload.sizes.values())
    return ARRAYS_MOVED[race.workload.name] * 4 * elements / _seconds(race, contender) / 1e9


def _against_copy(race: Race, races: dict[str, Race]) -> tuple[float, str]:
    ours, copy = _bandwidth(race, OURS), _bandwidth(races[COPY], "cupy")
    return 100 * ours / copy, f"{ours:.0f} GB/s against {copy:.0f}"


def _over(race: Race, peer: str) -> tuple[float, str]:
    ours, theirs = _seconds(race, OURS), _seconds(race, peer)
    return 100 * (ours / theirs - 1), f"{ours * 1e6:.1f} µs against {theirs * 1e6:.1f}"


def _per_op(race: Race) -> tuple[float, str]:
    ops = _OPS_PER_STEP[race.workload.program] * race.workload.sizes["steps"]
    ours, bare = (1e6 * _seconds(race, contender) / ops for contender in (OURS, "cupy"))
    return ours - bare, f"{ours:.2f} µs against {bare:.2f}"


def measure_targets(races: list[Race]) -> Iterator[Target]:
    by_name = {race.workload.name: race for race in races}
    for name, race in by_name.items():
        try:
            if race.workload.program in _OPS_PER_STEP:
                target = Target(f"An eager op, above bare CuPy's time: {name}", "µs", most=3)
                target.value, target.detail = _per_op(race)
            elif name in ARRAYS_MOVED and name != COPY:
                target = Target(f"Bandwidth, of a device-to-device copy's: {name}", "%", least=85)
                target.value, target.detail = _against_copy(race, by_name)
            elif race.workload.program == "product":
                target = Target(f"Time above PyTorch's: {name}", "%", most=3)
                target.value, target.detail = _over(race, "torch")
            elif race.workload.program in ("stencil", "wave"):
                target = Target(f"Time above bare CuPy's: {name}", "%", most=0)
                target.value, target.detail = _over(race, "cupy")
            elif race.workload.graphs:
                target = Target(f"Time above reduce-overhead's: {name}", "%", most=0)
                target.value, target.detail = _over(race, "torch.compile")
            else:
                continue
        except _UnmeasuredError as error:
            target.detail = str(error)
        yield target


def _row(target: Target) -> list[str]:
    value = "-" if target.value is None else f"{target.value:.1f} {target.unit}"
    bound = f"at most {target.most}" if target.least is None else f"at least {target.least}"
    return [target.name, value, f"{bound} {target.unit}", target.status, target.detail]


def target_table(targets: list[Target]) -> str:
    return report.table(["Figure", "Ours", "Target", "Status", "Detail"], [_row(target) for target in targets])
