"""The shortcut of `x[key]` and `x[key] = new`.

Loops over elements and slices spend their time here, so the commonest cases are written out with no call of ours.
"""

import math
import operator
from typing import Any
from weakref import ref

import numpy as np
from numpy import ndarray

from tensorrt_lite._base.tracebacks import call_checked, result_checks, trim, trims
from tensorrt_lite._core.order import strides_of_array
from tensorrt_lite._core.scope import Scope, peek_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike, bare
from tensorrt_lite._ops.handles.buffers import claim
from tensorrt_lite._ops.indexing import subscripts
from tensorrt_lite._ops.shortcut.functions import NUMBERS, REALS, array_of, is_constant, view_of
from tensorrt_lite._runtime.backend import quietly
from tensorrt_lite._runtime.executor import Pending

_BASIC = frozenset([int, slice, type(None), type(...), *[np.dtype(code).type for code in "bhilqBHILQ"]])
_new = object.__new__
_assign = operator.setitem


@trims
def getitem(x: Tensor, key: Any) -> Tensor:
    try:
        scope, home, kind = peek_scope(), x._home, type(key)
        if kind is tuple:
            for index in key:
                if (kind := type(index)) not in _BASIC:
                    break
        if kind in _BASIC and home is scope.host and (not scope.recorders or is_constant(x)):
            array = x._array
            result = _new(Tensor)
            result._array = part = array[key]
            result._home = home
            result._held = result._strides = None
            if type(part) is not ndarray:
                result._origin = result._buffer = None
                return result
            # This is `view_of`, for a buffer that is open and in C's order.
            result._origin = x
            result._buffer = buffer = x._buffer
            if buffer is not None and x._strides is None:
                members = buffer.members
                members.append(ref(result))
                if len(members) > buffer.sweep_at:
                    buffer.sweep()
                if buffer.members is members and x._array is array:
                    return result
    except Exception:
        pass
    try:
        found = _read(x, key, peek_scope())
        return subscripts.getitem(x, key) if found is None else found
    except Exception as error:
        trim(error)
        raise


def _bare_key(key: Any, scope: Scope) -> tuple[tuple[Any, ...], list[Any]] | None:
    """The key as NumPy takes it, and the arrays in it."""
    parts, arrays = [], []
    for index in key if type(key) is tuple else (key,):
        if type(index) not in _BASIC:
            index = array_of(index, scope)
            if type(index) is ndarray and (index.dtype.kind in "bi" or index.dtype.char in "BHI"):
                arrays.append(index)
            elif index is None or type(index) not in _BASIC:
                return None
        parts.append(index)
    return tuple(parts), arrays


def _is_quick(array: Any, key: tuple[Any, ...], indices: list[Any], scope: Scope) -> bool:
    """Whether little is picked. The caller has to wait for a mask in any case."""
    each = array.size // (len(array) or 1) if key[0] is indices[0] else array.size
    picks = indices[0].size if len(indices) == 1 else np.broadcast(*indices).size
    return picks * each < scope.shortcut_below or all(index.dtype.kind == "b" for index in indices)


def _read(x: Tensor, key: Any, scope: Scope) -> Tensor | None:
    mask = key._held.data if type(key) is Tensor and key._held is not None else None
    if type(mask) is Pending and mask.dtype.kind == "b" and key.device is scope.host:
        # The result's shape depends on it, so the general path would wait too.
        mask.wait()
    if not scope.host or type(array := array_of(x, scope)) is not ndarray or not (found := _bare_key(key, scope)):
        return None
    key, indices = found
    try:
        if indices and (scope.host._backlog or not _is_quick(array, key, indices, scope)):
            return None
        part = array[key]
    except Exception:
        return None
    if indices or type(part) is not ndarray:
        return bare(part, scope.host, strides_of_array(part))
    return view_of(x, array, part) if type(x) is Tensor and (not scope.recorders or is_constant(x)) else None


@trims
def setitem(x: Tensor, key: Any, new: TensorLike) -> None:
    try:
        scope, buffer, kind = peek_scope(), x._buffer, type(key)
        if kind is tuple:
            for index in key:
                if (kind := type(index)) not in _BASIC:
                    break
        if kind in _BASIC and x._home is scope.host and not scope.recorders and buffer is not None:
            array = x._array
            source = new._array if type(new) is Tensor and new._home is scope.host else new
            if type(source) is not ndarray:
                is_plain = type(source) in REALS or type(source) is array.dtype.type
            elif is_plain := source is not new and source.dtype == array.dtype and source.size != 1:
                # `_write` has the reasons.
                is_plain = new._buffer is not buffer or array[key].strides == source.strides
            lock = buffer.lock
            # Unlike `with`, this costs little. If another thread has the lock, `release` raises.
            try:
                if lock.acquire(False) and is_plain and buffer.is_private:
                    quietly().run(_assign, array, key, source)
                    return
            finally:
                lock.release()
    except Exception:
        pass
    # These references would make the buffer look shared.
    array = source = None
    try:
        if result_checks and peek_scope().observers:
            call_checked(subscripts.setitem, x, key, new)
        elif not _write(x, key, new, peek_scope()):
            subscripts.setitem(x, key, new)
    except Exception as error:
        trim(error)
        raise


def _write(x: Tensor, key: Any, new: TensorLike, scope: Scope) -> bool:
    if not claim(x, scope, copies_below=math.inf):
        return False
    source, found = new if type(new) in NUMBERS else array_of(new, scope), _bare_key(key, scope)
    # NumPy would drop an imaginary part.
    if source is None or found is None or (np.iscomplexobj(source) and x.dtype.kind != "c"):
        return False
    key, indices = found
    try:
        with x._buffer.lock:
            array = x._array
            if type(source) is ndarray:
                # NumPy takes no array for an element, and overlapping rows with unequal steps come out wrong.
                source = source.reshape(()) if source.size == 1 else source
                source = source.copy() if np.may_share_memory(array, source) else source
            if not x._buffer.is_private or any(np.may_share_memory(array, index) for index in indices):
                return False
            quietly().run(_assign, array, key, source)
    except Exception:
        return False
    return True
