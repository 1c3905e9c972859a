"""Small, untimed forms of benchmarks/scale.py. autodiff/test_tape.py has the long tape."""

import gc
import sys

import pytest

import tensorrt_lite as rt
from benchmarks import scale
from tests.support import assert_close


def live_blocks():
    # The cache of attribute lookups holds a few thousand names, and takes long to fill.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    return sys.getallocatedblocks()


@pytest.mark.parametrize("name", scale.TRAININGS)
def test_training_steps_leave_no_object_behind(name):
    assert scale.TRAININGS[name](500, used=live_blocks) < 0.5


def test_a_trace_that_is_deeper_than_pythons_stack_has_its_gradient():
    x, ops, gradient = scale.start(), sys.getrecursionlimit() + 200, rt.grad(scale.chain)
    assert_close(rt.function(gradient)(x, ops), gradient(x, ops))
