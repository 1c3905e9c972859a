"""`save` and `load`."""

import os
from typing import Any

from tensorrt_lite._checkpoints import sources
from tensorrt_lite._checkpoints.pytrees import refuse_tracing
from tensorrt_lite._checkpoints.restoring import Restoration, build
from tensorrt_lite._checkpoints.snapshot import Snapshot
from tensorrt_lite._core.context import resolve_device
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._saving.tensor_file import as_path, loading


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a pytree of tensors, arrays, variables, modules, optimizers, generators and plain values as safetensors.

    It is the pytree as it was at one moment. A failure leaves an earlier file whole.
    """
    path = as_path("save", path)
    Snapshot("save", tree).write(path)


def load(path: str | os.PathLike[str], like: Any = None, device: str | Device | None = None) -> Any:
    """The pytree that `save` wrote, the tensor of an `.npy`, or a dict of tensors from other safetensors or an `.npz`.

    With `like`, the result is nested as that is, and its variables, modules, optimizers and generators are restored
    in place. A mismatch changes nothing. New tensors go to `device`, or else beside those that they replace.
    """
    path, home = as_path("load", path), resolve_device(device)
    refuse_tracing("load")
    with loading("load", path), sources.opened(path) as contents:
        if like is None:
            return build(contents.pytree, home)
        restoration = Restoration("load", path, contents, like, home, in_place=False)
    restoration.apply({})
    return restoration.result
