"""The kinds of device that installed packages offer. A package is imported only when its kind is asked for."""

from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._runtime import manager
from tensorrt_lite.errors import LibraryError

ENTRY_POINT_GROUP = "tensorrt_lite.devices"

_lock = new_lock()


def has_kind(kind: str) -> bool:
    """Whether a custom device of this kind is registered, once any package that offers it has been asked."""
    with _lock:
        if any(device.kind == kind for device in list(manager.named.values())):
            return True
        from importlib.metadata import entry_points

        for entry in entry_points(group=ENTRY_POINT_GROUP):
            if entry.name.lower() == kind:
                try:
                    entry.load()()._register(kind)
                except Exception as error:
                    problem = f"{type(error).__name__}: {error}"
                    raise LibraryError(f"{kind}: {entry.value}() should give a CustomDevice. {problem}") from error
                return True
        return False
