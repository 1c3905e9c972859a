"""A fault that is planted in a user's code is reported with that line, wherever the code runs."""

import contextlib
import traceback

import pytest

import tensorrt_lite as rt
from tensorrt_lite.errors import NumericsError, ShapeError
from tests.support.planted import assert_names_planted_line, eager_and_traced, planted_line

pytestmark = pytest.mark.usefixtures("mode")


def bad_index(x):
    positions = rt.astype(x * 0, rt.int64) + 7
    picked = x[positions]  # planted
    return picked * 2


def nan(x):
    shifted = x * x - 100
    root = rt.sqrt(shifted)  # planted
    return root * 2


def shape_error(x):
    other = rt.concat([x, x])
    total = x + other  # planted
    return total * 2


def plainly(fault):
    return lambda x: fault(x + 1) - 1


def under_grad(fault):
    return rt.grad(lambda x: rt.sum(fault(x)))


def under_vmap(fault):
    return lambda x: rt.vmap(fault)(rt.stack([x, x]))


def in_a_backward_rule(fault):
    @rt.custom_gradient
    def doubled(x):
        return x * 2, fault

    return rt.grad(lambda x: rt.sum(doubled(x) * x))


def in_a_scan(fault):
    return lambda x: rt.scan(lambda state, _: (fault(state), None), x, length=3)[0]


def in_the_gradient_of_a_scan(fault):
    return under_grad(lambda x: rt.scan(lambda state, _: (fault(state), None), x, length=4, checkpoint=True)[0])


def in_a_branch(fault):
    return lambda x: rt.cond(x[0] > 0, fault, lambda x: x, x)


def in_a_while_loop(fault):
    return lambda x: rt.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, fault(s[1])), (0, x))[1]


PLACES = [
    plainly,
    under_grad,
    under_vmap,
    in_a_backward_rule,
    in_a_scan,
    in_the_gradient_of_a_scan,
    in_a_branch,
    in_a_while_loop,
]


@eager_and_traced
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("fault", "kind"), [(bad_index, IndexError), (nan, NumericsError), (shape_error, ShapeError)])
def test_the_message_names_the_planted_line(fault, kind, place, wrap):
    function, x = wrap(place(fault)), rt.asarray([1.0, 2.0, 3.0])
    with pytest.raises(kind) as caught, rt.check_numerics() if fault is nan else contextlib.nullcontext():
        function(x).numpy()
        rt.synchronize()
    assert_names_planted_line(caught.value, fault)
    # The loop may have gone on to fail again.
    for _ in range(8):
        with contextlib.suppress(IndexError):
            rt.synchronize()
    if fault is shape_error:
        innermost = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__][-1]
        assert innermost.lineno == planted_line(fault)
