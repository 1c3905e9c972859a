"""Where the drop-in meets the host: questions about arrays, files, printing, and tables made from sizes alone."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tensorrt_lite._base import tree
from tensorrt_lite._core.dispatch import is_cupy_array
from tensorrt_lite._core.scope import Override
from tensorrt_lite._core.tensor import Tensor, is_tensor
from tensorrt_lite._numpy.arguments import refuse
from tensorrt_lite._numpy.operands import is_array, on_host, operand
from tensorrt_lite._ops.creation import asarray, home_of
from tensorrt_lite._ops.handles.borrowing import viewed
from tensorrt_lite._ops.handles.views import acts_as_scalar, share_memory

__all__ = [
    "array2string", "array_repr", "array_str", "bartlett", "blackman", "can_cast", "common_type",
    "diag_indices", "diag_indices_from", "errstate", "frombuffer", "fromfile", "fromiter", "genfromtxt",
    "hamming", "hanning", "iscomplexobj", "isrealobj", "isscalar", "kaiser", "load", "loadtxt",
    "may_share_memory", "ndim", "result_type", "save", "savetxt", "savez", "savez_compressed", "seterr", "shape",
    "size", "tril_indices", "tril_indices_from", "triu_indices", "triu_indices_from",
]  # fmt: skip


def _blank(x: Any) -> Any:
    """An array with the shape and dtype of a tensor, and one element of memory."""
    x = x if is_cupy_array(x) else operand(x)
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if isinstance(x, Tensor) or is_cupy_array(x) else x


def _asking(function: Any) -> Callable[..., Any]:
    """NumPy's own function, which looks at no numbers."""

    @functools.wraps(function)
    def ask(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_blank, args), **{name: _blank(x) for name, x in kwargs.items()})

    return ask


shape, ndim, size, iscomplexobj, isrealobj = map(_asking, (np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj))
result_type, can_cast, common_type = map(_asking, (np.result_type, np.can_cast, np.common_type))


def isscalar(element: Any) -> bool:
    """True also for a tensor that NumPy would have made a scalar of, such as an element or a sum."""
    return acts_as_scalar(element) if is_tensor(element) else np.isscalar(element)


def may_share_memory(a: Any, b: Any, /, max_work: int = 0) -> bool:
    """Whether the two are views of one tensor or array, so that a write to one may show in the other."""
    return share_memory(a, b) if is_array(a) and is_array(b) else False


def showing(function: Any) -> Callable[..., Any]:
    """NumPy's own function, which writes numbers out and gives none back, so no gradient is cut."""

    @functools.wraps(function)
    def show(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree.map_leaves(lambda x: x.numpy() if isinstance(x, Tensor) else x, (args, kwargs))
        return function(*args, **kwargs)

    return show


save, savez, savez_compressed, savetxt = map(showing, (np.save, np.savez, np.savez_compressed, np.savetxt))
array2string, array_repr, array_str = map(showing, (np.array2string, np.array_repr, np.array_str))


def _uploaded(made: Any) -> Any:
    if isinstance(made, np.lib.npyio.NpzFile):
        return _Archive(made)
    if isinstance(made, tuple | list):
        return type(made)(map(_uploaded, made))
    if not isinstance(made, np.ndarray) or made.dtype.kind not in "biufc":
        return made
    # `frombuffer` gives a view of its argument.
    return viewed(made) if isinstance(made.base, memoryview) and made.flags.writeable else asarray(made)


class _Archive(Mapping[str, Any], AbstractContextManager["_Archive"]):
    """An open .npz file, whose arrays are read as tensors."""

    def __init__(self, file: Any) -> None:
        self._file, self.files, self.close = file, file.files, file.close

    def __getitem__(self, name: str) -> Any:
        return _uploaded(self._file[name])

    def __iter__(self) -> Iterator[str]:
        yield from self.files

    def __len__(self) -> int:
        return len(self.files)

    def __exit__(self, *_: object) -> None:
        self.close()


def _making(function: Any, read: Callable[[Tensor], Any] | None = None) -> Callable[..., Any]:
    """NumPy's own function, which makes arrays from a file or from sizes. They become tensors, unless of text."""

    def plain(x: Any) -> Any:
        return x if not isinstance(x, Tensor) else read(x) if read else on_host(function.__name__, x)[()]

    @functools.wraps(function)
    def make(*args: Any, **kwargs: Any) -> Any:
        refuse(function.__name__, mmap_mode=function is np.load and (*args, kwargs.get("mmap_mode"))[1] is not None)
        with Override(device=home_of(*args)):
            return _uploaded(function(*map(plain, args), **{name: plain(x) for name, x in kwargs.items()}))

    return make


load, loadtxt, genfromtxt, fromfile = map(_making, (np.load, np.loadtxt, np.genfromtxt, np.fromfile))
frombuffer, fromiter = _making(np.frombuffer), _making(np.fromiter)
bartlett, blackman, hamming, hanning, kaiser = map(
    _making, (np.bartlett, np.blackman, np.hamming, np.hanning, np.kaiser)
)
diag_indices, tril_indices, triu_indices = map(_making, (np.diag_indices, np.tril_indices, np.triu_indices))
diag_indices_from = _making(np.diag_indices_from, _blank)
tril_indices_from, triu_indices_from = _making(np.tril_indices_from, _blank), _making(np.triu_indices_from, _blank)


def _never_raising(function: Callable[..., Any]) -> Callable[..., Any]:
    """Ops report no floating-point errors, so a mode that a script would rely on is refused."""

    @functools.wraps(function, updated=())
    def choose(*args: Any, **kwargs: Any) -> Any:
        modes = dict(zip(("all", "divide", "over", "under", "invalid"), args, strict=False)) | kwargs
        refuse(function.__name__, **{kind: mode not in (None, "ignore", "warn") for kind, mode in modes.items()})
        return function(*args, **kwargs)

    return choose


errstate, seterr = _never_raising(np.errstate), _never_raising(np.seterr)
