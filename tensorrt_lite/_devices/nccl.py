"""The kernels of the collectives between GPUs, through CuPy's binding of NCCL.

The members meet before each collective, so that none enters NCCL alone. They meet after it too, because an aborted
kernel stops waiting for its input and may pass junk on to peers that then finish as usual.

A member holds its backend's lock throughout, as every kernel does. Nothing that ends its waits takes that lock.
"""

import importlib
import socket
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple, final

import numpy as np

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._devices.channel import is_done_after
from tensorrt_lite._devices.rendezvous import GroupMember
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.gpu.features import is_fatal
from tensorrt_lite.errors import AbortedError, PerformanceWarning

# A start that takes longer than this, or than the group's time-out, is given up for host memory.
START_SECONDS = 120.0
# How long a member that has failed waits for its GPU to be free again.
ABORT_SECONDS = 1.0
_ROUND_SECONDS = 0.05
_MAX_POLL_SECONDS = 0.001

_INSTALL = "Install nvidia-nccl-cu12 or nvidia-nccl-cu13, whichever matches CuPy, and start again."
_DIAGNOSE = "Run with NCCL_DEBUG=WARN for the reason. The parallel device's reset() tries NCCL again."


class NcclCall(NamedTuple):
    """A method of the communicator, and whether it adds numbers or only moves bytes."""

    method: str
    adds: bool


ALL_REDUCE, REDUCE_SCATTER = NcclCall("allReduce", adds=True), NcclCall("reduceScatter", adds=True)
ALL_GATHER, BROADCAST = NcclCall("allGather", adds=False), NcclCall("broadcast", adds=False)


@final
class _Transfer:
    """The buffers of one call. They are all allocated here, since a kernel that runs out of memory is run again."""

    def __init__(self, backend: Any, call: NcclCall, x: Array, shape: tuple[int, ...], root: int | None = None) -> None:
        self._call, self._root = call, root
        dtype = x.dtype
        if call.adds:
            # NCCL has no integers of 16 bits, and would round a sum of halves at each member.
            dtype = dtypes.int32 if dtype in (dtypes.int16, dtypes.uint16) else dtypes.accumulator(dtype)
        self._source = x.astype(dtype, order="C", copy=False)
        self._target = backend.xp.empty(shape, dtype)
        self._result = self._target if dtype == x.dtype else backend.xp.empty(shape, x.dtype)

    def launch(self, communicator: Any, stream: int) -> None:
        nccl, source, target = _load(), self._source, self._target
        # A complex number is a pair of reals.
        unit = np.empty(0, source.dtype).real.dtype if self._call.adds else dtypes.uint8
        # NCCL counts one member's share, which is the smaller buffer.
        count = min(source.nbytes, target.nbytes) // unit.itemsize
        option = [nccl.NCCL_SUM] if self._call.adds else [] if self._root is None else [self._root]
        method, code = getattr(communicator, self._call.method), getattr(nccl, f"NCCL_{unit.name.upper()}")
        method(source.data.ptr, target.data.ptr, count, code, *option, stream)

    def result(self) -> Array:
        if self._result is not self._target:
            self._result[...] = self._target
        return self._result


@final
class _Communicator:
    """NCCL's communicator, on a thread of its own.

    CuPy makes only blocking ones. Their start waits for the peers, as does a launch that needs new connections, and
    NCCL forbids an abort during another call. So the member leaves those waits to this thread, and may abandon it.
    """

    def __init__(self, backend: Any, width: int, unique_id: bytes, rank: int) -> None:
        self._backend, self._is_closed = backend, False
        self._jobs: SimpleQueue[tuple[_Transfer, Future[None]] | None] = SimpleQueue()
        name = f"NCCL on {backend.name}"
        self.thread = threading.Thread(target=self._serve, args=(width, unique_id, rank), name=name, daemon=True)
        self.thread.start()

    def submit(self, transfer: _Transfer) -> "Future[None]":
        future: Future[None] = Future()
        self._jobs.put((transfer, future))
        return future

    def close(self) -> None:
        """The garbage collector may call this anywhere."""
        self._is_closed = True
        self._jobs.put(None)

    def _serve(self, *place: Any) -> None:
        communicator = None
        try:
            while (job := self._jobs.get()) is not None:
                try:
                    self._backend._device.use()
                    communicator = communicator or _load().NcclCommunicator(*place)
                    self._carry_out(job[0], communicator)
                except Exception as error:
                    # The frames of a traceback would keep the buffers alive.
                    job[1].set_exception(error.with_traceback(None))
                else:
                    job[1].set_result(None)
                del job
        finally:
            # An idle one loses nothing by it, and `destroy` may wait for peers that are gone.
            if communicator is not None:
                communicator.abort()

    def _carry_out(self, transfer: _Transfer, communicator: Any) -> None:
        streams, pause = self._backend.streams, 1e-5
        self._check_open()
        transfer.launch(communicator, streams.compute.ptr)
        self._check_open()
        event = streams.mark(streams.compute)
        while not streams.has_happened(event):
            communicator.check_async_error()
            self._check_open()
            time.sleep(pause := min(1.25 * pause, _MAX_POLL_SECONDS))
        event.synchronize()  # This raises the GPU's fault, if that is what ended the wait.
        communicator.check_async_error()

    def _check_open(self) -> None:
        if self._is_closed:
            raise AbortedError("the communicator was closed")


