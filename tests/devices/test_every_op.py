"""Each op gives on a custom, a parallel and a remote device what it gives on the CPU."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tests.doubles.devices import Boxing
from tests.support import assert_all_close
from tests.support.examples import CASES, results, sample


def with_gradients(case, arrays):
    xs = list(map(rt.asarray, arrays))
    floats = [x for x in xs if x.dtype.kind in "fc"]
    with rt.GradientTape() as tape:
        tape.watch(floats)
        ys = results(case, *xs)
    weights = [np.random.default_rng(1).standard_normal(y.shape) for y in ys]
    return [*ys, *tape.gradient(ys, floats, weights, "zero")]


@pytest.mark.parametrize("kind", ["custom", "parallel", "remote"])
def test_values_and_gradients_are_the_cpus(kind, tasks):
    devices = {
        "custom": rt.register_device("box", Boxing()),
        "parallel": rt.ParallelDevice(["cpu:0", "cpu:1"]),
        "remote": tasks.links[0].devices[0],
    }
    for case in [getattr(case, "values", [case])[0] for case in CASES]:
        arrays = sample(case)
        expected = with_gradients(case, arrays)
        with rt.device(devices[kind]):
            actual = with_gradients(case, arrays)
        assert {x.device for x in actual} == {devices[kind]}
        assert_all_close(actual, expected, label=case.op.name)
