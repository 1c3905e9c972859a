"""Holding each use of an op in a file to the op's declaration."""

import dataclasses
from collections.abc import Sequence
from typing import Any, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._core.op import REGISTRY, Op, Params, op_names
from tensorrt_lite._core.schema import require_alike
from tensorrt_lite._extension.definition import read_specs
from tensorrt_lite._extension.library import DEFINED
from tensorrt_lite._extension.user_op import Options, UserOp
from tensorrt_lite._ir.graph import OpNode, Symbol, specs_of
from tensorrt_lite._ops.creation import IOTA
from tensorrt_lite._ops.elementwise.arithmetic import CLIP
from tensorrt_lite._ops.indexing.gather_scatter import CHECK_INDEX
from tensorrt_lite._saving.fields import check_shape, inside, need, unexpected
from tensorrt_lite.errors import ArgumentTypeError, Error, FormatError, NotFoundError

GENERATOR_STATE = Spec((2,), dtypes.uint64)
# Stands for the first input of an op that has none.
_NO_AXES = Spec((), dtypes.bool_)


def find_op(name: str) -> Op:
    if name not in REGISTRY:
        op_names()  # It declares those that wait for their first use.
    need(name in REGISTRY, f"there is no op {name!r}. If a newer release saved this file, upgrade tensorrt_lite")
    return REGISTRY[name]


def checked_outputs(op: Op, inputs: Sequence[Shaped], params: Params) -> Sequence[Spec]:
    """What the op gives, provided that it can be trusted with these inputs and params."""
    is_open = any(name.startswith("*") for name in op.input_names)
    fixed = len(op.input_names) - is_open
    is_enough = len(inputs) >= fixed if is_open else len(inputs) == fixed
    need(is_enough, f"expected {'at least ' * is_open}{fixed} inputs, got {len(inputs)}")
    if params.keys() != op.params.keys():
        raise unexpected(f"the params {list(op.params)}", list(params))
    for name, (wanted, accepts) in op.params.items():
        if not accepts(params[name], inputs[0] if inputs else _NO_AXES, params):
            raise unexpected(f"{wanted} as {name}", params[name])
    try:
        if op.admit is not None:
            op.admit(*inputs, **params)
        specs: Sequence[Any] = op.specs(inputs, params)
    except Error as error:
        raise FormatError(str(error).rstrip(".")) from None
    need(specs, "it has no output")
    if op.extent is not None:
        check_shape(op.extent(*inputs, **params))
    with inside("its result"):
        for spec in specs:
            check_shape(spec.shape)
    return specs


def checked_user_op(
    name: str, keywords: dict[str, Any], inputs: Sequence[Symbol], outputs: Sequence[Spec]
) -> tuple[UserOp, Params]:
    """The registered op of this name and its params, provided that its `like` agrees with the stored specs."""
    own_name = name.removesuffix(".adjoint")
    if own_name not in DEFINED:
        raise NotFoundError(
            f"This function uses the op {own_name!r}, which is not registered. Call define_op or load_library first."
        )
    defined = DEFINED[own_name].op
    op, given, wanted = defined._op, specs_of(inputs), list(outputs)
    if name != own_name:
        need(op.adjoint is not None, "the op that is registered under this name has no adjoint")
        need(given and len(wanted) == 1, "an adjoint has an input, and one output")
        # It takes what the op gives, and gives what the op takes first.
        op, given, wanted = op.adjoint, [*wanted, *given[1:]], given[:1]
    try:
        options = Options(name, keywords)
    except ArgumentTypeError as error:
        raise FormatError(str(error)) from None
    need(given or defined._like, "it has no input for its result to be like")
    try:
        specs, is_single = read_specs(name, defined._like(*given, **options.keywords) if defined._like else given[0])
    except Exception as error:
        raise FormatError(f"the registered op's like raised {type(error).__name__}: {error}") from None
    require_alike("results that the registered op's like gives", specs, wanted)
    need(op.adjoint is None or (is_single and given), "an op with an adjoint has an input, and one output")
    return op, {"options": options, "specs": tuple(outputs), "is_single": is_single}


@final
class BoundsChecker:
    """Its `nodes` are those that it is given, with the checks that keep the positions that tensors give in range.

    Our own code also indexes with positions that it knows to be right, such as `argsort`'s, so an index that has
    not passed `check_index` is no sign of damage. It gets a check here.
    """

    def __init__(self, nodes: Sequence[OpNode]) -> None:
        self.nodes: list[OpNode] = []
        # The symbols whose numbers are known to be from 0 up to a bound.
        self._bounds: dict[Symbol, int] = {}
        for node in nodes:
            lengths = node.op.indexes(*node.inputs, **node.params) if node.op.indexes else ()
            if lengths and all(x.size for x in node.inputs[-len(lengths) :]):
                pairs = zip(node.inputs[-len(lengths) :], lengths, strict=True)
                node.inputs = (*node.inputs[: -len(lengths)], *[self._in_range(node, *pair) for pair in pairs])
            self._keep(node)

    def _keep(self, node: OpNode) -> None:
        self.nodes.append(node)
        op, inputs, output = node.op, node.inputs, node.outputs[0]
        if op is CHECK_INDEX:
            self._bounds[output] = node.params["length"]
        elif op is IOTA:
            self._bounds[output] = output.size
        elif op is CLIP and output.dtype == np.int32 and None not in map(self._bound, inputs[1:]):
            self._bounds[output] = self._bounds[inputs[2]]
        elif op.view is not None and inputs[0] in self._bounds:
            self._bounds[output] = self._bounds[inputs[0]]

    def _bound(self, x: Symbol) -> int | None:
        if x not in self._bounds and x.constant is not None and x.constant.min(initial=0) >= 0:
            self._bounds[x] = int(x.constant.max(initial=0)) + 1
        return self._bounds.get(x)

    def _before(self, node: OpNode, op: Op, *inputs: Symbol, **params: int) -> Symbol:
        output = Symbol(inputs[0], node.device)
        self._keep(dataclasses.replace(node, op=op, inputs=inputs, params=params, outputs=(output,)))
        return output

    def _in_range(self, node: OpNode, positions: Symbol, length: int) -> Symbol:
        if (bound := self._bound(positions)) is not None and bound <= length:
            return positions
        if positions.dtype == np.int64:
            return self._before(node, CHECK_INDEX, positions, lowest=-length, length=length)
        # On a GPU a check only reports a bad index, which CuPy then wraps into range. Narrower positions are for a
        # library, such as LAPACK, which follows them without looking. So they have to be in range whatever happens.
        ends = [np.array(end, positions.dtype) for end in (0, length - 1)]
        return self._before(node, CLIP, positions, *[Symbol(end, None, constant=end) for end in ends])
