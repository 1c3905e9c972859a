"""NumPy's and CuPy's arrays in a traced call, and the tensors that stand for them.

An array argument is a tensor from the start. An array that the body makes stays an array, and so can serve as a shape
or go to any library, until a traced value is written to it. Before code that is not known runs, the numbers go back to
the arrays, which are then used in place of the tensors.
"""

import contextlib
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.layout import Layout, steps_between
from tensorrt_lite._core import order
from tensorrt_lite._core.dispatch import apply_placed, as_tensor
from tensorrt_lite._core.op import REGISTRY
from tensorrt_lite._core.scope import peek_scope
from tensorrt_lite._core.tensor import Tensor, is_tensor, wrap
from tensorrt_lite._core.value import Abstract, Value
from tensorrt_lite._ops.creation import asarray, full
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.handles.views import acts_as_scalar, as_array, as_view, dormant_on, origin_of, root_of
from tensorrt_lite._tracing.breaks import CallTracer
from tensorrt_lite._tracing.call.arrays import is_plain_array, library_of, owner_of, write_back
from tensorrt_lite._tracing.guards.reading import UnknownError

Steps: TypeAlias = list[tuple[str, dict[str, Any]]]


@final
@dataclass(eq=False)
class _Pair:
    array: Any
    tensor: Tensor
    # What the array holds.
    clean: Value
    is_argument: bool = False
    # Whether the array is the one in use.
    is_released: bool = False


