"""The coordination service, with no Ray and a clock that the test turns."""

import math
import random

import pytest

from tensorrt_lite import errors
from tensorrt_lite.distributed._service import Service

pytestmark = pytest.mark.not_core

A, B, C = TASKS = [f"/job:worker/task:{index}" for index in range(3)]


class World:
    def __init__(self):
        self.now = 0.0
        self.service = Service(10, lambda: self.now)
        self.service.set_members(dict.fromkeys(TASKS, "first"))

    def wait(self, seconds, beating=TASKS):
        for _ in range(int(seconds * 4)):
            self.now += 0.25
            for task in beating:
                self.service.heartbeat(task, "first")
            self.service.tick()

    def arrive(self, task, name="step", tasks=None, seconds=5):
        return self.service.barrier(task, "first", name, tasks, seconds)

    def states(self):
        return [state.state for state in self.service.view().tasks.values()]


@pytest.fixture
def world():
    return World()


def assert_failed(future, kind, message):
    with pytest.raises(kind, match=message):
        future.result(timeout=0)


def test_a_key_is_set_once_unless_overwritten(world):
    world.service.set("a", "1", False)
    with pytest.raises(errors.StateError, match=r"'a'.*overwrite=True"):
        world.service.set("a", "2", False)
    assert world.service.try_get("a") == "1"
    world.service.set("a", b"", True)
    assert world.service.get("a", 1) == b""
    with pytest.raises(errors.NotFoundError, match="no key 'b'"):
        world.service.try_get("b")


def test_each_reader_waits_for_its_key_until_its_own_deadline(world):
    hasty, patient, other = world.service.get("a", 1), world.service.get("a", math.inf), world.service.get("b", 9)
    world.wait(0.75)
    assert not hasty.done()
    world.wait(0.25)
    assert_failed(hasty, errors.DeadlineExceededError, "'a' within 1 s")
    world.service.set("a", "value", False)
    assert (patient.result(timeout=0), other.done()) == ("value", False)


def test_a_directory_is_what_lies_under_a_whole_name(world):
    for key in ("a/c/d", "a", "a/b", "ab", "b/a/b"):
        world.service.set(key, key.upper(), False)
    assert list(world.service.get_directory("a").items()) == [("a/b", "A/B"), ("a/c/d", "A/C/D")]
    world.service.delete("a")
    world.service.delete("absent")
    assert list(world.service.get_directory("")) == ["ab", "b/a/b"]


def test_a_barrier_opens_for_the_last_arrival_however_often_it_is_used(world):
    rng = random.Random(0)
    for _ in range(20):
        *early, last = members = rng.sample(TASKS, rng.randint(1, 3))
        waiting = [world.arrive(task, tasks=members) for task in early]
        assert not any(future.done() for future in waiting)
        assert {future.result(timeout=0) for future in [world.arrive(last, tasks=members), *waiting]} == {None}
    assert world.service._barriers == {}


def test_the_first_arrival_fixes_the_deadline_and_a_latecomer_shares_the_outcome(world):
    first = world.arrive(A, seconds=2)
    world.wait(1)
    second = world.arrive(B, seconds=100)
    world.wait(1)
    retries = [world.arrive(A), world.arrive(B)]
    for future in (first, second, world.arrive(C)):
        assert_failed(future, errors.DeadlineExceededError, f"'step': {C} did not arrive within 2 s")
    assert not any(future.done() for future in retries)
    assert {future.result(timeout=0) for future in [world.arrive(C), *retries]} == {None}


def test_cancelling_reaches_waiters_and_latecomers_and_no_other_barrier(world):
    with pytest.raises(errors.NotFoundError, match="no task is waiting"):
        world.service.cancel_barrier("step")
    waiting, other = world.arrive(A), world.arrive(A, "other")
    world.service.cancel_barrier("step")
    for future in (waiting, world.arrive(B)):
        assert_failed(future, errors.CancelledError, "'step' was cancelled")
    world.service.set_members(dict.fromkeys(TASKS, "first"))
    assert not other.done()
    assert not world.arrive(C).done()


def test_a_barrier_refuses_what_cannot_be_meant(world):
    with pytest.raises(errors.ArgumentError, match="there is no /job:ps/task:0"):
        world.arrive(A, tasks=[A, "/job:ps/task:0"])
    with pytest.raises(errors.ArgumentError, match="not among its tasks"):
        world.arrive(A, tasks=[B])
    with pytest.raises(errors.StateError, match="no longer"):
        world.service.barrier(A, "older", "step", None, 5)
    waiting = world.arrive(A, tasks=[A, B])
    with pytest.raises(errors.StateError, match="waiting at it already"):
        world.arrive(A, tasks=[A, B])
    for future in (world.arrive(B), waiting):
        assert_failed(future, errors.ArgumentError, "must agree")


def test_a_silent_task_is_lost_until_it_is_replaced(world):
    with_it, without_it = world.arrive(A, seconds=60), world.arrive(A, "pair", [A, B], 60)
    change = world.service.watch(world.service.view().version)
    world.wait(10, beating=[A, B])
    assert not change.done()
    world.wait(0.25, beating=[A, B])
    assert change.result(timeout=0).tasks[C].state == "lost"
    for future in (with_it, world.arrive(A, "later")):
        assert_failed(future, errors.DeviceLostError, f"{C} is lost.*heartbeats")
    assert not without_it.done()
    world.wait(1)
    world.service.set_members(dict.fromkeys(TASKS, "first"))
    assert world.states() == ["connected", "connected", "lost"]
    world.service.set_members({A: "first", B: "first", C: "second"})
    world.service.lose(C, "first", "news of the old process")
    assert world.states() == ["connected"] * 3


def test_a_pause_of_the_service_is_not_held_against_the_tasks(world):
    world.now += 3600
    world.service.tick()
    assert world.states() == ["connected"] * 3


def test_a_report_fails_its_tasks_barriers_and_is_counted_even_once_cleared(world):
    before, waiting = world.service.view(), world.arrive(A)
    world.service.report_error(B, "first", "bad shard")
    world.service.report_error(B, "first", "a consequence")
    assert world.service.view().tasks[B] == ("error", "first", "bad shard")
    assert_failed(waiting, errors.AbortedError, f"{B} reported an error: bad shard")
    world.service.set_members(dict.fromkeys(TASKS, "first"))
    after = world.service.watch(before.version)
    assert (world.states(), after.reports, "bad shard" in after.last_report) == (["connected"] * 3, 1, True)
    assert {future.result(timeout=0) for future in [world.arrive(task) for task in TASKS]} == {None}


def test_removing_a_task_fails_the_barriers_that_wait_for_it(world):
    waiting = world.arrive(A)
    world.service.set_members({A: "first", B: "first"})
    assert_failed(waiting, errors.DeviceLostError, f"{C} has left")
