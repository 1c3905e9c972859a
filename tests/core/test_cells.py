"""The variables of one step change together, whatever interrupts it or looks on."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorrt_lite as rt
from tensorrt_lite._core import cell


def counting(count):
    variables = [rt.Variable(0.0) for _ in range(count)]

    @rt.function
    def step():
        for variable in variables:
            variable.assign_add(1)

    return variables, step


@pytest.mark.parametrize(
    ("name", "block"), [("_set_arrays", contextlib.nullcontext), ("_set_states", rt.CancellationManager)]
)
def test_an_interrupt_between_two_variables_leaves_all_updated(name, block, monkeypatch):
    (variables, step), assign, interrupts = counting(3), getattr(cell, name), [KeyboardInterrupt]
    step()

    def cut_short(cells, *rest):
        assign(cells[:1] if interrupts else cells, *rest)
        if interrupts:
            raise interrupts.pop()

    monkeypatch.setattr(cell, name, cut_short)
    with pytest.raises(KeyboardInterrupt), block():
        step()
    assert [variable.item() for variable in variables] == [2, 2, 2]


def test_threads_lose_no_step_and_see_no_half_of_one():
    variables, step = counting(24)
    spread = rt.function(lambda: variables[0] - variables[-1])

    def work(_):
        return {(step(), spread().item())[1] for _ in range(300)}

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(work, range(3))) == [{0}] * 3
    finally:
        sys.setswitchinterval(interval)
    assert {variable.item() for variable in variables} == {900}
