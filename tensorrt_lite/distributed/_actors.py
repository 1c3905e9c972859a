"""Calling a Ray actor through futures, with Ray's errors turned into ours."""

import functools
import threading
from concurrent.futures import Future
from typing import Any

import ray

from tensorrt_lite.errors import DeviceLostError, OutOfMemoryError, StateError

NAMESPACE = "tensorrt_lite"


def start_actor(kind: type, name: str | None, *args: Any, **options: Any) -> Any:
    # Ray would otherwise keep a record of every call.
    options |= {"name": name, "namespace": NAMESPACE, "enable_task_events": False}
    actor: Any = ray.remote(**options)(kind)
    return actor.remote(*args)


def find_actor(name: str) -> Any:
    try:
        return ray.get_actor(name, namespace=NAMESPACE)
    except ValueError:
        return None


def cause_of(error: BaseException) -> str:
    """Ray's account of a failure, without its identifiers and its guesses."""
    lines = (line.strip() for line in str(error).splitlines() if not line.startswith("\t"))
    return " ".join(filter(None, lines)).partition(" Some common causes")[0][-1000:].rstrip(".")


class Actor:
    """An actor with the methods `call` and, if it is a worker, `run` and `invoke`."""

    def __init__(self, label: str, handle: Any, address: str = "") -> None:
        self.label, self.handle, self.address = label, handle, address
        self.loss: Exception | None = None if handle is not None else DeviceLostError(f"{label} is lost.")
        self.pending: set[Future[Any]] = set()
        # Reentrant, since a finalizer may make a call.
        self._lock = threading.RLock()

    def call(self, method: str, *args: Any) -> "Future[Any]":
        return self.send("run", *args) if method == "run" else self.send("call", method, *args)

    def send(self, entry: str, *args: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            # Without this, Ray would answer the call by starting a new cluster, with its default settings.
            if self.loss is None and not ray.is_initialized():
                self.loss = StateError(f"{self.label} cannot be reached, since Ray was shut down.")
            if self.loss is not None:
                future.set_exception(_fresh(self.loss))
                return future
            try:
                reply = getattr(self.handle, entry).remote(*args).future()
            except Exception as error:
                future.set_exception(self._translate(error))
                return future
            self.pending.add(future)
        reply.add_done_callback(functools.partial(self._deliver, future))
        return future

    def fail(self, error: Exception) -> None:
        """Fail the calls that are under way, and all later ones."""
        with self._lock:
            self.loss = self.loss or error
        for future in list(self.pending):
            if self._claim(future):
                future.set_exception(_fresh(self.loss))

    def kill(self) -> None:
        if ray.is_initialized():
            ray.kill(self.handle)

    def _claim(self, future: "Future[Any]") -> bool:
        # This takes no lock: replies come on the thread of Ray's that a sender may be waiting for.
        try:
            self.pending.remove(future)
        except KeyError:
            return False
        return True

    def _deliver(self, future: "Future[Any]", reply: "Future[Any]") -> None:
        if not self._claim(future):
            return
        if (error := reply.exception()) is None:
            future.set_result(reply.result())
            return
        # Whoever hears of a failure may make further calls, which that thread must not wait for.
        try:
            threading.Thread(target=future.set_exception, args=(self._translate(error),), daemon=True).start()
        except RuntimeError:  # The interpreter is exiting.
            future.set_exception(self._translate(error))

    def _translate(self, error: BaseException) -> BaseException:
        if isinstance(error, ray.exceptions.RayTaskError):
            cause: BaseException = error.cause
            return self._translate(cause) if isinstance(cause, ray.exceptions.RayError) else cause
        if isinstance(error, ray.exceptions.ObjectStoreFullError | ray.exceptions.OutOfDiskError):
            return OutOfMemoryError(f"A call to {self.label} found no room in Ray's object store: {cause_of(error)}.")
        if isinstance(error, ray.exceptions.RayError):
            return DeviceLostError(f"{self.label} is lost. Ray says: {cause_of(error)}.")
        return error


def _fresh(error: Exception) -> Exception:
    """A copy, since an error gathers the traceback and the line of whoever raises it."""
    return type(error)(*error.args)


def worker_address(cluster: str, task: str, incarnation: str) -> str:
    return f"{cluster} {task} {incarnation}"


def reach(address: str) -> Actor:
    return Actor(address.split()[1], find_actor(address), address)
