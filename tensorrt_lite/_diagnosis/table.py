"""The costliest ops of a profile, by source line."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tensorrt_lite._diagnosis.chrome_trace import OpRun

MAX_ROWS_SHOWN = 20
MAX_SOURCE_SHOWN = 70


class Row(NamedTuple):
    """All runs of one op at one line on one device. Times are in seconds, and a GPU's are its own."""

    op: str
    device: str
    calls: int
    total: float
    mean: float
    file: str
    line: int
    source: str
    is_gradient: bool


def rows_of(runs: Iterable[OpRun]) -> list[Row]:
    groups: dict[tuple[str, str, str, int, bool], list[OpRun]] = {}
    for run in runs:
        key = run.name, str(run.device), run.site.file, run.site.line, run.site.is_derivative
        groups.setdefault(key, []).append(run)
    rows = []
    for (op, device, file, line, is_gradient), group in groups.items():
        total, source = sum(run.cost for run in group) / 1e9, group[0].site.source()
        rows.append(Row(op, device, len(group), total, total / len(group), file, line, source, is_gradient))
    return rows


def _cells(row: Row) -> list[str]:
    source = row.source if len(row.source) <= MAX_SOURCE_SHOWN else f"{row.source[: MAX_SOURCE_SHOWN - 3]}..."
    times = [f"{row.calls:,}", f"{row.total * 1e3:,.3f}", f"{row.mean * 1e6:,.1f}"]
    name = f"{row.op} (gradient)" if row.is_gradient else row.op
    return [*times, row.device, name, f"{os.path.basename(row.file)}:{row.line}  {source}"]


def format_table(rows: Sequence[Row]) -> str:
    if not rows:
        return "No op ran."
    lines = [["count", "total ms", "mean us", "device", "op", "line"], *map(_cells, rows[:MAX_ROWS_SHOWN])]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = [
        "  ".join(cell.rjust(widths[i]) if i < 3 else cell.ljust(widths[i]) for i, cell in enumerate(line)).rstrip()
        for line in lines
    ]
    if rest := rows[MAX_ROWS_SHOWN:]:
        text.append(f"{len(rest):,} more rows take {sum(row.total for row in rest) * 1e3:,.3f} ms together.")
    return "\n".join(text)
