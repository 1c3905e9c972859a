"""The devices of this process: finding them, and seeing their queues through exit and fork."""

import atexit
import contextlib
import ctypes
import importlib.util
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorrt_lite._base import exiting
from tensorrt_lite._base.callsite import warn
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._runtime import checks, failures, forking
from tensorrt_lite._runtime.backend import NumPyBackend
from tensorrt_lite._runtime.device import Device, new_device
from tensorrt_lite._runtime.executor import Executor, Task, on_executor_thread
from tensorrt_lite._runtime.gpu.backend import CuPyBackend
from tensorrt_lite.errors import CancelledError, DeviceLostError, LibraryError, PlacementWarning

# Where installed packages offer kinds of device. One is imported only when its kind is asked for.
ENTRY_POINT_GROUP = "tensorrt_lite.devices"


class GpuSearch(NamedTuple):
    devices: dict[int, Device]
    # Why there are no GPUs, or fewer than the machine has.
    problem: str | None
    # Whether the machine has a GPU that cannot be used, as opposed to none.
    is_faulty: bool


_lock = new_lock()
_asking_plugins = new_lock()
_cpus: dict[int, Device] = {}
_gpu_search: GpuSearch | None = None
_warned_of_fault = False
# The custom and remote devices that can be asked for by name, and all proxies that still exist.
named: dict[str, Device] = {}
_proxies: "weakref.WeakKeyDictionary[Device, None]" = weakref.WeakKeyDictionary()
_closers: list[Callable[[], None]] = []
_BACKLOG = operator.attrgetter("_backlog")


def cpu(index: int) -> Device:
    with _lock:
        if index not in _cpus:
            _cpus[index] = new_device("cpu", index, NumPyBackend())
        return _cpus[index]


def find_gpus() -> GpuSearch:
    global _gpu_search
    with _lock:
        if _gpu_search is None:
            _gpu_search = _search()
        return _gpu_search


def gpus() -> dict[int, Device]:
    """The working GPUs by index. One that is present but unusable is reported once."""
    global _warned_of_fault
    search = find_gpus()
    if search.is_faulty and not _warned_of_fault:
        _warned_of_fault = True
        warn(f"A GPU is present but not usable: {search.problem}", PlacementWarning)
    return search.devices


