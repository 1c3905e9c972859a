"""Threads, failures, cancellation and forks together: a short run of stress.py, and races that it can find."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorrt_lite as rt
from tensorrt_lite._runtime.checks import Check
from tests.runtime.test_process import posix_only, run
from tests.support import run_python

pytestmark = posix_only


def test_eight_threads_lose_nothing_and_never_hang():
    result = run_python("from tests.runtime import stress; stress.main(['inline', 'queued', 'gpu'], 2, 1)", timeout=600)
    assert (result.returncode, result.stderr) == (0, "")
    assert "fork=" in result.stdout


@pytest.mark.parametrize("inline_below", [0, None])
def test_an_update_is_not_dropped_because_another_thread_has_seen_its_error(inline_below):
    rt.set_default_context(rt.Context("cpu", inline_below=inline_below))
    total = rt.Variable([1.0])
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: total.assign_add(rt.take(rt.ones(1), rt.asarray([7])))).result()
        # As if that thread got its error between the read and the write of an `assign_add`.
        larger = total + 1
        assert isinstance(other.submit(rt.synchronize).exception(), IndexError)
    with pytest.raises(IndexError, match="7"):
        total.assign(larger)
    assert total.assign_add(1).item() == 2


def test_a_gpu_check_that_fails_while_it_is_looked_at_still_fails_what_follows(gpu, monkeypatch):
    picked, is_settled = rt.take(rt.ones(3), rt.asarray([7])), Check.is_settled.fget

    def after_another_thread(check):
        check.settle(wait=True)
        return is_settled(check)

    monkeypatch.setattr(Check, "is_settled", property(after_another_thread))
    with pytest.raises(IndexError, match="7"):
        (picked + 1).numpy()


def test_a_fork_waits_for_another_threads_import(tmp_path):
    (tmp_path / "slow.py").write_text("import __main__, time\n__main__.begun.set()\ntime.sleep(0.2)\nanswer = 42")
    code = f"""
        sys.path.append({str(tmp_path)!r})
        begun = threading.Event()
        threading.Thread(target=__import__, args=["slow"]).start()
        begun.wait()
        if os.fork() == 0:
            signal.alarm(20)
            from slow import answer
            print(answer, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert run(code) == (0, ["42"], "")


def test_a_forked_child_never_has_half_of_another_threads_step():
    code = """
        from tensorrt_lite._core import cell
        params = [rt.Variable(0.0) for _ in range(2)]
        optimizer, begun = rt.optim.SGD(params, 1.0), threading.Event()
        def slowly(assign):
            def in_two_parts(cells, *rest):
                assign(cells[:1], *rest)
                begun.set()
                time.sleep(0.05)
                assign(cells, *rest)
            return in_two_parts
        cell._set_states, cell._set_arrays = slowly(cell._set_states), slowly(cell._set_arrays)
        threading.Thread(target=optimizer.update, args=[[-1.0, -1.0]]).start()
        begun.wait()
        if os.fork() == 0:
            print(optimizer.step_count.item(), *[param.item() for param in params], flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert run(code) == (0, ["1", "1.0", "1.0"], "")


def test_a_forked_child_finds_the_locks_of_other_threads_open_and_keeps_its_own():
    code = """
        from tensorrt_lite._base.locks import new_lock
        theirs, ours = new_lock(), new_lock()
        holder = threading.Thread(target=lambda: (theirs.acquire(), taken.set(), time.sleep(30)), daemon=True)
        taken = threading.Event()
        holder.start()
        taken.wait()
        with ours:
            if os.fork() == 0:
                probe = threading.Thread(target=lambda: print(ours.acquire(blocking=False), flush=True))
                print(theirs.acquire(blocking=False), flush=True)
                probe.start()
                probe.join()
                os._exit(0)
        assert os.wait()[1] == 0
    """
    assert run(code) == (0, ["True", "False"], "")
