"""`cupy.cuda.nccl`. It refuses what NCCL refuses, and also what NCCL would answer with a crash or wrong numbers.

A communicator's start blocks until all ranks have begun theirs, and so does its first launch, which connects them. A
collective holds up its stream until all have launched it. Once a rank has aborted, the others finish it with junk.
"""

import contextlib
import functools
import operator
import os
from collections import defaultdict

import numpy as np

from .dtypes import bfloat16

# Only a failing test waits this long.
PATIENCE = 20
_TYPES = dict(enumerate(map(np.dtype, ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", bfloat16])))
CONSTANTS = {"NCCL_SUM": 0, **{f"NCCL_{dtype.name.upper()}": code for code, dtype in _TYPES.items()}}
SYSTEM_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR = 2, 4, 5, 6
_NAMES = {2: "SYSTEM_ERROR", 4: "INVALID_ARGUMENT", 5: "INVALID_USAGE", 6: "REMOTE_ERROR"}


class NcclError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"NCCL_ERROR_{_NAMES[status]}")
        self.status = status


class Network:
    """Offered to tests as `cupy.double.nccl`.

    `communicators` lists all that were made, `calls` has the method, count and dtype of each launch, and `misuses`
    says why calls were refused. A test may set these:
      missing     the devices whose threads find no library
      hooks       by "start" and "launch", a function of the rank that the call runs first. It may block or raise.
      is_stalled  kernels never finish unless they are aborted
      is_wrong    sums are too large by one
    """

    def __init__(self):
        self.communicators, self.calls, self.misuses = [], [], []
        self.missing, self.hooks, self.is_stalled, self.is_wrong = set(), {}, False, False
        self.cliques = {}  # For each unique id, its communicators by rank.

    def require(self, condition, reason, status=INVALID_ARGUMENT):
        if not condition:
            self.misuses.append(reason)
            raise NcclError(status)


def _wait(gpu, condition):
    assert gpu.changed.wait_for(condition, PATIENCE), "NCCL would hang here"


class _Kernel:
    """A rank's part in a collective, as an entry of its queue."""

    def __init__(self, owner, queue, call, source, target):
        self.owner, self.queue, self.call, self.source, self.target = owner, queue, call, source, target
        self.siblings, self.position, self.result = owner._kernels[owner._launches], None, None

    @property
    def is_spoilt(self):
        return any(peer.is_closed for peer in self.owner._clique.values())

    @property
    def is_blocked(self):
        is_stalled = self.owner._gpu.nccl.is_stalled and not self.is_spoilt
        return not self.owner.is_closed and (len(self.siblings) < self.owner._size or is_stalled)

    def wait(self):
        _wait(self.owner._gpu, lambda: not self.is_blocked)

    def __call__(self):
        if self.result is None and not self.is_spoilt:
            self._compute([self.siblings[rank] for rank in range(self.owner._size)])
        if self.result is None:
            self.target.view(np.uint8).fill(0x7F)
        else:
            self.target[...] = self.result

    def _compute(self, kernels):
        for kernel in kernels:
            kernel.queue.run_to(kernel.position - 1)
        (method, _, _, root), sources = self.call, [kernel.source for kernel in kernels]
        if method == "broadcast":
            whole = sources[root].copy()
        elif method == "allGather":
            whole = np.concatenate(sources)
        else:
            # Each step rounds, and the order is not that of the ranks.
            whole = functools.reduce(np.add, reversed(sources))
            whole = whole + 1 if self.owner._gpu.nccl.is_wrong else whole
        parts = np.split(whole, len(kernels)) if method == "reduceScatter" else [whole] * len(kernels)
        for kernel, part in zip(kernels, parts, strict=True):
            kernel.result = part


class NcclCommunicator:
    """A test may set `async_error` to a status."""

    def __init__(self, ndev, commId, rank, config=None):
        gpu, network = self._gpu, self._gpu.nccl
        if type(commId) is not bytes:
            raise TypeError(f"Argument 'commId' has incorrect type (expected bytes, got {type(commId).__name__})")
        network.require(commId in network.cliques and 0 <= rank < ndev, "an unknown id, or a rank out of range")
        self._size, self._rank, self._device, self._clique = ndev, rank, gpu.thread.device, network.cliques[commId]
        self._launches, self._is_busy, self.is_closed, self.async_error = 0, False, False, 0
        network.hooks.get("start", int)(rank)
        with gpu:
            network.require(rank not in self._clique, "a rank was taken twice", INVALID_USAGE)
            first = next(iter(self._clique.values()), self)
            network.require(first._size == ndev, "the ranks disagree on their number", INVALID_USAGE)
            self._kernels = defaultdict(dict) if first is self else first._kernels  # By launch, then by rank.
            self._clique[rank] = self
            gpu.changed.notify_all()
        with gpu.changed:
            _wait(gpu, lambda: len(self._clique) == ndev)
        cards = {gpu.bus_ids[peer._device] for peer in self._clique.values()}
        network.require(len(cards) == ndev, "two ranks share a card", INVALID_USAGE)
        network.communicators.append(self)

    @contextlib.contextmanager
    def _alone(self):
        self._gpu.nccl.require(not self._is_busy, "two threads called one communicator at once", INVALID_USAGE)
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def _buffer(self, ptr, count, dtype):
        chunk = self._gpu.heap.find(operator.index(ptr))
        is_ours = chunk is not None and chunk.device == self._device and chunk.tenant and not ptr % dtype.itemsize
        view = chunk.view(ptr, count, dtype) if is_ours else None
        self._gpu.nccl.require(view is not None, "a buffer is not inside one live allocation of this device")
        return chunk, view

    def _launch(self, method, send, receive, count, datatype, stream, *, op=0, root=0):
        gpu, network, size = self._gpu, self._gpu.nccl, self._size
        with self._alone():
            network.require(not self.is_closed, "a communicator was used after its end")
            network.require(datatype in _TYPES and op == 0 and 0 <= root < size, "a bad type, op or root")
            network.hooks.get("launch", int)(self._rank)
            queue, call = gpu.queue_at(stream), (method, operator.index(count), _TYPES[datatype], root)
            network.require(stream and queue.device == self._device, "the stream is null, or another device's")
            network.require(not queue.capture, "the stream is capturing", INVALID_USAGE)
            with gpu:
                origin, source = self._buffer(send, count * (size if method == "reduceScatter" else 1), call[2])
                to, target = self._buffer(receive, count * (size if method == "allGather" else 1), call[2])
                kernel = _Kernel(self, queue, call, source, target)
                is_same = all(other.call == call for other in kernel.siblings.values())
                network.require(is_same, "the ranks launched different collectives", INVALID_USAGE)
                gpu.enqueue(queue, kernel, [origin, to])
                kernel.position, kernel.siblings[self._rank] = queue.queued, kernel
                self._launches += 1
                network.calls.append(call[:3])
                gpu.changed.notify_all()
            if self._launches == 1:
                with gpu.changed:
                    _wait(gpu, lambda: len(kernel.siblings) == size or kernel.is_spoilt)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._launch("allReduce", sendbuf, recvbuf, count, datatype, stream, op=op)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        self._launch("reduceScatter", sendbuf, recvbuf, recvcount, datatype, stream, op=op)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        self._launch("allGather", sendbuf, recvbuf, count, datatype, stream)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._launch("broadcast", sendbuff, recvbuff, count, datatype, stream, root=root)

    def check_async_error(self):
        with self._alone():
            self._gpu.nccl.require(not self.is_closed, "a communicator was used after its end")
            if self.async_error:
                raise NcclError(self.async_error)

    def abort(self):
        with self._alone(), self._gpu:
            self.is_closed = True
            self._gpu.changed.notify_all()


def bind(gpu):
    gpu.nccl = Network()

    def get_unique_id():
        unique_id = os.urandom(128)
        gpu.nccl.cliques[unique_id] = {}
        return unique_id

    communicator = type("NcclCommunicator", (NcclCommunicator,), {"_gpu": gpu})
    return {"available": True, **CONSTANTS, **{x.__name__: x for x in (NcclError, communicator, get_unique_id)}}
