"""Bodies that need numbers. What has been recorded runs, recording goes on, and calls give what eager code gives."""

import warnings

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite._tracing import breaks, recorded
from tensorrt_lite.errors import PerformanceWarning, TracingError
from tests.tracing.test_arrays import assert_alike, cases, load, numbers, vector

STATE = """
w, count, held = rt.Variable(np.arange(1.0, 5.0)), rt.Variable(0), rt.asarray(np.ones(4))
rng, optimizer = rt.random.default_rng(0), rt.optim.Adam([w], 0.1)

def bent(x):
    y = rt.sin(x) * x + 1
    log.append(1)
    return y * y if y.sum() > 8 else y * x * 3

@rt.custom_gradient
def clipped(x):
    return x * 2, lambda g: g / 4 if g.max() > 1.5 else g * 3

@rt.custom_gradient
def scaled(x):
    top = x.max().item()
    log.append(top)
    return x * top, lambda g: g * top * 7
"""


@pytest.fixture(params=["called", "recorded again"])
def way(request, monkeypatch):
    if request.param == "recorded again":
        monkeypatch.setattr(breaks, "BYTES_OF_AN_OP", 1e-6)


def module_of(body):
    module = load(body)
    exec(STATE, vars(module))
    return module


def outcome(f, x):
    try:
        return f(x)
    except (IndexError, ZeroDivisionError) as error:
        return isinstance(error, IndexError)


def compare(body, around=lambda f: f, calls=5):
    """Returns the warnings."""
    traced, eager = module_of(body), module_of(body)
    functions = around(rt.function(traced.f)), around(eager.f)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PerformanceWarning)
        for seed in range(calls):
            seen = []
            for module, f in zip((traced, eager), functions, strict=True):
                result = outcome(f, x := rt.asarray(vector(seed)))
                seen.append(numbers([result, x, module.w, module.count, module.held, module.log, module.rng.random()]))
            assert_alike(*seen)
    caught = [x for x in caught if not str(x.message).startswith("bent ")]
    assert len(caught) <= 1
    return caught


BREAKS = cases("""
    if: return x * 2 if x[0] > 1.2 else -x
    and: return x * ((x[0] > 1 and x[1] > 1) or not x[2] > 1)
    while: while x.sum() < 20: x = x * 1.5
        return x
    assert: assert x.min() > 0; return x + 1
    item: return x * x.sum().item()
    int: return x[: int(x[0] * 2)] + 1
    float: return x * math.sqrt(float(x[0]))
    math: return x * math.exp(x[0])
    range: return sum(x * k for k in range(x.argmax() + 2))
    index of a list: return x * [1, 2, 3, 4][x.argmax()]
    max: return max(x[0], x[1]) * x
    sorted: return rt.stack(sorted(x * 2))
    tolist: return x * sum((x * 2).tolist())
    numpy: return x + np.median((x * 2).numpy())
    mask: return (x * 2)[x > 1] + 1
    nonzero: return rt.nonzero(x > 1)[0] * 2
    unique: return np.unique((x * 2).astype(int)) + 1
    bincount: return np.bincount((x * 2).astype(int)) * 2
    repeat: return rt.repeat(x, (x * 2).astype(int))
    text: log.append(len(f"{x[0]:.3f} {x * 2}")); return x * 2
    library: return x * np.polyfit(np.arange(4), (x * 2).numpy(), 1)[0]
""")


@pytest.mark.parametrize("body", BREAKS)
def test_a_break_gives_eager_values_and_one_warning(body, way):
    assert len(compare(body, calls=3)) == 1


@pytest.mark.parametrize("body", BREAKS)
def test_strict_and_lower_refuse_a_break_and_change_nothing(body):
    module = module_of(f"count.assign(count + 1); log.append(1)\n{body}")
    for refusing in (rt.function(module.f, strict=True), rt.function(module.f).lower) * 2:
        with pytest.raises(TracingError):
            refusing(rt.asarray(vector(0)))
    assert (module.count.item(), module.log) == (0, [])


