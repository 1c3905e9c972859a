"""Whatever a traced function reads or changes, each call gives what the same module gives with no decorator."""

import contextlib
import gc
import io
import os
import sys
import textwrap
import threading
import types
import warnings
import weakref

import numpy as np
import pytest

import tensorrt_lite as rt
from tensorrt_lite.errors import PerformanceWarning, TracingError

PRELUDE = """
import abc, array, bisect, collections, contextlib, contextvars, copy, dataclasses, decimal, enum, fractions, functools
import heapq, io, itertools, json, logging, math, operator, os, pathlib, queue, random, re, sys, threading, time, types
import typing, warnings, weakref
import numpy as np
import tensorrt_lite as rt
from types import SimpleNamespace as NS
from tensorrt_lite import nn, optim

class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

@dataclasses.dataclass
class Config:
    k: float = 2.0
    name: str = "a"

def numbers():
    yield from range(1, 100)

def note(value=1):
    log.append(value)
    return value

k, n, log, box, config, d, items = 2.0, 0, [], Box(k=2.0), Config(), {"k": 2.0}, [1.0, 2.0]
x = rt.asarray([1.0, 2.0, 3.0])
call = lambda: f(x + 0)
"""


def case(name, source, change="", state="None"):
    """`source` defines `f`, and `call` if that needs other arguments. `state` is looked at after each call."""
    is_core = not any(f"import {library}" in source for library in ("torch", "pandas", "scipy"))
    return pytest.param(textwrap.dedent(source), change, state, id=name, marks=() if is_core else pytest.mark.not_core)


def reads(name, expression, change="", setup="", state="None"):
    return case(name, f"{textwrap.dedent(setup)}\nf = lambda x: x * ({expression})", change, state)


def does(name, body, state="None", change="", setup=""):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    return case(name, f"{textwrap.dedent(setup)}\ndef f(x):\n    global n, k\n{body}\n    return x + 1", change, state)


def special(name, expression, method, result="k"):
    """A special method of the user's, which Python calls with no mention of its name."""
    setup = f"class Thing:\n    def {method}(self, *_, **__): return {result}\nthing = Thing()"
    return reads(name, expression, "k += 1", setup)


def plain(thing):
    if isinstance(thing, rt.Tensor | np.ndarray):
        return np.round(np.asarray(thing), 9).tolist()
    if isinstance(thing, dict):
        return [(key, plain(x)) for key, x in thing.items()]
    return [plain(x) for x in thing] if isinstance(thing, list | tuple) else thing


@pytest.fixture
def history(monkeypatch, tmp_path):
    def history(source, change, state, decorate):
        """What three rounds of calls give, with a change after each, and the warnings about speed."""
        module = types.ModuleType("user_module")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setenv("GAIN", "2")
        names, seen = vars(module), []
        names["folder"] = tmp_path
        exec(PRELUDE + source, names)
        module.f = decorate(module.f)
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()) as output:
            warnings.simplefilter("always")
            for calls in (3, 2, 2):
                for _ in range(calls):
                    seen.append((plain(module.call()), plain(eval(state, names)), output.getvalue()))
                exec(change, names)
        others = [str(x.message) for x in caught if x.category is UserWarning]
        return [*seen, others], [str(x.message) for x in caught if x.category is PerformanceWarning]

    return history


STREAM = "it = numbers()"
FILE = "path = folder / 'gain'; path.write_text('2')"
GROW_FILE = "path.write_text(path.read_text() + '1')"
GROW_ENVIRONMENT = "os.environ['GAIN'] += '1'"
FRAME = "import pandas as pd; frame = pd.DataFrame({'a': [1.0, 2.0]})"
SPARSE = "import scipy.sparse; matrix = scipy.sparse.csr_array(np.eye(3))"
CLASSES = """
    class Parent:
        gain = 2.0
        def get(self): return 2.0
    class Heir(Parent): pass
    class Other(Parent): gain = 5.0
    heir = Heir()
"""
COLOUR = (
    "class Colour(enum.Enum):\n    RED = 1\n    BLUE = 2\n    def gain(self): return self.value * k\nc = Colour.RED"
)
NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.layers, self.named = rt.Variable(2.0), [], {}
        def forward(self, x):
            for layer in self.layers: x = layer(x)
            return x * self.w if self.training else x
    net = Net()
