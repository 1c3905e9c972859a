"""Traced functions that import NumPy or CuPy itself. Each case is the body of `f(x)`, and undecorated is the oracle."""

import functools
import sys
import textwrap
import threading
import types
import warnings

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._tracing import breaks
from tensorrt_lite._tracing.guards import authors
from tensorrt_lite.errors import PerformanceWarning

PRELUDE = """
import collections, copy, dataclasses, functools, math, operator, types
import {library} as np
import tensorrt_lite as rt

TABLE, state, log = np.arange(8.0), types.SimpleNamespace(kept=None, buffer=np.zeros(4)), []

def put(array, place, value):
    array[place] = value

def rows_of(array):
    yield from array

@dataclasses.dataclass
class Grid:
    cells: object
"""


def cases(text):
    """Each case is `name: body`. Its further lines are indented."""
    entries = textwrap.dedent(text).strip().replace("\n    ", "\0").splitlines()
    pairs = (entry.replace("\0", "\n").split(": ", 1) for entry in entries)
    return [pytest.param(body, id=name) for name, body in pairs]


def load(body, parameters="x", library="numpy"):
    module = types.ModuleType("user_module")
    source = f"{PRELUDE.format(library=library)}\ndef f({parameters}):\n{textwrap.indent(body, '    ')}"
    exec(source, vars(module))
    return module


def vector(seed):
    return np.random.default_rng(seed).uniform(0.5, 2, 4)


def numbers(thing):
    """Nested lists of arrays, whichever library holds them."""
    if isinstance(thing, tuple | list):
        return [numbers(part) for part in thing]
    if isinstance(thing, rt.Tensor):
        return thing.numpy()
    return np.array(thing.get() if type(thing).__module__.startswith(("cupy", "tests")) else thing)


def assert_alike(actual, expected):
    if isinstance(expected, list):
        for one, other in zip(actual, expected, strict=True):
            assert_alike(one, other)
    elif expected.dtype.kind in "fc":
        np.testing.assert_allclose(actual, expected, rtol=1e-6 if expected.itemsize < 8 else 1e-11, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def outcome(f, *args):
    try:
        return numbers(f(*args))
    except (IndexError, ValueError) as error:
        return "IndexError" if isinstance(error, IndexError) else "ValueError"


def compare(body, make=lambda seed: [vector(seed)], parameters="x", library="numpy", strict=False, may_raise=False):
    """Results, arguments and Python's state agree after each of four calls."""
    eager, traced = load(body, parameters, library), load(body, parameters, library)
    compiled, results = rt.function(traced.f, strict=strict), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PerformanceWarning)
        for seed in range(4):
            seen = []
            for module, f in ((traced, compiled), (eager, eager.f)):
                args = make(seed)
                result = outcome(f, *args) if may_raise else f(*args)
                results.append(result)
                seen.append(numbers([result, args, module.log, module.TABLE, list(vars(module.state).values())]))
            assert_alike(*seen)
            assert not any(isinstance(kept, rt.Tensor) and kept.ndim for kept in (*traced.log, traced.state.buffer))
    assert len(caught) <= (not strict), [str(x.message) for x in caught]
    # No later call has changed an earlier result.
    assert_alike(numbers(results[::2]), numbers(results[1::2]))
    return compiled


@pytest.fixture
def recorded_again(monkeypatch):
    """Small arrays take the way of large ones."""
    monkeypatch.setattr(breaks, "BYTES_OF_AN_OP", 1e-6)


