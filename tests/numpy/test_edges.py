"""The drop-in's refusals, its derivatives at zeros and ties, and its borders with the host and with CuPy."""

import io
import operator
import pickle
import warnings

import numpy as np
import pytest

import tensorrt_lite as rt
import tensorrt_lite.cupy as tcp
import tensorrt_lite.numpy as tnp
from tensorrt_lite import errors
from tensorrt_lite._numpy import products
from tests.doubles import dry_cupy
from tests.gpu.test_dry import use_gpu
from tests.numpy.calls import CALLS, Call, parse
from tests.numpy.test_functions import as_tensors, assert_same_numbers, by_numpy, with_writes
from tests.support import assert_close, assert_equal, run_python

MISTAKES = """
add(a, u); add(a, b, out=v); add(a, b, out=i); add(a, b, out=[]); add(a); add(a, b, where=i); sin(a, dtype=int)
add(a, f, casting="no"); subtract.reduce(nil); less.reduce(a); sum(a, 0, out=u); max(a, where=m); nanargmax(odd[6:])
std(a, ddof=1, correction=1); average(a, weights=v); average(v, weights=v * 0); cov(t); cov(a, fweights=p)
cov(a, aweights=-p); quantile(a, 1.5); percentile(a, [5, -1]); quantile(z, 0.5); histogram(odd); histogram(a, 0)
histogram(a, [1, 0]); histogram(a, 2, (1, 0)); histogram(a, weights=v); bincount(i[0] - 20); bincount(v)
digitize(a, [0, 2, 1]); take(a, [12]); take(a, v); take(a, k, mode="loop"); choose(k, [1, 2]); unravel_index(k, (2,))
ravel_multi_index((k, k - 1), (3, 3)); put(v, [4], 1); putmask(a, m[0], 1); copyto(k, v); copyto(k, 0.5)
fill_diagonal(v, 0); fill_diagonal(t, 0); diag(t); split(w, 2); array_split(w, 0); vsplit(v, 2); delete(v, 4)
insert(v, 9, 0); block([[a], b]); concatenate([a, b], dtype=int); select([v], [1]); select([m], []); where(m, a)
rot90(a, 1, (0, 0)); fliplr(v); reshape(a, 12, "Z"); partition(v, 4); sort(v, kind="best"); cross(v, v); dot(a, a)
convolve(a, v); convolve(v, nil[:, 0]); convolve(v, v, "half"); gradient(v[:1]); gradient(a, u, u); gradient(a, 1, 2, 3)
interp(a, u, v); polyfit(u, v, 1); polyder(v, -1); geomspace(0, 1); a.astype(int, casting="safe"); a.fill(v); a.item()
clip(a, 0, 1, min=0); meshgrid(u, v, sparse=True, indexing="yx"); lib.stride_tricks.sliding_window_view(v, 5)
"""


@pytest.mark.parametrize("call", parse(MISTAKES))
def test_what_numpy_refuses_is_refused_in_our_words(call):
    with pytest.raises((ValueError, TypeError, IndexError, ZeroDivisionError)):
        by_numpy(call)
    tensors = as_tensors(call)
    with pytest.raises(errors.Error):
        rt.synchronize(call.run(tnp, tensors), *tensors.values())


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("sort(a, order='field')", "order"),
        ("histogram(a, 'auto')", "bins"),
        ("quantile(v, 0.5, weights=p, method='inverted_cdf')", "weights"),
        ("quantile(v, 0.5, method='closest_observation')", "method"),
        ("add(a, b, signature='dd->d')", "signature"),
        ("matmul(q, q, axes=[(0, 1)] * 3)", "axes"),
        ("pad(a, 1, print)", "mode"),
        ("r_['0,2', v]", "directive"),
        ("errstate(divide='raise')", "divide"),
        ("seterr('raise')", "all"),
        ("load('file.npy', 'r')", "mmap_mode"),
    ],
)
def test_an_option_that_is_not_supported_is_named(text, option):
    call = Call(text, "")
    with pytest.raises(errors.UnsupportedError, match=f"`{option}`"):
        call.run(tnp, as_tensors(call))


