"""Draws races as an SVG chart of ratios. On its logarithmic scale a loss is as long as the same win."""

import math
from html import escape

from .race import Race

_WIDTH, _LEFT, _RIGHT, _TOP, _BAR, _GAP = 820, 150, 530, 96, 15, 11
_PEERS, _LIMITS = 590, 690
# It paints its own background, since a page's theme need not be the browser's.
_STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 } .large { font-size: 16px; font-weight: 600 }
.page { fill: #fff; stroke: #d1d9e0 } .grid { stroke: #d1d9e0 } .level { stroke: #1f2328 }
.win { fill: #2b7bd6 } .loss { fill: #e5601a } .odd { fill-opacity: 0.55 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117; stroke: #3d444d } .grid { stroke: #3d444d } .level { stroke: #e6edf3 }
}
"""


def _text(x: float, y: float, words: str, anchor: str = "start", kind: str = "plain") -> str:
    return f'<text class="{kind}" x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(rows: dict[str, dict[str, Race]], machine: str) -> str:
    """`rows` has each workload's races by their sizes, "standard" or "odd"."""
    doublings = [math.log2(race.ratio) for races in rows.values() for race in races.values() if race.ratio]
    low, high = min([-1, *doublings]), max([1, *doublings])

    def place(ratio: float) -> float:
        return _LEFT + (math.log2(ratio) - low) / (high - low) * (_RIGHT - _LEFT)

    level, y, bars = place(1), _TOP, []
    for name, races in rows.items():
        bars.append(_text(16, y + _BAR * len(races) / 2 + 3, name))
        for sizes, race in races.items():
            if race.failed or race.ratio is None:
                bars.append(_text(level + 5, y + 11, "failed" if race.failed else "no ratio"))
            else:
                end, wins = place(race.ratio), race.ratio >= 1
                box = f'x="{min(end, level):.1f}" y="{y}" width="{abs(end - level):.1f}" height="{_BAR - 2}"'
                bars += [
                    f'<rect class="{"win" if wins else "loss"} {sizes}" {box}/>',
                    _text(end + (5 if wins else -5), y + 11, f"{race.ratio:.2f}", "start" if wins else "end"),
                    _text(_PEERS, y + 11, race.fastest_peer or ""),
                    _text(_LIMITS, y + 11, race.distance),
                ]
            y += _BAR
        y += _GAP
    grid = []
    for ratio in [2.0**power for power in range(math.ceil(low), math.floor(high) + 1)]:
        x, kind = place(ratio), "level" if ratio == 1 else "grid"
        grid.append(f'<line class="{kind}" x1="{x:.1f}" x2="{x:.1f}" y1="{_TOP - 6}" y2="{y - 4}"/>')
        grid.append(_text(x, y + 11, f"{ratio:g}", "middle"))
    has_odd = any("odd" in races for races in rows.values())
    title, height = "The fastest peer's time over ours", y + 26
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {height}" role="img">',
        f"<title>{title}</title><style>{_STYLE}</style>",
        f'<rect class="page" x="0.5" y="0.5" width="{_WIDTH - 1}" height="{height - 1}" rx="6"/>',
        _text(16, 28, title, kind="large"),
        _text(16, 48, f"{machine}.{' Paler bars are at nearby odd sizes.' * has_odd}"),
        _text(level - 8, _TOP - 14, "we are slower", "end"),
        _text(level + 8, _TOP - 14, "we are faster"),
        _text(_PEERS, _TOP - 14, "fastest peer"),
        _text(_LIMITS, _TOP - 28, "our time over the"),
        _text(_LIMITS, _TOP - 14, "machine's limit"),
    ]
    return "\n".join([*parts, *grid, *bars, "</svg>", ""])
