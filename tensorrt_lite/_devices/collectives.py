"""Ops in which the components of a parallel device meet.

Their derivatives are those of the sum of all components' results, so each is the transpose of another.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, final

import numpy as np

from tensorrt_lite._autodiff.backward import is_summed
from tensorrt_lite._base import dtypes, tree
from tensorrt_lite._base.arguments import check_choice
from tensorrt_lite._base.shapes import Shaped, Spec, as_axis, describe
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import BROADCASTS, LINEAR
from tensorrt_lite._core.scope import Override, current_scope
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._devices import exchanging, nccl
from tensorrt_lite._devices.rendezvous import GroupMember, MemberOp, current_member
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.elementwise.logic import cast, keep_where
from tensorrt_lite._ops.shape.shaping import PERMUTE, RESHAPE, SLICE, concat, moveaxis
from tensorrt_lite._ops.statistics import reductions
from tensorrt_lite._runtime.backend import Array, HostArray
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import ArgumentError, DTypeError, PlacementError, ShapeError

BUCKET_BYTES = 25 << 20


def _member(name: str, width: int) -> GroupMember:
    member = current_member()
    if member is None or len(member.seat.peers) != width:
        raise PlacementError(f"{name} was traced for a parallel device of {width} components, and runs elsewhere.")
    return member


@final
class Collective(MemberOp):
    """A linear op. `on_host(member, what, x, **params)` does a component's part, and `width` counts them.

    Between GPUs, `on_gpus` takes its place if it can.
    """

    def __init__(self, name: str, on_host: Callable[..., HostArray], on_gpus: nccl.NcclCall, **rest: Any) -> None:
        self._on_host, self._on_gpus = on_host, on_gpus
        super().__init__(name, kernel=self._kernel, jvp=LINEAR, **rest)

    def _kernel(self, xp: ModuleType, x: Array, *, width: int, **params: Any) -> Array:
        member = _member(self.name, width)
        what = f"{self.name}({', '.join([describe(x), *(f'{key}={value}' for key, value in params.items())])})"
        if type(x) is np.ndarray:
            return self._on_host(member, what, x, **params)
        shape = self.infer(x, width=width, **params).shape
        if (result := nccl.run(member, what, self._on_gpus, x, shape, **params)) is not None:
            return result
        backend = member.device._backend
        return backend.upload(self._on_host(member, what, backend.download(x), **params))


def like_first(x: Shaped, *_: Shaped, **__: Any) -> Spec:
    return Spec(x.shape, x.dtype)


def _first_two_swapped(x: Tensor) -> Tensor:
    return apply(PERMUTE, x, order=(1, 0, *range(2, x.ndim)))


DEVICE_ID = MemberOp(
    "device_id",
    inputs="",
    infer=lambda *, width: Spec((), dtypes.int64),
    kernel=lambda xp, *, width: xp.asarray(_member("device_ids", width).seat.rank, dtypes.int64),
)
ALL_REDUCE: Collective = Collective(
    "all_reduce",
    exchanging.all_reduce,
    nccl.ALL_REDUCE,
    infer=like_first,
    vjp=[lambda g, width: apply(ALL_REDUCE, g, width=width)],
    batch=BROADCASTS,
)
# These two add and take away a first axis, which runs over the components.
ALL_GATHER: Collective = Collective(
    "all_gather",
    exchanging.all_gather,
    nccl.ALL_GATHER,
    infer=lambda x, *, width: Spec((width, *x.shape), x.dtype),
    vjp=[lambda g, width: apply(REDUCE_SCATTER, g, width=width)],
    batch=lambda x, *, width: _first_two_swapped(apply(ALL_GATHER, x, width=width)),
)
REDUCE_SCATTER: Collective = Collective(
    "reduce_scatter",
    exchanging.reduce_scatter,
    nccl.REDUCE_SCATTER,
    infer=lambda x, *, width: Spec(x.shape[1:], x.dtype),
    vjp=[lambda g, width: apply(ALL_GATHER, g, width=width)],
    batch=lambda x, *, width: apply(REDUCE_SCATTER, _first_two_swapped(x), width=width),
)
BROADCAST: Collective = Collective(
    "broadcast_from",
    exchanging.broadcast,
    nccl.BROADCAST,
    infer=like_first,
    vjp=[lambda g, width, root: only_at(root, apply(ALL_REDUCE, g, width=width))],
    batch=BROADCASTS,
)


def only_at(rank: int, x: Tensor) -> Tensor:
    """`x` on one component, and zeros on the others."""
    return keep_where(apply(DEVICE_ID, width=x.device._width, device=x.device) == rank, x)


def _placed(x: TensorLike) -> Tensor:
    """`x` on its parallel device, or else on the scope's."""
    if is_summed(x):
        raise PlacementError(
            f"This gradient ({describe(x)}) is that of a plain tensor, so it is the sum over the components "
            "already, and a collective would count it again. Replicate the tensor first, with .to_device(parallel)."
        )
    device = getattr(x, "device", None)
    return asarray(x, device=device if isinstance(device, Device) and device._width > 1 else current_scope().device)


