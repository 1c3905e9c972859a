"""A traced body's calls of NumPy and CuPy, which go to the drop-ins where a traced value needs that."""

import functools
import sys
from collections.abc import Callable
from typing import Any, final

import numpy as np

from tensorrt_lite._base.arguments import parameters_of
from tensorrt_lite._base.callsite import first_line
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._tracing.accesses import Accesses, BodyRun, leaves_of, tensors_in
from tensorrt_lite._tracing.call.arrays import is_plain_array
from tensorrt_lite._tracing.guards.outside import is_array
from tensorrt_lite._tracing.guards.purity import (
    LAZY,
    MUTATORS,
    WRITERS,
    Purity,
    counterpart,
    is_cupys,
    purity_of_method,
)
from tensorrt_lite._tracing.guards.reading import (
    UnknownError,
    name_of,
)
from tensorrt_lite._tracing.guards.rewriting import Invocation, Keywords, Operands, call_heard_by
from tensorrt_lite.errors import DTypeError, UnsupportedError

_TARGETS = ("a", "arr", "dst")


@functools.cache
def _place_of_out(f: Callable[..., Any]) -> int | None:
    try:
        parameters = list(parameters_of(f).values())
    except (TypeError, ValueError):
        return None
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return names.index("out") if "out" in names else None


def _as_scalar(kind: type, x: Any) -> Tensor:
    return asarray(x).astype(kind)[()]


@final
class NumPyCalls:
    def __init__(
        self, call: BodyRun, accesses: Accesses, prepare: Callable[[Any, Operands, Keywords], Invocation]
    ) -> None:
        self._call, self._accesses, self._prepare = call, accesses, prepare
        self._stand_ins, self._arrays = call.stand_ins, call.stand_ins.arrays

    def pin(self, things: Any) -> None:
        for array in filter(is_array, leaves_of(self._stand_ins.all_in_use(things))):
            self._arrays.pin(array)

    def with_targets(self, args: Operands, kwargs: Keywords, first: bool, out: int | None) -> tuple[Operands, Keywords]:
        """The arrays that are written to: the `first` argument, those from the position `out` on, and `out=`."""
        written, sources = self._accesses.written, (args, kwargs)
        places = [*range(first and bool(args)), *(range(out, len(args)) if out is not None else ())]
        args = tuple(written(x, sources) if place in places else x for place, x in enumerate(args))
        if (given := kwargs.get("out")) is not None:
            targets = tuple(written(x, sources) for x in given) if type(given) is tuple else written(given, sources)
            kwargs = kwargs | {"out": targets}
        if first and not args:
            kwargs = {name: written(x, sources) if name in _TARGETS else x for name, x in kwargs.items()}
        # A source may be a view of a target.
        return self._stand_ins.all_in_use((args, kwargs))  # type: ignore[no-any-return]

    def function(self, f: Any, args: Operands, kwargs: Keywords) -> Invocation:
        name, ours = getattr(f, "__name__", ""), counterpart(f)
        args, kwargs = self._accesses.passed((args, kwargs), Purity.NUMPY)
        is_ufunc = hasattr(f, "nin")
        out = f.nin if is_ufunc else _place_of_out(ours) if ours is not None and len(args) > 1 else None
        args, kwargs = self.with_targets(args, kwargs, name in WRITERS, out)
        tensors = tensors_in((args, kwargs))
        if name == "errstate" and {"raise", "call", "print", "log"} & set(map(str, kwargs.values())):
            self._call.stop("it asks NumPy to report floating-point errors")
        dispatches = is_ufunc or hasattr(f, "_implementation")
        if not dispatches or (tensors and not any(isinstance(x, Tensor) for x in args)):
            self._accesses.note_drop_in()
        if not tensors:
            if name in LAZY:
                self.pin(args)
            # No later call would have what this one finds in the memory.
            return np.zeros if f is np.empty else np.zeros_like if f is np.empty_like else f, args, kwargs
        if isinstance(f, type) and issubclass(f, np.generic) and len(args) == 1:
            ours = functools.partial(_as_scalar, f)
        elif (ours := ours or (f if is_ufunc else None)) is None:
            raise UnknownError(f"{name_of(f)} needs the numbers of a traced tensor")
        return self.in_place_of(f, ours, sys.modules["cupy"] if is_cupys(f) else np, tensors, dispatches), args, kwargs

    def method(self, f: Any, receiver: Any, args: Operands, kwargs: Keywords) -> Invocation:
        name = f.__name__
        if purity_of_method(np.ndarray, name) is Purity.UNKNOWN:
            raise UnknownError(f"it calls {name_of(f)}, which is not known to be pure")
        if isinstance(receiver, Tensor):
            # It was taken from an array before a traced value was written to that.
            self._accesses.attribute(receiver, name)
            return self._prepare(getattr(receiver, name), args, kwargs)
        if name == "resize":
            self._call.stop("it resizes an array")
            # NumPy refuses an array that has a weak reference.
            self._arrays.unpin(receiver)
            return f, (receiver, *args), kwargs
        is_of_array = is_array(receiver)
        first = name in MUTATORS if is_of_array else name in WRITERS
        given, kwargs = self._accesses.passed(((receiver, *args), kwargs), Purity.NUMPY)
        if is_of_array:
            out = _place_of_out(getattr(Tensor, name)) if args and hasattr(Tensor, name) else None
            (receiver, *rest), kwargs = self.with_targets(given, kwargs, first, out)
        else:
            rest, kwargs = self.with_targets(given[1:], kwargs, first, None)  # type: ignore[assignment]
        if not (tensors := tensors_in((receiver, rest, kwargs))):
            return f, (receiver, *rest), kwargs
        if not is_of_array:
            ours = getattr(counterpart(receiver), name, None)
            call = f if ours is None else lambda _, *given, **options: ours(*given, **options)
            return self.in_place_of(f, call, np, tensors, True), (receiver, *rest), kwargs
        if is_array(receiver):
            if not is_plain_array(receiver):
                raise UnknownError(f"{name_of(f)} needs the numbers of a traced tensor")
            receiver = self._arrays.constant(receiver)
        self._accesses.note_drop_in()
        self._accesses.attribute(receiver, name)
        return self._prepare(getattr(receiver, name), tuple(rest), kwargs)

    def in_place_of(self, f: Any, ours: Any, library: Any, tensors: list[Tensor], dispatches: bool) -> Any:
        """`ours`, unless it refuses the arguments. The results stand for arrays if `f` would give arrays."""
        tracer = self._call.tracer
        are_arrays = all(map(self._arrays.library_of, tensors))

        def leave(error: Exception, given: Any) -> Any:
            self._call.pause(f"it calls {name_of(f)}: {first_line(error)}")
            return self._stand_ins.exported(given)

        def call(*args: Any, **kwargs: Any) -> Any:
            tracer.library = library if are_arrays else None
            try:
                result = ours(*args, **kwargs)
            except (UnsupportedError, DTypeError) as error:
                if not are_arrays:
                    raise
                args, kwargs = call_heard_by(None, leave, error, (args, kwargs))
            else:
                if not (are_arrays or dispatches) and is_tensor(result) and not self._call.is_transformed:
                    # NumPy would have made a copy. Under a derivative it would have raised.
                    result = result.copy()
                    tracer.arrays[result._value] = library
                return result
            return f(*args, **kwargs)

        return call