@final
class _NcclState:
    """What a member has from earlier collectives of its group: a communicator, or the reason for using the host."""

    communicator: _Communicator | None = None
    problem: str | None = None

    def close(self) -> None:
        if (communicator := self.communicator) is not None:
            communicator.close()

    __del__ = close

    def give_up(self) -> None:
        """Only the member calls this, since it waits."""
        if self.communicator is not None:
            self.close()
            self.communicator.thread.join(ABORT_SECONDS)
            self.communicator = None


def _load() -> Any:
    return importlib.import_module("cupy.cuda.nccl")


def _worded(member: GroupMember, error: BaseException) -> str:
    if is_fatal(error):
        raise error
    first_line = str(error).partition("\n")[0]
    return f"on {member.seat.peers[member.seat.rank].name}, {type(error).__name__}: {first_line}"


def _first(problems: Iterable[str | None]) -> str | None:
    return next(filter(None, problems), None)


def _finish(member: GroupMember, what: str, job: "Future[None]", is_late: Callable[[], bool | None]) -> str | None:
    """Wait until all members' jobs are done, or one has a problem. They compare notes in rounds, so all agree."""
    while True:
        is_done = is_done_after(job, _ROUND_SECONDS)
        problem = None
        if is_done and (error := job.exception()) is not None:
            problem = _worded(member, error)
        elif not is_done and is_late():
            problem = _worded(member, TimeoutError("it did not answer in time"))
        dones, problems = zip(*member.share(what, (is_done, problem)), strict=True)
        if any(problems) or all(dones):
            return _first(problems)


def _obstacle(member: GroupMember, what: str) -> str | None:
    """What would keep the group from having communicators, as far as can be told without trying."""
    backend: Any = member.device._backend
    lack = None
    try:
        # CuPy looks in the same way, but gives a warning of its own if it finds nothing.
        importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nccl")
        if not _load().available:
            raise ImportError("CuPy cannot use the NCCL that is installed")
    except Exception as error:
        lack = f"NCCL cannot be loaded ({_worded(member, error)}). {_INSTALL}"
    # NCCL tells cards apart like this too. CuPy cuts a UUID short at its first zero byte.
    card = socket.gethostname(), backend.xp.cuda.runtime.deviceGetPCIBusId(backend._device.id)
    lacks, cards = zip(*member.share(what, (lack, card)), strict=True)
    for rank, card in enumerate(cards):
        if cards.index(card) != rank:
            names = " and ".join(member.seat.peers[each].name for each in (cards.index(card), rank))
            return f"{names} are the same card, which NCCL refuses. Give each component a GPU of its own."
    return _first(lacks)


def _start(member: GroupMember, what: str, state: _NcclState) -> str | None:
    """Give each member a communicator that has got a small sum right, or else all of them a problem."""
    backend, width, rank = member.device._backend, len(member.seat.peers), member.seat.rank
    unique_id = problem = None
    try:
        probe = _Transfer(backend, ALL_REDUCE, backend.upload(np.array([1, rank], np.float32)), (2,))
        unique_id = None if rank else _load().get_unique_id()
    except Exception as error:
        problem = _worded(member, error)
    ids, problems = zip(*member.share(what, (unique_id, problem)), strict=True)
    if any(problems):
        return _first(problems)
    state.communicator = communicator = _Communicator(backend, width, ids[0], rank)
    deadline = time.monotonic() + min(START_SECONDS, member.seat.timeout)
    if problem := _finish(member, what, communicator.submit(probe), lambda: time.monotonic() > deadline):
        return problem
    is_right = backend.download(probe.result()).tolist() == [width, sum(range(width))]
    return None if all(member.share(what, is_right)) else "a test sum came out wrong"


def _agree(member: GroupMember, what: str, state: _NcclState) -> None:
    """Leave all members with communicators, or none. They ask each time, since a failure may reach only some."""
    has_one = state.communicator is not None
    are_ready, problems = zip(*member.share(what, (has_one, state.problem)), strict=True)
    if all(are_ready):
        return
    state.give_up()
    problem = _first(problems) or _obstacle(member, what)
    if problem is None and (cause := _start(member, what, state)):
        state.give_up()
        problem = f"NCCL could not start ({cause}). {_DIAGNOSE}"
    is_news, state.problem = problem != state.problem, problem
    if is_news and member.seat.rank == 0:
        warn(f"Collectives between these GPUs go through host memory, which is slow: {problem}", PerformanceWarning)


def run(
    member: GroupMember, what: str, call: NcclCall, x: Array, shape: tuple[int, ...], **params: Any
) -> Array | None:
    """A member's result, of `shape`. All get None if they are to go through the host."""
    if not x.size or any(peer.kind != "gpu" for peer in member.seat.peers):
        return None
    state = member.kept(_NcclState)
    transfer = None if state.problem else _Transfer(member.device._backend, call, x, shape, **params)
    try:
        _agree(member, what, state)
        if state.communicator is None or transfer is None:
            return None
        since = time.monotonic()
        if cause := _finish(member, what, state.communicator.submit(transfer), lambda: member.check(what, since)):
            raise AbortedError(f"{what} failed in NCCL ({cause}). The next collective connects the GPUs anew.")
    except BaseException:
        state.give_up()
        raise
    return transfer.result()
