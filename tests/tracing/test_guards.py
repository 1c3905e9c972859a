"""What a traced function's guards see. Each case is a module: `f` is traced, and `change` alters what it reads."""

import collections
import sys
import textwrap
import types
import warnings

import pytest

import tensorrt_lite as rt
from tests.support import assert_equal

PRELUDE = """
import collections, copy, dataclasses, enum, functools, logging, operator, sys, types, typing
import numpy as np
import tensorrt_lite as rt
from types import SimpleNamespace as NS

class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

def vector(number):
    return rt.asarray([number] * 3)
"""


def case(name, source, change):
    return pytest.param(textwrap.dedent(source), change, id=name)


@pytest.fixture
def load(monkeypatch):
    def load(source):
        module = types.ModuleType("user_module")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(PRELUDE + textwrap.dedent(source), vars(module))
        return module

    return load


LAYER = """
        class Layer:
            gain = 2.0
            def __init__(self): self.k, self.calls, self.log = 2.0, 0, []
            def __call__(self, x): return self.forward(x)
            def forward(self, x): return x * self.k
            @property
            def twice(self): return 2 * self.k
            @classmethod
            def of_class(cls): return cls.gain
            @staticmethod
            def of_module(): return k
        k, m, layers = 2.0, Layer(), [Layer(), Layer()]
"""
CONFIG = """
        @dataclasses.dataclass
        class Config:
            k: float = 2.0
            epoch: int = 0
        c = Config()
"""


def with_layer(name, body, change):
    return case(name, f"{LAYER}        {body}", change)


def with_config(name, body, change):
    return case(name, f"{CONFIG}        {body}", change)


