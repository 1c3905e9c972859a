"""Writes that go on while the program does: one at a time for each folder, none lost at exit."""

import atexit

# The stores' clients need it, and it cannot be imported once the main thread has ended.
import concurrent.futures.thread
import os
import sys
import threading
import traceback
from collections.abc import Callable

from tensorrt_lite._base import exiting

_writes: dict[str, "concurrent.futures.Future[None]"] = {}


def _is_exiting() -> bool:
    return not threading.main_thread().is_alive()


def start(folder: str, write: Callable[[], None], note: str) -> None:
    """`note` is added to a failure."""
    finish(folder)
    future = _writes[folder] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                write()
            except BaseException as error:
                error.add_note(note)
                future.set_exception(error)
            else:
                future.set_result(None)

    if _is_exiting():
        run()
        return finish(folder)
    try:
        # Python waits for it before it runs the exit handlers.
        threading.Thread(target=run, name="checkpoint", daemon=False).start()
    except BaseException:
        if future.cancel():
            del _writes[folder]
        raise


def finish(folder: str) -> None:
    """Wait for the folder's write, and raise its failure, once. After a Ctrl-C it is still there to wait for."""
    while (future := _writes.get(folder)) is not None:
        failure = future.exception()
        # A signal's handler may have saved meanwhile.
        if _writes.get(folder) is future:
            del _writes[folder]
            if failure is not None:
                if _is_exiting():
                    # Python only prints what an exit handler raises.
                    exiting.note_loss(folder)
                raise failure


@atexit.register
def _report_failures() -> None:
    for folder in list(_writes):
        try:
            finish(folder)
        except Exception as error:
            exiting.note_loss(folder)
            problem = "".join(traceback.format_exception_only(error))
            print(f"tensorrt_lite: a save failed, and nothing waited for it.\n{problem}", end="", file=sys.stderr)


exiting.before_child_ends(_report_failures)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writes.clear)