LOCAL_WRITES = cases("""
    elements: out = np.zeros(4)
        for i in range(4): out[i] = x[i] * x[i - 1]
        return out
    recurrence: out = np.empty(len(x)); out[0] = 1
        for i in range(1, len(x)): out[i] = out[i - 1] * x[i]
        return out
    slices: out = np.ones(6); out[1:-1] = x * x; out[::2] *= x[:3]; return out
    operators in place: out = np.ones(4); out += x; out *= x; out -= 0.5; out /= x; out **= 2; return out
    operator module: out = np.ones(4); operator.imul(out, x); operator.setitem(out, 0, x[1] ** 2); return out
    special methods: out = np.ones(4); out.__imul__(x); out.__setitem__(0, x[1] ** 2); return out
    product in place: out = np.eye(2); out @= x.reshape(2, 2); return out
    out by name: out = np.empty(4); np.multiply(x, x, out=out); return out
    out by position: out = np.empty(4); np.sin(x, out); return out
    out in a tuple: out = np.empty(4); np.exp(x, out=(out,)); return out
    out is returned: out = np.empty(4); same = np.exp(x, out=out); same[0] = 3; return out
    out with where: out = np.ones(4); np.multiply(x, x, out=out, where=np.arange(4) > 1); return out
    out of a reduction: out = np.empty(2); np.sum(x.reshape(2, 2) ** 2, axis=0, out=out); return out
    out of a method: out = np.empty(4); x.cumsum(out=out); return out
    out of dot: out = np.empty(2); np.dot(np.eye(2) + 1, x[:2], out); return out
    out of a ufunc's method: out = np.empty(2); np.add.reduce(x.reshape(2, 2), 0, out=out); return out
    out is a view: out = np.zeros((2, 4)); np.square(x, out=out[1]); return out
    fill: out = np.empty(3); out.fill(x[0] * x[1]); return out
    method taken before: out = np.zeros(4); total = out.sum; out[:] = x * x; return total()
    copyto: out = np.zeros((2, 4)); np.copyto(out, x * x); return out
    copyto by name: out = np.zeros(4); np.copyto(dst=out, src=x * x); return out
    add.at: out = np.zeros(3); np.add.at(out, np.array([0, 2, 0, 1]), x * x); return out
    put: out = np.zeros(6); np.put(out, np.array([5, 0, 2, 1]), x * x); return out
    put_along_axis: out = np.zeros((4, 2)); np.put_along_axis(out, np.ones((4, 1), int), x[:, None], 1); return out
    fill_diagonal: out = np.ones((4, 4)); np.fill_diagonal(out, x * x); return out
    flat: out = np.zeros((2, 2)); out.flat[1] = x[0] * x[1]; return out
    all of flat: out = np.zeros((2, 2)); out.flat = x * x; return out
    real and imag: out = np.zeros(4, complex); out.real = x; out.imag = x * x; return np.abs(out)
    constant positions: out = np.zeros(5); out[np.array([4, 0, 1, 2])] = x * x; return out
    constant mask: out = np.zeros(8); out[np.arange(8) % 2 == 0] = x * x; return out
    traced position: out = np.zeros(4); out[np.argmax(x)] = x.sum(); return out
    traced positions: out = np.zeros(4); out[np.argsort(x)] = x * x; return out
    traced mask: out = np.ones(4); out[x > 1] = 3; return out * x
    traced row: out = np.zeros((4, 2)); row = out[np.argmax(x)]; row += x[:2]; return out
    list of values: out = np.zeros(3); out[:] = [x[0], 2, x[1] * x[2]]; return out
    view taken before: out = np.zeros(6); part = out[2:]; out[1:5] = x * x; return part
    write through a view: out = np.zeros(6); part = out[1:5]; part += x * x; return out
    reversed view: out = np.arange(4.0); out[::-1][:2] = x[:2] ** 2; return out
    reshaped view: out = np.zeros(8); out.reshape(2, 4)[1] = x * x; return out
    made by reshape: out = np.arange(12.0).reshape(3, 4); out[1] *= x; out[:, 1] += x[1:]; return out
    made by linspace: out = np.linspace(0, 1, 4); out *= x; return out
    made by tile: out = np.tile(np.arange(2.0), 2); out *= x; return out
    made by meshgrid: a, b = np.meshgrid(np.arange(4.0), np.arange(2.0)); a[0] = x * x; return a + b
    made by mgrid: a, b = np.mgrid[0:1:2j, 0:1:4j]; a[0] = x * x; return a + b
    made by a list of columns: out = np.ones((3, 3))[:, [0, 1]]; out[0] = x[:2] ** 2; return out
    made like the argument: out = np.zeros_like(x); out[1:] = x[:-1] ** 2; return out
    made as a copy: out = TABLE.copy(); out[:4] *= x; return out
    transposed view: out = np.zeros((4, 2)); out.T[1] = x * x; return out
    ravelled view: out = np.zeros((2, 4)); out.ravel()[1::2] = x * x; return out
    diagonal by a step: out = np.zeros((4, 4)); out.reshape(-1)[::5] = x * x; return out
    diagonal taken before: out = np.ones((4, 4)); seen = out.diagonal(); out[1] = x * x; return seen * 1
    broadcast taken before: out = np.ones(4); seen = np.broadcast_to(out, (2, 4)); out *= x; return seen * 1
    part in another shape: out = np.zeros(7); part = out[1:5].reshape(2, 2); part[:] = x.reshape(2, 2); return out
    fortran order: out = np.zeros((2, 4), order="F"); out[0] = x * x; out.T.reshape(-1)[1] = x[0]; return out
    new axis: out = np.zeros(4); out[None, :, None][0, :, 0] = x * x; return out
    split: out = np.zeros(8); a, b = np.split(out, 2); b[:] = x; a += b * b; return out
    no axes: out = np.zeros(()); out[...] = x[0]; out *= x[1]; return out
    rows: out = np.ones((3, 4))
        for k, row in enumerate(out): row *= x**k
        return out
    rows from a generator: out = np.ones((3, 4))
        for row in rows_of(out): row += x * out[0]
        return out
    elements being written: out = np.ones(4)
        for k, value in enumerate(out): out[(k + 1) % 4] = value * x[k]
        return out
    unpacked rows: out = np.zeros((2, 4)); a, b = out; a[:] = x; b += a * a; return out
    list of arrays: outs = [np.zeros(4) for _ in range(3)]; outs[1][:] = x; outs[2] += x * x; return np.stack(outs)
    one array twice in a list: outs = [np.zeros(4)] * 2; outs[0] += x * x; return sum(outs)
    dict of arrays: d = {"a": np.ones(4), "b": np.ones(4)}; d["a"] *= x * x; return sum(d.values())
    dict of defaults: d = collections.defaultdict(lambda: np.zeros(4)); d[0] += x; d[0] *= x; return d[0]
    attribute: grid = Grid(np.ones(4)); grid.cells *= x; grid.cells[0] = x[1] ** 2; return grid.cells
    helper: out = np.zeros(4); put(out, 1, x[0] * x[2]); return out
    partial: out = np.zeros(4); functools.partial(np.add, out=out)(x, x * x); return out
    map: outs = [np.ones(4), np.ones(4)]; outs[0] *= x; return sum(map(np.sum, outs)) * x
    alias: a = b = np.zeros(4); a += x * x; return b * (a is b)
    copy taken before: a = np.ones(4); b = a.copy(); a *= x; return a + b
    copy taken after: a = np.ones(4); a *= x; b = copy.copy(a); c = copy.deepcopy(a); b[0] = c[1] = 5; return a * b * c
    constant changed later: a = np.ones(4); y = x * a; a[:] = 5; return y * x * a
    swapped buffers: a, b = np.ones(4), np.zeros(4)
        for _ in range(3): b[:] = a * x; a, b = b, a
        return a + b
    sorted in place: out = np.zeros(4); out[:] = x * x; out.sort(); return out
    array: out = np.array([x[0] * x[1], 2.0, x[3]]); out[1] = x[2]; return out
    nested array: return np.array([[x[0], 1], [0, x[1] ** 2]]) @ x[:2]
    array copies: out = np.array(x); out[0] = x[1] ** 2; return out * x
    asarray: return np.asarray(x) * np.asarray([x[0]], dtype=float) * np.ascontiguousarray(x[::-1])
    full: return np.full(3, x[0] * x[1]) + np.full_like(np.ones(3), x[2])
    float64: return np.float64(x[0] * x[1]) * x
    r_ and c_: return np.r_[x, 1.0, x[0] * x[1]] + np.c_[x, x * x].sum()
    joined: return np.concatenate([np.zeros(1), x * x]) + np.hstack([x, 1.0]) + np.append(x, x[0])
    linspace: return np.linspace(x[0], x[1] ** 2, 5)
    methods of a constant: return np.ones((2, 4)).dot(x * x) + np.arange(2.0).clip(x[0] / 4, x[1])
    table lookup: return TABLE[np.argmax(x)] * x + TABLE.take(np.argsort(x))
    constant shapes: n = np.prod(np.array(x.shape)) // 2; out = np.zeros((n, n)); out[:] = x.reshape(n, -1); return out
    constant branch: w = np.hanning(4); return x * x if w.max() > 0.5 and np.count_nonzero(w) == 2 else x
    constant indices: out = np.zeros((3, 3)); out[np.triu_indices(3, 1)] = x[:3] ** 2; return out + out.T
    constant mask to read: return x[np.unique(np.array([3, 1, 3]))] * x[np.arange(4) < 2] * math.sqrt(np.ones(4).sum())
    constant like the argument: return x[: int(np.ones_like(x).sum()) - 1] ** 2
    type of a local: out = np.zeros(4); out[:] = x; return out * x * isinstance(out, np.ndarray)
    attributes: out = np.zeros(4); out[:] = x; return out * out.size * out.ndim * out.itemsize * out.nbytes * len(out)
""")