def _layout_in(whole: Any, part: Any) -> Layout | None:
    """In elements, from the first of `whole`."""
    first, start = (x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr for x in (whole, part))
    size = whole.itemsize
    if part.dtype != whole.dtype or any(step % size for step in (start - first, *part.strides)):
        return None
    return Layout(Layout.of(part.shape, tuple(step // size for step in part.strides)).axes, (start - first) // size)


def _shapes_around(whole: Any, part: Layout) -> Iterator[Steps]:
    """Ways to reshape an array, or a stretch of it, so that `part` may be a slice of the result."""
    yield []
    axes = sorted((abs(step), n) for n, step, _ in part.axes if n > 1)
    if not whole.flags.c_contiguous or not axes:
        return
    lowest = part.offset + sum(min(0, (n - 1) * step) for n, step, _ in part.axes)
    span = math.prod(axes[-1])
    for start, size in ((0, whole.size), (lowest, span), (whole.size - span, span)):
        reaches = [size, *sorted({step for step, _ in axes} | {1}, reverse=True)]
        shape = tuple(outer // inner for outer, inner in itertools.pairwise(reaches))
        if math.prod(shape) == size and 0 <= start <= whole.size - size:
            stretch = ("slice", {"window": ((start, size, 1),)})
            yield [("reshape", {"shape": (whole.size,)}), stretch, ("reshape", {"shape": shape})]


def _taken(array: Any, steps: Steps) -> Any:
    for name, params in steps:
        array = REGISTRY[name].kernel(library_of(array), array, **params)
    return array


def _steps_to(whole: Any, part: Any) -> Steps | None:
    """The views that take `part` from the array that owns its memory. They are tried out on that."""
    if (wanted := _layout_in(whole, part)) is None or any(n > 1 and not step for n, step, _ in wanted.axes):
        return None
    for first in _shapes_around(whole, wanted):
        with contextlib.suppress(StopIteration, ValueError):
            steps = first + steps_between(_layout_in(whole, _taken(whole, first)), wanted)  # type: ignore[arg-type]
            if not part.size or _layout_in(whole, _taken(whole, steps)) == wanted:
                return steps
    return None


def _positions_in(whole: Any, part: Any) -> Any:
    """Of the elements of a read-only view, such as a diagonal, a broadcast or sliding windows."""
    layout = _layout_in(whole, part)
    if layout is None or getattr(part.flags, "writeable", True) or not whole.flags.c_contiguous:
        raise UnknownError("it uses a view of an array that no view of a tensor is like")
    grids = np.indices(part.shape, sparse=True)
    return sum((grid * axis.stride for grid, axis in zip(grids, layout.axes, strict=True)), np.intp(layout.offset))


def _is_uniform(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.size > 0 and array.tobytes() == array.flat[0].tobytes() * array.size


@final
class Arrays:
    def __init__(self, tracer: CallTracer) -> None:
        self._tracer = tracer
        self._of_tensors: dict[int, _Pair] = {}
        self._of_arrays: dict[int, _Pair] = {}
        # The memory that may be read where no instruction reports it, or that is from outside.
        self._pinned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.has_promoted = self.has_released = False

    def _add(self, array: Any, tensor: Tensor, **flags: bool) -> _Pair:
        self._of_tensors[id(tensor)] = pair = _Pair(array, tensor, tensor._value, **flags)
        if not pair.is_released:
            self._of_arrays[id(array)] = pair
            self._tracer.arrays[tensor._value] = library_of(array)
        return pair

    def add_argument(self, array: Any, stand_in: Tensor) -> None:
        self._add(array, stand_in, is_argument=True)

    def pin(self, array: Any) -> None:
        owner = owner_of(array)
        self._pinned[id(owner)] = owner

    def unpin(self, array: Any) -> None:
        self._pinned.pop(id(array), None)

    def is_pinned(self, array: Any) -> bool:
        return id(owner_of(array)) in self._pinned

    def library_of(self, thing: Any) -> ModuleType | None:
        """That of the array which eager code would have in place of a tensor."""
        if not self._tracer.arrays or not is_tensor(thing):
            return None
        pair = self._of_tensors.get(id(thing))
        if pair is None and dormant_on(thing) is not None:
            return self.library_of(root_of(thing))
        return library_of(pair.array) if pair else self._tracer.arrays.get(thing._value)

    def array_of(self, thing: Any) -> Any:
        """The array that a tensor is the stand-in of, or else the thing itself."""
        return pair.array if (pair := self._of_tensors.get(id(thing))) else thing

    # From arrays to tensors

    def constant(self, array: Any) -> Tensor:
        """The numbers as they are now."""
        tensor = as_array(as_tensor(array))
        self._tracer.arrays[tensor._value] = library_of(array)
        return tensor

    def can_promote(self, array: Any) -> bool:
        owner = owner_of(array)
        is_whole = (
            is_plain_array(owner)
            and is_plain_array(array)
            and getattr(owner, "base", None) is None
            and owner.dtype.isnative
        )
        is_free = is_whole and not self.is_pinned(array) and getattr(array.flags, "writeable", True)
        return is_free and (array is owner or _steps_to(owner, array) is not None)

    def promote(self, array: Any) -> Tensor:
        """From now on a tensor is used in place of an array that the body has made, and of all its views."""
        owner = owner_of(array)
        if _is_uniform(owner):
            tensor = full(owner.shape, owner.flat[0], dtype=dtypes.as_dtype(owner.dtype))
        else:
            tensor = asarray(owner)
        self._add(owner, as_array(order.like(tensor, owner)))
        self.has_promoted = True
        return self.tensor_for(array)  # type: ignore[no-any-return]

    def forget_promoted_since(self, count: int) -> None:
        """Those of a branch or a step are gone with it."""
        for key in list(self._of_arrays)[count:]:
            del self._of_tensors[id(self._of_arrays.pop(key).tensor)]

    def __len__(self) -> int:
        return len(self._of_arrays)

    def tensor_for(self, array: Any, *, with_arguments: bool = False) -> Any:
        """What is in use for an array."""
        pair = self._of_arrays.get(id(array)) or self._of_arrays.get(id(owner_of(array)))
        if pair is None or (pair.is_argument and not (with_arguments and pair.array is array)):
            return array
        if array is pair.array:
            return pair.tensor
        if (steps := _steps_to(pair.array, array)) is None:
            return pair.tensor.reshape(-1)[_positions_in(pair.array, array)]
        view = pair.tensor
        for name, params in steps:
            op = REGISTRY[name]
            view = as_view(
                view, wrap(apply_placed(op, [view._value], params, view.device)[0]), op, params, op.write_back
            )
        return view

    # From tensors to arrays

    def _is_differentiated(self, tensor: Tensor) -> bool:
        return peek_scope().interpreter.is_differentiating(root_of(tensor)._value)

    def _release(self, pair: _Pair) -> None:
        if pair.tensor._value is not pair.clean:
            write_back(pair.array, pair.clean if pair.is_argument else None, pair.tensor)
        pair.is_released = self.has_released = True
        self._of_arrays.pop(id(pair.array), None)

    def release(self, *, arguments_only: bool = False) -> None:
        """Call this after a flush. An array cannot carry a gradient, so a tensor that has one stays in use."""
        for pair in [
            x for x in self._of_tensors.values() if not x.is_released and (x.is_argument or not arguments_only)
        ]:
            if not self._is_differentiated(pair.tensor) and _has_numbers(pair.tensor):
                self._release(pair)

    def close(self) -> None:
        """At the end of the call. A write that would cut an argument's gradient raises."""
        for pair in [x for x in self._of_tensors.values() if not x.is_released]:
            if pair.is_argument:
                self._release(pair)
            elif _has_numbers(pair.tensor):
                pair.tensor = wrap(Value(pair.tensor._value.data, pair.tensor.device))
                self._release(pair)

    def is_promoted(self, tensor: Tensor) -> bool:
        pair = self._of_tensors.get(id(root_of(tensor)))
        return pair is not None and not pair.is_argument

    def is_released(self, tensor: Tensor) -> bool:
        pair = self._of_tensors.get(id(root_of(tensor))) if self.has_released else None
        return pair is not None and pair.is_released

    def array_for(self, tensor: Tensor) -> Any:
        """What eager code would have in place of a tensor, which from now on is used in its place."""
        library, root = self.library_of(tensor), root_of(tensor)
        if (pair := self._of_tensors.get(id(root))) is None or not pair.is_released:
            self._tracer.flush()
            if library is None or self._is_differentiated(tensor) or not _has_numbers(root):
                return tensor
            if acts_as_scalar(tensor) and pair is None:
                return tensor.numpy()[()] if library is np else tensor.cupy()
            if pair is None and (type(root) is not Tensor or self.library_of(root) is None):
                return tensor
            self._release(pair := pair or self._add(_copy_of(root, library), root, is_released=True))
        array = _view_like(tensor, root, pair.array)
        # A view that our own functions have taken is a tensor in eager code too.
        return array if library is not None else viewed(array)


def _has_numbers(tensor: Tensor) -> bool:
    """A member of a batch has none."""
    return not isinstance(tensor._value.recalled(), Abstract)


def _copy_of(tensor: Tensor, library: ModuleType) -> Any:
    numbers = tensor.numpy() if library is np else tensor.cupy()
    if tensor._strides is None:
        return numbers
    axes = order.outermost_first(tensor._strides)
    return numbers.transpose(axes).copy().transpose(np.argsort(axes).tolist())


def _view_like(tensor: Tensor, root: Tensor, array: Any) -> Any:
    """Take from `array` the view that `tensor` is of `root`."""
    if tensor is root:
        return array
    parent, op, params, put, _, operands = origin_of(tensor)  # type: ignore[misc]
    whole, library = _view_like(parent, root, array), library_of(array)
    if operands and put is not None and not any(x.shape for x in operands):
        return whole[(*[slice(None)] * params["axis"], *(wrap(x).item() for x in operands), ...)]
    part = op.kernel(library, whole, *(_copy_of(wrap(x), library) for x in operands), **params)
    if put is None and library is np:
        part = part.view()
        part.flags.writeable = False
    return part


@final
class LiveElements(Sequence[Any]):
    """An array with one axis, for a loop whose body may yet write a traced value to it."""

    def __init__(self, array: Any, arrays: Arrays) -> None:
        self._array, self._arrays = array, arrays

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, position: Any) -> Any:
        return self._arrays.tensor_for(self._array)[position]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))