GUARDED = [
    case("global", "k = 2.0\nf = lambda x: x * k", "k = 3.0"),
    case("sign of zero", "k = 0.0\nf = lambda x: x * k", "k = -0.0"),
    case("flag", "on = True\nf = lambda x: x * (2.0 if on else 3.0)", "on = False"),
    case(
        "closure",
        "def make(k): return lambda x: x * k\nf = make(2.0)",
        "f.__closure__[0].cell_contents = 3.0",
    ),
    case("attribute chain", "a = NS(b=Box(k=2.0))\nf = lambda x: x * a.b.k", "a.b.k = 3.0"),
    case("middle of a chain", "a = NS(b=Box(k=2.0))\nf = lambda x: x * a.b.k", "a.b = Box(k=3.0)"),
    case("keys", "d = {'a': [1.0, {'k': 2.0}]}\nf = lambda x: x * d['a'][-1]['k']", "d['a'].append({'k': 3.0})"),
    case("replaced dict", "d = {'k': 2.0}\nf = lambda x: x * d['k']", "d = {'k': 3.0}"),
    case("variable key", "d, n = {'a': 2.0}, 'a'\nf = lambda x: x * d[n]", "d['a'] = 3.0"),
    case("get", "d = {}\nf = lambda x: x * d.get('k', 2.0)", "d['k'] = 3.0"),
    case("in", "s = set()\nf = lambda x: x * (2.0 if 'a' in s else 3.0)", "s.add('a')"),
    case("member of a set", "b = Box(k=2.0); s = {b}\nf = lambda x: x * sum(o.k for o in s)", "b.k = 3.0"),
    case("keywords", "d = {'k': 2.0}\ng = lambda x, k: x * k\nf = lambda x: g(x, **d)", "d['k'] = 3.0"),
    case("UserDict", "d = collections.UserDict(k=2.0)\nf = lambda x: x * sum(d.values())", "d['k'] = 3.0"),
    case("bound built-in", "d = {'k': 2.0}; get = d.get\nf = lambda x: x * get('k')", "d['k'] = 3.0"),
    case(
        "a user's get",
        "class S:\n def get(self, key): return self.k\ns = S(); s.k = 2.0\nf = lambda x: x * s.get('k')",
        "s.k = 3.0",
    ),
    case("helpers", "k = 2.0\nh = lambda: k\ng = lambda x: x * h()\nf = lambda x: g(x)", "k = 3.0"),
    case("replaced helper", "h = lambda: 2.0\nf = lambda x: x * h()", "h = lambda: 3.0"),
    case("reloaded helper", "h = lambda: 2.0\nf = lambda x: x * h()", "h.__code__ = (lambda: 3.0).__code__"),
    case("recursion", "k = 2.0\nh = lambda n: h(n - 1) if n else k\nf = lambda x: x * h(3)", "k = 3.0"),
    case("helper's argument", "b = Box(k=2.0)\nh = lambda o: o.k\nf = lambda x: x * h(b)", "b.k = 3.0"),
    case("helper's result", "b = Box(k=2.0)\nh = lambda: b\nf = lambda x: x * h().k", "b.k = 3.0"),
    case("either of two", "a, b = Box(k=2.0), Box(k=2.0)\nf = lambda x: x * (a if x.ndim else b).k", "a.k = 3.0"),
    case(
        "rebound in the outer function",
        "b = Box(k=2.0)\ndef g(o, x):\n o = b\n return (lambda: x * o.k)()\nf = functools.partial(g, None)",
        "b.k = 3.0",
    ),
    case(
        "object put into a chain",
        """
        a, b = Box(k=2.0), Box(k=1.0); s = Box(current=b)
        def use(o): s.current = o
        def f(x):
            use(a)
            y = x * s.current.k
            use(b)
            return y
        """,
        "a.k = 3.0",
    ),
    case(
        "thread-local",
        "import threading; t = threading.local(); t.k = 2.0\nh = lambda o: o.k\nf = lambda x: x * h(t)",
        "t.k = 3.0",
    ),
    case(
        "singledispatch",
        "k = 2.0\nh = functools.singledispatch(lambda a: 1.0); h.register(int, lambda a: k)\nf = lambda x: x * h(1)",
        "k = 3.0",
    ),
    case(
        "property's setter",
        """
        k, v = 2.0, rt.Variable(vector(0.0))
        class S: p = property(fset=lambda self, x: v.assign(x * k))
        s = S()
        def f(x):
            s.p = x
            return rt.asarray(v)
        """,
        "k = 3.0",
    ),
    case(
        "a container's own update",
        "k = 2.0\nclass D(dict):\n def update(self, x): return x * k\nd = D()\nf = lambda x: d.update(x)",
        "k = 3.0",
    ),
    with_layer("method", "f = m.forward", "m.k = 3.0"),
    with_layer("callable object", "f = m", "m.k = 3.0"),
    with_layer("property", "f = lambda x: x * m.twice", "m.k = 3.0"),
    with_layer("class attribute", "f = lambda x: x * m.gain", "Layer.gain = 3.0"),
    with_layer("hidden class attribute", "f = lambda x: x * m.gain", "m.gain = 3.0"),
    with_layer("__class__", "f = lambda x: x * m.__class__.gain", "Layer.gain = 3.0"),
    with_layer("class method", "f = lambda x: x * m.of_class()", "Layer.gain = 3.0"),
    with_layer("static method", "f = lambda x: x * m.of_module()", "k = 3.0"),
    with_layer("patched class", "f = m", "Layer.forward = lambda self, x: x * 3.0"),
    with_layer("patched instance", "f = m", "m.forward = lambda x: x * 3.0"),
    with_layer("new instance", "f = lambda x: x * Layer().of_class()", "Layer.gain = 3.0"),
    with_layer("loop over layers", "f = lambda x: [layer(x) for layer in layers][-1]", "layers[1].k = 3.0"),
    with_layer("added layer", "f = lambda x: x * sum(a.k for a in layers)", "layers.append(Layer())"),
    with_layer("comprehension", "f = functools.partial(lambda o, x: [o(x) for _ in 'a'][0], m)", "m.k = 3.0"),
    with_layer("getattr", "f = lambda x: x * getattr(m, 'absent', 2.0)", "m.absent = 3.0"),
    with_layer("hasattr", "f = lambda x: x * sum(2.0 + hasattr(a, 'b') for a in layers)", "layers[0].b = 0"),
    with_layer("computed name", "f = lambda x: x * getattr(m, 'K'.lower())", "m.k = 3.0"),
    with_layer("vars", "f = lambda x: x * vars(m)['k']", "m.k = 3.0"),
    with_layer("attrgetter", "f = lambda x: x * operator.attrgetter('k')(m)", "m.k = 3.0"),
    with_layer("copy", "f = lambda x: copy.copy(m)(x)", "m.k = 3.0"),
    with_layer("traced helper", "g = rt.function(m.forward); f = lambda x: g(x)", "m.k = 3.0"),
    with_layer("grad", "f = rt.grad(lambda x: m(x).sum())", "m.k = 3.0"),
    case(
        "super",
        LAYER
        + """
        class Child(Layer):
            def forward(self, x): return super().forward(x)
        f = Child()
        """,
        "f.k = 3.0",
    ),
    case("slots", "class S: __slots__ = ('k',)\ns = S(); s.k = 2.0\nf = lambda x: x * s.k", "s.k = 3.0"),
    case(
        "__getattr__",
        "class D(dict): __getattr__ = dict.__getitem__\nd = D(k=2.0)\nh = lambda o: o.k\nf = lambda x: x * h(d)",
        "d['k'] = 3.0",
    ),
    case(
        "delegated method",
        LAYER
        + """
        class Proxy:
            def __getattr__(self, name): return getattr(m, name)
        p = Proxy()
        f = lambda x: p.forward(x)
        """,
        "m.k = 3.0",
    ),
    case(
        "descriptor",
        """
        class Field:
            def __get__(self, instance, owner): return getattr(instance, "_" + self.name)
            def __set_name__(self, owner, name): self.name = name
        class S: k = Field()
        s = S(); s._k = 2.0
        f = lambda x: x * s.k
        """,
        "s._k = 3.0",
    ),
    with_config("dataclass", "f = lambda x: x * c.k", "c.k = 3.0"),
    with_config("asdict", "f = lambda x: x * dataclasses.asdict(c)['k']", "c.k = 3.0"),
    with_config("compared dataclass", "f = lambda x: x * (2.0 if c == Config() else 3.0)", "c.epoch = 1"),
    with_config(
        "match", "def f(x):\n            match c:\n                case Config(k=k): return x * k", "c.k = 3.0"
    ),
    case("named tuple", "P = collections.namedtuple('P', 'k'); p = P(2.0)\nf = lambda x: x * p.k", "p = P(3.0)"),
    case(
        "enum",
        "E = enum.Enum('E', {'A': 2.0, 'B': 3.0}); e = E.A\nf = lambda x: x * e.value",
        "e = E.B",
    ),
    case("module", "import user_module as me\nk = 2.0\nf = lambda x: x * me.k", "k = 3.0"),
    case("import inside", "k = 2.0\ndef f(x):\n from user_module import np, k\n return x * k", "k = 3.0"),
    case(
        "decorator",
        LAYER
        + """
        def decorated(g):
            def wrapper(*args, **kwargs): return g(*args, **kwargs)
            return wrapper
        f = types.MethodType(decorated(Layer.forward), m)
        """,
        "m.k = 3.0",
    ),
    case("partial", "b = Box(k=2.0)\nf = functools.partial(lambda x, o: x * o.k, o=b)", "b.k = 3.0"),
    case("rebound array", "a = np.full(3, 2.0)\nf = lambda x: x * a", "a = a + 1"),
    case("mutated array", "a = np.full(3, 2.0)\nf = lambda x: x * a", "a[1] = 3"),
    case("array's method", "a = np.full(3, 2.0)\nf = lambda x: x * a.max()", "a[1] = 3"),
    case("array's shape", "a = np.ones(2)\nf = lambda x: x * float(a.shape[0])", "a = np.ones(4)"),
    case("tensor's shape", "w = vector(2.0)\nf = lambda x: x * w", "w = rt.asarray(3.0)"),
    case("tensor's numbers", "w = rt.asarray(2.0)\nf = lambda x: x * w.item()", "w[...] = 3.0"),
    case("rebound variable", "v = rt.Variable(vector(2.0))\nf = lambda x: x * v", "v = rt.Variable(vector(3.0))"),
]

