"""Fourier transforms against NumPy's, in each mode."""

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, AxisError, DTypeError, ShapeError
from tensorrt_lite.numpy import fft as dropin
from tests.support import assert_close, assert_equal

pytestmark = pytest.mark.usefixtures("mode")

NORMS = ["backward", "ortho", "forward"]
OF_REAL_DATA = ("rfft", "rfft2", "rfftn", "ihfft")


def signal(name, shape, random):
    x = random.standard_normal(shape)
    return x if name in OF_REAL_DATA else x + 1j * random.standard_normal(shape)


def random_call(name, random, most_axes=5):
    """An input and options, with odd lengths, lengths of 1, padding, cropping and axes in any order."""
    shape = tuple(random.integers(1, 6, random.integers(1, most_axes + 1)).tolist())
    axes = (random.permutation(len(shape))[: random.integers(1, len(shape) + 1)] - len(shape)).tolist()
    lengths = random.integers(1, 8, len(axes)).tolist()
    is_sized = random.random() < 0.6 or shape[axes[-1]] == 1
    if name.endswith("n"):
        options = {"s": lengths if is_sized else None, "axes": axes}
    else:
        options = {"n": lengths[-1] if is_sized else None, "axis": axes[-1]}
    return signal(name, shape, random), options | {"norm": NORMS[random.integers(3)]}


TRANSFORMS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "fftn", "ifftn", "rfftn", "irfftn"]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_values_are_numpys(name):
    random = np.random.default_rng(0)
    for _ in range(25):
        x, options = random_call(name, random)
        tensor = rt.asarray(x)
        assert_close(getattr(rt.fft, name)(tensor, **options), getattr(np.fft, name)(x, **options), floor=1)
        assert_equal(tensor, x)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_gradient_is_the_adjoint_of_numpys_transform(name):
    random = np.random.default_rng(1)
    for _ in range(6):
        x, options = random_call(name, random, most_axes=3)
        y, pullback = rt.vjp(lambda x: getattr(rt.fft, name)(x, **options), rt.asarray(x))  # noqa: B023
        weights = signal("fft" if y.dtype.kind == "c" else "rfft", y.shape, random)
        direction = signal(name, x.shape, random)
        expected = np.vdot(weights, getattr(np.fft, name)(direction, **options)).real
        assert np.vdot(pullback(rt.asarray(weights))[0].numpy(), direction).real == pytest.approx(expected, abs=1e-11)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "bfloat16", "float32", "complex64"])
def test_single_precision_is_kept_and_integers_get_double(dtype):
    x = rt.asarray([1, 0, 1, 1]).astype(dtype)
    wide = np.array([1, 0, 1, 1], "float64" if x.dtype.kind in "bi" else "float32")
    assert_close(rt.fft.fft(x), np.fft.fft(wide))
    assert_close(rt.fft.irfft(x), np.fft.irfft(wide))


def test_views_empty_batches_and_host_data():
    x = np.random.default_rng(2).standard_normal((2, 3, 5)).astype(np.float32)
    tensor = rt.asarray(x)
    assert_close(rt.fft.rfftn(tensor[1]), np.fft.rfftn(x[1]))
    assert_close(rt.fft.fftn(rt.matrix_transpose(tensor)[:, ::-2]), np.fft.fftn(x.mT[:, ::-2]))
    assert_close(rt.fft.fftn(x, s=(-1, 4)), np.fft.fftn(x, (3, 4), (1, 2)))
    assert_equal(rt.fft.fft(np.zeros(0), n=2), np.zeros(2, complex))
    assert [f(rt.zeros((0, 4))).shape for f in (rt.fft.fft, rt.fft.rfft, rt.fft.irfft)] == [(0, 4), (0, 3), (0, 6)]
    for result in (rt.fft.fftn(tensor, axes=()), rt.fft.fftshift(tensor, axes=())):
        result[...] = 0
    assert_equal(tensor, x)


@pytest.mark.parametrize("n", [1, 2, 7, 8])
def test_frequencies_and_shifts(n):
    x = np.arange(3.0 * n).reshape(3, n)
    for name in ("fftfreq", "rfftfreq"):
        assert_equal(getattr(dropin, name)(n, 0.3), getattr(np.fft, name)(n, 0.3))
    for name in ("fftshift", "ifftshift"):
        for axes in (None, -1, (0,)):
            assert_equal(getattr(dropin, name)(x, axes), getattr(np.fft, name)(x, axes))
    frequencies = rt.fft.fftfreq(n, dtype=rt.float32, device="cpu:1")
    assert (frequencies.dtype, str(frequencies.device)) == (rt.float32, "cpu:1")


def test_propagating_a_wave_traces_and_differentiates_by_the_spacing():
    def intensity(phase, spacing):
        transfer = rt.exp(-1j * rt.fft.fftfreq(4, d=spacing) ** 2)
        return abs(dropin.ifft2(dropin.fft2(rt.exp(1j * phase)) * transfer)) ** 2

    phase = rt.asarray(np.random.default_rng(3).random((3, 4)))
    rt.check_gradients(intensity, (phase, 0.7))
    traced = rt.function(intensity)
    for spacing in (0.7, 0.2):
        assert_close(traced(phase, spacing), intensity(phase, spacing))
    assert traced.trace_count == 1


@pytest.mark.parametrize("name", [*TRANSFORMS, "fft2", "ifft2", "rfft2", "irfft2"])
def test_the_drop_in_writes_to_out(name):
    x = signal(name, (2, 3, 4), np.random.default_rng(4))
    expected = getattr(np.fft, name)(x)
    out = rt.zeros(expected.shape, dtype=expected.dtype)
    assert getattr(dropin, name)(x, out=out) is out
    assert_close(out, expected)


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda x: rt.fft.fft(x, n=0), ShapeError),
        (lambda x: rt.fft.fft(x, n=-1), ShapeError),
        (lambda x: rt.fft.fft(x, n=2.0), ArgumentTypeError),
        (lambda x: rt.fft.fft(x[:, :0]), ShapeError),
        (lambda x: rt.fft.irfft(x[:, :1]), ShapeError),
        (lambda x: rt.fft.fft(x[0, 0]), AxisError),
        (lambda x: rt.fft.fft(x, norm="unitary"), ArgumentError),
        (lambda x: rt.fft.fftn(x, s=(2,), axes=(0, 1)), ArgumentError),
        (lambda x: rt.fft.rfftn(x, axes=()), ShapeError),
        (lambda x: rt.fft.rfft(x * 1j), DTypeError),
        (lambda x: rt.fft.fftfreq(4, d=0), ArgumentError),
        (lambda x: rt.fft.fftfreq(4, dtype=rt.int32), DTypeError),
        (lambda x: dropin.fft(x, out=x), DTypeError),
        (lambda x: dropin.irfft(x, out=x), ShapeError),
    ],
)
def test_misuse_is_refused(misuse, error):
    with pytest.raises(error, match="fft"):
        misuse(rt.ones((2, 3)))
