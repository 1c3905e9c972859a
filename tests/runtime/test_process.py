"""Import, exit, Ctrl-C and fork, each in a process of its own."""

import os
import signal
import sys
import textwrap

import pytest

import tensorrt_lite as rt
from tensorrt_lite._runtime import room
from tests.support import run_python

PRELUDE = """
import os, signal, sys, threading, time, warnings
import numpy as np
import tensorrt_lite as rt
from tests.support.gates import Gate, hook, on_wait
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
rt.set_default_context(rt.Context("cpu", inline_below=0))
x = rt.ones(3)
rt.synchronize()
"""

posix_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")


def run(code):
    result = run_python(PRELUDE + textwrap.dedent(code))
    return result.returncode, result.stdout.split(), result.stderr


def test_importing_starts_no_thread_and_loads_nothing_heavy():
    result = run_python(
        """
        import sys, threading
        asked = set()
        class Spy:
            def find_spec(name, *_):
                asked.add(name)
        sys.meta_path.insert(0, Spy)
        import tensorrt_lite as rt
        assert "numpy" in asked and not asked & {"cupy", "ml_dtypes", "scipy", "asyncio", "torch", "jax"}, asked
        assert (rt.ones(3) + 1).sum().item() == 6
        assert threading.active_count() == 1 and "cupy" not in asked
        """
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_exit_finishes_what_is_queued():
    code = """
        gate = Gate()
        hook(lambda: print("finished"), gate.hold(x))
        # The gate opens only once something waits, which can only be the exit.
        opener = on_wait(gate.open)
        opener.__enter__()
    """
    assert run(code) == (0, ["finished"], "")


def test_exit_prints_the_errors_that_nobody_saw():
    status, _, errors = run("""
        rt.take(x, rt.asarray([7])) + 1
        try:
            rt.take(x, rt.asarray([8])).numpy()
        except IndexError:
            pass
    """)
    assert (status, errors.count("Index 7"), errors.count("Index 8")) == (1, 1, 0)


LOSSES = {
    "update": "rt.Variable(x).assign_add(rt.take(x, rt.asarray([7])))",
    "file": "rt.io.open('lost', 'w').write('text')",
    "checkpoint": "os.makedirs('run/checkpoint-00000001.safetensors'); rt.CheckpointManager('run').save(1, x)",
}


@posix_only
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_process_that_lost_work_fails_after_an_orderly_exit(loss, tmp_path):
    code = f"""
        import multiprocessing
        def lose(folder):
            os.mkdir(folder), os.chdir(folder)
            {loss}
        child = multiprocessing.get_context("fork").Process(target=lose, args=["child"])
        child.start(), child.join()
        print(child.exitcode)
        lose("parent")
    """
    done = run_python("import atexit; atexit.register(print, 'last')" + PRELUDE + textwrap.dedent(code), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "1\nlast\n"), done.stderr


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 1),
        ("del file; rt.io.write('out', 'again')", 0),
        ("atexit.register(file.close)", 0),
        ("\nclass Log:\n def __del__(self): self.file.close()\nlog = Log(); log.file = file; del file", 0),
    ],
)
def test_a_file_that_is_open_at_the_end_is_a_loss(ending, status, tmp_path):
    done = run_python(f"import atexit, tensorrt_lite as rt; file = rt.io.open('out', 'w'); {ending}", cwd=tmp_path)
    assert (done.returncode, os.listdir(tmp_path)) == (status, [] if status else ["out"]), done.stderr


@pytest.mark.parametrize(
    "holding",
    [
        "threading.Thread(target=lambda: time.sleep(60), daemon=True).start()",
        "logging.basicConfig(stream=file); del file",
    ],
)
def test_so_is_a_file_that_python_never_finalizes(holding, tmp_path):
    code = f"import logging, threading, time, tensorrt_lite as rt; file = rt.io.open('out', 'w'); {holding}"
    done = run_python(code, cwd=tmp_path)
    assert (done.returncode, (tmp_path / "out").exists()) == (1, False)
    assert "'out' was not written" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_what_cannot_fit_is_refused_before_it_is_begun():
    code = """
        import resource
        cap = os.sysconf("SC_PAGESIZE") * int(open("/proc/self/statm").read().split()[0]) + (1 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        row = rt.ones(20_000)
        layers = [lambda: rt.nn.Linear(10**5, 10**5), lambda: rt.nn.Embedding(10**6, 200)]
        for make in [*layers, lambda: row[:, None] * row]:
            try:
                rt.synchronize(make())
            except rt.errors.OutOfMemoryError as error:
                print("GiB are free" in str(error))
        print(rt.memory_stats()["bytes_in_use"] < 1 << 28, rt.memory_stats()["bytes_free"] < 1 << 30)
    """
    assert run(code) == (0, ["True"] * 5, "")


