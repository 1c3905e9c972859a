"""The CuPy double has to bite: each rule and hazard here would otherwise show only on a GPU."""

import importlib.machinery
import inspect
import operator
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import cupy_double
from tests.cupy_double.machine import BACKLOG


@pytest.fixture
def cp():
    return cupy_double.build()


@pytest.fixture
def streams(cp):
    return cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)


def run_python(code):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def evaluate(expression, xp):
    x = xp.asarray(np.arange(12, dtype=np.float32).reshape(3, 4) - 3)
    return eval(expression, {"np": np, "xp": xp, "x": x, "i": xp.asarray([2, 0]), "operator": operator})


@pytest.mark.parametrize(
    "expressions",
    [
        "x + 1.0; x + np.float64(1); np.float32(2) * x; np.float32(2) < x; 2**x; -x // 2; ~(x > 0); i << 1",
        "xp.add(1, 2.0); xp.add(i, 1, dtype='f4'); xp.add(x, 1, out=x); np.exp(x); np.sum(x, axis=0); i**i",
        "xp.where(x > 0, x, 0); xp.where(x)[1]; xp.nonzero(x)[0]; x.imag; xp.imag(x * 1j); (x * 1j).conj()",
        "x.sum(); xp.prod(x, 1, keepdims=True); xp.max(x, (0, 1)); xp.argmin(x, 0); xp.any(x); xp.cumsum(x)",
        "x @ x.T; x[0] @ x.T; x @ x[0]; x[0] @ x[1]; x[None] @ x.T; x[0] @ xp.stack([x.T, x.T]); i @ i",
        "x[1, 2]; x[::-1, None]; x[i]; x[..., i]; x[i, i]; x[i[0]]; x[[]]; x[x > 0]; x[x[:, 0] > 0, 1:]",
        "x[True]; x[[0, 1]]; xp.take(x, i, -1); xp.take(x, 5); xp.roll(x, 1, 0)",
        "xp.flip(x); xp.flip(x[0, 0]); xp.eye(2, 3); x.view(); x.view('i4'); xp.moveaxis(x, 0, 1)",
        "x.T.reshape(-1); x[:, ::2].ravel(); xp.concatenate([x, x], 1); xp.broadcast_arrays(x, x[0])[1]",
        "xp.zeros(2, 'i1'); xp.ones_like(x); xp.full((2,), 3); xp.full_like(i, 7); xp.arange(3)",
        "xp.array([x, x]); xp.asarray(x, 'f8'); xp.ascontiguousarray(x.T); xp.copy(x); x.astype(bool)",
    ],
)
def test_agrees_with_numpy(cp, expressions):
    for expression in expressions.split("; "):
        result = evaluate(expression, cp)
        assert type(result) is cp.ndarray, expression
        assert_array_equal(result.get(), evaluate(expression, np), expression, strict=True)


@pytest.mark.parametrize(
    ("error", "expressions"),
    [
        (TypeError, "x + np.ones(4); np.ones(4) + x; x * np.array(2.0); xp.exp([1.0]); x @ np.ones(4)"),
        (TypeError, "np.asarray(x); operator.index(i[0]); float(x[0, :1]); xp.concatenate([x, np.ones(4)])"),
        (TypeError, "xp.add(x, x, where=True); xp.exp(x, order='C'); x.astype('f8', casting='safe')"),
        (TypeError, "xp.sum(x, initial=0); x.max(where=True); xp.take(x, i, mode='clip')"),
        (TypeError, "xp.zeros(1, device=0); xp.add(i, 0.5, out=i); xp.logical_not(x * 1j)"),
        (TypeError, "xp.add.at(i.astype('i1'), i, 1); xp.maximum.at(x.astype('f2'), i, 1)"),
        (NotImplementedError, "xp.multiply.at(x, i, 2); xp.maximum.reduce(x)"),
        (AttributeError, "xp.errstate; xp.vecdot; xp.unstack; x.setflags"),
        (ValueError, "operator.setitem(x, ..., np.ones(4)); xp.asarray(['a']); x + x.T; x @ x; bool(x)"),
        (IndexError, "x[3]; x[x]; x[i, i, i]; x[i > 0]"),
        (OverflowError, "i.astype('i1') + 300"),
    ],
)
def test_refuses_at_the_call(cp, error, expressions):
    for expression in expressions.split("; "):
        with pytest.raises(error):
            evaluate(expression, cp)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("xp.arange(3)[xp.asarray([4, -5])]", [1, 1]),
        ("xp.take(xp.arange(3), [7])", [1]),
        ("xp.asarray([2, 1, -1, -1]) ** xp.asarray([-1, -2, -3, -2])", [0, 1, -1, 1]),
        ("xp.asarray([2, -1]) ** -1", [0, -1]),
        ("xp.asarray([np.inf, -np.inf, -1.5]).astype('i8')", [2**63 - 1, -(2**63), -1]),
        ("xp.asarray([-1.0, 1e20]).astype('u4')", [0, 2**32 - 1]),
        ("xp.log(xp.zeros(1)) / 0", [-np.inf]),
        ("xp.ones((4096, 2), 'f2').sum(0)", [4096, 4096]),
    ],
)
def test_differs_from_numpy_as_cupy_does(cp, expression, expected):
    assert evaluate(expression, cp).tolist() == expected