"""
RULE = "slope = rt.asarray(2.0)\nop = rt.define_op('bent', cpu=lambda x: x * 1, {})\n"
CUSTOM = "slope = rt.asarray(2.0)\n@rt.custom_gradient\ndef op(x): return x * 1, lambda g: g * {}\n"
INSIDE = "f = lambda x: rt.grad(lambda x: op(x).sum())(x)"
OUTSIDE = "f = lambda x: op(x).sum()\ncall = lambda: rt.grad(f)(x)"

ITERATORS = [
    *(
        reads(expression, expression, setup=STREAM)
        for expression in (
            "next(it)",
            "it.__next__()",
            "it.send(None)",
            "next(iter(it))",
            "sum(itertools.islice(it, 2))",
            "next(zip(it, it))[1]",
            "next(enumerate(it))[1]",
            "next(map(float, it))",
            "sum(map(next, [it]))",
            "next(v for v in it)",
            "float(np.fromiter(it, float, 1)[0])",
            "next(itertools.chain.from_iterable([it]))",
            "functools.partial(next, it)()",
        )
    ),
    *(
        reads(expression, expression, "it = iter([(1, 2), (3, 4)])", "it = iter([(1, 2)])")
        for expression in (
            "len(list(it))",
            "len(tuple(it))",
            "len(dict(it))",
            "len(set(it))",
            "len([*it])",
            "len(sorted(it))",
            "len(collections.deque(it))",
            "len(collections.deque(iterable=it))",
            "len(collections.Counter(it))",
            "len(collections.OrderedDict(it))",
            "len(dict.fromkeys(it))",
            "(1, 2) in it",
            "(own := [], own.extend(it), len(own))[2]",
            "(own := {}, own.update(it), len(own))[2]",
        )
    ),
    does("for", "for v in it:\n    x = x * v\n    break", setup=STREAM),
    does("+= an iterator", "own = []; own += it; x = x * len(own)", setup="it = iter([1, 2])"),
    reads("cycle", "next(it)", setup="it = itertools.cycle([x, x * 2])"),
    reads("bound next", "draw()", setup="draw = itertools.count().__next__"),
    reads("iter with a sentinel", "next(iter(it.__next__, None))", setup=STREAM),
    reads("yield from", "next(relay())", setup=f"{STREAM}\ndef relay(): yield from [next(it)]"),
    reads(
        "handed out by __iter__",
        "len(list(loader))",
        setup="class Loader:\n    it = iter([1])\n    def __iter__(self): return self.it\nloader = Loader()",
    ),
    case("iterator as an argument", f"{STREAM}\nf = lambda x, it: x * next(it)\ncall = lambda: f(x, it)"),
    case("list of an argument", "it = iter([1])\nf = lambda x, it: x * len(list(it))\ncall = lambda: f(x, it)"),
    reads(
        "loop over what __iter__ hands out",
        "sum(v for v in loader)",
        setup="class Loader:\n    it = iter([1])\n    def __iter__(self): return self.it\nloader = Loader()",
    ),
    reads(
        "__next__",
        "next(ticks)",
        setup="class Ticks:\n    n = 0\n    def __next__(self):\n        self.n += 1\n        return self.n\n"
        "ticks = Ticks()",
    ),
    reads("join", "len(''.join(it))", setup="it = iter('ab')"),
    reads("starred", "max(0, 0, *it)", setup="it = iter([3])"),
    does(
        "loop over a map",
        "for v in map(sum, (b.own for b in [box])): x = x * v",
        change="items[0] += 1",
        setup="box.own = items",
    ),
    does("loop over a filter", "for v in filter(lambda _: log, [2]): x = x * v", change="note()"),
]
THE_WORLD = [
    reads("Generator", "rng.random()", setup="rng = np.random.default_rng(0)"),
    reads("RandomState", "rng.rand(3)", setup="rng = np.random.RandomState(0)"),
    reads("generator from a generator", "np.random.default_rng(rng).random()", setup="rng = np.random.default_rng(0)"),
    reads("rt's generator", "rng.random(3)", setup="rng = rt.random.default_rng(0)"),
    reads("numpy.random", "np.random.rand()", setup="np.random.seed(0)"),
    reads("random", "random.random()", setup="random.seed(0)"),
    reads("Random", "rng.gauss(0, 1)", setup="rng = random.Random(0)"),
    reads("random key", "sorted(range(9), key=lambda _: rng.random())[0]", setup="rng = random.Random(0)"),
    reads("scipy.stats", "scipy.stats.norm.rvs()", setup="import scipy.stats; np.random.seed(0)"),
    reads(
        "random sketch",
        "scipy.linalg.clarkson_woodruff_transform(np.eye(3) + 1, 1)[0]",
        setup="import scipy.linalg; np.random.seed(0)",
    ),
    reads("read_text", "float(path.read_text())", GROW_FILE, FILE),
    reads("loadtxt", "np.loadtxt(path)", GROW_FILE, FILE),
    reads("getsize", "os.path.getsize(path)", GROW_FILE, FILE),
    does("open", "with open(path) as file: x = x * json.load(file)", change=GROW_FILE, setup=FILE),
    reads("memmap", "mapped[0]", "mapped[0] += 1", "mapped = np.memmap(folder / 'map', float, 'w+', shape=1)"),
    reads("environ", "float(os.environ['GAIN'])", GROW_ENVIRONMENT),
    reads("environ.get", "float(os.environ.get('GAIN'))", GROW_ENVIRONMENT),
    reads("getenv", "float(os.getenv('GAIN'))", GROW_ENVIRONMENT),
    reads("dict of environ", "float(dict(os.environ)['GAIN'])", GROW_ENVIRONMENT),
    reads("environ spread", "float({**os.environ}['GAIN'])", GROW_ENVIRONMENT),
    reads("in environ", "'GAIN' in os.environ", "os.environ.pop('GAIN', 0)"),
    case(
        "precision of decimals",
        "third = lambda: float(decimal.Decimal(one) / 3)\none, digits = 1, 2\nf = lambda x: x * third()\n"
        "def call():\n    with decimal.localcontext(prec=digits): return f(x)",
        "digits += 1",
    ),
    case(
        "context of decimals from outside",
        "one, digits = decimal.Decimal(1), 2\nf = lambda x: x * float(one / 3)\ndef call():\n"
        "    with decimal.localcontext(prec=digits): return f(x)",
        "digits += 1",
    ),
    reads(
        "level of a logger",
        "logger.isEnabledFor(20)",
        "logger.setLevel(10)",
        "logger = logging.getLogger('user'); logger.setLevel(30)",
    ),
    reads("generator in a member", "Source.A.value.random()", setup="class Source(enum.Enum): A = random.Random(0)"),
    reads("generator in a cache", "source().random()", setup="source = functools.cache(lambda: random.Random(0))"),
    reads("generator in a copy", "copy.copy(box).rng.random()", setup="box.rng = random.Random(0)"),
    reads("NormalDist", "statistics.NormalDist().samples(1)[0]", setup="import statistics; random.seed(0)"),
]
OPAQUE = [
    reads("data frame", "frame['a'].sum()", "frame.loc[0, 'a'] += 1", FRAME),
    reads("column by name", "frame.a.to_numpy()[0]", "frame.loc[0, 'a'] += 1", FRAME),
    reads("length of a frame", "len(frame)", "frame.loc[len(frame)] = 1", FRAME),
    reads("list of columns", "len(list(frame))", "frame['b'] = 1", FRAME),
    reads("list of a series", "list(series)[0]", "series[0] += 1", "import pandas as pd; series = pd.Series([1.0])"),
    reads("series as an operand", "series", "series[0] += 1", "import pandas as pd; series = pd.Series([1.0, 2, 3])"),
    reads("torch tensor", "rt.asarray(t)", "t *= 5", "import torch; t = torch.ones(3)"),
    reads("sparse product", "matrix @ np.ones(3)", "matrix.data *= 2", SPARSE),
    reads("sparse entry", "matrix[0, 0]", "matrix.data *= 2", SPARSE),
    reads("sparse data", "matrix.data", "matrix.data *= 2", SPARSE),
    reads(
        "context variable", "gain.get()", "gain.set(gain.get() + 1)", "gain = contextvars.ContextVar('gain', default=2)"
    ),
    reads("weak reference", "ref().k", "box.k += 1", "ref = weakref.ref(box)"),
    reads("dead weak reference", "ref() is None", "box = None", "ref = weakref.ref(box)"),
    reads("weak proxy", "proxy.k", "box.k += 1", "proxy = weakref.proxy(box)"),
    reads("weak dict", "len(weak)", "box = None", "weak = weakref.WeakValueDictionary(a=box)"),
    reads("queue", "jobs.get()", setup="jobs = queue.Queue(); [jobs.put(i) for i in range(9)]"),
    reads("event", "event.is_set()", "event.set()", "event = threading.Event()"),
    reads("thread-local", "local.k", "local.k += 1", "local = threading.local(); local.k = 2"),
    reads("StringIO", "len(text.getvalue())", "text.write('a')", "text = io.StringIO()"),
    reads("masked array", "masked.sum()", "masked[0] = np.ma.masked", "masked = np.ma.array([1.0, 2.0])"),
    reads("record of an array", "row['a']", "rows['a'] += 1", "rows = np.ones(2, [('a', float)]); row = rows[0]"),
    reads("array of objects", "held[0].k", "box.k += 1", "held = np.array([box])"),
    reads("flat", "flat[0]", "a[0] += 1", "a = np.ones(2); flat = a.flat"),
    reads("polynomial", "p(2.0)", "p.coef[0] += 1", "p = np.polynomial.Polynomial([1.0, 2.0])"),
    reads("vectorize", "gain(np.ones(3))", "k += 1", "gain = np.vectorize(lambda v: v * k)"),
    *(
        reads(f"{expression} of {made}", expression, "held[0] += 1", f"held = {made}")
        for made in (
            "bytearray(b'a')",
            "array.array('d', [1])",
            "memoryview(bytearray(b'a'))",
            "collections.UserList([1])",
        )
        for expression in ("held[0]", "sum(held)", "list(held)[0]", "np.asarray(held)[0]")
    ),
    *(
        reads(expression, expression, "d['k'] += 1; d[len(d)] = 1", "view = d.values()")
        for expression in ("sum(view)", "len(view)", "list(view)[0]", "[*view][0]", "2.0 in view", "tuple(view)[0]")
    ),
    *(
        reads(f"{expression} of {made}", expression, "d['k'] += 1", f"held = {made}")
        for made in (
            "types.MappingProxyType(d)",
            "collections.ChainMap({}, d)",
            "types.MappingProxyType(collections.ChainMap(d))",
        )
        for expression in ("held['k']", "held.get('k')", "dict(held)['k']", "sum(held.values())", "Config(**held).k")
    ),
    reads(
        "replaced deque", "len(window * 9)", "window = collections.deque([1], 5)", "window = collections.deque([1], 2)"
    ),
    reads("equal decimal", "len(str(one))", "one = decimal.Decimal('1.00')", "one = decimal.Decimal(1)"),
    reads("equal set", "isinstance(min(held), float)", "held = frozenset([1.0])", "held = frozenset([1])"),
    reads("shared memory", "np.shares_memory(a, b)", "b = a[:]", "a, b = np.ones(3), np.ones(3)"),
    reads("flags of an array", "a.flags.writeable", "a.flags.writeable = False", "a = np.ones(3)"),
    reads("text of an error", "float(str(error))", "error.args = (3,)", "error = ValueError(2)"),
]
REFLECTION = [
    *(
        reads(expression, expression, "config.k += 1", "name = 'k'")
        for expression in (
            "dataclasses.asdict(config)['k']",
            "dataclasses.astuple(config)[0]",
            "dataclasses.replace(config, name='b').k",
            "getattr(config, name)",
            "vars(config)[name]",
            "config.__dict__[name]",
            "operator.attrgetter(name)(config)",
            "sum(map(getattr, [config], [name]))",
            "copy.copy(config).k",
            "copy.deepcopy([config])[0].k",
            "float('{0.k}'.format(config))",
            "float('%(k)s' % vars(config))",
            "'2' in repr(config)",
            "'2' in f'{[config]}'",
            "config == Config()",
            "config in [Config()]",
            "object.__getattribute__(config, name)",
        )
    ),
    *(
        reads(expression, expression, "k += 1")
        for expression in (
            "eval('k')",
            "globals()['k']",
            "sys.modules[__name__].k",
            "vars(sys.modules[__name__])['k']",
            "note.__globals__['k']",
        )
    ),
    does("import", "from user_module import k as gain; x = x * gain", change="k += 1"),
    reads("dir", "len(dir(box))", "box.more = 1"),
    reads(
        "methodcaller",
        "getter(heir)",
        "Heir.get = lambda self: 3",
        CLASSES + "    getter = operator.methodcaller('get')",
    ),
    reads("attrgetter from outside", "getter(box)", "box.k += 1", "getter = operator.attrgetter('k')"),
    reads("computed class attribute", "getattr(heir, 'ga' + 'in'.lower())", "Parent.gain += 1", CLASSES),
    reads("computed slot", "getattr(s, 'K'.lower())", "s.k += 1", "class S: __slots__ = ('k',)\ns = S(); s.k = 2"),
    reads("late override", "heir.get()", "Heir.get = lambda self: 3.0", CLASSES),
    reads("late override on the instance", "heir.get()", "heir.get = lambda: 3.0", CLASSES),
    reads("late property", "box.k", "Box.k = property(lambda self: 7)"),
    reads("late __getattr__", "getattr(box, 'more', 1)", "Box.__getattr__ = lambda self, name: 7"),
    reads("late __bool__", "2 if box else 3", "Box.__bool__ = lambda self: False"),
    reads("late __call__", "callable(box)", "Box.__call__ = lambda self: 1"),
    reads("late __init__", "Heir().gain", "Heir.__init__ = lambda self: setattr(self, 'gain', 7)", CLASSES),
    reads("new class", "heir.gain", "heir.__class__ = Other", CLASSES),
    reads("new bases", "heir.gain", "Heir.__bases__ = (Other,)", CLASSES),
    reads("isinstance after new bases", "isinstance(heir, Other)", "Heir.__bases__ = (Other,)", CLASSES),
    reads("subclasses", "len(Parent.__subclasses__())", "Late = type('Late', (Parent,), {})", CLASSES),
    reads("registered class", "isinstance(box, Kind)", "Kind.register(Box)", "class Kind(abc.ABC): pass"),
    reads(
        "protocol",
        "isinstance(box, Kind)",
        "box.more = 1",
        "@typing.runtime_checkable\nclass Kind(typing.Protocol): more: int",
    ),
    reads("new defaults", "gain()", "gain.__defaults__ = (3,)", "def gain(k=2): return k"),
    reads("new keyword defaults", "gain()", "gain.__kwdefaults__['k'] += 1", "def gain(*, k=2): return k"),
    reads("new code", "gain()", "gain.__code__ = (lambda: 3).__code__", "def gain(): return 2"),
    reads("attribute of a function", "note.k", "note.k += 1", "note.k = 2"),
    reads("shadowed builtin", "abs(-2)", "abs = lambda v: 7"),
    reads("keywords of a partial", "gain()", "gain.keywords['k'] += 1", "gain = functools.partial(lambda k: k, k=2)"),
    reads(
        "late registration",
        "gain(1)",
        "gain.register(int, lambda v: 3)",
        "gain = functools.singledispatch(lambda v: 2)",
    ),
    reads(
        "singledispatchmethod",
        "s.gain(1)",
        "k += 1",
        "class S:\n    @functools.singledispatchmethod\n    def gain(self, v): return k\ns = S()",
    ),
    reads(
        "partialmethod",
        "s.gain()",
        "k += 1",
        "class S: gain = functools.partialmethod(lambda self, v: v * k, 2)\ns = S()",
    ),
    *(
        reads(expression, expression, "Parent.gain += 1", CLASSES)
        for expression in (
            "vars(Parent)['gain']",
            "Parent.__dict__['gain']",
            "operator.attrgetter('gain')(heir)",
            "operator.attrgetter('gain')(Parent)",
            "float('{0.gain}'.format(heir))",
        )
    ),
    reads(
        "attrgetter of a module",
        "operator.attrgetter('k')(own)",
        "own.k += 1",
        "own = types.ModuleType('own'); own.k = 1",
    ),
    reads("tuple of classes", "isinstance(1, kinds)", "kinds = (int,)", "kinds = (str,)"),
    does(
        "tuple of errors",
        "try: d['absent']\nexcept kinds: x = x * 2\nexcept KeyError: pass",
        change="kinds = (OSError,)",
        setup="kinds = (KeyError,)",
    ),
    does("late global", "try: x = x * late\nexcept NameError: pass", change="late = 3"),
]
HOOKS = [
    special("__float__", "float(thing)", "__float__"),
    special("__float__ by math", "math.sqrt(thing)", "__float__"),
    special("__index__", "[0, 1, 2, 3, 4][thing]", "__index__", "int(k)"),
    special("__index__ in a slice", "len('abcde'[:thing])", "__index__", "int(k)"),
    special("__radd__", "1 + thing", "__radd__"),
    special("__neg__", "-thing", "__neg__"),
    special("__eq__", "thing in [1]", "__eq__", "k > 2"),
    special("__lt__", "min(Thing(), thing) is thing", "__lt__", "k > 2"),
    special("__len__", "2 if thing else 3", "__len__", "int(k - 2)"),
    special("__iter__", "list(thing)[0]", "__iter__", "iter([k])"),
    special("__reversed__", "next(reversed(thing))", "__reversed__", "iter([k])"),
    special("__contains__", "1 in thing", "__contains__", "k > 2"),
    special("__getitem__", "next(iter(thing))", "__getitem__"),
    special("__getattr__", "thing.gain", "__getattr__"),
    special("__getattribute__", "thing.gain", "__getattribute__"),
    special("__array__", "thing", "__array__", "np.full(3, k)"),
    special("__str__", "float(str(thing))", "__str__", "str(k)"),
    special("__repr__", "float('%r' % thing)", "__repr__", "str(k)"),
    special("__format__", "float(f'{thing:x}')", "__format__", "str(k)"),
    special("__deepcopy__", "copy.deepcopy(thing)", "__deepcopy__"),
    special("__class_getitem__", "Thing[1]", "__class_getitem__"),
    special("__get__", "Owner.gain", "__get__", "k\nclass Owner: gain = Thing()"),
    special(
        "__instancecheck__",
        "isinstance(1, Kind)",
        "__instancecheck__",
        "k > 2\nclass Meta(type): __instancecheck__ = Thing.__instancecheck__\nclass Kind(metaclass=Meta): pass",
    ),
    reads(
        "metaclass",
        "Made()",
        "k += 1",
        "class Meta(type):\n    def __call__(cls): return k\nclass Made(metaclass=Meta): pass",
    ),
    reads(
        "__missing__",
        "table['a']",
        "k += 1",
        "class Table(dict):\n    def __missing__(self, key): return k\ntable = Table()",
    ),
    reads(
        "__missing__ by format_map",
        "float('{a}'.format_map(table))",
        "k += 1",
        "class Table(dict):\n    def __missing__(self, key): return k\ntable = Table()",
    ),
    reads(
        "__missing__ by __getitem__",
        "table.__getitem__('a')",
        "k += 1",
        "class Table(dict):\n    def __missing__(self, key): return k\ntable = Table()",
    ),
    reads("default factory", "table[len(table)]", "k += 1", "table = collections.defaultdict(lambda: k)"),
    reads(
        "factory of a field",
        "Job().number",
        setup="@dataclasses.dataclass\n"
        "class Job: number: int = dataclasses.field(default_factory=itertools.count().__next__)",
    ),
    reads("key of a sort", "max([1, 2], key=scores.get)", "scores[1] += 5", "scores = {1: 0, 2: 1}"),
    does(
        "exception raised by its class",
        "try: raise Failure\nexcept Failure as error: x = x * error.k",
        change="k += 1",
        setup="class Failure(Exception):\n    def __init__(self): self.k = k",
    ),
    reads("method of an enum", "c.gain()", "k += 1", COLOUR),
    reads("member of an enum", "c.value", "c = Colour.BLUE", COLOUR),
    reads("attribute of a member", "Colour(1).k", "c.k += 1", COLOUR + "; c.k = 2"),
    reads(
        "_missing_",
        "Colour(7).value",
        "k = 1",
        "class Colour(enum.Enum):\n    RED = 1\n    BLUE = 2\n    @classmethod\n"
        "    def _missing_(cls, value): return cls(int(k))",
    ),
    does("match a class", "match config:\n    case Config(gain): x = x * gain", change="config.k += 1"),
    does("match a mapping", "match d:\n    case {'k': gain, **rest}: x = x * gain + len(rest)", change="d[len(d)] = 1"),
    does("match a sequence", "match items:\n    case [_, *_, last]: x = x * last", change="items.append(7)"),
    reads("lru_cache", "gain(1)", "k += 1; gain.cache_clear()", "gain = functools.lru_cache(lambda v: v * k)"),
    reads("lru_cache of a list", "gain()[0]", "gain()[0] += 1", "gain = functools.cache(lambda: [2])"),
    reads("lru_cache that overflows", "gain(1) + gain(2)", setup="gain = functools.lru_cache(1)(note)", state="log"),
    reads("lru_cache of no size", "gain(1)", setup="gain = functools.lru_cache(0)(note)", state="log"),
    reads("hits of lru_cache", "gain(1) + gain(1)", "gain.cache_clear()", "gain = functools.cache(note)", "log"),
    does(
        "lru_cache that raises",
        "try: gain(0)\nexcept ZeroDivisionError: pass",
        "log",
        setup="gain = functools.cache(lambda v: note() / v)",
    ),
    reads(
        "cached_property",
        "s.gain",
        "k += 1; del s.gain",
        "class S: gain = functools.cached_property(lambda self: note(k))\ns = S()",
        "log",
    ),
    does(
        "contextmanager",
        "with scope() as gain: x = x * gain",
        "log",
        "k += 1",
        "@contextlib.contextmanager\ndef scope():\n    note('in')\n    yield k\n    note('out')",
    ),
    does("ExitStack", "with contextlib.ExitStack() as stack: stack.callback(note)", "log"),
    does("abandoned generator", "next(steps())", "log", setup="def steps():\n    try: yield 1\n    finally: note()"),
    does("__del__", "Scoped()", "log", setup="class Scoped:\n    def __del__(self): note()"),
    reads(
        "value of a member",
        "Shape.SQUARE.value[0]",
        "Shape.SQUARE.value[0] += 1",
        "class Shape(enum.Enum): SQUARE = [1]",
    ),
    reads(
        "subclass of property",
        "s.gain",
        "k += 1",
        "class Field(property):\n    def __get__(self, *_): return k\nclass S: gain = Field(id)\ns = S()",
    ),
    reads(
        "object as an operator",
        "s + 1",
        "k += 1",
        "class Add:\n    def __call__(self, other): return k\nclass S: __add__ = Add()\ns = S()",
    ),
    reads(
        "partialmethod as an operator",
        "s + 1",
        "k += 1",
        "class S: __add__ = functools.partialmethod(lambda *_: k)\ns = S()",
    ),
    reads(
        "__getattribute__ of a metaclass",
        "Made.gain",
        "k += 1",
        "class Meta(type):\n"
        "    def __getattribute__(cls, name): return k if name == 'gain' else type.__getattribute__(cls, name)\n"
        "class Made(metaclass=Meta): pass",
    ),
    reads(
        "__array__ that ignores copy",
        "rt.asarray(wrapper) + rt.asarray(wrapper)[0]",
        "a[0] += 1",
        "class Wrapper:\n    def __array__(self, *_, **__): return a\na, wrapper = np.ones(3), Wrapper()",
    ),
    reads(
        "__array_interface__",
        "np.asarray(box)",
        "a[0] += 1",
        "a = np.ones(3); box.__array_interface__ = a.__array_interface__",
    ),
    reads(
        "list that keys hands out",
        "len((lambda **given: given)(**table))",
        "names.append(str(len(names)))",
        "class Table:\n    def keys(self): return names\n    def __getitem__(self, key): return 1\n"
        "names, table = ['a'], Table()",
    ),
    reads("equality of objects with slots", "a == b", "b = a", "class S: __slots__ = ()\na, b = S(), S()"),
    reads(
        "property of a module",
        "own.gain",
        "k += 1",
        "class Own(types.ModuleType): gain = property(lambda self: k)\nown = Own('own')",
    ),
    does(
        "cache that is filled after a store",
        "box.k = 5; x = x * gain(); box.k = 0",
        "log",
        "gain.cache_clear()",
        "gain = functools.cache(lambda: note(box.k))",
    ),
]
EFFECTS = [
    does("count", "n += len(x)", "n", "n = 0.5"),
    does(
        "count that its amount resets",
        "n += reset()",
        "n",
        "n += 10",
        "def reset():\n    global n\n    n = 100\n    return 1",
    ),
    does(
        "count that its amount restores",
        "box.k += amount()",
        "box.k",
        "box.k += 10",
        "def amount():\n    box.k = 0.0\n    return 0.0",
    ),
    does("attribute of the function", "f.calls = getattr(f, 'calls', 0) + 1", "f.calls"),
    does("mutable default", "x = x * len(grow())", setup="def grow(seen=[]):\n    seen.append(1)\n    return seen"),
    does("length after a new key", "d['new'] = 1; x = x * len(d)", "d", "del d['new']; d[len(log)] = note()"),
    does("equal keys", "d[np.int64(1)] = x * 2; x = x + d[1]", "d", "x += 1"),
    does("equal keys of a count", "d[1] += 1; x = x * d[True]", "d", "d[1] = 1", "d[1] = 0"),
    does("append, then +", "items.append(1); x = x * len(items + [1])"),
    does("append to a subclass", "own.append(1); x = x * len(own)", setup="class Own(list): pass\nown = Own()"),
    does("print", "print('step', k)", change="k += 1"),
    does("stdout", "sys.stdout.write('step')"),
    does("warning", "warnings.warn('careful'); n += 1", "n"),
    does(
        "logging",
        "logger.warning('step')",
        "log",
        setup="logger = logging.Logger('user'); logger.addFilter(lambda record: note(0))",
    ),
    does("file", "with open(path, 'a') as file: file.write('1')", "path.read_text()", setup=FILE),
    does("environment", "os.environ['GAIN'] = '5'", "os.environ.pop('GAIN', None), k", "k += 1"),
    does("seed", "np.random.seed(0)", "np.random.rand(), k", "k += 1"),
    does("heap", "heapq.heappush(items, 0)", "items"),
    does("insort", "bisect.insort(items, 0)", "items"),
    does("map of append", "list(map(items.append, [1]))", "items"),
    does("map of append after a store", "items[0] = 5; list(map(items.append, [1]))", "items"),
    does("reduce in place", "functools.reduce(operator.iadd, [[1]], items)", "items"),
    does("sort of what is sorted", "items.sort()", "items", "items.append(0)"),
    does("set", "seen.add(1)", "len(seen), seen.clear(), k", "k += 1", "seen = {1}"),
    does("Counter", "tally.update('ab')", "tally", setup="tally = collections.Counter()"),
    does("groups", "groups['a'].append(1)", "groups", "groups.clear()", "groups = collections.defaultdict(list)"),
    does("UserDict", "table['a'] = k", "table.pop('a', None)", "k += 1", "table = collections.UserDict()"),
    does("ChainMap", "table['a'] = 1", "d.pop('a', None), k", "k += 1", "table = collections.ChainMap(d)"),
    does("bytearray", "held[0] += 1", "held[0]", setup="held = bytearray(1)"),
    does("array", "a[0] += 1", "a", setup="a = np.zeros(2)"),
    does("delete", "box.more = 1; del box.k", "vars(box).setdefault('k', k)", "k += 1"),
    does(
        "instances are counted",
        "Counted()",
        "Counted.n",
        setup="class Counted:\n    n = 0\n    def __init__(self): Counted.n += 1",
    ),
    does(
        "descriptor",
        "owner.gain = 1",
        "log",
        setup="class Field:\n    def __set__(self, owner, value): note(value)\nclass Owner: gain = Field()\n"
        "owner = Owner()",
    ),
    does(
        "deleter",
        "del owner.gain",
        "log",
        setup="class Owner: gain = property(None, None, lambda self: note())\nowner = Owner()",
    ),
    does(
        "context variable is set",
        "gain.set(gain.get() + 1)",
        "gain.get()",
        setup="gain = contextvars.ContextVar('gain', default=2)",
    ),
    does("thread", "worker = threading.Thread(target=note); worker.start(); worker.join()", "log"),
    does("lock", "with lock: n += 1", "n", setup="lock = threading.Lock()"),
    case(
        "__post_init__ of a result",
        "@dataclasses.dataclass\nclass Out:\n    y: object\n"
        "    def __post_init__(self): self.y, self.more = self.y * 2, note(k)\nf = lambda x: Out(x)\n"
        "call = lambda: vars(f(x))",
        "k += 1",
        "log",
    ),
    *(
        case(
            f"returned {made}",
            f"f = lambda x: (x + 1, {made})\ncall = lambda: note(f(x)[1]) is None",
            state="len(set(map(id, log)))",
        )
        for made in (
            "Box()",
            "[]",
            "{1}",
            "Config()",
            "NS()",
            "object()",
            "bytearray(1)",
            "lambda: 1",
            "np.ones(2)",
            "iter(items)",
            "KeyError()",
            "items[:]",
        )
    ),
    does("count, then the whole", "items[0] += 1; x = x * sum(items)", "items"),
    does("count of an inherited number", "heir.gain += 1", "heir.gain", "del heir.gain; Parent.gain += 5", CLASSES),
    does("store beneath a view", "view = d.values(); d['k'] = x * 2; x = x + sum(view)", "d", "x += 1"),
    does("new list at each call", "box.own = []", "note(box.own), len(set(map(id, log)))"),
    case(
        "float argument as a key",
        "def f(rate):\n    d[rate] = 1\n    return x * rate\ncall = lambda: f(k)",
        "k += 1",
        "[type(key) for key in d]",
    ),
    case("generator function", "def f(x): yield x * note(k)\ncall = lambda: list(f(x))", "k += 1", "log"),
    case("returned closure", "f = lambda x: (lambda y: lambda: y * k)(x * 2)\ncall = lambda: f(x)()", "k += 1"),
    case("recursion", "def f(x, depth=2): return f(x * note(k), depth - 1) if depth else x", "k += 1", "log"),
    does(
        "pool of threads",
        "y = x + 1\nwith ThreadPoolExecutor(1) as pool: x = pool.submit(lambda: y * k).result()",
        change="k += 1",
        setup="from concurrent.futures import ThreadPoolExecutor",
    ),
    does(
        "order of a defaultdict",
        "tally['a'] = 3; tally['b'] += 1",
        "tally",
        "tally.clear()",
        "tally = collections.defaultdict(int)",
    ),
]
LIBRARY = [
    reads("layer in an empty list", "net(x)", "net.layers.append(Net())", NET),
    reads("variable in an empty list", "len(net.parameters())", "net.layers.append(rt.Variable(1.0))", NET),
    reads(
        "layer in an empty dict",
        "sum(rt.grad(lambda net: net.w * 1)(net).values()) + len(net.modules())",
        "net.named['a'] = Net()",
        NET,
    ),
    reads("mode", "net(x)", "net.train(not net.training)", NET),
    reads("late forward", "net(x)", "Net.forward = lambda self, x: x * 7", NET),
    *(
        case(f"{name}, {place}", source + use, change)
        for name, source, change in (
            ("vjp and a tensor", RULE.format("vjp=lambda g, x: g * slope"), "slope += 1"),
            ("vjp and a new tensor", RULE.format("vjp=lambda g, x: g * slope"), "slope = slope + 1"),
            ("vjp and a number", RULE.format("vjp=lambda g, x: g * box.k"), "box.k += 1"),
            ("jvp and a number", RULE.format("jvp=lambda t, x: t * k"), "k += 1"),
            ("vjp and an iterator", f"{STREAM}\n" + RULE.format("vjp=lambda g, x: g * next(it)"), ""),
            ("custom gradient and a tensor", CUSTOM.format("slope"), "slope += 1"),
            ("custom gradient and a new tensor", CUSTOM.format("slope"), "slope = slope + 1"),
            ("custom gradient and a number", CUSTOM.format("box.k"), "box.k += 1"),
            ("custom gradient and an iterator", f"{STREAM}\n" + CUSTOM.format("next(it)"), ""),
            ("custom gradient and an effect", CUSTOM.format("len(log) * note()"), ""),
        )
        for place, use in (("inside", INSIDE), ("outside", OUTSIDE))
    ),
    case("effect of an unused gradient", CUSTOM.format("note()") + "f = lambda x: op(x)", "k += 1", "log, k"),
    case("effect of a gradient", CUSTOM.format("note()") + OUTSIDE, state="log"),
    case(
        "torch argument",
        "import torch; t = torch.ones(3)\nf = lambda t: rt.asarray(t).sum()\ncall = lambda: f(t)",
        "t *= 5",
    ),
    case(
        "method of a torch argument",
        "import torch; t = torch.ones(3)\nf = lambda t: x * t.sum().item()\ncall = lambda: f(t)",
        "t *= 5",
    ),
    case(
        "list of a torch argument",
        "import torch; t = torch.ones(3)\nf = lambda t: x * float(list(t)[0])\ncall = lambda: f(t)",
        "t *= 5",
    ),
    case(
        "series argument",
        "import pandas as pd; s = pd.Series([1.0, 2])\nf = lambda s: rt.sum(s)\ncall = lambda: f(s)",
        "s *= 5",
    ),
    case(
        "list of a series argument",
        "import pandas as pd; s = pd.Series([1.0, 2])\nf = lambda s: x * list(s)[0]\ncall = lambda: f(s)",
        "s *= 5",
    ),
    case("frame argument", f"{FRAME}\nf = lambda s: rt.sum(s['a'])\ncall = lambda: f(frame)", "frame *= 5"),
    reads("traced helper", "helper(x)", "k += 1", "helper = rt.function(lambda x: x * k)"),
    reads("iterator under vmap", "helper(x)", setup=f"{STREAM}\nhelper = rt.vmap(lambda x: x * next(it))"),
    reads("iterator in a branch", "rt.cond(x[0] > 0, lambda: x * next(it), lambda: x)", setup=STREAM),
    reads("effect of a step", "rt.scan(lambda total, v: (total + note(), total), x[0], x)[0]", state="log"),
    reads("attribute of a variable", "v.gain", "v.gain += 1", "class Own(rt.Variable): pass\nv = Own(1.0); v.gain = 2"),
    reads(
        "property of a variable",
        "v.gain",
        "k += 1",
        "class Own(rt.Variable): gain = property(lambda _: k)\nv = Own(1.0)",
    ),
]


@pytest.mark.parametrize(
    ("source", "change", "state"), [*ITERATORS, *THE_WORLD, *OPAQUE, *REFLECTION, *HOOKS, *EFFECTS, *LIBRARY]
)
def test_each_call_is_as_in_eager_code(history, source, change, state):
    expected, _ = history(source, change, state, lambda f: f)
    assert any(outcome != expected[0] for outcome in expected[1:-1]), "Nothing changes in this case."
    got, warned = history(source, change, state, rt.function)
    assert got == expected
    assert len(warned) <= 1


VECTOR = """
    @dataclasses.dataclass(frozen=True)
    class Vector:
        a: object
        b: object
        def __add__(self, other): return Vector(self.a + other.a, self.b + other.b)
        def __rmul__(self, gain): return Vector(gain * self.a, gain * self.b)
        def __iter__(self): yield from (self.a, self.b)
