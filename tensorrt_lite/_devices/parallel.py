"""`ParallelDevice`, and the ops that take tensors to and from its components."""

import itertools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Self, TypeAlias, final

from tensorrt_lite._base import tree
from tensorrt_lite._base.shapes import describe
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.context import resolve_device
from tensorrt_lite._core.dispatch import apply, as_tensor
from tensorrt_lite._core.op import BROADCASTS, LINEAR, Like, Mover
from tensorrt_lite._core.scope import Override, ScopeBlock, open_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._devices.collectives import ALL_GATHER, ALL_REDUCE, DEVICE_ID, in_parts, only_at
from tensorrt_lite._devices.components import Components, LocalComponents, RemoteComponents
from tensorrt_lite._devices.held import ProxyArray
from tensorrt_lite._devices.rendezvous import aborted, new_id
from tensorrt_lite._ops.creation import full
from tensorrt_lite._ops.shape.shaping import BROADCAST, batch_size
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite._runtime import manager
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device, transfer
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, DTypeError, PlacementError, ShapeError

Placed: TypeAlias = tuple[Array, Device | None]
_indices = itertools.count()


def _part(placed: Placed, parallel: "ParallelDevice", rank: int) -> Array:
    array, source = placed
    return array.content[rank] if source is parallel else transfer(array, source, parallel.components[rank])


def _pack(xp: ModuleType, *inputs: Placed, parallel: "ParallelDevice") -> Array:
    parts = tuple(_part(placed, parallel, rank) for rank, placed in enumerate(inputs))
    return ProxyArray(parts[0], parts)


def _pack_gradient(g: Tensor, like: Like, position: int, parallel: "ParallelDevice") -> Tensor:
    return only_at(position, g) if like.device is parallel else parallel._component(g, position)


def _pack_batch(*inputs: Tensor, parallel: "ParallelDevice") -> Tensor:
    shape = (batch_size(*inputs), *inputs[0].shape[1:])
    return parallel._packed([apply(BROADCAST, x, shape=shape, device=x.device) for x in inputs])


def _unpack_gradient(g: Tensor, parallel: "ParallelDevice", rank: int) -> Tensor:
    pairs = enumerate(parallel.components)
    return parallel._packed([g if i == rank else full(g.shape, 0, dtype=g.dtype, device=x) for i, x in pairs])


PACK = Mover(
    "pack",
    inputs="*inputs",
    kernel=_pack,
    stays=lambda position, source, parallel: source is parallel.components[position],
    vjp=[_pack_gradient],
    jvp=LINEAR,
    batch=_pack_batch,
)
UNPACK = Mover(
    "unpack",
    stays=lambda *_: True,
    kernel=lambda xp, x, *, parallel, rank: _part(x, parallel, rank),
    vjp=[_unpack_gradient],
    jvp=LINEAR,
    batch=BROADCASTS,
)


