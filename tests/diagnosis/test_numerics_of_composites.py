"""`check_numerics` judges a function of ours by its results, whatever its ops make and mask on the way."""

import cProfile
import math
import sys

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.numpy as tnp
from tensorrt_lite._compiler import body
from tensorrt_lite._compiler.replay import Replay
from tensorrt_lite._runtime import failures
from tensorrt_lite.errors import NumericsError

MATRICES = [
    [[0, 0], [0, 0]],
    [[1, 1], [1, 1]],
    [[1, 0], [0, 1]],
    [[0, -1], [2, 0.5]],
    [[1e300, 1e-300], [-1e300, 800]],
    [[-math.inf, 1], [0, -math.inf]],
    [[1e-320, 0], [1e-170, 1e-200]],
]
FUNCTIONS = {
    "softmax": rt.nn.softmax,
    "cross_entropy": lambda x: rt.nn.cross_entropy(x, rt.asarray([1, 0])),
    "gelu": rt.nn.gelu,
    "layer_norm": lambda x: rt.nn.layer_norm(x, None, None),
    "std": rt.std,
    "clip": lambda x: rt.clip(x, min=-1),
    "atan": rt.atan,
    "logsumexp": rt.special.logsumexp,
    "ndtr": rt.special.ndtr,
    "negative_norm": lambda x: rt.linalg.vector_norm(x, ord=-1),
    "eigvalsh": rt.linalg.eigvalsh,
    "svdvals": rt.linalg.svdvals,
    "det": rt.linalg.det,
    "cond": tnp.linalg.cond,
    "isclose": lambda x: rt.where(tnp.isclose(x, x), 1.0, x),
}


def forms_of(function):
    def total(x):
        return rt.sum(function(x))

    return {
        "value": lambda x: (total(x),),
        "gradient": rt.value_and_grad(total),
        "traced": rt.function(rt.value_and_grad(total)),
        "gradient of traced": rt.value_and_grad(rt.function(total)),
        "recomputed": rt.value_and_grad(rt.recompute_grad(total)),
        "forward": lambda x: rt.jvp(total, (x,), (rt.ones((2, 2)),)),
    }


class OpByOp(Replay):
    native = None


@pytest.mark.parametrize("name", FUNCTIONS)
def test_finite_results_never_stop_and_others_from_finite_inputs_always_do(name, monkeypatch):
    monkeypatch.setattr(body, "Executable", OpByOp)
    passed = 0
    for label, form in forms_of(FUNCTIONS[name]).items():
        for matrix in MATRICES:
            x = rt.asarray(matrix, dtype=rt.float64)
            try:
                expected = [y.numpy() for y in form(x)]
            except np.linalg.LinAlgError:
                # LAPACK refuses infinities, in the gradient's ops as well.
                failures.forget_unseen()
                continue
            if all(np.isfinite(y).all() for y in expected):
                with rt.check_numerics():
                    results = form(x)
                for result, wanted in zip(results, expected, strict=True):
                    np.testing.assert_allclose(result.numpy(), wanted, rtol=1e-12, err_msg=label)
                passed += 1
            elif np.isfinite(matrix).all():
                with pytest.raises(NumericsError), rt.check_numerics():
                    form(x)
    assert passed >= 6


def test_a_gradient_that_does_not_exist_is_found():
    with pytest.raises(NumericsError, match="gradient"), rt.check_numerics():
        rt.grad(lambda x: rt.linalg.eigh(x)[1][0, 1])(rt.eye(2))


def test_a_masked_infinity_leaves_pythons_profiler_in_place():
    x = rt.asarray([1e300])
    with cProfile.Profile(), rt.check_numerics():
        before = sys.getprofile()
        assert rt.grad(lambda x: rt.sum(rt.atan(x)))(x).item() == 0
        assert sys.getprofile() is before
