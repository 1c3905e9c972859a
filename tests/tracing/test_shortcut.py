"""The one shortcut of a traced call serves every way of calling."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._autodiff.runner import Runner
from tests.support import assert_equal


def test_every_kind_of_warm_call_takes_the_shortcut(monkeypatch):
    total, x = rt.Variable(np.zeros(3)), rt.ones(3)

    class Model:
        @rt.function
        def step(self, batch, scale=1):
            total.assign_add(batch["x"] * scale)

    model = Model()
    program = model.step.lower({"x": x}, 0.5)

    def call_each_way():
        model.step(batch={"x": x})
        model.step({"x": np.ones(3)}, 2.0)
        program({"x": x}, 4.0)

    call_each_way()
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "call", lambda *_: pytest.fail("The call went down the chain."))
        call_each_way()
    assert_equal(total, np.full(3, 14.0))


@pytest.mark.parametrize("finish", [lambda x: x * 2, lambda x: rt.sort(x * 2)], ids=["one-call", "with-a-fallback"])
def test_generated_code_is_given_packed_arrays(finish):
    numbers = np.arange(12.0)
    unaligned = np.frombuffer(bytearray(1) + numbers[:6].tobytes(), offset=1)
    executable = rt.function(finish).lower(numbers[:6])._routine.runner.run
    for array in [numbers[::2], np.broadcast_to(3.0, 6), unaligned]:
        assert executable([array])[0].tolist() == (array * 2).tolist()
