"""Writes that go on while the program does: one at a time for each folder, none lost at exit."""

# Its exit hook must be registered first, and so run after ours: it stops threads that the stores' clients need.
import concurrent.futures.thread
import os
import sys
import threading
import traceback
from collections.abc import Callable

from tensorrt_lite._base import exiting

_writes: dict[str, "concurrent.futures.Future[None]"] = {}
_is_exiting = False


def start(folder: str, write: Callable[[], None], note: str) -> None:
    """`note` is added to a failure."""
    finish(folder)
    if _is_exiting:
        try:
            write()
        except Exception:
            # Python only prints what an exit handler raises.
            exiting.note_loss(folder)
            raise
        return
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

    try:
        threading.Thread(target=run, name="checkpoint", daemon=True).start()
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
                raise failure


def _finish_all() -> None:
    for folder in list(_writes):
        try:
            finish(folder)
        except Exception as error:
            exiting.note_loss(folder)
            problem = "".join(traceback.format_exception_only(error))
            print(f"tensorrt_lite: a save failed, and nothing waited for it.\n{problem}", end="", file=sys.stderr)


def _at_exit() -> None:
    global _is_exiting
    _is_exiting = True
    _finish_all()


exiting.before_child_ends(_finish_all)
try:
    # `atexit` would be too late for those threads.
    threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
except RuntimeError:
    _is_exiting = True
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writes.clear)
