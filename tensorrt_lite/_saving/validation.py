"""Checking one use of an op: its name, its arity, its params and its rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._core.op import REGISTRY, Op, Params, op_names
from tensorrt_lite._ir.graph import Symbol
from tensorrt_lite._ir.recorder import TracedPullback
from tensorrt_lite._ops.families import Elementwise
from tensorrt_lite._saving import attention_rules, control_rules, linalg_rules, window_rules  # noqa: F401
from tensorrt_lite._saving.fields import MAX_RANK, check_shape, inside, need, unexpected
from tensorrt_lite._saving.rules import RULES, Rule, as_inferred, param_names
from tensorrt_lite.errors import Error, FormatError

# Integers are written into generated C, where this leaves room to add two.
MAX_INTEGER = 1 << 62

Test = Callable[[Any], bool]


def _of_type(kind: type) -> Test:
    return lambda value: isinstance(value, kind)


def _tuple_of(test: Test, longest: float = float("inf")) -> Test:
    return lambda value: type(value) is tuple and len(value) <= longest and all(map(test, value))


def _one_of(*words: str) -> Test:
    return lambda value: type(value) is str and value in words


def _is_integer(value: Any) -> bool:
    return type(value) is int and abs(value) < MAX_INTEGER


def _is_count(value: Any) -> bool:
    return _is_integer(value) and value >= 0


_FOR_EACH_AXIS = _tuple_of(_is_integer, MAX_RANK)
_KINDS: list[tuple[str, str, Test]] = [
    ("lowest offset sign polygamma.order", "an integer", _is_integer),
    ("axis length shared constants states sources strays", "an integer from 0 up", _is_count),
    ("axes order shifts taps stride dilation padding spacing", "an integer for each of some axes", _FOR_EACH_AXIS),
    ("shape lengths", "a shape", _tuple_of(_is_count, MAX_RANK)),
    ("starts streams", "integers from 0 up", _tuple_of(_is_count)),
    ("window", "three integers for each axis", _tuple_of(lambda x: _FOR_EACH_AXIS(x) and len(x) == 3, MAX_RANK)),
    (
        "keepdims stable inverse reverse tf32 of_adjoint zero_repeats full complete causal",
        "true or false",
        _of_type(bool),
    ),
    ("wanted", "flags", _tuple_of(_of_type(bool))),
    ("dtype", "a dtype", _of_type(np.dtype)),
    ("message", "a string", _of_type(str)),
    ("norm", "backward, ortho or forward", _one_of("backward", "ortho", "forward")),
    ("side", "left or right", _one_of("left", "right")),
    ("part", "real or imag", _one_of("real", "imag")),
    ("body if_true if_false back", "a body", _of_type(Body)),
    ("results", "shapes and dtypes", _tuple_of(_of_type(Spec))),
    ("pullback", "a gradient", _of_type(TracedPullback)),
]
# By a param's name, or by the op's and the param's.
PARAM_KINDS = {name: (wanted, test) for names, wanted, test in _KINDS for name in names.split()}


@functools.cache
def known_ops() -> dict[str, tuple[Op, Rule]]:
    """The ops that a file may hold."""
    op_names()  # It declares those that wait for their first use.
    plain = [name for name, op in REGISTRY.items() if isinstance(op, Elementwise) and not op.examples[0].params]
    return {name: (REGISTRY[name], check) for name, check in (dict.fromkeys(plain, as_inferred) | RULES).items()}


def find_op(name: str) -> Op:
    need(name in known_ops(), f"there is no op {name!r}. If a newer release saved this file, upgrade tensorrt_lite")
    return known_ops()[name][0]


def checked_outputs(op: Op, inputs: Sequence[Symbol], params: Params) -> Sequence[Spec]:
    """What the op gives, provided that it can be trusted with these inputs and params."""
    check = known_ops()[op.name][1]
    is_open = any(name.startswith("*") for name in op.input_names)
    fixed = len(op.input_names) - is_open
    is_enough = len(inputs) >= fixed if is_open else len(inputs) == fixed
    need(is_enough, f"expected {'at least ' * is_open}{fixed} inputs, got {len(inputs)}")
    if params.keys() != set(param_names(check)):
        raise unexpected(f"the params {param_names(check)}", list(params))
    for name, value in params.items():
        wanted, test = PARAM_KINDS.get(f"{op.name}.{name}") or PARAM_KINDS[name]
        if not test(value):
            raise unexpected(f"{wanted} as {name}", value)
    try:
        check(*inputs, **params)
        inferred = op.infer(*inputs, **params)
    except Error as error:
        raise FormatError(str(error).rstrip(".")) from None
    specs: Sequence[Spec] = inferred if op.many_outputs else [inferred]
    need(specs, "it has no output")
    with inside("its result"):
        for spec in specs:
            check_shape(spec.shape)
    return specs