# The result changes with no new trace.
INPUTS = [
    case("rebound tensor", "w = vector(2.0)\nf = lambda x: x * w", "w = vector(3.0)"),
    case("mutated tensor", "b = Box(w=vector(2.0))\nf = lambda x: x * b.w", "b.w[1] = 3.0"),
    case("base of a view", "u = rt.ones(5); w = u[1:-1]\nf = lambda x: x * w", "u += 1"),
    case("replaced list", "ws = [vector(2.0)]\nf = lambda x: [x * w for w in ws][0]", "ws = [vector(3.0)]"),
    case("default", "w = vector(2.0)\ndef f(x, w=w): return x * w", "w += 1"),
    case("keyword default", "w = vector(2.0)\ndef f(x, *, w=w): return x * w", "w += 1"),
    case("partial", "w = vector(2.0)\nf = functools.partial(rt.multiply, w)", "w += 1"),
    case("tensor's method", "w = vector(2.0)\nf = w.__mul__", "w += 1"),
    case("variable", "v = rt.Variable(vector(2.0))\nf = lambda x: x * v", "v.assign(3.0)"),
]

UNRELATED = [
    case("other global", "k, n = 2.0, 0\nf = lambda x: x * k", "n += 1"),
    case("equal number", "k = 2.0\nf = lambda x: x * k", "k = float('2')"),
    case("NaN", "k = float('nan')\nf = lambda x: x * k", "k = float('nan')"),
    case("other key", "d = {'k': 2.0}\nf = lambda x: x * d['k'] * d.get('j', 1.0)", "d[len(d)] = 0"),
    case("equal dict", "d = {'k': 2.0}\nf = lambda x: x * d['k']", "d = dict(d)"),
    case("equal array", "a = np.ones(3)\nf = lambda x: x * a", "a = a.copy()"),
    case("array used for its shape", "a = np.ones(3)\nf = lambda x: x * float(a.size)", "a += 1"),
    with_layer("other attribute", "f = lambda x: [layer(x) for layer in layers][0]", "layers[0].calls += 1"),
    with_layer("getattr", "f = lambda x: x * getattr(m, 'k', None)", "m.calls += 1"),
    with_config("other field", "h = lambda o: o.k; f = lambda x: x * h(c)", "c.epoch += 1"),
    case("global counter", "n = 0\ndef f(x):\n global n\n n += 1\n return x * 2.0", ""),
    case(
        "nonlocal counter",
        "def make(n):\n def f(x):\n  nonlocal n\n  n += 1\n  return x * 2.0\n return f\nf = make(0)",
        "",
    ),
    case("counted in a list", "calls = []\ndef f(x):\n calls.append(1)\n return x * 2.0", ""),
    case("counted in a dict", "c = collections.Counter()\ndef f(x):\n c['f'] += 1\n return x * 2.0", ""),
    case("stored by key", "d = {}\ndef f(x, key='f'):\n d[key] = x.ndim\n return x * 2.0", ""),
    case("bound append", "calls = []; note = calls.append\ndef f(x):\n note(1)\n return x * 2.0", ""),
    case(
        "counted in attributes",
        LAYER
        + """
        def note(layer):
            layer.calls += 1
            layer.log.append(1)
        def f(x):
            note(m)
            m.calls += 1
            return m(x)
        """,
        "",
    ),
]


