"""One real cluster of two workers, for all the tests of this folder."""

import os
from pathlib import Path

import psutil
import pytest

import tensorrt_lite as rt
from tests.distributed.support import HEARTBEAT_SECS, TASKS, folder_of, host_of

# Each Python process of the cluster loads this. It notes and refuses any step towards another machine.
WATCHMAN = """
import os, sys

def watch(event, args):
    if event == "open" and str(args[0]).endswith("ray_bootstrap_config.yaml") and args[1] == "r":
        note("read", os.path.exists(args[0]))
    elif event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0] if "get" in event else args[1][0] if isinstance(args[1], tuple) else None
        if host not in (None, "127.0.0.1", "::1", "localhost"):
            note("reached for", host)
            raise OSError("only loopback may be reached")

def note(*words):
    with open(os.path.join(os.path.dirname(__file__), "contacts.txt"), "a") as file:
        print(*words, file=file)

sys.addaudithook(watch)
"""


@pytest.fixture(scope="package")
def home(tmp_path_factory):
    """The user's home folder, which is also on their path."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "sitecustomize.py").write_text(WATCHMAN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder))
        patch.syspath_prepend(folder)
        yield folder


@pytest.fixture(scope="package")
def shared_cluster(home):
    environment = dict(os.environ)
    with rt.distributed.connect(gpus_per_task=0, heartbeat_timeout_secs=HEARTBEAT_SECS) as cluster:
        assert dict(os.environ) == environment
        yield cluster
        host = host_of(psutil.Process())
        folder, processes = folder_of(host), [host, *host.children(recursive=True)]
    assert [process for process in processes if process.is_running()] == []
    assert not Path(folder).exists()
    assert "reached for" not in (home / "contacts.txt").read_text()


@pytest.fixture
def cluster(shared_cluster, default_context):
    """The shared cluster. A test may do anything to its tasks, and the next finds two empty ones."""
    yield shared_cluster
    shared_cluster.update(len(TASKS))
    shared_cluster.reset()