def test_the_warning_and_the_error_name_the_line_of_the_first_break():
    def helper(y):
        return y.sum().item()

    def f(x):
        return x * helper(x * 2) * int(x[0])

    line = rf"test_breaks\.py:{helper.__code__.co_firstlineno + 1}\b"
    with pytest.warns(PerformanceWarning, match=line) as caught:
        rt.function(f)(rt.ones(3))
    assert [x.filename for x in caught] == [__file__]
    with pytest.raises(TracingError, match=line):
        rt.function(f, strict=True)(rt.ones(3))


EFFECTS = cases("""
    appends: log.append(1); y = bent(x); log.append(y.sum()); return y
    variable: w.assign(w + x); top = w.max().item(); w.assign(w / top); count.assign(count + 1); return w * x
    old value of a variable: old = w * 1; w.assign(x); bent(x); return old + w
    part of a variable: part = w[1:]; part += x[1:]; bent(w); part *= 0.5; return w * 1
    variable in a branch: count.assign(count + 1)
        if count % 2: w.assign(w * x)
        return w + count
    local variable: v = rt.Variable(x); v.assign(v * 2); bent(v); v.assign(v + 1); return v * 1
    argument: x *= 2; y = bent(x); x += y; return x * 1
    view of an argument: part = x[1:]; part += 1; bent(x); part *= 2; x[1] = 0; return part * 1
    view of a result: y = x * 2; part = y[::2]; bent(y); part += 1; return y
    tensor from outside: held[1:] += x[1:]; y = bent(held); held[0] = y[1]; return held * 2
    draws: a = rng.normal(size=4); bent(x * a); return a + rng.normal(size=4)
    draws until: y = rng.random()
        while y < 0.6: y = rng.random()
        return x * y
    seeded inside: own = rt.random.default_rng(3); a = own.random(4); bent(a); return a + own.random(4)
    step before: optimizer.update([w * x]); bent(w); return optimizer.step_count * 1
    steps around: for _ in range(2): optimizer.update([bent(w * x)])
        return w * 1
    tape: with rt.GradientTape() as tape: loss = bent(w * x).sum()
        log.append(loss.item()); optimizer.update(tape.gradient(loss, [w])); return loss
    tape that watches: with rt.GradientTape(True) as tape: tape.watch(x); y = bent(x); z = bent(y).sum()
        first = tape.gradient(z, y); bent(first); return first + tape.gradient(z, x)
    tapes in tapes: with rt.GradientTape() as outer:
            with rt.GradientTape() as inner: y = bent(w * x).sum()
            z = bent(inner.gradient(y, w) / 50).sum()
        return outer.gradient(z, w)
    variable changed under a tape: with rt.GradientTape() as tape:
            y = bent(w * x).sum(); w.assign(w * 0.9); y += bent(w).sum()
        return tape.gradient(y, w)
    accumulator: with rt.ForwardAccumulator(w, x) as forward: y = bent(w * x)
        return forward.jvp(y)
    grad: return rt.grad(lambda y: bent(y).sum())(x)
    grad of a variable: return rt.grad(lambda v: bent(v * x).sum())(w)
    hessian: return rt.hessian(lambda y: bent(y).sum())(x)
    jvp: return rt.jvp(bent, [x], [x * 2])
    vjp: y, back = rt.vjp(rt.sin, x); return back(bent(y))
    vmap: return rt.vmap(lambda v: v * bent(x) * v)(x)
    custom forward: return rt.grad(lambda y: scaled(y * y).sum())(x)
    custom backward: return rt.grad(lambda y: (clipped(y) * y).sum())(x)
    custom backward after a break: return rt.grad(lambda y: bent(clipped(y) / 2).sum())(x)
    recomputed: return rt.grad(lambda y: rt.recompute_grad(bent)(y * w).sum())(x)
    recomputed before a break: return rt.grad(lambda y: bent(rt.recompute_grad(rt.sin)(y * w)).sum())(x)
    inner function: return rt.function(bent)(x * 2) + 1
    many breaks: for _ in range(40): x = x * 0.9 + 0.1 * (x[0] > 1).item(); count.assign(count + 1)
        return x
    many breaks under a tape: with rt.GradientTape() as tape:
            y = w * x
            for _ in range(40): y = rt.sin(y) + (y[0] > 1).item()
        return tape.gradient(y, w)
    generator: return sum(bent(x * k) for k in (1, 2))
    device: with rt.device("cpu:0"): y = bent(x.to_device("cpu:0")); z = rt.ones(4) * y
        return z, str(z.device) == "cpu:0"
    error after a break: count.assign(count + 1); bent(x); count.assign(count + 1); x += 1; return 1 / int(x[0] > 2.2)
    error in the numbers: log.append(1); return x * x[(x[0] * 3).astype(int)].item()
    caught error in the numbers: count.assign(count + 1); y = x * 2
        try: z = x[(x[0] * 3).astype(int)].item()
        except IndexError: z = 7.0
        return y * z
    state before an error in the numbers: w.assign(w + x); x += 1; return x * x[(x[0] * 3).astype(int)].item()
    effect in cond: return rt.cond(x[0] > 1.2, lambda: (log.append(1), x * 2)[1], lambda: (log.append(2), x)[1])
    item in cond: return rt.cond(x[0] > 1.2, lambda y: y * y[0].item(), lambda y: y + 1, x * 2)
    item from outside cond: y = x * 2; return rt.cond(x[0] > 1.2, lambda: y * y[0].item(), lambda: y + 1)
    variable then item in cond: return rt.cond(x[0] > 1.2, lambda: (w.assign(w + 1), bent(w))[1], lambda: x * 1)
    draw then item in cond: return rt.cond(x[0] > 1.2, lambda: x * rng.random().item(), lambda: x * 1)
    effect in scan: return rt.scan(lambda s, v: (log.append(v), (s + v, s))[1], x[0], x)
    item in scan: return rt.scan(lambda s, v: (s + v if v > 1 else s * v, s), x[0], x)
    local list in scan: seen = []; rt.scan(lambda s, v: (seen.append(v), (s + v, s))[1], x[0], x); return sum(seen)
    local count in scan: n = 0
        def step(s, v):
            nonlocal n
            n += 1
            return s + v * n, None
        return rt.scan(step, x[0], x)[0] * n
    local iterator in scan: ks = iter(range(9)); return rt.scan(lambda s, v: (s + v * next(ks), s), x[0], x)
    local generator in scan: own = np.random.default_rng(0)
        return rt.scan(lambda s, v: (s + own.random(), None), x[0], x)[0]
    our generator in scan: own = rt.random.default_rng(0); return rt.scan(lambda s, v: (s, own.random()), x[0], x)
    iterator passed on in scan: import itertools; ks = iter(range(99))
        return rt.scan(lambda s, v: (s + sum(itertools.islice(ks, 2)), s), x[0], x)
    bare except in scan: def step(s, v):
            try: return s + v.item(), None
            except: return s, None
        return rt.scan(step, x[0], x)[0]
    tensor written in scan: y = x * 1; rt.scan(lambda s, v: (put(y, 0, y[0] + v), (s, None))[1], x[0], x); return y
    local array in scan: out = np.zeros(1)
        rt.scan(lambda s, v: (put(out, 0, out[0] + 1), (s, s))[1], x[0], x); return x * out
    variable then item in scan: return rt.scan(lambda s, v: (count.assign(count + 1), (s + v.item(), s))[1], x[0], x)
    effect in while_loop: return rt.while_loop(lambda y: y.sum() < 30, lambda y: (log.append(1), y * 2)[1], x)
    item in the test of while_loop: return rt.while_loop(lambda y: y.sum().item() < 30, lambda y: y * 2, x)
    item in cond in scan: return rt.scan(lambda s, v: (rt.cond(v > 1, lambda: s + v.item(), lambda: s), s), x[0], x)
    grad of item in scan: return rt.grad(lambda y: rt.scan(lambda s, v: (bent(s * v) / 9, None), y, y)[0].sum())(x)
    control after a break: y = bent(x)
        return rt.scan(lambda s, v: (s + v * y, v), y, x), rt.cond(y[0] > 5, lambda: y, lambda: x)
    effect in scan after a break: y = bent(x); return rt.scan(lambda s, v: (log.append(v), (s + v, s))[1], y[0], y)
""")


