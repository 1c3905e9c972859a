"""`with` blocks that hold for one thread or task, and that no Ctrl-C leaves open."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from tensorrt_lite._base.tracebacks import trim

Held = TypeVar("Held")

# Free-threaded builds start a thread in a copy of its parent's context.
THREADS_INHERIT = bool(getattr(sys.flags, "thread_inherit_context", False))


class _Thread(threading.local):
    def __init__(self) -> None:
        # Unlike a thread's number, this is not given to another while a context still holds it.
        self.identity = object()


_thread = _Thread()


class _NotInherited(Generic[Held]):
    def __init__(self, name: str, default: Held) -> None:
        self._default = default
        self._pair: ContextVar[tuple[object, Held]] = ContextVar(name, default=(None, default))

    def get(self) -> Held:
        setter, held = self._pair.get()
        return held if setter is _thread.identity else self._default

    def set(self, held: Held) -> Token[Any]:
        return self._pair.set((_thread.identity, held))

    def reset(self, token: Token[Any]) -> None:
        self._pair.reset(token)


def block_variable(name: str, default: Held) -> ContextVar[Held]:
    """A context variable that has its default in a new thread, on every build of Python."""
    name = f"tensorrt_lite.{name}"
    if THREADS_INHERIT:
        return cast(ContextVar[Held], _NotInherited(name, default))
    return ContextVar(name, default=default)


def _exit(watch: list[Any], block: "Block", kind: type[BaseException] | None, *_: object) -> None:
    try:
        block._leave(kind)
    except Exception as error:
        watch.clear()
        trim(error)
        raise
    watch.clear()


def is_exit(f: Any) -> bool:
    """Whether it is the `__exit__` of a `Block`, which must stay whole until it has run."""
    return type(f) is functools.partial and f.func is _exit


class _Exit:
    def __get__(self, block: "Block | None", _: type | None = None) -> Callable[..., None]:
        watch: list[Any] = []
        if block is None:
            return functools.partial(_exit, watch)
        leave = functools.partial(_exit, watch, block)
        try:
            watch.append(weakref.ref(leave, functools.partial(block._undo, block._before())))
        except KeyboardInterrupt:
            # The traceback would keep `leave` until some later time.
            watch.clear()
            raise
        return leave


class Block:
    """Ctrl-C can land in `__enter__` after its work is done, and in `__exit__` before its first line.

    A `with` statement fetches `__exit__` before it enters, and lets go of it however it ends. So if what it fetched
    dies without having run to its end, `_undo` is called, with what `_before` gave when it was fetched.
    """

    __slots__ = ()

    if TYPE_CHECKING:

        def __exit__(self, kind: type[BaseException] | None, *_: object) -> None: ...

    else:
        __exit__ = _Exit()

    def _leave(self, kind: type[BaseException] | None) -> None:
        """The work of `__exit__`."""
        raise NotImplementedError

    def _before(self) -> Any:
        return None

    def _undo(self, before: Any, _: object) -> None:
        """Close what has been opened since `before`. That may be nothing."""
        raise NotImplementedError
