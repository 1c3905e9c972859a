"""Starting a private Ray, joining one, and leaving it."""

import contextlib
import importlib.util
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tensorrt_lite._core.config import CONFIG_VARIABLE, DEVICE_VARIABLE
from tensorrt_lite.errors import ConfigError, DeadlineExceededError, LibraryError, StateError

_PRIVATE_RAY = {
    # These three, and the home folder that `_host` makes, keep Ray on loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray would start an idle Python for each core.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # At Ray's low priority, a busy client would starve its workers and their coordinator.
    "RAY_worker_niceness": "0",
    # Ray would keep a second's worth of spent messages in shared memory, which under load is hundreds of megabytes.
    "RAY_free_objects_period_milliseconds": "0",
}
_NOT_INHERITED = ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", CONFIG_VARIABLE, DEVICE_VARIABLE)
# A socket's path has at most 103 bytes, and Ray's part of it is long.
_LONGEST_TEMP_FOLDER = 24


def enter_ray(address: str | None, seconds: float, undo: contextlib.ExitStack) -> tuple[str, bool]:
    """The address of this process's Ray, and whether that is a private one. `undo` gets the steps that leave it."""
    if importlib.util.find_spec("ray") is None:
        raise LibraryError("connect: a cluster needs Ray. Install it: pip install 'tensorrt-lite[distributed]'.")
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        with _process_kept_as_it_is():
            return _join(address or _start(seconds, undo), seconds, undo), not address
    current = sys.modules["ray"].get_runtime_context().gcs_address
    if address not in (None, "auto") and _endpoints(address).isdisjoint(_endpoints(current)):
        raise StateError(
            f"connect: this process is in the Ray at {current}, so it cannot join {address}. Call ray.shutdown() first."
        )
    return current, False


def _stop(host: "subprocess.Popen[bytes]") -> None:
    try:
        host.communicate(b"\n", timeout=30)
    except subprocess.TimeoutExpired:
        host.kill()
        host.wait()


def _start(seconds: float, undo: contextlib.ExitStack) -> str:
    deadline = time.monotonic() + seconds
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER
    folder = Path(tempfile.mkdtemp(prefix="rt-", dir=None if is_short else "/tmp"))
    undo.callback(shutil.rmtree, folder, ignore_errors=True)
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED} | _PRIVATE_RAY
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-P", str(Path(__file__).with_name("_host.py")), str(folder), str(os.getpid())]
    with open(folder / "host.log", "wb") as log:
        # In a session of its own, it does not get the terminal's Ctrl-C and Ctrl-Z.
        host = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
        )
    undo.callback(_stop, host)
    # This takes a second, which the host needs too.
    importlib.import_module("ray")
    while not (folder / "address").exists():
        if (has_failed := (folder / "failure").exists()) or host.poll() is not None:
            cause = (folder / ("failure" if has_failed else "host.log")).read_text(errors="replace")
            raise StateError(f"connect: Ray failed to start: {cause[-2000:].strip()}")
        if time.monotonic() > deadline:
            raise DeadlineExceededError(f"connect: Ray did not start in {seconds:g} s. Raise start_timeout_secs.")
        time.sleep(0.02)
    return (folder / "address").read_text()


def _join(address: str, seconds: float, undo: contextlib.ExitStack) -> str:
    import ray
    from ray._private import ray_constants

    # Ray read this from the environment when it was imported. While it is true, Ray swaps a loopback address for
    # the one that faces 8.8.8.8.
    spans_hosts = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER &= not address.startswith(("127.", "localhost:", "[::1]:"))
    try:
        if address != "auto":
            _knock(address, seconds)
        # Despite its name this counts attempts, each of which may take 40 s.
        os.environ["RAY_gcs_server_port_wait_time_s"] = str(int(seconds // 40))  # noqa: SIM112
        undo.callback(ray.shutdown)
        ray.init(address=address, namespace="tensorrt_lite", logging_level=logging.ERROR)
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"connect: cannot join a Ray at {address}: {str(error).rstrip('.')}. It takes the address that "
            "`ray start --head` printed, that cluster's token, and a machine on which `ray start` has run."
        ) from error
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = spans_hosts
    return str(ray.get_runtime_context().gcs_address)


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _knock(address: str, seconds: float) -> None:
    """Check that a gRPC server listens. Ray would try a wrong port for minutes, deaf to Ctrl-C."""
    with socket.create_connection(_split(address), timeout=seconds) as connection:
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            # The fourth byte is the frame's type, and a server starts with its settings.
            if connection.recv(4, socket.MSG_WAITALL)[3:] != b"\x04":
                raise ConnectionError("something else listens there")


def _endpoints(address: str) -> set[object]:
    try:
        return {found[4][:2] for found in socket.getaddrinfo(*_split(address))}
    except OSError:
        return {address}


@contextlib.contextmanager
def _process_kept_as_it_is() -> Iterator[None]:
    """Undo what Ray does to the environment and to SIGTERM."""
    environment, on_sigterm = dict(os.environ), signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)
