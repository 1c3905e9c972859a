"""Files of version 1 load for ever. Never write the fixtures again; only add lines to the list of ops."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._saving.validation import find_op
from tests.saving import samples  # noqa: F401
from tests.support import ROOT, assert_close, assert_equal

FIXTURES = ROOT / "tests" / "fixtures"
# function-v1.safetensors is `step` of this "model.py", lowered with a rate of 0.5, and with the op in `samples`.
SOURCE = """\
weight, calls = rt.Variable([1.0, 2.0]), rt.Variable(0, trainable=False)
phase, half = rt.Variable([1j, 2.0]), rt.asarray([0.5, 3.0], dtype="bfloat16")
rng = rt.random.default_rng(7)
steep = rt.custom_gradient(lambda x: (x * x, lambda g: 10 * g * x))
def step(x, state, *, rate, mode):
    calls.assign_add(1)
    state["field"] += 1 - rate if rate < 1 else 0.0
    last, _ = rt.scan(lambda s, _: (s * weight, None), x, length=3)
    _, doubled = rt.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, 2 * s[1]), (rt.asarray(0), last))
    y = rt.cond(x[0] > 0, lambda: doubled, lambda: -doubled) + steep(x) + rt.stop_gradient(x)
    picked = stretch(x, half.astype("float64"), times=2)[state["at"]]
    return {"y": y, "rest": [picked, phase * 1j, rng.random(2), state["field"][1:], rate * 2, mode, None]}
"""


def test_every_op_keeps_its_name_its_inputs_and_its_params():
    for line in (FIXTURES / "saved-ops-v1.txt").read_text().splitlines():
        op = find_op(line.split()[0])
        inputs = "".join("*" if x[0] == "*" else "x" for x in op.input_names) or "-"
        assert " ".join([op.name, inputs, *sorted(op.params)]) == line


def test_a_stored_file_runs_and_differentiates():
    step, x, field = rt.load_function(FIXTURES / "function-v1.safetensors"), np.array([3.0, -1.0]), rt.zeros(3)

    def call(x, at=3):
        return step(x, {"field": field, "at": np.array([0, at])}, rate=0.25, mode="fast")

    result, weight = call(x), np.array([1.0, 2.0])
    picked, phase, draw, view, *plain = result["rest"]
    assert_close(result["y"], 4 * x * weight**3 + x * x + x)
    assert_equal(picked, [1.5, -3.0])
    assert_equal(phase, [-1, 2j])
    assert_equal(draw, rt.random.default_rng(7).random(2))
    view += 1
    assert field.tolist() == [0.75, 1.75, 1.75] and plain == [0.5, "fast", None] and step.name == "step"
    assert {name: x.trainable for name, x in step.variables.items()} == {"weight": True, "calls": False, "phase": True}
    assert step.variables["calls"].item() == 1

    by_x, by_weight = rt.grad(lambda x, _: call(x)["y"].sum(), (0, 1))(x, step.variables["weight"])
    assert_close(by_x, 4 * weight**3 + 10 * x)
    assert_close(by_weight, 12 * x * weight**2)
    with pytest.raises(IndexError) as caught:
        call(x, at=4)["y"].numpy()
    assert f"model.py:11: {SOURCE.splitlines()[10].strip()}" in str(caught.value)


def test_a_read_after_a_write_leads_to_its_own_call_and_no_earlier_one(tmp_path):
    # It holds `old = v * x; v.assign(3 * x); return (old + v * v).sum()`, where v is [1, 2].
    rt.save_function(tmp_path / "again", step := rt.load_function(FIXTURES / "rereading-v1.safetensors"))
    x, y = np.random.default_rng(0).normal(size=(2, 2))
    for f in (step, rt.load_function(tmp_path / "again")):
        by_x, by_y, by_v = rt.grad(lambda x, y, _, f=f: f(x) + f(y), (0, 1, 2))(x, y, f.variables["v"])
        assert_close(by_x, [1, 2] + 18 * x + 3 * y)
        assert_close(by_y, 3 * x + 18 * y)
        assert_close(by_v, 7 * x + 7 * y)
