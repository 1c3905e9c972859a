"""`einsum` and `pad` against NumPy's."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite import errors
from tests.ops.test_standard import DTYPES, agree, device, draw
from tests.support import assert_close, assert_equal

__all__ = ["device"]


def random_equation(seed):
    """Subscripts and shapes, with repeated letters, ellipses, and lengths of 0 and 1 among them."""
    random = np.random.default_rng(seed)
    lengths = dict(zip("abcDE", random.choice([0, 1, 2, 3], 5, p=[0.03, 0.12, 0.45, 0.4]).tolist(), strict=True))
    terms, shapes = [], []
    for _ in range(random.integers(1, 5)):
        own = {letter: length if random.random() < 0.9 else 1 for letter, length in lengths.items()}
        letters = random.choice(list(lengths), random.integers(4)).tolist()
        shape = [own[letter] for letter in letters]
        if random.random() < 0.3:
            place = random.integers(len(letters) + 1)
            letters.insert(place, "...")
            shape[place:place] = [(), (3,), (2, 1), (2, 3)][random.integers(4)]
        terms.append("".join(letters))
        shapes.append(tuple(shape))
    text = ",".join(terms)
    if random.random() < 0.7:
        kept = [letter for letter in lengths if letter in text and random.random() < 0.6]
        text += " -> " + "".join(random.permutation(kept + ["..."] * ("..." in text)))
    return text, shapes


def test_random_equations(device):
    for seed in range(400):
        text, shapes = random_equation(seed)
        arrays = [draw(shape, DTYPES[seed % len(DTYPES)], seed + i) for i, shape in enumerate(shapes)]
        if arrays[0].dtype == np.float16:
            arrays = [np.sign(array) for array in arrays]
        agree(lambda xp, *xs, text=text: xp.einsum(text, *xs), *arrays)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("iij->ji", [(2, 2, 3)]),
        ("ii", [(3, 3)]),
        ("...ij,...kj->...ik", [(2, 1, 2, 3), (2, 2, 3)]),
        ("bi,bi,j->jb", [(2, 3), (2, 3), (2,)]),
        ("ij,jjk,kl,l", [(2, 3), (3, 3, 2), (2, 2), (1,)]),
    ],
)
def test_einsum_under_transforms(text, shapes):
    def function(*xs):
        return rt.einsum(text, *xs)

    batch = [draw((2, *shape), "complex128", seed) for seed, shape in enumerate(shapes)]
    looped = np.stack([np.einsum(text, *[x[i] for x in batch]) for i in range(2)])
    assert_close(rt.function(rt.vmap(function))(*map(rt.asarray, batch)), looped)
    rt.check_gradients(function, [x[0] for x in batch], order=2)


def test_sublists_and_mixed_operands():
    x, y = draw((2, 3, 4), "int8"), draw((4, 3), "float32")
    agree(lambda xp, x, y: xp.einsum(x, [..., 27, 0], y, [0, 1]), x, y)
    agree(lambda xp, x, y: xp.einsum(x, [5, 1, 0], y, (0, 1), 2.5, [], [1, 5]), x, y)
    assert_equal(rt.einsum("i,i", rt.Variable([1.0, 2.0]), [3, 4]), np.array(11.0))
    ones = rt.ones(4096, dtype=rt.float16)
    assert_equal(rt.einsum("i,j,->", ones, ones, np.float16(2.0**-14)), np.float16(1024))


def test_a_chain_is_contracted_in_its_cheap_order():
    def chain(tall, wide, vector):
        return rt.einsum("ij,jk,k->i", tall, wide, vector)

    nodes = rt.function(chain).lower(rt.ones((50, 2)), rt.ones((2, 50)), rt.ones(50)).graph.nodes
    assert [np.prod(node.outputs[0].shape) for node in nodes if node.op == "matmul"] == [2, 50]


def test_einsum_gives_views_where_numpy_does(device):
    def write(xp, x):
        x = xp.asarray(x, copy=True)
        diagonal = xp.einsum("iji->ji", x[::-1])
        diagonal[1:] += 10
        xp.einsum("ijk->kij", x)[0, 1] = 7
        xp.einsum("ijk,->ijk", x, 1.0)[...] = 0
        return x, diagonal

    agree(write, draw((2, 3, 2)))


@pytest.mark.parametrize(
    "arguments",
    [
        ("ij,jk", np.ones((2, 3)), np.ones((2, 3))),
        ("ii", np.ones((1, 3))),
        ("i", np.ones((2, 3))),
        ("ijk...", np.ones((2, 3))),
        ("...,...", np.ones(2), np.ones(3)),
        ("...i->i", np.ones((2, 3))),
        ("i->ii", np.ones(2)),
        ("i->j", np.ones(2)),
        ("i,i", np.ones(2)),
        ("i-i", np.ones(2)),
        ("..i", np.ones(2)),
        ("...i...", np.ones(2)),
        (np.ones(2), [52]),
        (np.ones(2), "i"),
        (np.ones(2),),
    ],
)
def test_einsum_refuses_what_numpy_refuses(arguments):
    with pytest.raises((ValueError, TypeError)) as numpys:
        np.einsum(*arguments)
    with pytest.raises(numpys.type, match=r"^einsum: "):
        rt.einsum(*arguments)


PADS = [
    *[(mode, {}) for mode in ("constant", "edge", "reflect", "symmetric", "wrap", "linear_ramp")],
    *[(mode, {"stat_length": n}) for mode in ("maximum", "minimum", "mean", "median") for n in (None, (2, 3))],
    *[(mode, {"reflect_type": "odd"}) for mode in ("reflect", "symmetric")],
    ("constant", {"constant_values": 2.5}),
    ("constant", {"constant_values": ((1, 2), (3, 4))}),
    ("linear_ramp", {"end_values": (5, 2.5)}),
]


@pytest.mark.parametrize(("mode", "options"), PADS, ids=str)
def test_every_mode_of_pad(mode, options, device):
    for shape, widths in [((3, 4), 1), ((2, 3), ((0, 9), (14, 2))), ((1, 4), (3, 0)), ((4, 2), [[2], [0]])]:
        for dtype in ("uint8", "int64", "float32", "complex128"):
            x = draw(shape, dtype)
            assert_close(rt.pad(x, widths, mode, **options), np.pad(x, widths, mode, **options), ulps=4)
    agree(lambda xp, x: xp.pad(x, ((0, 0), (1, 2)), mode, **options), np.zeros((0, 3)))


@pytest.mark.parametrize(("mode", "options"), PADS, ids=str)
def test_pad_under_transforms(mode, options):
    def function(x):
        return rt.pad(x, ((1, 0), (2, 5)), mode, **options)

    batch = np.random.default_rng(0).normal(size=(2, 2, 3))
    looped = np.stack([np.pad(x, ((1, 0), (2, 5)), mode, **options) for x in batch])
    assert_close(rt.function(rt.vmap(function))(rt.asarray(batch)), looped)
    rt.check_gradients(function, [batch[0]])


@pytest.mark.parametrize(("mode", "keyword"), [("constant", "constant_values"), ("linear_ramp", "end_values")])
def test_the_values_to_pad_with_are_differentiable_and_not_traced_in(mode, keyword, device):
    def function(x, a, b):
        return [rt.pad(x, (1, 2), mode, **{keyword: values}) for values in (a, (a, b), ((a, 1.0), (2.0, b)))]

    x = draw((2, 3))
    rt.check_gradients(function, [x, np.array(0.3), np.array(-1.2)])
    traced = rt.function(function)
    for a, b in ((0.5, 2.0), (0.0, -1.0)):
        assert_close(traced(rt.asarray(x), a, b)[1], np.pad(x, (1, 2), mode, **{keyword: (a, b)}))
    assert traced.trace_count == 1


def test_a_constant_that_the_dtype_cannot_hold():
    agree(lambda xp, x: xp.pad(x, 1, constant_values=-1), np.zeros(1, np.uint8))
    for kind, value in ((OverflowError, 300), (ValueError, np.nan), (ValueError, (0, np.nan))):
        for xp in (np, rt):
            with pytest.raises(kind):
                xp.pad(np.zeros(1, np.int8), 1, constant_values=value)


def test_the_corners_of_pad(device):
    assert_equal(rt.pad(np.ones((1, 1)), {-1: (0, 2)}, "empty"), [[1.0, 0, 0]])
    assert_equal(rt.pad([1.0], 1, constant_values=-0.0), [-0.0, 1, -0.0])
    assert_equal(rt.pad([1.0, np.nan, 2], (0, 1), "median"), [1, np.nan, 2, np.nan])
    agree(lambda xp, x: [xp.pad(x, 2), xp.pad(x, 2, "edge")], np.array(1.0))
    agree(lambda xp, x: xp.pad(x, 1, constant_values=(1, 2)), np.zeros((0, 2)))
    agree(lambda xp, x: [xp.pad(x, 3, mode) for mode in ("constant", "wrap", "mean", "median")], draw((5,), "bool"))


@pytest.mark.parametrize(
    ("kind", "shape", "widths", "options"),
    [
        (errors.ArgumentError, (2,), -1, {}),
        (errors.ArgumentTypeError, (2,), 1.5, {}),
        (errors.ShapeError, (2,), (1, 2, 3), {}),
        (errors.ShapeError, (2,), 1, {"constant_values": (1, 2, 3)}),
        (errors.ShapeError, (0,), 1, {"mode": "edge"}),
        (errors.ArgumentError, (2,), 1, {"mode": "mirror"}),
        (errors.ArgumentError, (2,), 1, {"mode": "edge", "constant_values": 0}),
        (errors.ArgumentError, (2,), 1, {"mode": "reflect", "reflect_type": "both"}),
        (errors.ArgumentError, (2,), 1, {"mode": "maximum", "stat_length": 0}),
    ],
)
def test_pad_refuses_bad_input(kind, shape, widths, options):
    with pytest.raises(kind, match=r"^pad: "):
        rt.pad(rt.zeros(shape), widths, **options)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_the_gradient_of_a_half_that_is_repeated_is_rounded_once(mode):
    weights = np.random.default_rng(0).normal(size=(12, 12)).astype(np.float16)
    gradient = rt.grad(lambda x: rt.sum(rt.pad(x, 5, mode) * weights))(rt.ones((2, 2), dtype="float16"))
    sources = np.pad(np.arange(4).reshape(2, 2), 5, mode)
    exact = np.bincount(sources.ravel(), weights.ravel().astype(np.float64))
    np.testing.assert_array_equal(gradient.numpy().ravel(), exact.astype(np.float16), strict=True)
