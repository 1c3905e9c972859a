"""One declaration is all that a new op needs."""

import json

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._core.dispatch import apply
from tensorrt_lite._core.op import BROADCASTS, LINEAR, REGISTRY, Op
from tensorrt_lite._core.schema import COUNT
from tests.saving.samples import drawn, opened, save, sealed
from tests.support import assert_close


@pytest.fixture
def differences():
    """`x[..., lag:] - x[..., :-lag]`, and the calls of its kernel."""
    calls = []

    def kernel(xp, x, *, lag):
        calls.append(x.shape)
        return x[..., lag:] - x[..., :-lag]

    def gradient(g, lag):
        gap = rt.zeros((*g.shape[:-1], lag), dtype=g.dtype)
        return rt.concat([gap, g], axis=-1) - rt.concat([g, gap], axis=-1)

    def lower(to, x, *, lag):
        *rows, length = to.result.shape

        def from_(start):
            return to.view(x, lambda layout: layout.slice((*[(0, n, 1) for n in rows], (start, length, 1))))

        return to.map("{W}{late} - {early}", {"late": from_(lag), "early": from_(0)})

    op = Op(
        "differences",
        params={"lag": COUNT.where("a lag within a row", lambda lag, x, _: x.shape and 0 < lag <= x.shape[-1])},
        infer=lambda x, lag: Spec((*x.shape[:-1], x.shape[-1] - lag), x.dtype),
        kernel=kernel,
        vjp=[gradient],
        jvp=LINEAR,
        batch=BROADCASTS,
        lower=lower,
    )
    yield (lambda x: rt.sin(apply(op, x, lag=2))), calls
    del REGISTRY[op.name]


X = drawn(3, 7)
EXPECTED = np.sin(X[:, 2:] - X[:, :-2])


def test_it_is_differentiated_and_batched(differences):
    f, _ = differences
    rt.check_gradients(f, (X,), order=2, modes=("reverse", "forward"), traced=False)
    assert_close(rt.vmap(f)(X), EXPECTED)


def test_it_fuses_with_its_neighbours(differences):
    f, calls = differences
    program = rt.function(f).lower(X)
    assert_close(program(X), EXPECTED)
    assert not calls and len(program.kernels("c")) == len(program.kernels("cuda")) == 1


def test_it_is_saved_and_loaded_and_a_file_is_held_to_its_schema(differences, tmp_path):
    f, _ = differences
    path = save(tmp_path / "f", f, X)
    loaded = rt.load_function(path)
    assert_close(loaded(X), EXPECTED)
    assert_close(rt.grad(lambda x: loaded(x).sum())(X), rt.grad(lambda x: f(x).sum())(X))

    document, arrays = opened(path)
    path.write_bytes(sealed(json.dumps(document).replace('"lag": 2', '"lag": 8'), arrays))
    with pytest.raises(rt.errors.FormatError, match="a lag within a row as lag, got 8"):
        rt.load_function(path)