def _has_nvidia_driver() -> bool:
    # The second is the GPU of the Windows Subsystem for Linux.
    return any(map(os.path.exists, ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")))


def _is_import_in_vain(is_hidden: bool) -> bool:
    """Importing CuPy takes seconds, and its own builds find no GPU without a driver. A stand-in for it may."""
    spec = None if "cupy" in sys.modules else importlib.util.find_spec("cupy")
    if spec is None or not os.path.isdir(f"{os.path.dirname(spec.origin or '')}_backends"):
        return False
    # The last is AMD's driver.
    if is_hidden or sys.platform != "linux" or _has_nvidia_driver() or os.path.exists("/dev/kfd"):
        return is_hidden
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return True
    return False


def _search() -> GpuSearch:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    is_hidden = visible in ("", "-1")
    has_driver = not is_hidden and _has_nvidia_driver()
    absence = f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU." if is_hidden else "No NVIDIA driver was found."
    if _is_import_in_vain(is_hidden):
        return GpuSearch({}, absence, False)
    try:
        cupy = importlib.import_module("cupy")
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        cause = "CuPy is not installed" if missing else f"CuPy fails to import ({error})"
        remedy = "Install the 'cuda12' or 'cuda13' extra, whichever the driver supports."
        return GpuSearch({}, f"{cause}. {remedy if has_driver else absence}", has_driver)
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        also = f", and that CUDA_VISIBLE_DEVICES={visible!r} names a GPU" if visible else ""
        remedy = f"Check that the driver is new enough for CuPy{also}."
        return GpuSearch({}, f"CUDA reports {error}. {remedy if has_driver else absence}", has_driver)
    devices, problems = {}, []
    for index in range(count):
        try:
            backend = CuPyBackend(cupy, index)
            backend.self_test()
        except Exception as error:
            problems.append(f"gpu:{index} failed a test computation ({type(error).__name__}: {error}).")
        else:
            devices[index] = new_device("gpu", index, backend)
    return GpuSearch(devices, " ".join(problems) or (None if count else "CUDA lists no GPU."), bool(problems))


def has_kind(kind: str) -> bool:
    """Whether a custom device of this kind is registered, once any package that offers it has been asked."""
    with _asking_plugins:
        if any(device.kind == kind for device in list(named.values())):
            return True
        from importlib.metadata import entry_points

        for entry in entry_points(group=ENTRY_POINT_GROUP):
            if entry.name.lower() == kind:
                try:
                    entry.load()()._register(kind)
                except Exception as error:
                    problem = f"{type(error).__name__}: {error}"
                    raise LibraryError(f"{kind}: {entry.value}() should give a CustomDevice. {problem}") from error
                return True
        return False


def devices_in_use() -> list[Device]:
    local = [*_cpus.values(), *(_gpu_search.devices.values() if _gpu_search else ())]
    return local + [device for held in _proxies.keyrefs() if (device := held()) is not None]


def adopt(device: Device) -> None:
    """See a proxy's queue through waits, exit and fork, and end its thread when it is no longer used."""
    _proxies[device] = None
    weakref.finalize(device, device._executor.retire).atexit = False


def home_of_streams(device: Device) -> Device:
    """Where a generator keeps its state after a draw on `device`. It must outlive a worker that is lost."""
    return cpu(0) if device._is_proxy else device


def close_at_exit(close: Callable[[], None]) -> None:
    """Have `close` called once the queues are empty, by this process and not by its forked children."""
    _closers.append(close)


def nvtx() -> Any:
    """CuPy's NVTX module, if this process has taken up a GPU. This does not look for one."""
    for device in _gpu_search.devices.values() if _gpu_search else ():
        module = device._backend.xp.cuda.nvtx
        return module if module.available else None
    return None


def is_usable(device: Device) -> bool:
    try:
        device._backend.check_usable()
    except DeviceLostError:
        return False
    return True


def wait_for_streams() -> None:
    """Wait for the kernels that the GPUs have launched."""
    # A loss is raised by whatever uses that device, and must not stop the others.
    for device in filter(is_usable, devices_in_use()):
        device._backend.synchronize()


def is_at_rest() -> bool:
    """Whether only CPUs are in use, with nothing queued and no error to report."""
    if _proxies or (_gpu_search and _gpu_search.devices) or any(map(_BACKLOG, _cpus.values())):
        return False
    return not checks._open and not failures._unseen


def drain(owner: object = None) -> None:
    """Wait for every queue (only for what `owner` queued, if one is given)."""
    if on_executor_thread():
        return
    for device in devices_in_use():
        device._executor.drain(owner)
    checks.settle_all(owner)


def cancel(is_chosen: Callable[[Task], bool]) -> None:
    """Fail the chosen tasks that have not started. Each thread is told once."""
    reasons: dict[threading.Thread | None, failures.Failure] = {}
    for device in devices_in_use():
        # Newest first, or the executor would keep starting the task after the one just cancelled.
        for task in reversed(device._executor.tasks()):
            if is_chosen(task) and task.claim():
                if (call := task.call).thread not in reasons:
                    error = CancelledError(f"Queued ops were cancelled before they ran, among them {call.name}.")
                    reasons[call.thread] = failures.Failure(error, call)
                with forking.no_fork:
                    task.finish(failure=reasons[call.thread])


def _at_exit() -> None:
    try:
        if not Executor.interrupted and not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            drain()
    finally:
        cancel(lambda task: True)
        # A kernel that is still running would crash in the libraries that are about to be unloaded.
        drain()
        failures.report_at_exit()
        with contextlib.ExitStack() as closing:
            for close in _closers:
                closing.callback(close)


def _at_end_of_child() -> None:
    if not Executor.interrupted:
        drain()
    failures.report_at_exit()


def _before_fork() -> None:
    # BLAS stops its threads at a fork, which hangs a product that is under way.
    devices = [] if on_executor_thread() else devices_in_use()
    forking.pause([device._executor.in_kernel for device in devices if device._is_host or device._is_proxy])


def _after_fork_in_child() -> None:
    forking.resume()
    _closers.clear()
    for device in devices_in_use():
        device._executor.reset()


atexit.register(_at_exit)
exiting.before_child_ends(_at_end_of_child)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=forking.resume, after_in_child=_after_fork_in_child)