@pytest.mark.parametrize("body", EFFECTS)
def test_effects_and_transforms_around_a_break(body, way):
    compare(body, calls=3)


IN_EVERY_MODE = (
    "mask",
    "unique",
    "variable",
    "argument",
    "draws",
    "tape",
    "caught error in the numbers",
    "item in scan",
)


@pytest.mark.parametrize("body", [case for case in BREAKS + EFFECTS if case.id in IN_EVERY_MODE])
def test_breaks_in_every_mode(body, way, mode):
    compare(body, calls=3)


def on_a_tape(f):
    def run(x):
        with rt.GradientTape() as tape:
            tape.watch(x)
            y = f(x * 1).sum()
        return y, tape.gradient(y, x)

    return run


TRANSFORMS = {
    "grad": lambda f: rt.grad(lambda x: f(x).sum()),
    "grad of grad": lambda f: rt.grad(lambda x: rt.grad(lambda y: (f(y) ** 2).sum())(x).sum()),
    "jvp": lambda f: lambda x: rt.jvp(f, [x], [x * 2]),
    "jacobian": rt.jacobian,
    "tape": on_a_tape,
    "recompute_grad": lambda f: rt.grad(lambda x: rt.recompute_grad(f)(x).sum()),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    "body",
    [
        "return bent(x)",
        "return bent(bent(x * w) / 9) * held",
        "y = x * 2; return y[y > 2] ** 2",
        "y = x * x; y[0] = x[1]; z = bent(y); y[1:] *= z[1:]; return y",
        "count.assign(count + 1); return bent(x * rng.random(4)) * count",
        "return rt.scan(lambda s, v: (s * v if v > 1 else s + v, None), x, x)[0]",
    ],
)
def test_a_break_under_a_transform(body, transform, way):
    compare(body, TRANSFORMS[transform], calls=3)


