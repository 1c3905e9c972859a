"""The text of `Program.explain`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tensorrt_lite._autodiff.runner import Runner
from tensorrt_lite._base.callsite import CallSite
from tensorrt_lite._compiler.executable import steps_of
from tensorrt_lite._compiler.loops.ir import Fallback
from tensorrt_lite._compiler.loops.scalars import is_generated
from tensorrt_lite._ir.graph import OpGraph, OpNode, bodies_in


class Control(NamedTuple):
    """A line where Python chose its way."""

    file: str
    line: int
    is_for: bool


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _of_python(control: Control, count: int) -> str:
    site = CallSite(control.file, control.line)
    if control.is_for or site.source().startswith("while"):
        how = f"unrolled, since Python ran this loop while it was traced, with {_counted(count, 'test')} of its end"
    else:
        how = "unrolled, since Python took this branch while it was traced, by values that are guards"
    return f"{site}\n    {how}"


def _why_not_generated(node: OpNode) -> str:
    symbols = (*node.inputs, *node.outputs)
    if (odd := next((x.dtype for x in symbols if not is_generated(x.dtype)), None)) is not None:
        return f"generated code has no {odd}"
    if not all(x.size for x in symbols):
        return "it has an empty operand or result"
    return "it has no generated form" + (" for these operands" if node.op.lower else "")


def _findings(graph: OpGraph, tally: Counter[str]) -> Iterator[tuple[str, str]]:
    """Each under the heading that it belongs to."""
    for step in steps_of(graph, "c" if graph.nodes[0].device._is_host else "cuda") if graph.nodes else ():
        if not isinstance(step, Fallback):
            tally["kernels"] += 1
            continue
        node = step.node
        if bodies := bodies_in(node.params):
            how = "traced once and compiled, while Python drives it" + (" step by step" if len(bodies) == 1 else "")
            yield _CONTROL, f"{node.site}\n    {node.op.name}: {how}"
            for body in bodies:
                yield from _findings(body.graph, tally)
        else:
            library = "NumPy" if node.device._is_host else "CuPy"
            yield _LEFT, f"{node.site}\n    {node.op.name} runs on {library}, since {_why_not_generated(node)}"


_CONTROL, _LEFT = "Loops and branches", "Ops outside the generated code"


def explanation(name: str, runner: Runner, control: Mapping[Control, int]) -> str:
    tally: Counter[str] = Counter()
    loops = {(x.file, x.line) for x in control if x.is_for}
    own = [(_CONTROL, _of_python(x, n)) for x, n in sorted(control.items()) if x.is_for or x[:2] not in loops]
    findings = Counter([*own, *(found for stage in runner.stages for found in _findings(stage.graph, tally))])
    devices = " and ".join(dict.fromkeys(str(stage.device) for stage in runner.stages)) or "no device"
    ops, kernels = _counted(len(runner.graph.nodes), "op"), _counted(tally["kernels"], "kernel")
    lines = [f"{name}: {ops} in {kernels}, on {devices}."]
    for heading in (_CONTROL, _LEFT):
        entries = [f"  {text}" + f" ({n} times)" * (n > 1) for (kind, text), n in findings.items() if kind == heading]
        lines += [f"{heading}:", *entries] if entries else [f"{heading}: none."]
    return "\n".join(lines)