@pytest.mark.parametrize(("name", "hint"), [("roots", "x.numpy"), ("asnumpy", "tensorrt_lite.cupy"), ("sinn", "NumPy")])
def test_a_missing_name_says_what_to_do(name, hint):
    with pytest.raises(AttributeError, match=f"'{name}'.*{hint}"):
        getattr(tnp, name)


AT_ZEROS = """
sinc(x); exp2(x); fmod(x, 3); modf(x / 2); deg2rad(x); logaddexp2(x, 0); vander(x); polyval(x, x); polyder(x)
convolve(x, x); kron(x, x); cov(x, x * x); var(x, where=[True] * 4); nanprod(x); multiply.accumulate(x); unwrap(x)
interp(x, [-1, 0, 1, 2], [0, 3, 6, 9]); divide(1, x + 2, out=zeros(4), where=[True, False] * 2); angle(x - 2j)
average(x, weights=x); trapezoid(x, x); linspace(x, 0, 3); median(x[0] * ones(3)); multiply.at(x, [0, 0, 2], x[1:] * 1)
"""


@pytest.mark.parametrize("call", parse(AT_ZEROS))
def test_derivatives_are_right_at_zeros_and_ties(call):
    function = with_writes(call, ["x"])
    rt.check_gradients(function, [np.array([0.0, 1, 1, 0])], order=2, modes=("reverse", "forward"), traced=False)


def test_what_a_mask_leaves_out_gets_a_gradient_of_zero():
    def slope(function, *numbers):
        return rt.grad(lambda x: function(x).sum())(rt.asarray(numbers)).tolist()

    assert slope(lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0), 0.0, 2.0) == [0, -0.25]
    assert slope(lambda x: np.sqrt(x, where=x > 0), -1.0, 4.0) == [0, 0.25]
    assert slope(np.nanstd, 1.0, np.nan, 1.0) == [0, 0, 0]
    assert slope(lambda x: np.interp(x, [0, 1], [0, 2]), -np.inf, 0.5, np.inf) == [0, 2, 0]
    assert slope(lambda x: np.fmax(x, x[::-1]), 1.0, np.nan) == [2, 0]


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolutions_of_all_small_lengths_in_several_blocks(mode, monkeypatch):
    monkeypatch.setattr(products, "_BLOCK", 12)
    random = np.random.default_rng(0)
    for lengths in np.ndindex(6, 6):
        x, y = (random.integers(-9, 9, length + 1) for length in lengths)
        assert_equal(tnp.convolve(x, y, mode), np.convolve(x, y, mode))
        assert_equal(tnp.correlate(x, y, mode), np.correlate(x, y, mode))


def test_composed_functions_give_the_same_when_compiled():
    chosen = "nanmedian nanvar histogram( interp( unwrap gradient( convolve fmod nanargmax maximum.at digitize"
    calls = [next(call for call in CALLS if call.name.startswith(name)) for name in chosen.split()]

    def run_all():
        return [with_writes(call, [])() for call in calls]

    assert_same_numbers(rt.function(run_all)(), run_all())
    with pytest.raises(errors.ArgumentError, match="all NaN"):
        rt.synchronize(rt.function(np.nanargmax)(rt.full(2, np.nan)))


def test_read_only_views_follow_their_base():
    x = tnp.zeros((2, 2))
    windows, line = np.lib.stride_tricks.sliding_window_view(x, 2, 1), x.diagonal()
    x[0] = 5
    assert (windows.tolist(), line.tolist()) == ([[[5, 5]], [[0, 0]]], [5, 0])


def test_files_hold_arrays_and_give_tensors(tmp_path):
    array, file = np.arange(6.0).reshape(2, 3), io.StringIO()
    x = rt.asarray(array)
    np.save(tmp_path / "one.npy", x)
    tnp.savez(tmp_path / "two.npz", x, names=np.array(["text"]))
    np.savez_compressed(tmp_path / "three.npz", x=x)
    np.savetxt(file, x)
    x.tofile(tmp_path / "raw")
    assert_equal(tnp.load(tmp_path / "one.npy"), array)
    assert_equal(tnp.loadtxt(file.getvalue().splitlines()), array)
    assert_equal(tnp.fromfile(tmp_path / "raw"), array.ravel())
    with tnp.load(tmp_path / "two.npz") as two, tnp.load(tmp_path / "three.npz") as three:
        assert_equal(two["arr_0"] + three["x"], 2 * array)
        assert (list(two), two["names"].tolist()) == (two.files, ["text"])