def test_special_functions_widen_halves(cp):
    special = cp.double.cupyx.scipy.special
    assert special.erf(cp.zeros(1, "f2")).dtype == np.float64
    assert_array_equal(special.expit(cp.zeros(1, "f4")).get(), np.float32([0.5]), strict=True)


def test_scatter_wraps_and_keeps_the_first_writer(cp):
    x, index = cp.zeros(3), cp.asarray([1, 4, 2])
    x[index] = cp.asarray([5.0, 6.0, 7.0])
    assert x.tolist() == [0, 5, 7]
    cp.add.at(x, index, 1)
    x[x == 0] = -1
    assert x.tolist() == [-1, 7, 8]


def test_nothing_is_read_only(cp):
    x = cp.zeros(2)
    x.flags.writeable = False
    x[0] = 1
    cp.broadcast_to(x, (3, 2))[2, 1] = 2
    assert x.tolist() == [1, 2]


def test_upload_is_staged(cp):
    host = np.ones(2)
    x = cp.asarray(host)
    host[:] = 0
    assert x.tolist() == [1, 1]


def test_counters(cp):
    x = cp.asarray([1.0, 2.0])
    y = cp.where(x > 1, x, 0)[::-1]
    double = cp.double
    assert (double.uploads, double.launches, double.allocations) == ([1, 0], [2, 0], [3, 0])
    assert double.syncs == [0, 0]
    for hidden in (lambda: y[y > 0], lambda: cp.nonzero(y), lambda: float(y[0]), lambda: f"{y}"):
        double.reset_counters()
        hidden()
        assert double.syncs == [1, 0]


@pytest.mark.parametrize("wait", [False, True])
def test_reading_on_another_stream_needs_a_wait(cp, streams, wait):
    a, b = streams
    with a:
        x = cp.ones(2)
    if wait:
        b.wait_event(a.record())
    with b:
        assert_array_equal((x + 1).get(), 2 if wait else np.nan)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_only_blocking_streams_follow_the_null_stream(cp, non_blocking):
    x = cp.ones(2)
    with cp.cuda.Stream(non_blocking=non_blocking):
        assert_array_equal(x.get(), np.nan if non_blocking else 1)


@pytest.mark.parametrize("guard", [None, "owner waits", "host waits"])
def test_freeing_under_a_reader_needs_a_wait(cp, streams, guard):
    a, b = streams
    with a:
        x = cp.ones(2)
    b.wait_event(a.record())
    with b:
        y = x[:] + 1
    if guard == "owner waits":
        a.wait_event(b.record())
    elif guard == "host waits":
        b.record().synchronize()
    del x
    assert_array_equal(y.get(b), 2 if guard else np.nan)
    assert cp.double.early_frees == [0 if guard else 1, 0]


def test_an_event_covers_only_earlier_work_and_polling_ends(cp, streams):
    a, b = streams
    with a:
        x = cp.ones(1)
        event = a.record()
        x += 1
    assert [event.done, event.done] == [False, True]
    assert x.get(b) == 1
    cp.cuda.Device(0).synchronize()
    assert a.done
    assert x.get(b) == 2


def test_backlog_is_bounded(cp):
    x = cp.zeros(1)
    first = weakref.ref(x._host)
    for _ in range(2 * BACKLOG):
        x = x + 1
    assert first() is None
    assert cp.double.used_bytes == [512, 0]
    assert x.item() == 2 * BACKLOG


def test_devices_are_kept_apart(cp, streams):
    x = cp.ones(2)
    cp.cuda.Device(0).synchronize()
    with cp.cuda.Device(1):
        with pytest.raises(ValueError, match="current device"):
            x + 1
        with pytest.raises(RuntimeError, match="not created on device 1"):
            streams[0].use()
        with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="InvalidResourceHandle"):
            streams[0].record()
        with pytest.raises(NotImplementedError, match="non-contiguous"):
            cp.asarray(x[::-1])
        moved = cp.asarray(x)
        assert (moved.device.id, moved.tolist()) == (1, [1, 1])
    assert cp.cuda.Device().id == 0
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="InvalidDevice"):
        cp.cuda.Device(2).use()


