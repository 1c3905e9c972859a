"""moto and gcp-storage-emulator on loopback, started once in each process that needs them."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import uuid
import warnings

import fsspec
import pytest

from tensorrt_lite import io

BUCKET = "bkt"

# With these, the clients look for no credentials and ask no metadata service.
SETTINGS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "no_proxy": "127.0.0.1",
}
THE_DEVELOPERS = ("AWS_", "FSSPEC_", "GCS_", "GCSFS_", "GOOGLE_", "STORAGE_EMULATOR_", "TQDM_")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def applied(environment):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(THE_DEVELOPERS)]:
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        # fsspec read its variables when it was imported. Child processes read them for themselves.
        for protocol in ("s3", "s3a", "gs", "gcs"):
            patch.setitem(fsspec.config.conf, protocol, json.loads(environment.get(f"FSSPEC_{protocol.upper()}", "{}")))
        yield


@contextlib.contextmanager
def server(command, log):
    with log.open("w") as output:
        arguments = [sys.executable, "-m", *command.split()]
        process = subprocess.Popen(arguments, stdout=output, stderr=output, cwd=log.parent)
    try:
        yield process, log
    finally:
        process.kill()
        process.wait()


def wait_for(port, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    pytest.fail(f"The emulator did not start:\n{log.read_text()}")


@pytest.fixture(scope="session")
def emulators(tmp_path_factory):
    """The environment that leads to both servers, each of which has the bucket."""
    home = tmp_path_factory.mktemp("emulators")
    s3_port, gs_port = free_ports(2)
    s3_url, gs_url = f"http://127.0.0.1:{s3_port}", f"http://127.0.0.1:{gs_port}"
    environment = SETTINGS | {
        "HOME": str(home),
        "AWS_ENDPOINT_URL": s3_url,
        "STORAGE_EMULATOR_HOST": gs_url,
        "FSSPEC_S3": json.dumps({"endpoint_url": s3_url, "key": "testing", "secret": "testing"}),
        "FSSPEC_GS": json.dumps({"endpoint_url": gs_url, "token": "anon", "project": "test"}),
    }
    moto = f"moto.server -H 127.0.0.1 -p {s3_port}"
    gcs = f"gcp_storage_emulator start -H 127.0.0.1 --port {gs_port} -M -q --default-bucket {BUCKET}"
    with contextlib.ExitStack() as servers:
        with applied(environment):
            s3 = servers.enter_context(server(moto, home / "s3.log"))
            wait_for(gs_port, *servers.enter_context(server(gcs, home / "gs.log")))
            wait_for(s3_port, *s3)
            fsspec.filesystem("s3", use_listings_cache=False, version_aware=False).mkdir(BUCKET)
        yield environment


@pytest.fixture
def stores(emulators):
    """s3:// and gs:// lead to the emulators, in this process and in those that it starts."""
    with applied(emulators):
        # aiohttp says this of each large upload by gcsfs. pytest restores the filters after the test.
        warnings.filterwarnings("ignore", "Sending a large body directly", ResourceWarning)
        io.clear_cache()
        yield


@pytest.fixture(params=["local", "memory", "s3", "gs"])
def folder(request, tmp_path):
    """An empty folder in each kind of storage, as a str with no final slash."""
    if request.param in ("s3", "gs"):
        request.getfixturevalue("stores")
    root = tmp_path if request.param == "local" else f"{request.param}://{BUCKET}"
    path = f"{root}/{uuid.uuid4().hex}"
    io.makedirs(path)
    yield path
    if request.param == "memory" and io.exists(path):
        io.rmtree(path)