CASTS = cases("""
    to integers: out = np.zeros(4, int); out[:] = x * 10; out[0] = x[1] * 7; return out
    to single: out = np.zeros(4, np.float32); out += x; return out
    to flags: out = np.zeros(4, bool); out[1:] = x[1:] > 1; out |= x > 1.8; return out
    counts: out = np.zeros(3, int); np.add.at(out, x.astype(int), 1); return out
    scalar types: return np.float32(x[0]), np.int64(x[1] * 9), np.float32(x), np.bool_(x[0] > 1)
    signed zeros: out = np.zeros(4); out[1] = -0.0; out[0] = x[0]; return np.signbit(out)
    classes: return x * isinstance(x, np.ndarray) + (type(x + 1) is np.ndarray) + isinstance(x[0], float)
    scalars: return x * np.isscalar(x[0]) + np.isscalar(x) + isinstance(x.sum(), np.floating) + np.ndim(x[0])
    no tensor: return x * 1, isinstance(x, rt.Tensor), x.__class__ is np.ndarray, hasattr(x[0], "__len__")
    scalars are not shared: first = total = x.sum(); total += 1; return first, total
    weak numbers: y = x.astype(np.float32); return y * 2.5, y[0] * 2.5, np.sqrt(2) * y
    two targets: a, b = np.zeros(4), np.zeros(4); np.divmod(x, 0.3, out=(a, b)); return a, b
    positions changed later: i = np.array([0, 1]); y = x[i]; i[0] = 3; return y + x[i]
    operand written later: w = np.ones(4); w[0] = x.dot(w); return w
    constant beside: out = np.zeros(4); out[0] = x[0]; return out, np.arange(3), out[1:]
    empty: out = np.zeros((0, 4)); out[:] = x; out += x; return out
""")

