"""Stream capture and replay. A graph keeps addresses, and none of the memory behind them."""

from .errors import CUDARuntimeError


class Capture:
    """Nodes are kept in the order of their calls, so a race between two branches does not show."""

    def __init__(self, origin):
        self.origin = origin
        self.nodes = []
        self.tenants = set()  # Each chunk that a node names, with its tenant at the time.
        self.is_opaque = self.is_invalid = False
        self.follows = {origin: set()}  # For each stream that takes part, the nodes that its next one follows.
        origin.capture = self

    def invalidate(self, status):
        self.is_invalid = True
        return CUDARuntimeError(status)

    def check(self):
        if self.is_invalid:
            raise CUDARuntimeError(901)

    def add(self, queue, work, chunks, is_opaque):
        self.check()
        self.follows[queue].add(len(self.nodes))
        self.nodes.append(work)
        self.tenants.update((chunk, chunk.tenant) for chunk in chunks)
        self.is_opaque |= is_opaque

    def join(self, queue, nodes):
        """Make the queue wait for an event of this capture, which draws it in."""
        if self.origin.capture is not self:
            raise CUDARuntimeError(907)
        if queue.capture not in (None, self):
            raise queue.capture.invalidate(905)
        queue.capture = self
        self.follows.setdefault(queue, set()).update(nodes)

    def end(self, queue):
        if queue is not self.origin:
            raise self.invalidate(903)
        for member in self.follows:
            member.capture = None
        self.check()
        if len(self.follows[queue]) < len(self.nodes):
            raise CUDARuntimeError(904)


class Graph:
    def __init__(self, gpu, capture):
        self._gpu, self._capture = gpu, capture

    def launch(self, stream=None):
        gpu, capture = self._gpu, self._capture
        queue = gpu.current_queue() if stream is None else stream._queue
        if gpu.broken == "graph":
            raise CUDARuntimeError(801)
        if queue.device != capture.origin.device:
            raise CUDARuntimeError(1)._because("the graph belongs to another device")
        with gpu:
            if queue.capture:
                raise queue.capture.invalidate(900)
            kept = [chunk for chunk, tenant in capture.tenants if chunk.tenant is tenant]
            # A private pool's free blocks are safe, as only its holder can hand them out.
            is_stale = any(
                chunk.tenant is not tenant and (chunk.is_released or not chunk.owner or chunk.pool is gpu.default_pool)
                for chunk, tenant in capture.tenants
            )
            nodes = [] if gpu.broken == "graph-wrong" else capture.nodes
            gpu.enqueue(queue, lambda: _replay(gpu, queue.device, nodes, is_stale), kept, is_opaque=capture.is_opaque)
            gpu.graph_launches[queue.device] += 1


def _replay(gpu, device, nodes, is_stale):
    for work in nodes:
        work()
    # A kernel names none of its memory, but its writes to what went back to the driver leave traces.
    trodden = [chunk for chunk in gpu.heap.released if not chunk.is_spoilt()]
    for chunk in trodden:
        chunk.spoil()
    gpu.early_frees[device] += is_stale or bool(trodden)