def test_what_holds_no_numbers_works_on_tensors():
    x = tnp.ones(2, tnp.float32)
    assert isinstance(x, tnp.ndarray) and isinstance(tnp.add, tnp.ufunc) and tnp.issubdtype(x.dtype, tnp.floating)
    with tnp.errstate(divide="ignore"):
        assert tnp.geterr()["divide"] == "ignore"
        tnp.testing.assert_array_equal(x / 0, [tnp.inf] * 2)
    for check in ("allclose", "almost_equal", "array_almost_equal", "array_equal", "equal"):
        getattr(tnp.testing, f"assert_{check}")(x, x)
        with pytest.raises(AssertionError):
            getattr(tnp.testing, f"assert_{check}")(x, x + 1)


def test_a_ufunc_can_be_transformed_and_pickled():
    assert (
        rt.grad(tnp.sin)(0.0) == rt.vmap(tnp.add)(rt.ones(1), rt.zeros(1)) == rt.function(tnp.exp2)(rt.zeros(())) == 1
    )
    assert pickle.loads(pickle.dumps(tnp.fmax)) is tnp.fmax


def test_the_drop_in_is_imported_at_first_use():
    code = """
        import sys, numpy, tensorrt_lite as rt
        def loaded(*names): return any(name.startswith(names) for name in sys.modules)
        x = rt.ones(2) * 2
        assert not loaded("tensorrt_lite._numpy", "tensorrt_lite.numpy")
        x.flat = 3
        assert numpy.sum(x) == 6 and loaded("tensorrt_lite.numpy")
        assert not loaded("tensorrt_lite.numpy.", "tensorrt_lite.linalg", "tensorrt_lite.special", "scipy")
    """
    assert run_python(code).stderr == ""


def test_printing_downloads_only_what_it_shows(gpu, monkeypatch):
    x, sizes = rt.zeros((300, 300)), []
    backend = type(x.device._backend)
    download = backend.download
    monkeypatch.setattr(backend, "download", lambda self, array: (sizes.append(array.size), download(self, array))[1])
    assert str(x) == str(np.zeros((300, 300)))
    assert sizes == [49]


def beside_cupy(cupy):
    """What comes of arrays and tensors together. It needs no values, so it runs on dry CuPy too."""
    array, found = cupy.asarray(np.ones((2, 2))), set()
    names = "add sub mul truediv floordiv mod pow matmul lt le eq ne ge gt"
    for x in (rt.ones((2, 2)), rt.ones((2, 2), device="cpu")):
        for function in [*[getattr(operator, name) for name in names.split()], lambda x, y: np.concatenate([x, y])]:
            found |= {(type(y), str(y.device)) for y in (function(x, array), function(array, x))}
    assert found == {(rt.Tensor, "gpu:0")}
    assert rt.grad(lambda x: (array * x).sum())(rt.ones((2, 2))).shape == (2, 2)
    for write in (
        operator.iadd,
        lambda array, x: tnp.add(x, 1, out=array),
        lambda array, x: np.add(array, x, out=array),
    ):
        assert write(array, rt.ones((2, 2))) is array
        with pytest.raises(errors.GradientCutError):
            rt.grad(lambda x: (write(array, x), x.sum())[1])(rt.ones((2, 2)))  # noqa: B023
    assert [tcp.get_array_module(*xs) for xs in ([array, rt.ones(1)], [1, array], [np.ones(1)])] == [tcp, cupy, np]
    assert type(tcp.asnumpy(array)) is type(tcp.asnumpy(rt.ones(2))) is type(rt.ones(2).get()) is np.ndarray
    assert str(rt.asarray(np.zeros((50, 50)))).count("...") == 7
    return array


def test_cupys_arrays_go_on_either_side(gpu):
    array = beside_cupy(gpu)
    assert tcp.asnumpy(array).tolist() == [[3, 3], [3, 3]]
    assert_close(rt.grad(lambda x: (array * x).sum())(rt.ones(2)), np.full(2, 6.0))
    assert_close(tnp.cov(array - rt.eye(2)), np.cov(3 - np.eye(2)))