NEED_NUMBERS = cases("""
    branch: out = np.zeros(4); out[:] = x
        if out[0] > 1: out[1] = 0
        out[2] += x[0]; return out
    mask: out = np.zeros(4); out[:] = x; return out[out > 1]
    traced length: out = np.zeros(int(x[0] * 3)); out[:] = x[1]; return out
    traced slice: out = np.zeros(4); out[: np.argmax(x)] = x[0]; return out
    list: out = np.zeros(4); out += x; return np.array(sorted(out.tolist()))
    bytes: out = np.zeros(4); out += x; return np.frombuffer(out.tobytes())
    strides: out = np.zeros((4, 2)); out[:, 0] = x; return out.T.strides, out.flags.c_contiguous, out[1].base is out
    flags of an argument: return x * x.flags.writeable * x.strides[0] * (x.base is None)
    bits: out = np.zeros(4); bits = out.view(np.int64); out += x; bits += 1; return out.view(np.int64) - bits
    windows: out = np.zeros(4); w = np.lib.stride_tricks.sliding_window_view(out, 2); out += x; return w.sum(1)
    memoryview: out = np.zeros(4); seen = memoryview(out); out += x; return np.float64(seen[1])
    memoryview after: out = np.zeros(4); out += x; memoryview(out)[1] = 7.0; return out * x
    nditer: out = np.ones(4); out *= x
        for cell in np.nditer(out, op_flags=["readwrite"]): cell[...] = cell * x[0]
        return out
    flat taken before: out = np.zeros(4); cells = out.flat; out += x; return np.array(list(cells))
    iterator taken before: out = np.zeros((2, 2)); rows = iter(out); out += x[:2]; return next(rows) + next(rows)
    records: out = np.zeros(4, [("a", float), ("b", int)]); out["a"] = x; return out["a"] + out["b"]
    objects: out = np.empty(2, object); out[0] = x; out[1] = x[0]; return out[0] * out[1]
    masked array: out = np.ma.masked_less(x, 1); return out.filled(0) + np.ma.array(x).mean()
    shuffle: out = np.zeros(4); out += x; np.random.default_rng(len(log)).shuffle(out); log.append(1); return out
    vectorize: return np.vectorize(lambda v: v if v > 1 else 0.0)(x * 1)
    along an axis: return np.apply_along_axis(lambda row: row * x[0], 1, np.ones((2, 2)))
    fromiter: return np.fromiter((v * 2 for v in x), float)
    polynomial: return np.polynomial.Polynomial([1, 2])(x) + np.polyfit(np.arange(4), x, 1)[0] + np.poly1d(x)(2)
    text: out = np.zeros(4); out += x; log.append(f"{out} {x!r} {out[0]:.2f} {x[0]!r}"); return out
    key: return x * {x[0]: 2}[x[0]] * len({*x})
    methods of a scalar: return x * x[0].is_integer() + x[1].as_integer_ratio()[0] % 7 + round(x[2]) + round(x[2], 1)
    view of imag: out = np.ones(4, complex); out.imag[:] = x; return np.abs(out)
    reduce: return functools.reduce(operator.iadd, [x, x * x], np.zeros(4))
    resize: out = np.zeros(4); out += x; out.resize(6, refcheck=False); return out
    made read-only: out = np.zeros(4); out += x; out.flags.writeable = False; return out * out.flags.writeable
    shared memory: out = np.zeros(4); out += x; return np.shares_memory(out, out[1:]), np.may_share_memory(x, x[1:])
    view across a break: out = np.zeros(6); part = out[2:]; part += x; repr(x); part *= x; out[2] = 1; return out, part
    result across a break: y = x * 2; part = y[1:]; repr(y); part += 1; y[3] = x[0]; return y, part
    global written: TABLE[:4] += x; return TABLE[2:6] * x
    global written by a view: part = TABLE[4:]; np.add(part, x, out=part); return part.sum()
    buffer in an object: state.buffer *= 0.5; state.buffer += x; return state.buffer.copy()
    kept: out = np.zeros(4); out[:] = x; state.kept = out; out[0] = 9; return x * 2
    kept and read: before = state.kept; state.kept = x * 2; return x * (1 if before is None else before.strides[0])
    kept and written later: out = np.zeros(4); out += x; log.append(out); log[0][1] += 1; return x * 2
    argument kept: log.append(x); x[0] = 5; return log[0] * 1
    running mean: state.buffer = 0.5 * state.buffer + x; return x * isinstance(state.buffer, np.ndarray)
    kept before it is written: out = np.zeros(4); log.append(out); out += x; return x * 2
    kept before a view is written: out = np.zeros(4); log.append(out); part = out[1:]; part += x[1:]; return x * 2
    kept after it is written: out = np.zeros(4); out += x; log.append(out); return x * 2
    new buffer: state.buffer = np.zeros(4); state.buffer[0] = x[0]; return x * 2
    next buffer: state.buffer = state.buffer + x; state.buffer[0] = 0; return x * 2
    view of an argument kept: log.append(x[1:]); x += 1; return x * 2
    scalars logged: log.append(x.sum()); return x * len(log)
""")

