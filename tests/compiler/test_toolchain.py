"""The compiler and the disk cache, as new processes meet them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorrt_lite._compiler import disk_cache
from tests.support import run_python

SCRIPT = """
    import tensorrt_lite as rt
    x = rt.arange(4.0)
    print(rt.function(lambda x: rt.sum(x * x))(x).item(), rt.function(lambda x: rt.max(x + 1))(x).item())
"""
ANSWER = "14.0 4.0\n"


class Sandbox:
    """A cache of its own, and a compiler that counts its runs. Both paths have a space in them."""

    def __init__(self, folder):
        self.cache, self.log, self.compiler = folder / "the cache", folder / "log", folder / "my cc"
        self.compiler.write_text(f'#!/bin/sh\necho run >> "{self.log}"\nexec {shutil.which("cc")} "$@"\n')
        self.compiler.chmod(0o755)

    def run(self, **env):
        """Run the script, check its answer, and return the number of builds and what it printed on stderr."""
        self.log.write_text("")
        result = run_python(SCRIPT, env={"TENSORRT_LITE_CACHE": str(self.cache), "CC": f'"{self.compiler}"', **env})
        assert (result.returncode, result.stdout) == (0, ANSWER), result.stderr
        return self.log.read_text().count("run"), result.stderr

    def files(self, suffix):
        found = list(self.cache.glob(f"*/*{suffix}"))
        assert found
        return found


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


def test_a_second_process_builds_nothing(sandbox):
    assert sandbox.run() == (3, "")
    assert sandbox.run() == (0, "")
    assert sandbox.files(".bin")[0].parent.stat().st_mode & 0o777 == 0o700


def test_another_compiler_builds_again(sandbox):
    sandbox.run()
    sandbox.compiler.write_text(sandbox.compiler.read_text() + "\n")
    assert sandbox.run() == (3, "")


@pytest.mark.sampled(4)
@pytest.mark.parametrize("suffix", [".bin", ".key"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"\xff" * 9])
def test_a_damaged_entry_is_built_again(sandbox, suffix, damage):
    sandbox.run()
    for file in sandbox.files(suffix):
        file.write_bytes(damage(file.read_bytes()))
    assert sandbox.run() == (3, "")
    assert sandbox.run() == (0, "")


def test_a_folder_that_others_can_write_to_is_not_trusted(sandbox):
    sandbox.run()
    sandbox.files(".bin")[0].parent.chmod(0o777)
    assert sandbox.run() == (3, "")


def test_a_cache_that_cannot_be_made_costs_only_time(sandbox):
    sandbox.cache.write_text("a file is in the way")
    assert sandbox.run() == (3, "")


def test_processes_fill_one_cache_at_the_same_time(sandbox):
    with ThreadPoolExecutor(4) as pool:
        assert [stderr for _, stderr in pool.map(lambda _: sandbox.run(), range(4))] == [""] * 4
    assert sandbox.run() == (0, "")


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"CC": None, "PATH": ""}, "no C compiler is on the PATH"),
        ({"CC": "no-such-compiler"}, "CC names 'no-such-compiler'"),
        ({"CC": "false"}, "failed with status 1"),
    ],
)
def test_with_no_working_compiler_graphs_replay_with_one_warning(sandbox, env, cause):
    _, stderr = sandbox.run(**env)
    assert stderr.count("PerformanceWarning") == 1
    assert cause in stderr


def test_the_cache_is_bounded(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORRT_LITE_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MAX_FILES", 20)
    for number in range(50):
        disk_cache.store([f"key{number}"], b"binary %d" % number)
    assert 10 <= len(list(tmp_path.glob("*/*"))) <= 20


def test_a_forked_child_gets_threads_of_its_own():
    result = run_python("""
        import os, warnings, tensorrt_lite as rt
        warnings.simplefilter("ignore", DeprecationWarning)
        total, x = rt.function(lambda x: rt.sum(x * 2)), rt.ones(1 << 20)
        assert total(x).item() == 1 << 21
        if (child := os.fork()) == 0:
            os._exit(total(x).item() != 1 << 21)
        print(os.waitpid(child, 0)[1])
    """)
    assert (result.stdout, result.stderr) == ("0\n", "")