def beside_dry_cupy(log):
    import cupy

    use_gpu()
    beside_cupy(cupy)


def test_real_cupy_treats_tensors_as_its_double_does():
    dry_cupy.run(f"{__name__}:beside_dry_cupy")


@pytest.mark.parametrize("wrap", [lambda f: f, rt.function], ids=["eager", "traced"])
@pytest.mark.parametrize(("name", "sign"), [("maximum", 1), ("minimum", -1), ("fmax", 1), ("fmin", -1)])
def test_ties_share_equally_however_an_extremum_is_folded(wrap, name, sign):
    fold, w = getattr(tnp, name), np.random.default_rng(0).standard_normal(5)
    x, places = sign * np.array([2.0, 2, 1, 2, 5]), np.array([1, 0, 1, 1, 2])

    def scattered(x):
        target = x[:3] * 1
        fold.at(target, places, x)
        return target

    def with_derivatives(x):
        forms = [scattered, fold.accumulate, lambda x: fold.reduce(x[:4])[None]]
        return [(f(x), rt.vjp(f, x)[1](w[: len(f(x))])[0], rt.jvp(f, [x], [w])[1]) for f in forms]

    # For each result, the elements that tie for it.
    winners = [[[0, 1], [1, 0, 3], [4]], [[0], [0, 1], [0, 1], [0, 1, 3], [4]], [[0, 1, 3]]]
    for (value, pulled, pushed), groups in zip(wrap(with_derivatives)(rt.asarray(x)), winners, strict=True):
        slopes = np.array([np.bincount(group, minlength=5) / len(group) for group in groups])
        assert_equal(value, x[[group[0] for group in groups]])
        assert_close(pulled, w[: len(slopes)] @ slopes)
        assert_close(pushed, slopes @ w)


def test_an_integer_scalar_repeats_a_sequence():
    def script(np):
        count, row, other = np.arange(4)[3], [0.5], np.arange(4).max()
        alias = row
        row *= count
        other *= [1]
        return [[0.0] * count, count * (1, 2), "ab" * count, count * "ab", alias, other]

    assert repr(script(tnp)) == repr(script(np))
    assert_equal([0.5] * tnp.array(3), [1.5])
    assert_equal(tnp.multiply([0.5], tnp.arange(4)[3]), [1.5])


def test_each_part_of_a_complex_number_is_treated_alone():
    z = np.array([complex(1.26, np.inf), complex(np.nan, -7.77), complex(-0.01, 2), complex(-np.inf, np.nan)])
    for call in (lambda np: np.round(z, 1), lambda np: np.round(z, -1), lambda np: np.nan_to_num(z, posinf=np.inf)):
        assert_equal(call(tnp).real, call(np).real)
        assert_equal(call(tnp).imag, call(np).imag)


def test_pairs_have_a_cross_product_if_the_installed_numpy_says_so():
    def outcome(np):
        try:
            return np.cross([1, 2], [3, 5]).tolist()
        except ValueError:
            return None

    with warnings.catch_warnings(action="ignore"):
        assert outcome(tnp) == outcome(np)
    assert_equal(tnp.sort([1, np.nan, 2], descending=True), [2, 1, np.nan])
    assert tnp.partition([1, np.nan, 3, 2], 1, descending=True)[:2].tolist() == [3, 2]


def test_the_class_is_called_with_a_shape_and_never_with_data():
    x = tnp.ndarray((2, np.int64(3)), np.int8, order="F")
    assert type(x) is tnp.ndarray and tnp.may_share_memory(x.T.ravel(), x)
    assert_equal(x, np.zeros((2, 3), np.int8))
    memory = np.zeros(4)
    tnp.ndarray((2, 2), buffer=memory)[1, 0] = 5
    assert memory.tolist() == [0, 0, 5, 0]
    for data in [1, 2], 2.5, (1.0, 2.0), ((1, 2),), np.array([1, 2]), rt.asarray([1, 2]):
        with pytest.raises(errors.ArgumentTypeError, match=r"use asarray\(data\)"):
            rt.Tensor(data)