ERRORS = cases("""
    position: out = np.zeros(4); x[0] = 7; out[4] = x[0]; return out
    traced position: x[0] = 7; y = TABLE[(x[1] * 6).astype(int)]; x[2] = y; log.append(1); return y
    traced position to write: out = np.zeros(8); out[(x[1] * 6).astype(int)] = 1; return out
    shapes: out = np.zeros(3); x += 1; out[:] = x; return out
    read-only local: out = np.zeros(4); out.setflags(write=False); out[0] = x[0]; return out
    read-only view: out = np.broadcast_to(x, (2, 4)); out[0, 0] = 1; return out
    singular: x[3] = 0; return np.linalg.inv(np.diag(x * (x > 0.6)))
    raised by the body: x *= 2
        if x[0] > 2.6: raise ValueError
        x[1] = 0; return x.sum()
    caught position: out = np.zeros(4)
        try: out[0] = x[0]; out[1] = TABLE[(x[1] * 6).astype(int)]
        except IndexError: out[2] = -1
        return out
    caught shapes: out = np.ones(3)
        try: out += x
        except ValueError: out[0] = x[0]
        return out
    caught cast: out = np.ones(4, int)
        try: out += x
        except TypeError: out[0] = 5
        return out
    caught factorisation: m = np.diag(x - 0.6)
        try: return np.linalg.cholesky(m)
        except np.linalg.LinAlgError: return m
    caught floating point: y = x - x.min() * (x[0] > 1.2)
        try:
            with np.errstate(divide="raise"): return 1 / y
        except FloatingPointError: return y
    finally: x[0] = 1
        try: return TABLE[(x[1] * 6).astype(int)]
        finally: x[2] = 2
""")


