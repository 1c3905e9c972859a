"""The script that hosts a private Ray for one client: `python _host.py FOLDER CLIENT_PID`.

Ray's daemons die with the thread that started them, and nothing of Ray's removes their files. In a process of its own
this outlives a killed client for long enough to clear up. It imports nothing of the library.
"""

import contextlib
import ctypes
import os
import select
import shutil
import sys
import threading
import traceback
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def _start(folder: Path) -> str:
    import ray
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    # The token is the user's own, so that their other processes can join.
    ensure_token_if_auth_enabled()
    if (token := Path.home() / ".ray" / "auth_token").exists():
        os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    # Ray asks the metadata servers of three clouds where it runs, unless it finds this file in the home folder.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(folder)
    ray.init(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        resources={"TPU": 0},
        _node_ip_address="127.0.0.1",
        _temp_dir=str(folder),
    )
    return str(ray.get_runtime_context().gcs_address)


def _clear_up_after(client: int, folder: Path) -> None:
    try:
        # The pipe alone would not do: a child that the client has forked may hold it open.
        while os.getppid() == client and not select.select([sys.stdin], [], [], 0.5)[0]:
            pass
        while children := psutil.Process().children(recursive=True):
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            psutil.wait_procs(children, timeout=1)
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os._exit(0)


def main(folder: Path, client: int) -> None:
    if sys.platform == "linux":
        # Orphans then become this process's children, where they can be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    janitor = threading.Thread(target=_clear_up_after, args=(client, folder))
    janitor.start()
    try:
        name, text = "address", _start(folder)
    except Exception as error:
        name, text = "failure", "".join(traceback.format_exception_only(error))
    with contextlib.suppress(OSError):
        (folder / "draft").write_text(text)
        (folder / "draft").rename(folder / name)
    janitor.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