def run_twice(module, change):
    """The number of traces, once each result has been checked against eager code's."""
    x, traced = rt.asarray([1.0, 2.0, 3.0]), rt.function(module.f)
    before = module.f(x)
    for _ in range(2):
        assert_equal(traced(x), before)
    exec(change, vars(module))
    after = module.f(x)
    for _ in range(2):
        assert_equal(traced(x), after)
    return traced.trace_count, before.numpy().tobytes() != after.numpy().tobytes()


@pytest.mark.parametrize(("source", "change"), GUARDED)
def test_a_change_to_what_is_read_traces_again(load, source, change):
    assert run_twice(load(source), change) == (2, True)


@pytest.mark.parametrize(("source", "change"), INPUTS)
def test_a_tensor_that_is_reached_is_an_input(load, source, change):
    assert run_twice(load(source), change) == (1, True)


@pytest.mark.parametrize(("source", "change"), UNRELATED)
def test_other_changes_cost_no_trace(load, source, change):
    assert run_twice(load(source), change) == (1, False)


@pytest.mark.parametrize("header", ["@dataclasses.dataclass\nclass P:", "class P(typing.NamedTuple):"])
def test_the_methods_of_a_record_argument_are_followed(load, header):
    module = load(f"k = 2.0\n{header}\n x: object\n def scaled(self): return self.x * k")
    traced, record = rt.function(lambda p: p.scaled()), module.P(rt.ones(3))
    for module.k in (2.0, 3.0):
        assert_equal(traced(record), record.scaled())