def test_threads_start_afresh_and_can_run_at_once(cp):
    def count(device):
        start = cp.cuda.Device().id, cp.cuda.get_current_stream().ptr
        with cp.cuda.Device(device):
            x = cp.zeros(1)
            for _ in range(500):
                x = x + 1
            return start, x.item()

    with cp.cuda.Device(1), cp.cuda.Stream(non_blocking=True), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, [0, 1, 0, 1])) == [((0, 0), 500)] * 4
    assert cp.double.launches == [1002, 1002]
    assert cp.double.used_bytes == [0, 0]


def test_memory_limit(cp):
    cp.double.memory_limit = 1024
    x = cp.zeros(128)
    with pytest.raises(cp.cuda.memory.OutOfMemoryError, match="allocating 512 bytes"):
        cp.zeros(1)
    del x
    assert cp.zeros(1).item() == 0


def test_a_fault_sticks_to_its_device(cp):
    x = cp.ones(1)
    event = cp.cuda.Stream.null.record()
    cp.double.inject_fault(0)
    for call in (x.get, event.synchronize, lambda: x + 1):
        with pytest.raises(cp.cuda.runtime.CUDARuntimeError) as caught:
            call()
        assert caught.value.status == 700
        assert not event.done
    with cp.cuda.Device(1):
        assert cp.ones(1).item() == 1


@pytest.mark.parametrize("status", [35, 100])
def test_no_driver_or_no_device(status):
    cp = cupy_double.build(device_count_error=status)
    for call in (cp.cuda.runtime.getDeviceCount, cp.cuda.Stream, cp.cuda.Event, lambda: cp.zeros(1)):
        with pytest.raises(cp.cuda.runtime.CUDARuntimeError) as caught:
            call()
        assert caught.value.status == status


def test_missing_libraries_show_at_first_use():
    cp = cupy_double.build(broken="nvrtc")
    x = cp.zeros(2)
    with pytest.raises(RuntimeError, match="nvrtc"):
        x + 1
    cp = cupy_double.build(broken="cublas")
    assert (cp.arange(3) @ cp.arange(3)).item() == 5
    with pytest.raises(ImportError, match="cublas"):
        cp.ones(2) @ cp.ones(2)


def test_install_serves_imports():
    code = """
from tests import cupy_double
fake = cupy_double.install(devices=3)
import cupy.cuda.runtime
from cupyx.scipy.special import erf
print(cupy is fake, cupy.cuda.runtime.getDeviceCount(), erf(cupy.zeros(1)))
"""
    assert run_python(code) == "True 3 [0.]"


def parameters(function):
    """Names of the positional parameters and of all that a keyword can reach."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        # Cython leaves the signature in the first line of the docstring, with C types before the names.
        inside = function.__doc__.partition("(")[2].partition(")")[0]
        names = [part.partition("=")[0].split()[-1] for part in inside.split(",") if part.strip()]
        return [name for name in names if name.isidentifier()], set(names)
    positional = [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]
    return positional, {*positional, *(p.name for p in found if p.kind is p.KEYWORD_ONLY)}


def inventions(path, fake, real):
    """Whatever `fake` offers that `real` does not."""
    if isinstance(fake, cupy_double.ufuncs.Ufunc):
        # Real ufuncs parse their keywords by hand, so there is no signature to compare.
        if fake.nin != real.nin:
            yield path
    elif callable(fake) and fake is not real and not path.endswith(".ndarray"):
        (order, keywords), (real_order, real_keywords) = parameters(fake), parameters(real)
        order, real_order = ([name for name in names if name != "self"] for names in (order, real_order))
        if order != real_order[: len(order)] or keywords - real_keywords - {"self"}:
            yield f"{path}{order}"
    if fake is not real and (inspect.ismodule(fake) or hasattr(fake, "_gpu")):
        for name in dir(fake):
            if name.startswith("_") or f"{path}.{name}" == "cupy.double":
                continue
            if not hasattr(real, name):
                yield f"{path}.{name}"
            elif name != "null":
                yield from inventions(f"{path}.{name}", getattr(fake, name), getattr(real, name))


def test_offers_nothing_that_cupy_lacks():
    # A subprocess, because the double may stand in for CuPy in this one.
    if importlib.machinery.PathFinder.find_spec("cupy") is None:
        pytest.skip("CuPy is not installed")
    code = """
import cupy, cupyx.scipy.special
from tests.test_cupy_double import cupy_double, inventions
fake = cupy_double.build()
fake.invented = fake.sum
print([*inventions("cupy", fake, cupy), *inventions("cupyx", fake.double.cupyx, cupyx)])
"""
    assert run_python(code) == "['cupy.invented']"
