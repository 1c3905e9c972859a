"""The interface between a device and its array library, and NumPy behind it."""

import contextvars
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias, final

import numpy as np

from tensorrt_lite._runtime import room

# A NumPy or a CuPy array.
Array: TypeAlias = Any
HostArray: TypeAlias = np.ndarray[Any, Any]

_silenced = contextvars.Context()
_silenced.run(np.seterr, all="ignore")
# `quietly().run(f, ...)` calls `f` with no floating-point warnings, at a tenth of the cost of `np.errstate`.
quietly = _silenced.copy


def read_only(array: HostArray) -> HostArray:
    view = array.view()
    view.flags.writeable = False
    return view


class Backend(ABC):
    """Runs kernels on one device and moves arrays to and from it."""

    xp: ModuleType
    description: str
    # The type of the finished data that `shortcut` takes.
    array_type: type | None = None
    # Whether a kernel returns once it is launched, so that its size is no reason to hand it to another thread.
    is_asynchronous = False

    def shortcut(self, op: Any, operands: list[Any], dtype: Any) -> Array | None:
        """A ufunc of such data and Python floats, all taken as `dtype`. None leaves it to the general path."""
        return None

    @abstractmethod
    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function`, which uses `xp`, in this device's order of work."""

    @abstractmethod
    def upload(self, host: HostArray) -> Array:
        """Bring over an array that nobody will change. The result may share its memory."""

    @abstractmethod
    def download(self, array: Array) -> HostArray:
        """Wait for `array` and give it to the host. The result may share its memory."""

    def fetch(self, array: Array, source: "Backend") -> Array:
        """Bring over an array of another device's."""
        return self.upload(source.download(array))

    @abstractmethod
    def memory_stats(self) -> dict[str, int]:
        """The figures of `tensorrt_lite.memory_stats`."""

    def weigh(self, needed: int) -> None:  # noqa: B027
        """Raise `MemoryError` now if that many more bytes cannot fit. A proxy leaves that to what runs its ops."""

    def bytes_in_use(self) -> int:
        """That figure alone, quickly enough to ask between ops."""
        return self.memory_stats()["bytes_in_use"]

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the work that `run` has launched."""

    def check_usable(self) -> None:  # noqa: B027
        """Raise if this process can no longer use the device."""

    def is_idle(self) -> bool:
        """Whether the work that `run` has launched is finished."""
        return True


@final
class NumPyBackend(Backend):
    xp = np
    description = f"NumPy {np.__version__}"

    def __init__(self) -> None:
        # glibc keeps free memory up to twice the largest block that it has had back, if that was below 32 MiB. With
        # less, each step of a loop would return its temporaries to the system, and fault them in again.
        np.empty(31 << 20, np.uint8)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return quietly().run(function, *args)

    def upload(self, host: HostArray) -> Array:
        return host

    def download(self, array: HostArray) -> HostArray:
        return array

    def memory_stats(self) -> dict[str, int]:
        import psutil

        used, free, total = self.bytes_in_use(), room.free_bytes(), psutil.virtual_memory().total
        return {"bytes_in_use": used, "bytes_reserved": used, "bytes_free": free, "bytes_total": total}

    def weigh(self, needed: int) -> None:
        room.weigh(needed)

    def bytes_in_use(self) -> int:
        import psutil

        return int(psutil.Process().memory_info().rss)


class Proxy(Backend):
    """A backend whose data are stand-ins with a shape and a dtype. It is handed ops, and not their kernels."""

    @abstractmethod
    def execute(self, op: Any, arrays: Sequence[Array], params: dict[str, Any]) -> Sequence[Array]:
        """Each of `arrays` is this backend's, or a NumPy array with no axes."""

    def compile(self, graph: Any) -> Callable[[Sequence[Array]], Sequence[Array]] | None:
        """What runs a whole graph, or None to be handed its ops one by one."""
        return None

    def copies(self, array: Array) -> dict[str, HostArray]:
        """The numbers of each component by its device's name. Most devices have one, with no name."""
        return {"": self.download(array)}

    def begin_profile(self, origin: int) -> Callable[[], Any] | None:
        """Have the process behind this device record too. The function that is returned ends that."""
        return None

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


def special_functions(xp: ModuleType) -> Any:
    """SciPy's special functions for the array library `xp`, imported on first use."""
    return importlib.import_module("scipy.special" if xp is np else "cupyx.scipy.special")
