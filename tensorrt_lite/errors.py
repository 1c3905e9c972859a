"""The errors and warnings that the library raises.

Each error also derives from the built-in that NumPy would raise, so existing handlers keep working.
"""

from typing import TYPE_CHECKING

import numpy.exceptions
import numpy.linalg


class Error(Exception):
    """The base of every error of this library."""

    # The user's line, which an error that is raised at the call learns on its way out.
    _where = ""
    # Whether the message is complete in that respect.
    _names_its_line = False

    def __str__(self) -> str:
        # A KeyError would put its message in quotes.
        return (Exception.__str__(self) if isinstance(self, KeyError) else super().__str__()) + self._where


class ArgumentError(Error, ValueError):
    """An argument has a value that the function cannot take."""


class ArgumentTypeError(Error, TypeError):
    """An argument is the wrong kind of object."""


class ShapeError(Error, ValueError):
    """Shapes do not fit together."""


class AxisError(Error, numpy.exceptions.AxisError):
    """An axis is out of range."""


class DTypeError(Error, TypeError):
    """An op does not exist for these dtypes, or a write would need an unsafe cast."""


class ScalarOverflowError(Error, OverflowError):
    """A Python integer does not fit the dtype that it is combined with."""


class IndexingError(Error, IndexError):
    """An index is out of range or malformed."""


class LinAlgError(Error, numpy.linalg.LinAlgError):
    """A matrix is singular, is not positive definite or has the wrong shape, or an iteration did not converge."""


class UnsupportedError(Error, TypeError):
    """A function of NumPy's, or one of its options, does not take tensors."""


class PlacementError(Error, ValueError):
    """An input lies on another device than its op, and the policy forbids the copy."""


class DeviceNotFoundError(PlacementError):
    """A device name is malformed or matches no usable device."""


class ConfigError(Error, ValueError):
    """A context's setting, or the file that holds it, is invalid."""


class SettingError(Error, AttributeError):
    """An object has no setting of that name."""


class LibraryError(Error, ImportError):
    """A library of ops cannot be found or loaded."""


class FormatError(Error, ValueError):
    """A file is damaged, is of another kind or a newer version, or goes past a limit."""


class StorageError(Error, OSError):
    """A disk or an object store failed or refused. `errno` is the system's, where there is one."""


class PathNotFoundError(StorageError, FileNotFoundError):
    """A file, a folder or a bucket does not exist."""


class PathExistsError(StorageError, FileExistsError):
    """A name is taken, and the call may not replace what has it."""


class PathKindError(StorageError, IsADirectoryError, NotADirectoryError):
    """A path is a folder where a file is needed, or the reverse."""


class PathPermissionError(StorageError, PermissionError):
    """The user or the credentials have no right to a path."""


class FileChangedError(StorageError):
    """A remote file was replaced or removed while it was being read."""


class RemovalError(StorageError):
    """Part of a tree could not be removed. `remaining` gives the reason for each path that is left."""

    remaining: dict[str, OSError]


class NotFoundError(Error, KeyError):
    """Nothing has the name that was asked for."""


class NumericsError(Error, FloatingPointError):
    """Under `check_numerics`, an op made a NaN or an infinity."""


class TransferError(Error, RuntimeError):
    """Under `transfer_guard`, the host had to wait for a device, or data moved between devices."""


class StateError(Error, RuntimeError):
    """An object is used at the wrong time, such as a tape that is already spent."""


class NoGradientError(Error, ValueError):
    """A gradient was asked for that does not exist."""


class GradientCutError(Error, TypeError):
    """A conversion would silently take a value off the gradient's path."""


class GradientCheckError(Error, AssertionError):
    """A gradient disagrees with finite differences."""


class TracingError(Error, TypeError):
    """A function under `function` or `vmap` does something that a graph or a batch cannot hold."""


class KernelError(Error, RuntimeError):
    """A kernel failed while it ran."""


class OutOfMemoryError(Error, MemoryError):
    """A device has no room for an op's result."""


class DeviceLostError(Error, RuntimeError):
    """A device can no longer be used by this process."""


class CancelledError(Error, RuntimeError):
    """The op was cancelled before it ran."""


class DeadlineExceededError(Error, TimeoutError):
    """A collective, a barrier or a wait for a key has timed out."""


class AbortedError(Error, RuntimeError):
    """Work that several devices or tasks share was called off, by `abort` or by a peer's error."""


class PlacementWarning(UserWarning):
    """Data was copied between devices, or an op runs elsewhere than was asked."""


class PerformanceWarning(UserWarning):
    """The result is right, but slower than it could be."""


class TracingWarning(UserWarning):
    """A traced function may not do what the same code does eagerly."""


if not TYPE_CHECKING:
    __all__ = sorted(name for name, thing in globals().items() if isinstance(thing, type))