@pytest.mark.parametrize("body", ["return scaled(x * x)", "return clipped(x) * x", "return bent(clipped(x))"])
def test_a_break_in_a_custom_gradient_under_a_tape(body, way):
    compare(body, on_a_tape)


@pytest.mark.parametrize(
    "body", ["return rt.sin(x) * bent(w) * x", "y = x * 2; count.assign(count + 1); return y * count.item() + x"]
)
def test_a_break_on_what_a_batch_shares(body, way):
    compare(body, rt.vmap)


@pytest.mark.filterwarnings("ignore::tensorrt_lite.errors.PerformanceWarning")
def test_a_member_of_a_batch_has_no_numbers_as_in_eager_code(way):
    def f(x):
        return x * (x * 2).item()

    with pytest.raises(rt.errors.Error) as eager:
        rt.vmap(f)(rt.ones(3))
    mapped = rt.vmap(rt.function(f))
    for _ in range(3):
        with pytest.raises(type(eager.value)):
            mapped(rt.ones(3))


@pytest.mark.parametrize(
    "constant", ["x.sum().item()", "float(x[0] > 1.2) * -0.0", "len(log)", "x.numpy() * 2", "np.float64(x[0].item())"]
)
def test_a_large_body_reuses_its_kernels_whatever_its_constants(constant, mode, monkeypatch):
    monkeypatch.setattr(breaks, "BYTES_OF_AN_OP", 1e-6)
    runners, real = [], recorded.Runner
    monkeypatch.setattr(recorded, "Runner", lambda graph: runners.append(graph) or real(graph))
    body = f"y = rt.sin(x) * 2 + 1; log.append(bool(y.min() > 0)); return rt.copysign(y * 3 + 1, k := {constant}) + k"
    eager, compiled, counts = load(body).f, rt.function(load(body).f), []
    with pytest.warns(PerformanceWarning) as caught:
        for seed in range(12):
            x = rt.asarray(vector(seed))
            assert_alike(numbers(compiled(x)), numbers(eager(x)))
            counts.append((compiled.trace_count, len(runners)))
    assert len(caught) == 1
    assert runners and set(counts[3:]) == {counts[3]} and compiled.trace_count <= 2


def test_each_side_of_a_branch_is_one_more_program(monkeypatch):
    monkeypatch.setattr(breaks, "BYTES_OF_AN_OP", 1e-6)
    f = rt.function(lambda x: rt.sin(x) * 2 + 1 if (x * 2 + 1).sum() > 0 else rt.cos(x) * 3 - 1)
    with pytest.warns(PerformanceWarning):
        for value in (1.0, -1.0) * 4:
            expected = np.sin(value) * 2 + 1 if value > 0 else np.cos(value) * 3 - 1
            np.testing.assert_allclose(f(rt.full(4, value)).numpy(), expected)
    assert f.trace_count == 2
