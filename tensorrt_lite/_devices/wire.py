"""What a client sends to a worker: instructions, and the graphs and users' ops that they refer to."""

import io
import pickle
from typing import Any, NamedTuple

from tensorrt_lite._base.callsite import CallSite
from tensorrt_lite._compiler.body import Body
from tensorrt_lite._core.op import REGISTRY, Op, op_names
from tensorrt_lite._devices import moving  # noqa: F401  It declares the ops of components.
from tensorrt_lite._devices.rendezvous import MEMBER_OPS
from tensorrt_lite._extension.user_op import UserOp
from tensorrt_lite._runtime.device import Device
from tensorrt_lite.errors import NotFoundError, UnsupportedError

# An instruction is a bare id, which frees that, or a tuple whose first item names a method of `serving._DeviceRunner`.


class Defined(NamedTuple):
    """In place of a graph or a user's op, which was sent earlier."""

    id: int


def op_named(name: str) -> Op:
    if name not in REGISTRY and name not in MEMBER_OPS and name not in op_names():
        raise NotFoundError(f"A worker has no op {name!r}. Install the client's version of tensorrt_lite there.")
    return MEMBER_OPS.get(name) or REGISTRY[name]


def with_source(site: CallSite) -> tuple[Any, ...]:
    """The worker may not have the file."""
    return tuple(site._replace(text=site.source()))


def _users_op(name: str, kernels: dict[str, Any], is_adjoint: bool) -> UserOp:
    return UserOp(name, kernels, is_adjoint=is_adjoint)


def dumps(thing: Body | UserOp) -> bytes:
    """Users' kernels go by value. Every device becomes the one that `loads` is given."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> str | None:
            return "device" if isinstance(part, Device) else None

        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, UserOp):
                return _users_op, (part.name, part.by_kind, part._is_adjoint)
            if isinstance(part, Op):
                return op_named, (part.name,)
            if isinstance(part, Body):
                return Body, (part.graph, part.device)
            if isinstance(part, CallSite):
                return CallSite, with_source(part)
            return super().reducer_override(part)

    file = io.BytesIO()
    try:
        Pickler(file, pickle.HIGHEST_PROTOCOL).dump(thing)
    except (TypeError, pickle.PicklingError) as error:
        raise UnsupportedError(
            f"A kernel given to define_op cannot be sent to a worker: {error}. Put it in a module that workers import."
        ) from None
    return file.getvalue()


def loads(data: bytes, device: Device) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _: Any) -> Device:
            return device

    return Unpickler(io.BytesIO(data)).load()
