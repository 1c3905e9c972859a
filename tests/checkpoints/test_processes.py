"""Kills, full disks, exits and forks."""

import json
import os
import signal

import tensorrt_lite as rt
from tests.support import run_python

# The system lets a write go as far as the limit, and fails the next.
FULL_DISK = """
import resource, sys
import tensorrt_lite as rt
manager = rt.CheckpointManager(".", keep=1)
manager.save(1, {"x": rt.ones(1 << 16)})
manager.wait()
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for save in (lambda x: rt.save("checkpoint-00000001.safetensors", x), lambda x: manager.save(2, x) or manager.wait()):
    try:
        save({"x": rt.zeros(1 << 16)})
    except OSError as error:
        print(error.errno)
manager.save(3, {"x": rt.zeros(1 << 16)})
del manager
"""

EXIT = """
import atexit, multiprocessing, os, signal, threading, time
import tensorrt_lite as rt
from tensorrt_lite._checkpoints.snapshot import Snapshot
write = Snapshot.write
Snapshot.write = lambda *args: time.sleep(0.2) or write(*args)
manager = rt.CheckpointManager("main")
manager.save(1, {})
def forked():
    manager.wait()
    rt.CheckpointManager("forked").save(2, {})
child = multiprocessing.get_context("fork").Process(target=forked)
child.start()
child.join()
manager.save(3, {})
try:
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    manager.wait()
    time.sleep(60)
except KeyboardInterrupt:
    manager.wait()
    print(*sorted(os.listdir("main")))
manager.save(4, {})
atexit.register(rt.CheckpointManager("late").save, 5, {})
raise SystemExit(7)
"""


def test_kills_during_saves_lose_nothing(tmp_path):
    done = run_python(f"from tests.checkpoints import kills; kills.main({str(tmp_path)!r}, 50, 10)", timeout=600)
    assert done.returncode == 0, done.stderr
    counted, timed = json.loads(done.stdout).values()
    assert counted.keys() == {"before writing", "while writing", "after the rename"} and min(counted.values()) >= 5
    assert sum(counted.values()) == 50 and sum(timed.values()) == 10


def test_a_killed_and_resumed_run_ends_like_one_that_was_not(tmp_path):
    def run(folder, *args):
        return run_python(f"from tests.checkpoints.training import main; main({str(tmp_path / folder)!r}, *{args})")

    straight = run("straight", 0)
    assert straight.stdout.startswith("0 20 "), straight.stderr
    assert run("killed", 0, 12).returncode == -signal.SIGKILL
    # With another seed, only the checkpoint can bring it to the same end.
    start, *end = run("killed", 1).stdout.split()
    assert start in ("9", "12") and end == straight.stdout.split()[1:]


def test_a_full_disk_leaves_the_earlier_checkpoint_and_is_reported_at_exit(tmp_path):
    done = run_python(FULL_DISK, cwd=tmp_path)
    assert done.stdout.split() == ["27", "27"] and done.returncode == 1, done.stderr
    assert all(text in done.stderr for text in ("nothing waited for it", "File too large", "while saving step 3"))
    assert os.listdir(tmp_path) == ["checkpoint-00000001.safetensors"]
    assert rt.CheckpointManager(tmp_path).restore({"x": (x := rt.zeros(1 << 16))}) == 1 and x.min() == 1


def test_a_failure_that_only_an_exit_handler_waits_for_sets_the_status(tmp_path):
    done = run_python(FULL_DISK.replace("del manager", "import atexit; atexit.register(manager.wait)"), cwd=tmp_path)
    assert done.returncode == 1 and "File too large" in done.stderr


def test_saves_outlast_an_exit_a_fork_and_ctrl_c(tmp_path):
    done = run_python(EXIT, cwd=tmp_path, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout.split() == [f"checkpoint-0000000{step}.safetensors" for step in (1, 3)]
    assert [rt.CheckpointManager(tmp_path / name).restore({}) for name in ("forked", "main", "late")] == [2, 4, 5]