"""
TRAINING = """
    rt.random.seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.5), rt.tanh, nn.Linear(4, 1))
    optimizer = optim.Adam(model, 0.1)
    def f(x):
        loss, gradients = rt.value_and_grad(lambda model: (model(x[None]) ** 2).mean())(model)
        optimizer.update(gradients)
        return loss
"""
PURE = [
    case("training step", TRAINING),
    reads("module", "net(x) + sum(p.sum() for p in net.parameters().values())", setup=NET),
    reads("operators", "sum(2 * Vector(x, k) + v)", setup=VECTOR + "    v = Vector(1, x)"),
    reads(
        "named tuple",
        "p._replace(a=x).a + p.b + p._asdict()['b'] + P(*p)[0] + len(p._fields) + P._make([1, 2]).a",
        setup="P = collections.namedtuple('P', 'a b'); p = P(1, 2)",
    ),
    reads(
        "typed named tuple",
        "P(x).twice()",
        setup="class P(typing.NamedTuple):\n    a: object\n    b: int = 2\n    def twice(self): return self.a * self.b",
    ),
    reads("TypedDict", "Options(k=2)['k']", setup="class Options(typing.TypedDict): k: int"),
    reads(
        "generic class",
        "Held(x).v + Held[int](2).v",
        setup="class Held(typing.Generic[typing.TypeVar('T')]):\n    def __init__(self, v): self.v = v",
    ),
    reads(
        "abstract class",
        "Real().get() + isinstance(Real(), Kind)",
        setup="class Kind(abc.ABC):\n    @abc.abstractmethod\n    def get(self): ...\nclass Real(Kind):\n"
        "    def get(self): return k",
    ),
    reads(
        "slots",
        "Point(x, 2).a + p.b",
        setup="@dataclasses.dataclass(slots=True)\nclass Point:\n    a: object\n    b: int\np = Point(1, 2)",
    ),
    reads("Namespace", "options.k + vars(options)['k']", setup="import argparse; options = argparse.Namespace(k=2)"),
    reads(
        "attribute dict",
        "options.k",
        setup="class Options(dict): __getattr__ = dict.__getitem__\noptions = Options(k=2)",
    ),
    reads(
        "Mapping",
        "options.get('k') + sum(options.values()) + ('k' in options)",
        setup="class Options(collections.abc.Mapping):\n    def __getitem__(self, key): return d[key]\n"
        "    def __iter__(self): return iter(d)\n    def __len__(self): return len(d)\noptions = Options()",
    ),
    reads(
        "total_ordering",
        "Rank(1) >= Rank(2)",
        setup="@functools.total_ordering\nclass Rank(Box):\n    def __init__(self, v): self.v = v\n"
        "    def __lt__(self, other): return self.v < other.v",
    ),
    reads(
        "enum",
        "(c is Colour.RED) + (c == Colour.BLUE) + c.gain() + len(c.name) + {Colour.RED: 1}[c] + (c in (Colour.RED,))",
        setup=COLOUR,
    ),
    reads(
        "lookups of an enum",
        "Colour(1).value + Colour['RED'].value + len(Colour) + sum(c.value for c in Colour)",
        setup=COLOUR,
    ),
    reads(
        "IntEnum",
        "x.sum(axis=Axis.ROWS) + items[Axis.ROWS] + (Axis.ROWS + 1)",
        setup="class Axis(enum.IntEnum): ROWS = 0",
    ),
    reads(
        "StrEnum",
        "(mode == 'fast') + (mode is Mode.FAST) + {'fast': 1}[mode]",
        setup="class Mode(enum.StrEnum): FAST = 'fast'\nmode = Mode.FAST",
    ),
    reads(
        "Flag", "bool(on & On.A) + (On.B in on)", setup="class On(enum.Flag):\n    A = 1\n    B = 2\non = On.A | On.B"
    ),
    reads(
        "wraps",
        "gain(2)",
        setup="def twice(g):\n    @functools.wraps(g)\n    def wrapper(*a, **kw): return 2 * g(*a, **kw)\n"
        "    return wrapper\ngain = twice(lambda v: v)",
    ),
    reads("cache", "gain(2)", setup="gain = functools.cache(lambda v: np.arange(3.0) * v)"),
    reads(
        "cached_property", "s.gain", setup="class S: gain = functools.cached_property(lambda self: rt.ones(3))\ns = S()"
    ),
    reads("singledispatch", "gain(x)", setup="gain = functools.singledispatch(lambda v: v)"),
    reads("pattern", "bool(pattern.match(config.name))", setup="pattern = re.compile('a+')"),
    reads("path", "path.suffix == '.npy'", setup="path = pathlib.PurePath('a.npy')"),
    does(
        "contextmanager", "with scope() as gain: x = x * gain", setup="@contextlib.contextmanager\ndef scope(): yield k"
    ),
    does("suppress", "with contextlib.suppress(KeyError): x = x * d['absent']"),
    does("caught error", "try: x = x * d['absent']\nexcept KeyError: x = x * 2"),
    does("assert", "assert x.ndim == 1 and isinstance(k, (int, float)), f'got {x.shape}'"),
    does("match", "match config:\n    case Config(name='b'): x = -x\n    case Config(k=gain): x = x * gain"),
    does(
        "annotations",
        "def inner(v: rt.Tensor | None, w: typing.Optional[list[int]] = None) -> rt.Tensor: return v\nx = inner(x)",
    ),
    does(
        "local containers",
        "own = collections.defaultdict(list); own['a'].append(x); q = collections.deque(own['a']); x = q.popleft()",
    ),
    does("local heap", "own = [3, 1]; heapq.heapify(own); x = x * heapq.heappop(own)"),
    does("import", "import math; from operator import mul; x = mul(x, math.pi)"),
    does("disabled logging", "logger.debug('step')", setup="logger = logging.Logger('user', logging.INFO)"),
    does("counters and logs", "n += 1; box.k -= 0.5; log.append(x.sum()); box.last = x * 2", "n, box.k, log, box.last"),
    *(
        reads(expression, expression)
        for expression in (
            "math.prod(x.shape) + math.sqrt(k) + math.comb(4, 2) + math.isclose(k, 2)",
            "functools.reduce(operator.mul, [x, x], 1) + functools.partial(rt.sum, axis=0)(x)",
            "sum(a * b for a, b in itertools.product(items, repeat=2)) + list(itertools.accumulate([x, x]))[1]",
            "sum(itertools.starmap(operator.sub, itertools.pairwise(itertools.chain(items, [x]))))",
            "sum(len(list(group)) for _, group in itertools.groupby(items, key=lambda v: v > 1))",
            "sum(v * i for i, (v, _) in enumerate(zip(items, reversed(items), strict=True)))",
            "sorted(d.items(), key=operator.itemgetter(1))[0][1] + max(d, key=d.get).count('k')",
            "(d | {'b': 1})['b'] + len(d.keys() & {'k'}) + {**d}['k'] + len({v for v in items})",
            "collections.Counter('aab').most_common(1)[0][1]",
            "collections.ChainMap({}, d)['k']",
            "typing.cast(float, k) + isinstance(items, collections.abc.Sequence) + isinstance(k, int | float)",
            "dataclasses.replace(config, k=x).k + dataclasses.asdict(config)['k']",
            "sum(getattr(config, field.name) == 2 for field in dataclasses.fields(config))",
            "copy.deepcopy(config).k + copy.copy(box).k + NS(a=x).a",
            "len(f'{config.name}_{k:.1f}'.upper().split('_')) + len(', '.join(map(str, items)))",
            "float(fractions.Fraction(1, 3) * 2) + round(k, 1) + divmod(7, 2)[0] + (3).bit_length()",
            "np.finfo(x.dtype).eps + np.float32(2) + np.linspace(0, 1, 3) + np.pi",
            "len(type(box).__name__) + len(box.__class__.__name__) + len(note.__name__)",
            "bool(re.match('a', config.name))",
            "np.random.default_rng(0).random(3)",
        )
    ),
    reads(
        "cached method",
        "s.gain(Colour.RED)",
        setup=COLOUR + "\nclass S:\n    @functools.cache\n    def gain(self, c): return c.value\ns = S()",
    ),
    reads("config with a path", "dataclasses.replace(config, k=3).k", setup="config.name = pathlib.Path('a')"),
    reads("registry", "table[config.name](x)", setup="table = {'a': rt.tanh, 'b': print}"),
    reads("version", "sys.version_info >= (3, 8)"),
    does("lazy attribute", "if not hasattr(box, 'ones'): box.ones = rt.ones(3)\nx = x + box.ones"),
    case("returned member", COLOUR + "\nf = lambda x: (x + 1, Colour(2))\ncall = lambda: f(x)[1].name"),
]


@pytest.mark.parametrize(("source", "change", "state"), PURE)
def test_pure_code_is_skipped_with_no_warning(history, source, change, state):
    expected, _ = history(source, change, state, lambda f: f)
    assert history(source, change, state, rt.function) == (expected, [])
    assert history(source, change, state, rt.function(strict=True)) == (expected, [])


@pytest.mark.parametrize("read", ["time.perf_counter()", "time.time_ns() % 10**9", "rt.random.default_rng().random()"])
def test_what_differs_at_each_call_does_so_with_one_warning(history, read):
    source = f"f = lambda x: x * 0 + {read}"
    got, warned = history(source, "", "None", rt.function)
    assert len({outcome[0][0] for outcome in got[:-1]}) == len(got) - 1
    assert len(warned) == 1
    with pytest.raises(TracingError):
        history(source, "", "None", rt.function(strict=True))


@pytest.mark.not_core
def test_fresh_batches_of_another_library_share_a_trace():
    import torch

    f = rt.function(lambda batch: rt.sum(batch) * 2)
    assert [f(torch.full((3,), float(n))).item() for n in range(8)] == [6 * n for n in range(8)]
    assert f.trace_count == 1


def test_a_flag_that_another_thread_sets_during_the_trace_is_not_set_again():
    model, inside, changed = rt.nn.Dropout(0.5), threading.Event(), threading.Event()

    def f(x):
        gain = 2 if model.training else 3
        inside.set()
        assert changed.wait(30)
        return x * gain

    def switch():
        inside.wait(30)
        model.eval()
        changed.set()

    traced, other = rt.function(f), threading.Thread(target=switch)
    other.start()
    with pytest.warns(PerformanceWarning):
        assert traced(rt.ones(())) == 2
    other.join()
    assert traced(rt.ones(())) == 3
    model.train()
    assert traced(rt.ones(())) == 2 and model.training


def test_threads_see_their_own_locals_and_lose_no_append():
    local, log, results = threading.local(), [], {}

    @rt.function
    def f(x):
        log.append(local.gain)
        return x * local.gain

    def work(gain):
        local.gain = gain
        results[gain] = {f(rt.ones(())).item() for _ in range(20)}

    threads = [threading.Thread(target=work, args=(gain,)) for gain in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {gain: {gain} for gain in range(3)} and sorted(log) == sorted([0, 1, 2] * 20)


@pytest.mark.parametrize("base", [object, rt.nn.Module])
@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: x * self.w,
        lambda self, x: (x * self.w, self),
        lambda self, x: setattr(self, "last", x * self.w),
        lambda self, x: x * self.helper(),
        lambda self, x: x * self.owner[0].w,
        lambda self, x: rt.grad(lambda x: (x * self.w).sum())(x),
        lambda self, x: rt.custom_gradient(lambda x: (x * 1, lambda g: g * self.gain))(x),
        lambda self, x: x * self.w * os.getpid(),
        lambda self, x: x * float(self.w * x[0]),
    ],
)
def test_a_method_keeps_no_instance_alive(base, body):
    class Model(base):
        step = rt.function(body)

        def __init__(self):
            super().__init__()
            self.w, self.gain, self.owner, self.helper = rt.Variable(2.0), 2, [self], lambda: self.gain

    model = Model()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PerformanceWarning)
        for _ in range(3):
            model.step(rt.ones(3))
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None
