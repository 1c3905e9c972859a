"""CuPy behind the backend interface: all of a GPU's kernels go to one stream of its own."""

import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, final

import numpy as np

from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._runtime import checks, room, timeline
from tensorrt_lite._runtime.backend import Array, Backend, HostArray, quietly
from tensorrt_lite._runtime.executor import has_met_others
from tensorrt_lite._runtime.gpu import cublas
from tensorrt_lite._runtime.gpu.features import CUBLAS, Features, check_same, is_fatal, is_out_of_memory
from tensorrt_lite._runtime.gpu.streams import PIECE_BYTES, Arrival, Streams, as_bytes
from tensorrt_lite.errors import DeviceLostError, OutOfMemoryError


@final
class CuPyBackend(Backend):
    """`xp` is CuPy, plus `backend`, `direct_matmul` and `check_later` for the kernels that need them."""

    is_asynchronous = True

    def __init__(self, cupy: Any, index: int) -> None:
        self.xp = ModuleType("cupy")
        vars(self.xp).update(vars(cupy), backend=self, direct_matmul=self._direct_matmul, check_later=self._check_later)
        self.array_type = cupy.ndarray
        self.name = f"gpu:{index}"
        self._device = cupy.cuda.Device(index)
        self._index = index
        self._process = os.getpid()
        self._lost: str | None = None
        # Callers and the executor share the stream, and no one may slip a launch into another's capture.
        self._lock = new_lock()
        self._is_entered = False
        card = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
        self.description = f"{card}, CuPy {cupy.__version__}"
        self.architecture = f"sm_{self._device.compute_capability}"
        with self._device:
            self.streams = Streams(cupy)
        self._current_device, self._current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream
        self.features = Features(self.name, self._bytes_free)
        self.cublas: cublas.Cublas | None = None
        # The generated kernels that are loaded, by their keys in the disk cache.
        self.kernels: dict[str, Any] = {}
        # cuFFT's plans, the least recently used first.
        self.plans: dict[Any, Any] = {}
        self._private_pool = cupy.cuda.MemoryPool()
        # With their sizes: one for traced calls, one for the loops inside those, and so on.
        self._workspaces: dict[int, tuple[Any, int]] = {}
        self.depth = 0

    def self_test(self) -> None:
        """Raise unless a kernel and a product work: CuPy loads NVRTC and cuBLAS only at first use."""
        result = self.plain_result(lambda xp, x: xp.matmul(x + x, x), np.eye(2, dtype=np.float32))
        if result.tolist() != [[2, 0], [0, 2]]:
            raise RuntimeError(f"a test computation gave {result.tolist()}")

    def plain_result(self, function: Callable[..., Array], *arrays: HostArray) -> HostArray:
        """What `function(xp, *arrays)` gives on CuPy alone."""
        result: HostArray = self.run(lambda: function(self.xp, *map(self.xp.asarray, arrays)).get())
        return result

    def check_usable(self) -> None:
        if os.getpid() != self._process:
            raise DeviceLostError(
                f"{self.name} cannot be used in a forked child, because CUDA does not survive a fork. "
                "Use the CPU here, or start processes with multiprocessing's 'spawn' method."
            )
        if self._lost is not None:
            raise DeviceLostError(f"{self.name} was lost to a fault ({self._lost}). Restart the process.")

    def _notice_fault(self, error: BaseException) -> None:
        if is_fatal(error) and not isinstance(error, DeviceLostError):
            self._lost = str(error)
            self.check_usable()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        # Every eager op comes through here, so the usual way makes as few calls as it can.
        if self._lost is not None or os.getpid() != self._process:
            self.check_usable()
        with self._lock:
            if self._is_entered:
                return function(*args)
            # CuPy's current device and stream are per thread, and ops run on their caller's.
            if self._current_device() != self._index:
                with self._device:
                    return self.run(function, *args)
            streams, before = self.streams, self._current_stream(self._index)
            try:
                self._is_entered = True
                streams.compute.use()
                if streams.held or streams.returned:
                    streams.collect()
                    streams.release()
                try:
                    return quietly().run(function, *args)
                except Exception as error:
                    shortage = self._shortage(error)
                return quietly().run(self._with_more_room, function, args, shortage)
            except BaseException as error:
                checks.discard()
                self._notice_fault(error)
                raise
            finally:
                self._is_entered = False
                before.use()

    def shortcut(self, op: Any, operands: list[Any], dtype: Any) -> Array | None:
        return None if op.on_cupy else self.run(getattr(self.xp, op.name), *operands)

    def _bytes_free(self) -> int:
        return int(self._device.mem_info[0])

    def _shortage(self, error: Exception) -> str:
        """The words of an error that is about memory. Any other is raised again."""
        if not is_out_of_memory(error, self._bytes_free):
            raise error
        is_worded = isinstance(error, OutOfMemoryError)
        return str(error) if is_worded else f"{error} Free some tensors or use smaller ones; the device stays usable."

    def _with_more_room(self, function: Callable[..., Any], args: Sequence[Any], shortage: str) -> Any:
        """Kernels are pure, so one that has run out of memory can run again once there is more."""
        if not has_met_others():
            checks.discard()
            self.streams.release(wait=True)
            self._drop_workspaces()
            self.plans.clear()
            self.xp.get_default_memory_pool().free_all_blocks()
            try:
                return function(*args)
            except Exception as error:
                shortage = self._shortage(error)
        stats = self._memory_stats()
        sizes = f"{stats['bytes_in_use']:,} of its {stats['bytes_total']:,} bytes are in use by this process"
        raise OutOfMemoryError(f"{self.name} is out of memory: {sizes}. {shortage}")

    def workspace(self, nbytes: int) -> Any:
        """The memory for a traced call's temporaries. Calls take turns on the stream, so all share it.

        It comes from a private pool: a replayed graph writes to fixed addresses, which no tensor may be given.
        """
        if self.depth not in self._workspaces or nbytes > self._workspaces[self.depth][1]:
            self._drop_workspaces()
            self._workspaces[self.depth] = self._private_pool.malloc(max(nbytes, 1)), nbytes
        return self._workspaces[self.depth][0]

    def _drop_workspaces(self) -> None:
        """Free those that no running call is using."""
        if idle := [depth for depth in self._workspaces if depth >= self.depth]:
            self.streams.mark(self.streams.compute).synchronize()
        for depth in idle:
            del self._workspaces[depth]
        self._private_pool.free_all_blocks()

    def _memory_stats(self) -> dict[str, int]:
        pools = self.xp.get_default_memory_pool(), self._private_pool
        free, total = self._device.mem_info
        in_use, reserved = sum(pool.used_bytes() for pool in pools), sum(pool.total_bytes() for pool in pools)
        return {"bytes_in_use": in_use, "bytes_reserved": reserved, "bytes_free": free, "bytes_total": total}

    def memory_stats(self) -> dict[str, int]:
        stats: dict[str, int] = self.run(self._memory_stats)
        return stats

    def weigh(self, needed: int) -> None:
        if needed >= room.WEIGHED_FROM_BYTES:
            stats = self.memory_stats()
            if needed > (free := stats["bytes_free"] + stats["bytes_reserved"] - stats["bytes_in_use"]):
                raise room.shortage(needed, free)

    def bytes_in_use(self) -> int:
        return int(self.run(lambda: self.xp.get_default_memory_pool().used_bytes() + self._private_pool.used_bytes()))

    def stamp(self) -> Any:
        """An event that takes the GPU's time once the work launched so far is done."""
        return self.run(lambda: self.streams.compute.record(self.xp.cuda.Event()))

    def nanoseconds_between(self, earlier: Any, later: Any) -> int:
        """For two stamps that have both happened."""
        return round(1e6 * float(self.xp.cuda.get_elapsed_time(earlier, later)))

    def _wait(self, event: Any) -> None:
        """Wait without the lock, so that other threads can go on launching."""
        self.check_usable()
        try:
            if self.xp.cuda.runtime.eventQuery(event.ptr):
                with timeline.span("wait", "wait", device=self.name):
                    event.synchronize()
        except RuntimeError as error:
            self._notice_fault(error)
            raise

    def _mark(self) -> Any:
        return self.run(self.streams.mark, self.streams.compute)

    def synchronize(self) -> None:
        self._wait(self._mark())
        self.run(self.streams.release)

    def is_idle(self) -> bool:
        return bool(self.run(self.streams.is_idle))

    def _contiguous(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else array.copy()

    def upload(self, host: HostArray) -> Array:
        def send() -> Array:
            array = self.xp.empty(host.shape, host.dtype)
            self.streams.send(array.data.ptr, as_bytes(host))
            return array

        return self.run(send)

    def download(self, array: Array) -> HostArray:
        with timeline.span("copy", f"copy {self.name} to host", bytes=array.nbytes):
            return self._download(array)

    def _download(self, array: Array) -> HostArray:
        array, host = self.run(self._contiguous, array), np.empty(array.shape, array.dtype)
        target = as_bytes(host)
        arrivals: list[tuple[int, Arrival]] = []
        for start in range(0, target.size, PIECE_BYTES):
            size = min(PIECE_BYTES, target.size - start)
            arrivals.append((start, self.run(self.streams.receive, array.data.ptr + start, size, array)))
            # One piece is unpacked while the next is under way.
            while len(arrivals) > (start + size < target.size):
                at, arrival = arrivals.pop(0)
                self._wait(arrival.event)
                target[at : at + arrival.data.size] = arrival.data
        return host

    def fetch(self, array: Array, source: Backend) -> Array:
        if not isinstance(source, CuPyBackend):
            return super().fetch(array, source)
        return self.run(self.streams.copy_from_peer, source.run(source._contiguous, array), source._mark())

    def _users_stream(self) -> Any:
        self.check_usable()
        with self.xp.cuda.Device(self._device.id):
            return self.xp.cuda.get_current_stream()

    def adopt(self, array: Array, *, copy: bool) -> Array:
        """Take in a user's array, after the work on their current stream."""
        return self.run(self.streams.hand_over, array, self._users_stream(), self.streams.compute, copy)

    def release(self, array: Array, *, copy: bool) -> Array:
        """Hand out an array that is safe to use on the user's current stream."""
        return self.run(self.streams.hand_over, array, self.streams.compute, self._users_stream(), copy)

    def to_dlpack(self, array: Array, stream: int | None, max_version: tuple[int, int] | None) -> Any:
        return self.run(self.streams.to_dlpack, array, stream, max_version)

    def from_dlpack(self, producer: Any) -> Array:
        return self.run(self.streams.from_dlpack, producer, self._users_stream())

    def watch_flags(self, address: int, errors: checks.Errors) -> None:
        """Have the int64 flags at `address` sent to the host. One that is not zero raises its error, later."""
        arrival = self.streams.receive(address, 8 * len(errors))

        def read() -> list[int]:
            self._wait(arrival.event)
            return arrival.data.view(np.int64).tolist()  # type: ignore[no-any-return]

        checks.begin(read, lambda: os.getpid() != self._process or self.streams.has_happened(arrival.event), errors)

    def _check_later(self, flag: Array, error: Callable[[int], Exception]) -> None:
        self.watch_flags(flag.data.ptr, [error])

    def has_cublas(self) -> bool:
        return bool(self.run(self.features.works, CUBLAS, self._check_cublas))

    def _check_cublas(self) -> None:
        self.cublas = cublas.Cublas(self.xp, self.streams.compute)
        numbers = np.arange(60, dtype=np.float32) % 7 - 3
        for batch, dtype in (((2,), np.float32), ((), np.float16), ((), np.float64)):
            count = 15 * 2 ** len(batch)
            left, right = numbers[:count].reshape(*batch, 5, 3).astype(dtype), numbers[:20].reshape(5, 4).astype(dtype)
            product = self._multiply(self.upload(left).swapaxes(-1, -2), self.upload(right), False, left.dtype)
            expected = self.plain_result(lambda xp, x, y: xp.matmul(x.swapaxes(-1, -2), y), left, right)
            check_same(self.download(product), expected)

    def _direct_matmul(self, x: Array, y: Array, tf32: bool, dtype: DType) -> Array | None:
        """None if cuBLAS cannot be called for these. `dtype` is that of the factors, or of their accumulator."""
        takes = x.dtype.char in cublas.DATA_TYPES and self.features.works(CUBLAS, self._check_cublas)
        return self._multiply(x, y, tf32, dtype) if takes else None

    def _multiply(self, x: Array, y: Array, tf32: bool, dtype: DType) -> Array:
        assert self.cublas is not None
        if (plan := cublas.plan((x.shape, x.strides), (y.shape, y.strides), x.dtype, dtype, tf32)) is None:
            return None
        gemm, shape, (left, right) = plan
        x = x if left is None else self.xp.broadcast_to(x, left).copy()
        y = y if right is None else self.xp.broadcast_to(y, right).copy()
        result = self.xp.empty(shape, dtype)
        self.cublas.multiply(gemm, x.data.ptr, y.data.ptr, result.data.ptr)
        return result