def picked(*names):
    return [next(case for case in LOCAL_WRITES if case.id == name) for name in names]


@pytest.mark.parametrize("body", LOCAL_WRITES + CASTS)
def test_code_on_arrays_compiles(body):
    assert compare(body, strict=True).trace_count == 1


@pytest.mark.parametrize("body", LOCAL_WRITES)
def test_code_on_arrays_takes_tensors_and_differentiates(body):
    f = load(body).f
    weights = np.cos(np.arange(np.size(f(vector(0))))).reshape(np.shape(f(vector(0))))

    def loss(x):
        return (f(x) * weights).sum()

    compiled = rt.function(f, strict=True)
    gradients = rt.function(rt.grad(loss), strict=True), rt.grad(rt.function(loss, strict=True))
    for x in map(vector, range(3)):
        assert_alike(numbers(compiled(rt.asarray(x))), numbers(f(x)))
        slopes = [(loss(x + step) - loss(x - step)) / 2e-6 for step in np.eye(4) * 1e-6]
        for gradient in gradients:
            np.testing.assert_allclose(gradient(rt.asarray(x)).numpy(), slopes, rtol=1e-5, atol=1e-6)


@pytest.mark.filterwarnings("ignore::tensorrt_lite.errors.PerformanceWarning")
@pytest.mark.parametrize("body", LOCAL_WRITES[::3] + picked("attribute", "operators in place", "fill", "flat"))
def test_code_on_arrays_differentiates_after_a_break(body):
    f, broken = load(body).f, load(f"bool(x[0] > 0)\n{body}").f
    gradients = rt.function(rt.grad(lambda x: broken(x).sum())), rt.grad(rt.function(lambda x: broken(x).sum()))
    for x in map(vector, range(3)):
        slopes = [np.sum(f(x + step) - f(x - step)) / 2e-6 for step in np.eye(4) * 1e-6]
        for gradient in gradients:
            np.testing.assert_allclose(gradient(rt.asarray(x)).numpy(), slopes, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("body", NEED_NUMBERS)
def test_code_that_needs_numbers_gives_what_numpy_gives(body):
    compare(body)


@pytest.mark.parametrize("body", LOCAL_WRITES[1::3] + CASTS + NEED_NUMBERS)
def test_a_body_that_is_recorded_again_gives_what_numpy_gives(body, recorded_again):
    compare(f"bool((x * 2 + 1).sum() > 0)\n{body}")


@pytest.mark.parametrize("body", ERRORS)
def test_errors_come_where_numpy_raises_them(body):
    compare(body, may_raise=True)


ARGUMENT_WRITES = cases("""
    constant: x[0] = 1
    element: x[0] = x[1] * 2; return x[0]
    operator: x *= 2; x += x[::-1]; return x.sum()
    view: part = x[1:]; part -= x[:-1]; return part * 1
    out: np.multiply(x, x, out=x)
    copyto: np.copyto(x, 3.0, where=x > 1)
    fill: x.fill(2)
    sort: x.sort()
    mask: x[x > 1] = 0
    add.at: np.add.at(x, np.array([0, 0, 1]), 1)
    asarray: np.asarray(x)[1] = 5; np.atleast_2d(x)[0, 2] = 6
    no copy asked: x.astype(x.dtype, copy=False)[0] = 5; np.array(x, copy=False)[1] = 6
    copies: np.array(x)[1] = 5; x.astype(float)[0] = 1; x.flatten()[2] = 0; return x * 1
    ravel: x.ravel()[0] = 5; x.reshape(2, 2)[1, 1] = 6
    swap: x[0], x[1] = x[1], x[0]
    old element: first = x[0]; x[0] = 9; return first
    helper: put(x, slice(2), x[2:] * 2)
""")
LAYOUTS = {
    "plain": vector,
    "strided": lambda seed: np.repeat(vector(seed), 2)[::2],
    "reversed": lambda seed: vector(seed)[::-1],
    "single": lambda seed: vector(seed).astype(np.float32),
    "swapped bytes": lambda seed: vector(seed).astype(">f8"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("body", ARGUMENT_WRITES)
def test_writes_reach_the_callers_array(body, layout):
    compare(body, lambda seed: [LAYOUTS[layout](seed)], strict=layout != "swapped bytes")


@pytest.mark.parametrize("body", ARGUMENT_WRITES)
def test_a_read_only_argument_is_refused_at_any_call(body):
    def make(seed):
        x = vector(seed)
        x.flags.writeable = seed % 2 == 0
        return [x]

    compare(body, make, may_raise=True)


@pytest.mark.parametrize("body", ["x.ravel()[1] = 9", "x.reshape(-1)[1] = 9", "x.T[0] += 1; return x.ravel('K') * 1"])
def test_whether_a_reshape_is_a_view_follows_each_argument(body):
    compare(body, lambda seed: [vector(seed).reshape(2, 2).T if seed % 2 else vector(seed).reshape(2, 2)])


@pytest.mark.parametrize("body", ["x += 1; return x * 2", "x[...] = 3", "x[()] *= 2"])
def test_an_argument_with_no_axes(body):
    compare(body, lambda seed: [np.array(seed + 0.5)], strict=True)


def test_a_scalar_argument_is_not_written_to():
    compare("x += 1; return x", lambda seed: [np.float64(seed)], strict=True)


def test_a_returned_argument_is_the_callers_array():
    f = rt.function(load("x += 1; return x").f)
    for x in map(vector, range(3)):
        assert f(x) is x


SHARING = {
    "same": lambda x: [x, x],
    "shifted": lambda x: [x[1:], x[:-1]],
    "mirrored": lambda x: [x, x[::-1]],
    "interleaved": lambda x: [x[::2], x[1::2]],
}


@pytest.mark.parametrize("shared_at", [(0, 1, 2, 3), (0, 2), (1, 3)], ids=str)
@pytest.mark.parametrize("sharing", SHARING)
@pytest.mark.parametrize("body", ["x += 1; y *= 2; return x + y", "z = y * 1; x[1] = 9; return z + y", "x[:] = y * 2"])
def test_arguments_that_share_memory(body, sharing, shared_at):
    def make(seed):
        pair = SHARING[sharing](vector(seed))
        return pair if seed in shared_at else [part.copy() for part in pair]

    compare(body, make, "x, y")


@pytest.mark.parametrize("shared_at", [(0, 1, 2), (0,), (1, 2)], ids=str)
@pytest.mark.parametrize("part", [..., slice(None, None, -1), None], ids=str)
@pytest.mark.parametrize(
    "body",
    [
        "x += 1; return TABLE * 2",
        "y = TABLE * x; x[0] = 9; return y + TABLE",
        "TABLE[0] += 1; return x * 2",
    ],
)
@pytest.mark.filterwarnings("ignore::tensorrt_lite.errors.PerformanceWarning")
def test_an_argument_that_is_also_reached_by_name(body, part, shared_at):
    eager, traced = load(body), load(body)
    compiled = rt.function(traced.f)
    for call in range(3):
        seen = []
        for module, f in ((traced, compiled), (eager, eager.f)):
            x = np.ones(8) if call not in shared_at else module.TABLE if part is None else module.TABLE[part]
            seen.append(numbers([f(x), x, module.TABLE]))
        assert_alike(*seen)


def test_arrays_in_containers_are_written_to():
    body = "for w, g in zip(x, y): w -= 0.1 * g\nx[0][0] = 0"
    compare(body, lambda seed: [[vector(seed), vector(9)], (vector(8), vector(seed))], "x, y", strict=True)


def test_threads_write_to_their_own_parts_of_one_array():
    f, whole = rt.function(load("x[k] += 1", "x, k").f, strict=True), np.zeros((3, 64))

    def work(k):
        for _ in range(100):
            f(whole, k)

    threads = [threading.Thread(target=work, args=(k,)) for k in range(3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_array_equal(whole, 100)


@pytest.mark.not_core
@pytest.mark.parametrize(
    ("body", "strict"),
    [
        ("import scipy.linalg\nreturn scipy.linalg.hilbert(4) @ x", True),
        ("import scipy.special\nreturn scipy.special.erf(x) + scipy.special.comb(4, 2)", True),
        ("import scipy.special\nreturn scipy.special.j0(x) + scipy.special.logsumexp(x)", False),
        ("import scipy.linalg\nm = np.eye(4); m[0] = x; return scipy.linalg.solve(m, x) + m[0]", False),
        ("import scipy.ndimage\ny = np.zeros(4); y += 1; scipy.ndimage.uniform_filter(x, 2, y); return y * x", False),
        ("import scipy.linalg\nscipy.linalg.blas.daxpy(np.ones(4), x); return x * 2", False),
        ("import scipy.sparse\nreturn scipy.sparse.diags(x).tocsr() @ x", False),
        ("import scipy.optimize\nreturn x * scipy.optimize.brentq(lambda t: t * t - x[0], 0, 2)", False),
        ("import scipy.integrate\nreturn scipy.integrate.odeint(lambda y, t: -x * y, x, [0, 1])", False),
    ],
)
def test_scipy(body, strict):
    load(body).f(vector(0))
    compare(body, strict=strict)


def named(name, f):
    def function(*args, **kwargs):
        return f(*args, **kwargs)

    function.__name__, function.__module__ = name, "cupy"
    return function


@pytest.fixture
def installed_cupy(gpu, monkeypatch):
    """The double lies among the tests, where it would be taken for the user's code, and its functions have no names."""
    if hasattr(gpu, "double"):
        judge = authors.UserCode._judge
        monkeypatch.setattr(
            authors.UserCode, "_judge", lambda *args: not args[1].startswith(("cupy", "tests.")) and judge(*args)
        )
        monkeypatch.setattr(type(gpu.add), "__module__", "cupy")
        for name, member in list(vars(gpu).items()):
            if isinstance(member, types.FunctionType | functools.partial):
                monkeypatch.setattr(gpu, name, named(name, member))
    return gpu


ON_CUPY = [
    *picked("elements", "operators in place", "out by name", "traced mask", "view taken before", "made by reshape"),
    *picked(
        "transposed view", "rows", "dict of arrays", "swapped buffers", "made like the argument", "type of a local"
    ),
    *(case for case in ARGUMENT_WRITES if case.id in ("constant", "operator", "view", "out", "fill", "mask", "ravel")),
]


@pytest.mark.not_core
@pytest.mark.parametrize("before", ["", "x *= 1.25; bool(x[0] > 0)\n"], ids=["compiled", "after a break"])
@pytest.mark.parametrize("body", ON_CUPY)
def test_code_on_cupys_arrays(body, before, installed_cupy):
    compare(before + body, lambda seed: [installed_cupy.asarray(vector(seed))], library="cupy", strict=not before)
