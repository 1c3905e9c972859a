"""The actor that is one task of a cluster."""

import contextlib
import functools
import os
import pickle
import threading
import time
import traceback
from typing import Any

import cloudpickle
import ray

from tensorrt_lite._devices.serving import Server
from tensorrt_lite.distributed import _agent
from tensorrt_lite.distributed._actors import Actor, reach
from tensorrt_lite.errors import KernelError

_EXPIRY_SECONDS = 0.25
# Each kind of call has its own threads, so that an abort or a heartbeat never waits for ops or for a user's function.
THREADS = {"control": 4, "ops": 64, "functions": 32}


class Worker:
    def __init__(self, task: str, incarnation: str, coordinator: Any, heartbeat_timeout: float) -> None:
        self._server = Server(task, functools.lru_cache(maxsize=8192)(reach))
        agent = object.__new__(_agent.Coordinator)
        _agent.current = agent._set_up(Actor(_agent.LABEL, coordinator), heartbeat_timeout, task, incarnation)
        threading.Thread(target=self._expire, name="tensorrt_lite expiry", daemon=True).start()

    def _expire(self) -> None:
        while True:
            start = time.monotonic()
            time.sleep(_EXPIRY_SECONDS)
            # If this process was held up, its clients' pings are still in the queue.
            if time.monotonic() - start < 2 * _EXPIRY_SECONDS:
                self._server.expire()

    @ray.method(concurrency_group="control")
    def beat(self) -> tuple[str, int]:
        """Where this process is: its node and its id there."""
        return ray.get_runtime_context().get_node_id(), os.getpid()

    @ray.method(concurrency_group="control")
    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._server, method)(*args)

    @ray.method(concurrency_group="ops")
    def run(self, *args: Any) -> Any:
        return self._server.run(*args)

    @ray.method(concurrency_group="functions")
    def invoke(self, call: bytes) -> tuple[bytes, str | None]:
        """A user's function's pickled result and None, or else its pickled error and the traceback."""
        try:
            function, args = pickle.loads(call)
            return cloudpickle.dumps(function(*args)), None
        except BaseException as error:
            frames = error.__traceback__ and error.__traceback__.tb_next
            return _portable(error), "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _portable(error: BaseException) -> bytes:
    # A SystemExit would end the client, and many classes of errors do not survive a pickle.
    if isinstance(error, Exception):
        with contextlib.suppress(Exception):
            pickle.loads(pickled := cloudpickle.dumps(error))
            return bytes(pickled)
    return pickle.dumps(KernelError(f"{type(error).__name__}: {error}"))
