"""Holding one use of an op to its declaration."""

from collections.abc import Sequence
from typing import Any

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.shapes import Shaped, Spec
from tensorrt_lite._core.op import REGISTRY, Op, Params, op_names
from tensorrt_lite._saving.fields import check_shape, inside, need, unexpected
from tensorrt_lite.errors import Error, FormatError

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
