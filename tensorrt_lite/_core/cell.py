"""The storage behind a variable: one value, and the last good one while that is in doubt."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, methodcaller
from typing import Any, TypeVar, final

from tensorrt_lite._base.blocks import Block
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.shapes import Shaped, describe
from tensorrt_lite._core.value import Value
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._runtime.executor import Pending
from tensorrt_lite._runtime.failures import Failure
from tensorrt_lite._runtime.forking import no_fork
from tensorrt_lite.errors import PlacementWarning, TracingError

Result = TypeVar("Result")

COPIES_BEFORE_WARNING = 8

_serials, _SERIAL = itertools.count(), attrgetter("serial")
_ACQUIRE, _RELEASE = methodcaller("acquire"), methodcaller("release")


class Cell:
    """A cell with no device follows its value, and is exempt from the copy policy."""

    __slots__ = (
        "__weakref__",
        "_copies",
        "_last_good",
        "_value",
        "device",
        "dtype",
        "handle",
        "lock",
        "serial",
        "shape",
        "trainable",
        "version",
    )

    def __init__(self, like: Shaped, device: Device | None, trainable: bool) -> None:
        self.shape = like.shape
        self.dtype = like.dtype
        self.device = device
        self.trainable = trainable
        # Gives the public variable, while there is one.
        self.handle: Callable[[], Any] = type(None)
        self.serial = next(_serials)
        self.lock = new_lock()
        self._value: Value | None = None
        self._last_good: Value | None = None
        self._copies = 0
        # Another object after each write.
        self.version = object()

    @property
    def base(self) -> "Cell":
        return self

    @property
    def is_empty(self) -> bool:
        return self._value is None

    def snapshot(self) -> Value:
        """The current value, without waiting. It is a failed one until that error has been seen."""
        value = self._value
        if value is None:
            raise TracingError("This variable was made inside a traced call that has not finished.")
        if type(pending := value.data) is Pending:
            # Or it would depend on load whether an error that has been dealt with is raised again.
            if pending.follows_seen_failure():
                pending.wait()
                pending.settle(wait=True)
            with self.lock:
                self._settle(wait=False)
                value = self._value or value
        return Value(value.data, value.device)

    def wait_for_update(self) -> Failure | None:
        """Wait for the previous update, and return its failure if nobody has seen that."""
        is_pending = self._value is not None and type(self._value.data) is Pending
        return self._settle(wait=True) if is_pending else None

    def _settle(self, *, wait: bool) -> Failure | None:
        assert self._value is not None
        pending = self._value.data
        if type(pending) is not Pending:
            return None
        if pending.running is not None:
            if not wait:
                return None
            pending.wait()
        pending.settle(wait=wait)
        if pending.failure is None:
            if not pending.doubts:
                self._value.data, self._last_good = pending.array, None
        elif not pending.failure.seen:
            return pending.failure
        elif self._last_good is not None:
            self._value, self._last_good, self.version = self._last_good, None, object()
        return None

    def hold_readers(self) -> None:
        """Make other threads' reads wait for the lock, as they do for a value in doubt, until the next write."""
        assert self._value is not None
        if type(array := self._value.data) is not Pending:
            self._value.data = Pending(array, None, array)

    def count_copy(self, destination: Device) -> None:
        self._copies += 1
        if self._copies == COPIES_BEFORE_WARNING:
            warn(
                f"A variable ({describe(self)}) on {self.device} has been copied to {destination} "
                f"{self._copies} times. Create it on {destination} to save the copies.",
                PlacementWarning,
            )


@final
class Itself(Cell):
    """A way to read a cell for which derivatives go to its variable alone, and not to what was assigned to it."""

    __slots__ = ("_base",)

    def __init__(self, cell: Cell) -> None:
        self._base = cell

    @property
    def base(self) -> Cell:
        return self._base

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def snapshot(self) -> Value:
        return self._base.snapshot()


def store_together(cells: Sequence[Cell], values: Sequence[Value]) -> None:
    """Give each cell its value. The caller holds the cells' locks."""
    states = [
        (cell, Value(value.data, value.device), cell._value if type(value.data) is Pending else None)
        for cell, value in zip(cells, values, strict=True)
    ]
    _commit(_set_states, states)


def store_arrays(cells: Sequence[Cell], arrays: Sequence[Array]) -> None:
    """`store_together`, where the cells' finished arrays give way to others on the same device."""
    _commit(_set_arrays, cells, arrays)


def _set_states(states: Sequence[tuple[Cell, Value, Value | None]]) -> None:
    version = object()
    for cell, value, last_good in states:
        cell.version, cell._last_good, cell._value = version, last_good, value


def _set_arrays(cells: Sequence[Any], arrays: Sequence[Array]) -> None:
    version = object()
    for position, cell in enumerate(cells):
        # Nobody else holds a cell's own value, since a read gives a snapshot.
        cell.version, cell._value.data = version, arrays[position]


def _commit(assign: Callable[..., None], *args: Any) -> None:
    """Make all the assignments or none. A fork waits for them, and after a Ctrl-C they are made again."""
    with no_fork:
        try:
            assign(*args)
        except BaseException:
            assign(*args)
            raise


@final
class Locked(Block):
    """Holds cells from a read to the write that depends on it, so that threads lose no update and see no half of one.

    It serves one `with` block, or any number of `call`s, which cost less. Python handles signals only between its own
    instructions, so with `filter` and `map` for loops no Ctrl-C lands between taking a lock and noting that.
    """

    __slots__ = ("_locks", "_releasing")

    def __init__(self, cells: Iterable[Cell]) -> None:
        # One order for everybody rules out deadlock.
        self._locks = [cell.lock for cell in sorted(cells, key=_SERIAL)]
        self._releasing: Iterable[None] = ()

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        taken: list[Any] = []
        releasing = map(_RELEASE, taken)
        try:
            taken.extend(filter(_ACQUIRE, self._locks))
            return function(*args)
        finally:
            list(releasing)

    def __enter__(self) -> None:
        taken: list[Any] = []
        self._releasing = map(_RELEASE, taken)
        taken.extend(filter(_ACQUIRE, self._locks))

    def _leave(self, kind: object) -> None:
        list(self._releasing)

    def _undo(self, before: object, _: object) -> None:
        list(self._releasing)