@final
class ParallelDevice(Device, ScopeBlock):
    """A device whose tensors hold one value on each of `names`, and whose ops run on all of them at once.

    The components are all local or all remote. A collective that waits `timeout_secs` fails and aborts the group.
    """

    __slots__ = ("_components", "_width")

    @entry_point
    def __init__(self, names: Sequence[str | Device], *, timeout_secs: float = 300.0) -> None:
        if isinstance(names, str) or not isinstance(names, Sequence) or None in names:
            raise ArgumentTypeError(f"ParallelDevice: expected a list such as ['gpu:0', 'gpu:1'], got {names!r}.")
        devices: list[Any] = list(map(resolve_device, names))
        listed = ", ".join(map(str, devices)) or "none"
        if not devices or len(set(devices)) < len(devices) or any(isinstance(x, ParallelDevice) for x in devices):
            raise ArgumentError(f"ParallelDevice: expected distinct devices that are not parallel, got {listed}.")
        if len({bool(device._task) for device in devices}) > 1:
            raise ArgumentError(f"ParallelDevice: the components must be all local or all remote, got {listed}.")
        if not isinstance(timeout_secs, int | float) or not 0 < timeout_secs <= math.inf:
            raise ArgumentError(f"ParallelDevice: timeout_secs must be a positive number, got {timeout_secs!r}.")
        self._width = len(devices)
        self._components: Components = (RemoteComponents if devices[0]._task else LocalComponents)(
            devices, timeout_secs
        )
        self._set_up("parallel", next(_indices), self._components)
        manager.adopt(self)

    @property
    def components(self) -> tuple[Device, ...]:
        """The devices, in the order of `names`."""
        return self._components.devices

    @property
    def device_ids(self) -> Tensor:
        """Each component's position, an int64 with no axes."""
        return apply(DEVICE_ID, width=self._width, device=self)

    def __repr__(self) -> str:
        return f"<ParallelDevice {self} over {', '.join(map(str, self.components))}>"

    @entry_point
    def __enter__(self) -> Self:
        open_scope(self, device=self)
        return self

    @entry_point
    def pack(self, values: Sequence[Any]) -> Any:
        """A parallel tensor of one value for each component, or a pytree of them from like pytrees."""
        if not isinstance(values, list | tuple) or len(values) != self._width:
            got = len(values) if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            raise ArgumentError(f"pack: expected a list of {self._width} values, one for each component; got {got}.")
        structure = tree.flatten(values[0])[1]
        pytrees = [tree.flatten_like(structure, pytree, f"pack: values[{rank}]") for rank, pytree in enumerate(values)]
        columns = zip(tree.leaf_paths(structure, ""), *pytrees, strict=True)
        return tree.unflatten(structure, [self._packed(_alike(path, leaves)) for path, *leaves in columns])

    @entry_point
    def split(self, x: Any, /, axis: int = 0) -> Any:
        """Cut a tensor, or each in a pytree, into equal parts along `axis`, and pack them."""

        def in_pieces(leaf: TensorLike) -> Tensor:
            whole = _not_parallel("split", as_tensor(leaf))
            with Override(device=whole.device or manager.cpu(0)):
                parts = in_parts("split", whole, axis, self._width)
                return self._packed([parts[rank] for rank in range(self._width)])

        return tree.map_leaves(in_pieces, x)

    @entry_point
    def unpack(self, x: Any, /) -> list[Any]:
        """Each component's value of a parallel tensor, on its device, or a pytree for each from a pytree of them."""
        leaves, structure = tree.flatten(x)
        for path, leaf in zip(tree.leaf_paths(structure, "x"), leaves, strict=True):
            if not isinstance(leaf, Tensor) or leaf.device is not self:
                got = f"lies on {leaf.device}" if isinstance(leaf, Tensor) else f"is a {type(leaf).__name__}"
                raise PlacementError(f"unpack: expected tensors on {self}, but {path} {got}.")
        ranks = range(self._width)
        return [tree.unflatten(structure, [self._component(leaf, rank) for leaf in leaves]) for rank in ranks]

    @entry_point
    def abort(self, reason: str = "abort() was called.") -> None:
        """From any thread, fail the collectives that are waiting, and all later ones until `reset`."""
        self._components.abort(aborted(str(reason)))

    @entry_point
    def reset(self) -> None:
        """Rebuild the group of the collectives. Those that are still waiting fail, and tensors keep their values."""
        self.abort("reset() was called while they were waiting.")
        self._components.group = new_id()

    def _packed(self, parts: Sequence[Tensor]) -> Tensor:
        return apply(PACK, *parts, parallel=self, device=self)

    def _component(self, x: Tensor, rank: int) -> Tensor:
        return apply(UNPACK, x, parallel=self, rank=rank, device=self.components[rank])

    def _everywhere(self, flag: Tensor) -> Tensor:
        """Whether a bool holds on all components."""
        with Override(device=self):
            return reductions.all(apply(ALL_GATHER, flag, width=self._width), 0)

    def _total(self, x: Tensor) -> Tensor:
        """The sum of the components, on the first."""
        return self._component(apply(ALL_REDUCE, x, width=self._width, device=self), 0)


def _not_parallel(where: str, x: Tensor) -> Tensor:
    if isinstance(x.device, ParallelDevice):
        raise PlacementError(
            f"{where}: {describe(x)} lies on {x.device} already. Pass NumPy data, or make it outside the block."
        )
    return x


def _alike(path: str, leaves: Sequence[TensorLike]) -> list[Tensor]:
    parts = [_not_parallel(f"pack: values[{rank}]{path}", as_tensor(leaf)) for rank, leaf in enumerate(leaves)]
    for rank, part in enumerate(parts):
        if (part.shape, part.dtype) != (parts[0].shape, parts[0].dtype):
            raise (ShapeError if part.shape != parts[0].shape else DTypeError)(
                f"pack: the values must have one shape and dtype, but values[0]{path} is {describe(parts[0])} and "
                f"values[{rank}]{path} is {describe(part)}."
            )
    return parts
