"""One contender on one workload, in a process of its own that runs only when asked."""

import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from time import monotonic
from typing import Any, Self, TypeVar

from .contenders import CPU_ONLY, ON_GPU, Case, build
from .workloads import Workload

ROOT = Path(__file__).parent.parent
T = TypeVar("T")


class WorkerError(Exception):
    """The contender could not run."""


class DeadlineError(WorkerError):
    """The contender was stopped because it took too long."""


class Worker:
    def __init__(self, contender: str, workload: Workload, **environment: str) -> None:
        self._contender = contender
        self._asked = monotonic()
        # Nothing reads the caches of a GPU run again, and its time is short.
        self._exit_seconds = 2 if workload.gpu else 10
        self._pipe, theirs = Pipe()
        with theirs:
            # In a group of its own, the worker's children pause with it, and the kernel hangs up on
            # them all if this process dies while they are paused.
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                cwd=ROOT,
                env=os.environ | (ON_GPU if workload.gpu else CPU_ONLY) | environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._pipe.send((contender, workload))

    def ask(self, probe: Callable[[Case], T], seconds: float | None = None) -> T:
        """Run `probe(case)` in the worker, then pause it so that its idle threads cannot spin."""
        self.begin(probe)
        return self.finish(seconds)

    def begin(self, probe: Callable[[Case], Any]) -> None:
        self._asked = monotonic()
        self._signal(signal.SIGCONT)
        with suppress(OSError):  # If the process has ended, `finish` says so.
            self._pipe.send(probe)

    def finish(self, seconds: float | None = None) -> Any:
        """The answer to `begin`. A worker that has none within `seconds` of being asked is ended."""
        if seconds is not None and not self._pipe.poll(max(0, self._asked + seconds - monotonic())):
            self._signal(signal.SIGKILL)
            self._process.wait()
            raise DeadlineError(f"{self._contender} was stopped at its deadline of {seconds:.0f} s")
        try:
            failure, answer = self._pipe.recv()
        except (EOFError, OSError):
            failure, answer = f"the process ended with status {self._process.wait()}", None
        self._signal(signal.SIGSTOP)
        if failure:
            raise WorkerError(f"{self._contender} cannot run: {failure}")
        return answer

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            os.killpg(self._process.pid, number)

    def __enter__(self) -> Self:
        return self

    def dismiss(self) -> None:
        """Let the process start to end."""
        self._pipe.close()
        self._signal(signal.SIGCONT)

    def __exit__(self, *exception: object) -> None:
        self.dismiss()
        # A clean exit lets the contender finish writing its caches.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if exception[0] is KeyboardInterrupt else self._exit_seconds)
        self._signal(signal.SIGKILL)
        self._process.wait()


def _serve(pipe: Connection) -> None:
    contender, workload = pipe.recv()
    # The inputs stay alive, so that their memory is not reused by what is measured.
    inputs, case = workload.make_inputs(), None
    while True:
        probe = pipe.recv()
        try:
            case = case or build(contender, workload, inputs)
            reply = None, probe(case)
        except Exception as error:
            traceback.print_exc()
            reply = f"{type(error).__name__}: {error}".splitlines()[0], None
        pipe.send(reply)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
