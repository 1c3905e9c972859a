import contextlib
import os
import subprocess
import sys
import textwrap
import threading
import time

from tests.support import search_path

HEARTBEAT_SECS = 4
TASKS = ["/job:worker/task:0", "/job:worker/task:1"]
PRELUDE = """
import os, signal, sys, time
import tensorrt_lite as rt
from tensorrt_lite import distributed

def say(*words):
    print("says", *words)
    input()

input()
"""


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not come about"
        time.sleep(0.05)


def ask_server(cluster, task, method):
    return cluster._membership.members[task].actor.call(method).result(timeout=30)


def host_of(client):
    """The process that hosts a client's private Ray."""
    (host,) = [
        child
        for child in client.children()
        if child.status() != "zombie" and any(word.endswith("_host.py") for word in child.cmdline())
    ]
    return host


def folder_of(host):
    return host.cmdline()[-2]


@contextlib.contextmanager
def another_client(script, *args):
    """A process that runs `script`, which stops at each `say(...)`. `step()` lets it go on, and gives what it says."""
    command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(script), *args]
    environment = os.environ | {"PYTHONPATH": search_path(), "TENSORRT_LITE_DEVICE": "cpu"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as client:

        def step():
            print(file=client.stdin, flush=True)
            return next(line.removeprefix("says").strip() for line in client.stdout if line.startswith("says"))

        (limit := threading.Timer(180, client.kill)).start()
        try:
            yield client, step
        finally:
            limit.cancel()
            client.kill()