@pytest.mark.parametrize(
    "make",
    [lambda x: x @ x.T, lambda x: x * x.T, lambda x: x + x.numpy().T, lambda x: rt.eye(2, dtype=x.dtype)[x, x.T]],
)
def test_a_large_result_of_small_operands_is_weighed(make, monkeypatch):
    column = rt.zeros((5000, 1), dtype=rt.int64) * 1
    monkeypatch.setattr(room, "free_bytes", lambda **_: 1000)
    with pytest.raises(rt.errors.OutOfMemoryError, match="GiB are free"):
        rt.synchronize(make(column))


def test_a_containers_limit_counts_and_its_cached_files_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(room, "_GROUPS", tmp_path)
    for name, text in {"max": "9000\n", "current": "8000\n", "stat": "active_file 200\ninactive_file 30\n"}.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert room.free_bytes() == 1230
    (tmp_path / "memory.max").write_text("max\n")
    assert room.free_bytes() > 9000


def test_a_new_thread_is_in_none_of_its_parents_blocks():
    code = """
        variable = rt.Variable(2.0)
        def work():
            print(rt.ones(1).device, float(variable * 3))
        with rt.Context("cpu", logical_cpus=2), rt.device("cpu:1"), rt.GradientTape(), rt.transfer_guard("raise"):
            (thread := threading.Thread(target=work)).start(), thread.join()
    """
    # From Python 3.14 this gives what free-threaded builds do unasked.
    done = run_python(PRELUDE + textwrap.dedent(code), env={"PYTHON_THREAD_INHERIT_CONTEXT": "1"})
    assert (done.stdout, done.stderr) == ("cpu:0 6.0\n", "")


@posix_only
def test_ctrl_c_in_an_endless_loop_is_one_keyboard_interrupt():
    code = """
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        step = lambda x: rt.tanh(x * 2 + 1)
        for settings in [{}, {"inline_below": 0, "max_in_flight": 4}, {"inline_below": 0, "execution": "sync"}]:
            rt.set_default_context(rt.Context("cpu", **settings))
            for function in (step, rt.function(step)):
                function(x).numpy()
                for turn in range(20):
                    try:
                        signal.setitimer(signal.ITIMER_REAL, 0.002 + turn / 10000)
                        while True:
                            x = function(x)
                    except KeyboardInterrupt:
                        rt.synchronize(x)
                    rt.synchronize()
                    assert (rt.asarray(1) + 1).item() == 2
    """
    assert run(code) == (0, [], "")


@posix_only
@pytest.mark.parametrize("is_caught", [False, True])
def test_exit_after_ctrl_c_cancels_the_queue(is_caught):
    status, output, errors = run(f"""
        def interrupt_the_wait():
            main = threading.main_thread().ident
            while sys._current_frames()[main].f_code.co_qualname != "Task.wait":
                time.sleep(0.01)
            signal.pthread_kill(main, signal.SIGINT)

        gate = Gate()
        hook(lambda: print("ran"), gate.hold(x))
        opener = on_wait(gate.open)
        try:
            threading.Thread(target=interrupt_the_wait).start()
            rt.synchronize()
        except KeyboardInterrupt:
            opener.__enter__()
            if not {is_caught}:
                raise
    """)
    assert (status, output) == (0 if is_caught else -signal.SIGINT, [])
    assert errors.count("KeyboardInterrupt") == (not is_caught)
    assert "Cancelled" not in errors


@posix_only
def test_a_forked_child_uses_the_cpu_and_finishes_what_was_queued():
    code = """
        traced = rt.function(lambda x: rt.tanh(x).sum())
        large = rt.ones(1 << 20)
        expected = traced(large).item()
        rt.take(x, rt.asarray([9]))
        variable = rt.Variable(x)
        for _ in range(50):
            large = large + 1
        variable.assign_add(large[:3])
        if (child := os.fork()) == 0:
            rt.synchronize()
            print(variable.numpy()[0], traced(large - 50).item() == expected)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        print(variable.numpy()[0])
        try:
            rt.synchronize()
        except IndexError:
            print("raised")
    """
    assert run(code) == (0, ["52.0", "True", "52.0", "raised"], "")


@posix_only
def test_a_forked_child_gets_a_clear_error_for_a_gpu():
    code = """
        from tests.doubles import cupy_double
        cupy_double.install()
        on_gpu = x.to_device("gpu:0")
        with Gate() as gate:
            queued = gate.hold(on_gpu) + 1
            if (child := os.fork()) == 0:
                with rt.Context("auto"):
                    print((rt.ones(1) + 1).item())
                rt.synchronize()
                for use in (on_gpu.numpy, queued.numpy, lambda: on_gpu + 1, lambda: rt.ones(1, device="gpu:1")):
                    try:
                        use()
                    except rt.errors.DeviceLostError as error:
                        print("spawn" in str(error))
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        print(queued.sum().item())
    """
    assert run(code) == (0, ["2.0", *["True"] * 4, "6.0"], "")
