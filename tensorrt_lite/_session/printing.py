"""A graph as text for people, and in Graphviz's language."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorrt_lite._base.shapes import describe
from tensorrt_lite._ir.graph import Subgraph, Symbol
from tensorrt_lite._ir.pattern import is_shaped
from tensorrt_lite._runtime.backend import HostArray

if TYPE_CHECKING:
    from tensorrt_lite._session.graph import Graph, Node, TensorInfo

MAX_PARAM_LENGTH = 48
MAX_LABEL_LENGTH = 160
MAX_CONSTANT_SIZE = 4
_INDENT = "    "


def constant(array: HostArray) -> str:
    if not array.shape:
        return str(array)
    shown = ", ".join(map(str, array.flat[:MAX_CONSTANT_SIZE]))
    return f"{describe(array)}{{{shown}{', ...' if array.size > MAX_CONSTANT_SIZE else ''}}}"


def _printable(text: str) -> str:
    """Users' text on one line, with nothing in it that a terminal would obey."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def _param(value: Any) -> str:
    if isinstance(value, np.dtype):
        return value.name
    if is_shaped(value):
        return describe(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(_param, value))}{',' * (len(value) == 1)})"
    return "..." if callable(value) else repr(value) if isinstance(value, str) else str(value)


def _params(node: "Node") -> list[str]:
    shown = {key: value for key, value in node._node.params.items() if not isinstance(value, Subgraph)}
    return [f"{key}={_shortened(_param(value), MAX_PARAM_LENGTH)}" for key, value in shown.items()]


def _name(name: str) -> str:
    return name if re.fullmatch(r"[\w./]+", name) else repr(name)


def _use(graph: "Graph", symbol: Symbol) -> str:
    name = graph._info(symbol).name
    return name if symbol.constant is not None else _name(name)


def _declared(tensor: "TensorInfo") -> str:
    return f"{_name(tensor.name)}: {describe(tensor)}"


def _source(node: "Node") -> str:
    site = node._node.site
    line = node.stack[-1].line
    place = f"{os.path.basename(site.file)}:{site.line}"
    return ("gradient of " if site.is_derivative else "") + place + (f": {line}" if line else "")


def _changes(graph: "Graph") -> Iterator[tuple[str, list[tuple[str, Symbol]]]]:
    """Each update's name, and the names of its variables with their new values."""
    builder = graph._builder
    for update in builder.updates:
        yield _name(update.name), [(_use(graph, builder.variables[x]), new) for x, new in update._writes.items()]


def call_of(node: "Node") -> str:
    arguments = [*(_use(node._graph, symbol) for symbol in node._node.inputs), *_params(node)]
    return _printable(f"{', '.join(map(_declared, node.outputs))} = {node.op}({', '.join(arguments)})")


def text_lines(graph: "Graph", title: str, sources: bool) -> Iterator[str]:
    yield f"{title}({', '.join(map(_declared, graph.inputs))}):"
    for node in graph.nodes:
        yield f"{_INDENT}{call_of(node)}  # {node.device}" + (f", {_printable(_source(node))}" if sources else "")
        for key, body in node.bodies.items():
            yield from (2 * _INDENT + line for line in text_lines(body, key, sources))
    for name, changes in _changes(graph):
        yield f"{_INDENT}{name} sets {', '.join(f'{old} to {_use(graph, new)}' for old, new in changes) or 'nothing'}"
    if graph.outputs:
        yield f"{_INDENT}return {', '.join(_use(graph, symbol) for symbol in graph._builder.outputs)}"


def _label(*lines: str) -> str:
    """A quoted string that Graphviz shows letter for letter. It reads backslashes and HTML entities in one."""
    table = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(_shortened(_printable(line), MAX_LABEL_LENGTH).translate(table) for line in lines) + '"'


def dot(graph: "Graph", sources: bool) -> str:
    lines, _ = _dot_lines(graph, sources, (f"n{number}" for number in itertools.count()))
    header = ["compound=true;", 'node [shape=box, fontname="Helvetica"];']
    return "\n".join(["digraph {", *(_INDENT + line for line in (*header, *lines)), "}", ""])


def _dot_lines(graph: "Graph", sources: bool, ids: Iterator[str]) -> tuple[list[str], str]:
    """The statements, and the id of the last box. Ids are our own, so users' text is only ever in labels."""
    lines: list[str] = []
    boxes: dict[Symbol, str] = {}

    def box(label: list[str], shape: str, inputs: list[Symbol]) -> str:
        for symbol in inputs:
            if symbol not in boxes:
                boxes[symbol] = box([graph._info(symbol).name], "plaintext", [])
        own = next(ids)
        lines.append(f"{own} [label={_label(*label)}, shape={shape}];")
        lines.extend(f"{boxes[symbol]} -> {own};" for symbol in inputs)
        return own

    for symbol in graph._builder.snapshot().inputs:
        boxes[symbol] = box([_declared(graph._info(symbol))], "ellipse", [])
    for node in graph.nodes:
        label = [f"{node.op}({', '.join(_params(node))})", *map(_declared, node.outputs), str(node.device)]
        own = box([*label, _source(node)] if sources else label, "box", list(node._node.inputs))
        boxes.update(dict.fromkeys(node._node.outputs, own))
        for key, body in node.bodies.items():
            inner, end = _dot_lines(body, sources, ids)
            lines.append(f"subgraph cluster_{end} {{")
            lines += [_INDENT + line for line in (f"label={_label(f'{key} of {node.name}')};", *inner)]
            lines += ["}", f"{end} -> {own} [style=dashed, ltail=cluster_{end}];"]
    for name, changes in _changes(graph):
        box([name, *(f"sets {old}" for old, _ in changes)], "octagon", [new for _, new in changes])
    return lines, box(["return"], "ellipse", list(graph._builder.outputs)) if graph.outputs else ""
