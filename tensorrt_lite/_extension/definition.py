"""`define_op`: from a user's kernels to a function on tensors."""

from collections.abc import Callable
from typing import Any, final

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.callsite import calling_module
from tensorrt_lite._base.shapes import Spec, as_shape
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.dispatch import to_value
from tensorrt_lite._core.tensor import TensorLike
from tensorrt_lite._extension.library import Definition, register
from tensorrt_lite._extension.user_op import Kernel, Kernels, Options, UserOp
from tensorrt_lite._ir.graph import specs_of
from tensorrt_lite._ir.pattern import is_pair, is_shaped
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError

MAX_NAME_LENGTH = 100


def _as_spec(thing: Any) -> Spec | None:
    pair = (thing.shape, thing.dtype) if is_shaped(thing) else thing
    return Spec(as_shape("like", pair[0]), dtypes.as_dtype(pair[1])) if is_pair(pair) else None


def read_specs(name: str, answer: Any) -> tuple[tuple[Spec, ...], bool]:
    """What `like` said of the outputs, and whether it named one and not a sequence."""
    if (spec := _as_spec(answer)) is not None:
        return (spec,), True
    specs = tuple(map(_as_spec, answer)) if isinstance(answer, tuple | list) else ()
    if not specs or None in specs:
        raise ArgumentTypeError(
            f"{name}: like must return (shape, dtype), one of its arguments, or a list of those; got {answer!r}."
        )
    return specs, False  # type: ignore[return-value]


@final
class DefinedOp:
    """Call it with arrays by position and constants by keyword."""

    _python_state = ("_op", "_like")

    def __init__(self, op: UserOp, like: Callable[..., Any] | None) -> None:
        self._op = op
        self._like = like
        self.__name__ = op.name

    def __repr__(self) -> str:
        return f"<op {self.__name__}>"

    @entry_point
    def __call__(self, *inputs: TensorLike, **keywords: Any) -> Any:
        name, values = self.__name__, list(map(to_value, inputs))
        options, likes = Options(name, keywords), specs_of(values)
        if self._like is None and not likes:
            raise ArgumentTypeError(f"{name}: with no like, the result is like the first input, but there is none.")
        specs, is_single = read_specs(name, likes[0] if self._like is None else self._like(*likes, **options.keywords))
        if self._op.adjoint is not None and not (is_single and likes):
            raise ArgumentError(f"{name}: an op with an adjoint has an input, and one output.")
        results = self._op.call(inputs, values, {"options": options, "specs": specs, "is_single": is_single})
        return results[0] if is_single else tuple(results)


def _checked(role: str, function: Any) -> Any:
    if function is not None and not callable(function):
        raise ArgumentTypeError(f"define_op: {role} must be a function, got {type(function).__name__}.")
    if type(function).__name__ == "RawKernel":
        raise ArgumentTypeError(
            f"define_op: a RawKernel needs a grid and arguments that only you know. As {role}, pass a function that "
            "allocates the output with cupy.empty, launches the kernel and returns that output."
        )
    return function


def _by_kind(role: str, cpu: Kernel | None, gpu: Kernel | None) -> Kernels:
    kernels = {"cpu": _checked(f"{role}cpu", cpu), "gpu": _checked(f"{role}gpu", gpu)}
    if cpu is None and gpu is None:
        raise ArgumentError(f"define_op: expected a kernel as {role}cpu, as gpu or as both.")
    return {kind: kernel for kind, kernel in kernels.items() if kernel is not None}


def _adjoint_kernels(adjoint: Any, cpu: Kernel | None, gpu: Kernel | None) -> Kernels:
    if isinstance(adjoint, DefinedOp):
        return adjoint._op.by_kind
    if isinstance(adjoint, tuple | list) and len(adjoint) == 2:
        return _by_kind("the adjoint's ", *adjoint)
    return _by_kind("the adjoint's ", None if cpu is None else adjoint, adjoint if cpu is None or cpu is gpu else None)


def define_op(
    name: str,
    cpu: Kernel | None = None,
    gpu: Kernel | None = None,
    like: Callable[..., Any] | None = None,
    vjp: Callable[..., Any] | None = None,
    jvp: Callable[..., Any] | None = None,
    adjoint: Any = None,
) -> DefinedOp:
    """Make a function on tensors, which is placed, queued, traced and differentiated like a built-in op.

    - `cpu(*arrays, **constants)` and `gpu(...)` are the kernels, on contiguous NumPy and CuPy arrays. They leave
      their inputs alone, return their outputs, and give the same for the same. One of the two is enough.
    - `like(*inputs, **constants)` gets objects with a `shape` and a `dtype`, and returns the output's
      `(shape, dtype)`, or a list of those. By default the output is like the first input.
    - `vjp(g, *inputs, **constants)` returns each input's gradient, and `jvp(t, *inputs, **constants)` each
      output's tangent. They compute with tensors, and get the op's result if they have a parameter `out`. `g`,
      `t` and `out` are tuples where there are several. Either rule gives both modes.
    - `adjoint` says that the op is linear in its first input. It is a kernel `(g, *other_inputs, **constants)`,
      or a pair `(cpu, gpu)` of them, and gets the first input's shape if it has a parameter `shape`.
    """
    if not isinstance(name, str) or not name.isidentifier() or len(name) > MAX_NAME_LENGTH:
        raise ArgumentError(
            f"define_op: a name is an identifier of at most {MAX_NAME_LENGTH} characters, got {name!r:.200}."
        )
    if adjoint is not None and (vjp is not None or jvp is not None):
        raise ArgumentError("define_op: an adjoint gives both derivatives. Leave out either it, or vjp and jvp.")
    op = UserOp(name, _by_kind("", cpu, gpu), _checked("vjp", vjp), _checked("jvp", jvp))
    if adjoint is not None:
        op.adjoint = UserOp(f"{name}.adjoint", _adjoint_kernels(adjoint, cpu, gpu), is_adjoint=True)
        op.adjoint.adjoint = op
    defined = DefinedOp(op, _checked("like", like))
    register(name, Definition(defined, calling_module()))
    return defined
