"""Graphs as JSON, with the tables that they share: arrays, files, frames and stacks."""

from collections.abc import Hashable
from pathlib import PureWindowsPath
from typing import Any, final

import numpy as np

from tensorrt_lite._base.callsite import CallSite
from tensorrt_lite._core.op import Params
from tensorrt_lite._extension.user_op import UserOp
from tensorrt_lite._ir.graph import OpGraph, OpNode, Subgraph, Symbol
from tensorrt_lite._ir.recorder import TracedPullback
from tensorrt_lite._runtime.backend import HostArray
from tensorrt_lite._saving.fields import MAX_GRAPH_DEPTH, MAX_TEXT, within, write_spec
from tensorrt_lite._saving.literals import cannot_save, write_literal

# Equal constants up to this size are stored once. Larger ones are if they are one array.
_MAX_COMPARED_BYTES = 1 << 10


def _number(table: dict[Any, int], key: Hashable) -> int:
    return table.setdefault(key, len(table))


def _plain(param: Any) -> Any:
    if isinstance(param, tuple):
        return tuple(map(_plain, param))
    return param.item() if isinstance(param, np.generic) else param


@final
class GraphWriter:
    def __init__(self, with_source: bool) -> None:
        self._with_source = with_source
        self.arrays: list[HostArray] = []
        self._constants: dict[Any, int] = {}
        self._graphs: list[Any] = []
        self._written: dict[OpGraph, int] = {}
        self._files: dict[str, int] = {}
        self._frames: dict[tuple[int, int, str, str], int] = {}
        self._stacks: dict[tuple[int, ...], int] = {}
        self._sites: dict[CallSite, int] = {}
        self._depth = 0

    def tables(self) -> dict[str, Any]:
        frames, stacks = list(map(list, self._frames)), list(map(list, self._stacks))
        return {"files": list(self._files), "frames": frames, "stacks": stacks, "graphs": self._graphs}

    def array(self, array: HostArray) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def _constant(self, array: HostArray) -> int:
        key = (array.shape, array.dtype, array.tobytes() if array.nbytes <= _MAX_COMPARED_BYTES else id(array))
        if key not in self._constants:
            self._constants[key] = self.array(array)
        return self._constants[key]

    def graph(self, graph: OpGraph, extends: Subgraph | None = None) -> int:
        """Its number, which comes after those of the graphs that it holds."""
        if graph in self._written:
            return self._written[graph]
        self._depth += 1
        within("the depth of graphs within graphs", self._depth, MAX_GRAPH_DEPTH)
        base = None if extends is None else self.graph(extends.graph, extends.extends)
        constants = {
            x: self._constant(x.constant) for node in graph.nodes for x in node.inputs if x.constant is not None
        }
        symbols = [*graph.inputs, *constants, *(y for node in graph.nodes for y in node.outputs)]
        numbers = {symbol: number for number, symbol in enumerate(symbols)}
        nodes = [self._node(node, numbers) for node in graph.nodes]
        self._depth -= 1
        self._graphs.append(
            {
                "inputs": list(map(write_spec, graph.inputs)),
                "constants": list(constants.values()),
                "nodes": nodes,
                "outputs": [numbers[output] for output in graph.outputs],
                "extends": base,
            }
        )
        return _number(self._written, graph)

    def _node(self, node: OpNode, numbers: dict[Symbol, int]) -> dict[str, Any]:
        is_users = isinstance(node.op, UserOp)
        if is_users:
            keywords = node.params["options"].keywords.items()
            params = {key: write_literal(value, f"{node.op.name}({key}=)") for key, value in keywords}
        else:
            params = self.params(node.params, node.site)
        marks = {"user_op": is_users, "has_run": node.has_run, "derivative": node.site.is_derivative}
        return {
            "op": node.op.name,
            "inputs": [numbers[x] for x in node.inputs],
            "params": params,
            "outputs": list(map(write_spec, node.outputs)),
            "stack": self._stack(node.site),
            "marks": [mark for mark, has in marks.items() if has],
        }

    def params(self, params: Params, site: CallSite | None = None) -> dict[str, Any]:
        written: dict[str, Any] = {}
        for name, param in params.items():
            if isinstance(param, Subgraph):
                written[name] = ["body", self.graph(param.graph, param.extends)]
            elif isinstance(param, TracedPullback):
                if param.problem is not None:
                    raise cannot_save(
                        f"a file holds a custom gradient as a graph, and the one at {site} has none. Write its "
                        f"gradient function with ops, or use define_op. {param.problem}"
                    )
                refusal = [param.refusal] if param.refusal else []
                written[name] = ["gradient", [self.graph(param.graph), list(param.has_gradient), *refusal]]
            elif name == "results":
                written[name] = ["specs", list(map(write_spec, param))]
            else:
                written[name] = write_literal(_plain(param), f"the param {name}")
        return written

    def _frame(self, site: CallSite) -> int:
        # A site of a loaded function may be from any system, and a path of Windows has either separator.
        file, source = (site.file, site.source()) if self._with_source else (PureWindowsPath(site.file).name, "")
        frame = _number(self._files, file[-MAX_TEXT:]), site.line or 0, site.function[:MAX_TEXT], source[:MAX_TEXT]
        return _number(self._frames, frame)

    def _stack(self, site: CallSite) -> int:
        if site not in self._sites:
            self._sites[site] = _number(self._stacks, tuple(map(self._frame, (site, *site.callers))))
        return self._sites[site]
