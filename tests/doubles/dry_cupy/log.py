"""What reached CUDA, in order."""


def _of_kind(kind):
    return property(lambda log: [entry for entry in log.entries if entry["kind"] == kind])


class Log:
    """Each entry is a JSON-able dict with a `kind`, and the fields listed here.

    Work that a capture recorded is only in the `nodes` of that capture and of its graph's launches.
    """

    launches = _of_kind("launch")  # name, grid, block, stream
    copies = _of_kind("copy")  # direction (h2d, d2h, d2d, h2h, peer), bytes, destination, source, pinned, stream
    memsets = _of_kind("memset")  # bytes, destination, stream
    gemms = _of_kind("gemm")  # name, handle, transa, transb, m, n, k, batch, types, compute_type, math_mode,
    # workspace, stream
    blas_calls = _of_kind("blas_call")  # name, handle, args: the cuBLAS calls that only set a handle up
    syncs = _of_kind("sync")  # stream (None for a whole device), device; also follows each blocking copy
    event_records = _of_kind("event_record")  # event, stream
    host_waits = _of_kind("host_wait")  # event
    stream_waits = _of_kind("stream_wait")  # event, stream
    mallocs = _of_kind("malloc")  # address, bytes, device (None for pinned host memory)
    frees = _of_kind("free")  # address, bytes, device
    captures = _of_kind("capture")  # graph (None if the capture failed), nodes, stream
    graph_launches = _of_kind("graph_launch")  # graph, nodes, stream

    def __init__(self):
        self.entries = []

    def add(self, kind, **fields):
        self.entries.append({"kind": kind, **fields})

    def clear(self):
        self.entries = []

    @property
    def kinds(self):
        return [entry["kind"] for entry in self.entries]