def test_a_module_that_the_trace_is_first_to_import(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("k = 2.0")
    monkeypatch.syspath_prepend(tmp_path)

    @rt.function
    def f(x):
        import late_settings

        return x * late_settings.k

    try:
        f(rt.ones(3))
        sys.modules["late_settings"].k = 3.0
        assert_equal(f(rt.ones(3)), [3.0] * 3)
    finally:
        sys.modules.pop("late_settings", None)


def test_a_long_chain_of_objects_needs_no_recursion(load):
    module = load("""
        head = last = Box(k=2.0, next=None)
        for _ in range(3000):
            head = Box(k=0.0, next=head)
        def f(x):
            node = head
            while node.next is not None:
                node = node.next
            return x * node.k
        """)
    assert run_twice(module, "last.k = 3.0") == (2, True)


SELF_CHANGING = {
    "toggle": (2, "on = True\ndef f(x):\n global on\n on = not on\n return x * (2.0 if on else 3.0)"),
    "phase": (3, "b = Box(n=0)\ndef f(x):\n b.n = (b.n + 1) % 3\n return x * float(b.n)"),
    "phase in a dict": (3, "d = {'n': 0}\ndef f(x):\n d['n'] = (d['n'] + 1) % 3\n return x * float(d['n'])"),
    "swap": (1, "b = Box(u=vector(2.0), v=vector(3.0))\ndef f(x):\n b.u, b.v = b.v, b.u\n return x * b.u"),
    "double buffer": (
        1,
        "u, v = vector(2.0), vector(3.0)\ndef f(x):\n global u, v\n v *= u\n u, v = v, u\n return x * u",
    ),
    "scratch attribute": (1, "b = Box()\ndef f(x):\n b.t = x * 2.0\n return b.t"),
    "counter": (5, "n = 0\ndef f(x):\n global n\n n += 1\n return x * float(n)"),
    "array": (1, "a = np.ones(3)\ndef f(x):\n np.negative(a, out=a)\n return x * a"),
}


@pytest.mark.parametrize("name", SELF_CHANGING)
def test_a_function_that_changes_what_it_reads(load, name):
    traces, source = SELF_CHANGING[name]
    x, eager, traced = rt.asarray([1.0, 2.0, 3.0]), load(source).f, rt.function(load(source).f)
    with warnings.catch_warnings(action="ignore", category=rt.errors.PerformanceWarning):
        for _ in range(6):
            assert_equal(traced(x), eager(x))
    assert traced.trace_count == traces


def test_functions_that_each_set_a_shared_flag_keep_their_traces():
    model = types.SimpleNamespace(training=False)

    @rt.function
    def step(x, training):
        model.training = training
        return x * (2.0 if model.training else 3.0)

    for training in [True, False] * 4:
        assert_equal(step(rt.ones(3), training), [2.0 if training else 3.0] * 3)
        assert model.training is training
    assert step.trace_count == 2


def test_a_float_argument_that_is_kept_for_the_next_call():
    state = types.SimpleNamespace(previous=2.0)

    @rt.function
    def f(x, k):
        previous, state.previous = state.previous, k
        return x * previous

    assert [f(rt.ones(3), k).numpy()[0] for k in (2.0, 2.0, 3.0, 4.0)] == [2, 2, 2, 3]
    assert type(state.previous) is float


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier Pythons evaluate annotations at the definition")
def test_annotations_may_name_what_only_a_type_checker_imports():
    @rt.function
    def doubled(x: Imported) -> Imported:  # noqa: F821
        return 2 * x

    assert doubled(rt.ones(())).item() == 2


def test_checking_a_guard_adds_no_key_to_a_defaultdict():
    scales = collections.defaultdict(int, {"scale": 3})
    f = rt.function(lambda x: x * scales.get("scale", 5))
    assert f(rt.ones(())).item() == 3
    del scales["scale"]
    assert (f(rt.ones(())).item(), scales) == (5, {})