def _collective(op: Collective, x: Tensor, **params: Any) -> Tensor:
    """A device that is not parallel is a group of one, for which each of them only reshapes."""
    if (width := x.device._width) > 1:
        return apply(op, x, width=width, **params)
    return apply(RESHAPE, x, shape=op.infer(x, width=1, **params).shape)


def _reduced(name: str, x: Tensor, op: str, total: Collective) -> Tensor:
    if x.dtype == dtypes.bool_:
        raise DTypeError(f"{name}: cannot take the {op} of {describe(x)}. Cast it to integers first.")
    if op == "sum":
        return _collective(total, x)
    # A sum of float16 may overflow where the mean does not.
    dtype = x.dtype if dtypes.is_differentiable(x.dtype) else dtypes.float64
    return cast(_collective(total, cast(x, dtypes.accumulator(dtype))) / x.device._width, dtype)


def _all_reduced(x: Tensor, op: str) -> Tensor:
    if op in ("max", "min"):
        return getattr(reductions, op)(_collective(ALL_GATHER, x), 0)  # type: ignore[no-any-return]
    return _reduced("all_reduce", x, op, ALL_REDUCE)


def _buckets(tensors: Sequence[Tensor], limit: float) -> Iterator[list[int]]:
    """The places of tensors that travel together."""
    filling: dict[tuple[Device, dtypes.DType], tuple[list[int], int]] = {}
    for place, x in enumerate(tensors):
        places, nbytes = filling.get(key := (x.device, x.dtype), ([], 0))
        if places and (nbytes + x.nbytes > limit or x.device._width == 1):
            yield places
            places, nbytes = [], 0
        places.append(place)
        filling[key] = places, nbytes + x.nbytes
    yield from (places for places, _ in filling.values())


def _in_buckets(pytree: Any, limit: float, function: Callable[[Tensor], Tensor]) -> Any:
    """An elementwise collective of each leaf."""
    leaves, structure = tree.flatten(pytree)
    tensors = list(map(_placed, leaves))
    for places in _buckets(tensors, limit):
        parts = [tensors[place] for place in places]
        with Override(device=parts[0].device):
            if len(parts) == 1:
                leaves[places[0]] = function(parts[0])
                continue
            whole, start = function(concat(parts, axis=None)), 0
            for place, part in zip(places, parts, strict=True):
                piece = apply(SLICE, whole, window=((start, part.size, 1),))
                leaves[place], start = apply(RESHAPE, piece, shape=part.shape), start + part.size
    return tree.unflatten(structure, leaves)


def all_reduce(x: Any, /, op: str = "sum", *, bucket_bytes: int = BUCKET_BYTES) -> Any:
    """Give every component the "sum", "mean", "max" or "min" of all components' values.

    `x` is a tensor or a pytree of them. Leaves of one dtype travel together, in buckets of up to `bucket_bytes`.
    """
    check_choice("all_reduce", "op", op, ("sum", "mean", "max", "min"))
    if operator.index(bucket_bytes) < 0:
        raise ArgumentError(f"all_reduce: bucket_bytes cannot be negative, got {bucket_bytes}.")
    return _in_buckets(x, bucket_bytes, lambda x: _all_reduced(x, op))


def broadcast(x: Any, /, root: int = 0) -> Any:
    """Give every component the value of component `root`. `x` is a tensor or a pytree of them."""

    def from_root(x: Tensor) -> Tensor:
        if not 0 <= operator.index(root) < x.device._width:
            raise ArgumentError(f"broadcast: root must be from 0 to {x.device._width - 1} on {x.device}, got {root}.")
        return _collective(BROADCAST, x, root=operator.index(root))

    return _in_buckets(x, BUCKET_BYTES, from_root)


def all_gather(x: TensorLike, /, axis: int = 0) -> Tensor:
    """Give every component all components' values, joined along `axis`. Values with no axes become a vector."""
    x = _placed(x)
    axis, shape = as_axis("all_gather", axis, max(x.ndim, 1)), x.shape or (1,)
    joined = (*shape[:axis], x.device._width * shape[axis], *shape[axis + 1 :])
    with Override(device=x.device):
        return apply(RESHAPE, moveaxis(_collective(ALL_GATHER, x), 0, axis), shape=joined)


def reduce_scatter(x: TensorLike, /, op: str = "sum", *, axis: int = 0) -> Tensor:
    """Cut the "sum" or "mean" of all components' values into equal parts along `axis`, one for each component."""
    check_choice("reduce_scatter", "op", op, ("sum", "mean"))
    x = _placed(x)
    with Override(device=x.device):
        parts = in_parts("reduce_scatter", x, axis, x.device._width)
        return _reduced("reduce_scatter", parts, op, REDUCE_SCATTER)


def in_parts(name: str, x: Tensor, axis: int, count: int) -> Tensor:
    """`x` cut along `axis`, with the parts on a new first axis."""
    axis = as_axis(name, axis, x.ndim)
    if x.shape[axis] % count:
        raise ShapeError(
            f"{name}: axis {axis} of {describe(x)} cannot be cut into {count} equal parts. Trim it, or pad it."
        )
    shape = (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
    return moveaxis(apply(RESHAPE, x, shape=shape), axis, 0)
