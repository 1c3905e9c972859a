"""Small random programs that read and change Python state, and a way to watch all that they do.

Every number is a small whole one, so that fused and eager arithmetic agree exactly.
"""

import collections
import contextlib
import io
import random
import re
import sys
import textwrap
import types
import warnings
from typing import NamedTuple

import numpy as np

import tensorrt_lite as rt
from tensorrt_lite.errors import PerformanceWarning

STATE = """
import collections, contextlib, dataclasses, itertools, random, types
import numpy as np
import tensorrt_lite as rt

class Base:
    shared = 2
    def __init__(self, n):
        self.n, self.f, self.log, self.t, self._p = n, 1.0, [], rt.asarray([1.0, 0.0, 2.0]), 1
    @property
    def p(self): return self._p + 1
    @p.setter
    def p(self, value): self._p = value - 1
    def gain(self): return self.n + self.shared
    def bump(self, by=1): self.n += by
    def take(self):
        before, self.n = self.n, 0
        return before
    def __call__(self, x): return x + self.n

class Child(Base):
    def gain(self): return super().gain() + 1

class Slotted:
    __slots__ = ("n", "t")
    def __init__(self): self.n, self.t = 3, rt.ones(3)

@dataclasses.dataclass
class Record:
    n: int = 1
    t: object = None

def make_cell():
    n = 1
    def get(): return n
    def put(value):
        nonlocal n
        n = value
    def add(value):
        nonlocal n
        n += value
    return get, put, add

@contextlib.contextmanager
def setting(holder, value):
    before, holder.n = holder.n, value
    try:
        yield before
    finally:
        holder.n = before

def scaled(values):
    for value in values:
        yield value * g

get, put, add = make_cell()
g, h, calls, flag = 1, 2.0, 0, True
a, b, slotted, record = Base(1), Child(2), Slotted(), Record(2, rt.ones(3))
space = types.SimpleNamespace(n=4, inner=types.SimpleNamespace(n=1))
items, log, table = [1, 2, 3], [], {"a": 1, "b": 2}
tensors, named = [rt.ones(3), rt.zeros(3)], {"t": rt.ones(3)}
either, some_list, some_table, objects = a, items, table, [a, b]
members, window = {1, 2}, collections.deque([1, 2], maxlen=3)
tally, groups = collections.Counter(a=1), collections.defaultdict(int)
ordered = collections.OrderedDict(a=1, b=2)
ticks, stream = itertools.count(), iter(range(5))
numpy_rng, python_rng = np.random.default_rng(0), random.Random(0)
array, t, v = np.arange(3.0), rt.asarray([2.0, 1.0, 0.0]), rt.Variable([1.0, 2.0, 3.0])
kept, o, bag = None, a, [2, 1]
"""
_STATE = compile(STATE, "<state>", "exec")
GLOBALS = "global g, h, calls, flag, t, kept, either, some_list, some_table"

# A capital in braces stands for a draw from the table of that name. The entries after "|" keep a body from being
# skipped, or are likely to, and most programs have few of those.
GRAMMAR = {
    "K": "0; 1; 2; 3; 5",
    "KEY": "'a'; 'b'; 'a'; 'b' | 'c'",
    "OBJECT": "a; b; either; objects[0]; objects[-1]; o",
    "HOLDER": "{OBJECT}; {OBJECT}; slotted; record; space; space.inner",
    "LIST": "items; some_list; items; some_list; bag",
    "TABLE": "table; some_table; ordered",
    "LOG": "log; log; {OBJECT}.log | {LIST}; window",
    "PLACE": """g; h; calls; {HOLDER}.n; {HOLDER}.n; {OBJECT}.f; {OBJECT}.p; {OBJECT}.shared; Base.shared;
        Child.shared; {LIST}[0]; {LIST}[-1]; {LIST}[1]; {TABLE}[{KEY}]; vars({OBJECT})['n']; window[0];
        tally[{KEY}]; groups[{KEY}]""",
    "NUMBER": """{K}; k; k; rate; {PLACE}; {PLACE}; {PLACE}; {PLACE}; get(); {OBJECT}.gain(); len({LIST});
        sum({LIST}); {TABLE}.get('c', 4); sum({TABLE}.values()); len({TABLE}); max(members, default=0);
        sum(window); getattr({OBJECT}, 'extra', 1); sum(scaled({LIST})); sum(each.n for each in objects);
        int(array[1]); ({NUMBER} + {NUMBER}); ({NUMBER} if {TEST} else {K}); [*{LIST}, 1][1];
        dict({TABLE}).get('a', 0); dataclasses.replace(record).n; len(str({PLACE})); len(list({TABLE})[0]);
        sorted({LIST})[0]
        | next(ticks); next(stream); next(stream, 6); len(list(stream)); int(numpy_rng.integers(5));
        python_rng.randrange(5); len({LOG}); int({TENSOR}.sum()) % 5; {TENSOR}[0].item() % 5; {LIST}.pop();
        {TABLE}.setdefault('c', 3); tally.total()""",
    "TEST": """flag; not flag; {NUMBER} > 2; {NUMBER} % 2; {K} in members; 'c' in {TABLE}; either is a;
        bool({LIST}); some_list is items; hasattr({OBJECT}, 'extra'); isinstance(either, Child); {K} in {LIST}
        | {TENSOR}.sum() > 4; ({TENSOR} > 1).all(); kept is None; python_rng.random() < 0.5""",
    "HELD": "t; {OBJECT}.t; slotted.t; record.t; tensors[0]; tensors[-1]; named['t']",
    "TENSOR": "x; y; y; {HELD}; {HELD}; (v + 0); {OBJECT}(y); (y + array); sum(tensors); ({TENSOR} * {NUMBER} % 7)",
    "VALUE": """{NUMBER}; {NUMBER}; y; {TENSOR}; (k, y + 1); {OBJECT}; {LIST}; 'text'
        | [k, y]; dict(k=k, y=y * 2); Record(k, y); Base(k); types.SimpleNamespace(y=y); set([k]); array * k; y[1:]""",
    "STATEMENT": """y = (y + {TENSOR}) % 7; y = (y * {NUMBER} + 1) % 7; y = (y + {NUMBER}) % 7;
        y = (y - {NUMBER}) % 7; k = {NUMBER} % 5; k = {NUMBER} % 5; {PLACE} = {NUMBER} % 5; {PLACE} = {K};
        {PLACE} += {K}; {PLACE} -= 1; calls += 1; {PLACE} += k; {LOG}.append({VALUE}); kept = {VALUE};
        {HELD} = {TENSOR} % 5; {HELD} += 1; {HELD}[0] = k; {HELD}, {HELD} = {HELD}, {HELD}; put({K}); add(1);
        {OBJECT}.bump(); o = {OBJECT}; setattr({OBJECT}, 'extra', {K}); either = {OBJECT}; flag = {TEST};
        y = helper(y, {OBJECT}, rate, bag); x += 1; {PLACE} += {OBJECT}.take(); {PLACE} += {NUMBER} % 3;
        {PLACE} = {PLACE} = {K}; {TABLE}['c'] = {K}
        | print({NUMBER}); print({TENSOR}.tolist()); {CHANGE}; {CHANGE}; {CHANGE}; {PLACE} += int(y.sum()) % 3;
        assert {TEST}, 'no'""",
    "BLOCK": """if {TEST}:{BODY}; if {TEST}:{BODY}~else:{BODY}; for o in objects:{BODY}; for k in range(2):{BODY};
        for k in {LIST}[:2]:{BODY}; with setting({HOLDER}, {K}) as k:{BODY}; try:{BODY}~finally:{BODY};
        try:{BODY}~    if {TEST}: raise KeyError(k){BODY}~except (LookupError, StopIteration):{BODY}
        | if {TEST}: raise ValueError(k); with contextlib.suppress(LookupError):{BODY}; if {TEST}: return y""",
    "CHANGE": """{PLACE} = {K}; {PLACE} = {K}; {PLACE} += 1; {PLACE} = 2.0; flag = not flag; put({K});
        {LIST}.append({K}); {LIST}.reverse(); {LIST}.insert(0, {K}); del {LIST}[2:]; {LIST}[:] = [3, 1];
        some_list = [3, 2, 1]; some_list = list(items); some_list = items; some_table = dict(table);
        some_table = table; some_list += [1]; {TABLE}['c'] = {K}; {TABLE}.pop('c', 0);
        {TABLE}['d'] = {TABLE}.pop('c', 0); {TABLE}.update(a={K}); ordered.move_to_end('a'); members.add({K});
        members.discard({K}); window.append({K}); window.rotate(); tally.update('ab'); groups.clear();
        tally.clear(); either = {OBJECT}; either = Base({K}); objects.reverse(); objects[0] = Child({K});
        {OBJECT}.extra = {K}; vars({OBJECT}).pop('extra', 0); vars({OBJECT}).pop('shared', 0); Base.extra = {K};
        log.clear(); {OBJECT}.log = log; {OBJECT}.log = []; array[1] += 1; {HELD} += 1; {HELD} = {HELD};
        {HELD} = rt.full(3, {K}.0); tensors.append(t); next(ticks); Child.gain = lambda self: {K};
        {OBJECT}.gain = lambda: {K}; space.inner = types.SimpleNamespace(n={K}); space.inner = space; kept = None""",
    "BETWEEN": "{CHANGE}; {CHANGE}; {CHANGE}; {CHANGE}; {CHANGE}; {CHANGE}; v.assign_add(1); spoil(results[-1])",
    "UPDATE": "pass; pass; v.assign((v + y) % 5); v.assign_add(1)",
    "RESULT": """y; y + k; y, k; [y + 1, [k]]; dict(y=y * 2, k=k); y + 1, o; Record(k, y + 1)
        | k; Base(k), y; y, some_list""",
    "X": "rt.ones(3); rt.asarray([0.0, 2.0, 4.0]) | t; a.t; t[::-1]",
    "BAG": "bag; bag; bag; bag; [2, 1] | items; some_list; log",
    "ARGUMENTS": "{X}, a, 1.0, {BAG}; {X}, a, {K}.0, {BAG}; {X}, a, 2.0, {BAG}; {X}, either, 1.0, {BAG}",
}
FUNCTIONS = """
def spoil(result):
    if type(result) is list: result.append(0)
    elif type(result) is dict: result["k"] = 9
    elif type(result) is Record: result.n = 9
    elif isinstance(result, rt.Tensor): result += 1
def helper(x, o, rate, bag):
    {globals}
    y, k = x, 2
{helper}
    return y
def f(x, o, rate, bag):
    {globals}
    y, k = x + 1, 1
{body}
    {update}
    return {result}
"""


class Program(NamedTuple):
    helper: list[str]
    body: list[str]
    # Variables are updated last, since a call that raises may commit none of its updates.
    update: str
    result: str
    # Before each call: a statement to run, and the arguments.
    steps: list[tuple[str, str]]

    def functions(self):
        helper, body = (textwrap.indent("\n".join(lines), "    ") for lines in (self.helper, self.body))
        return FUNCTIONS.format(globals=GLOBALS, helper=helper, body=body, update=self.update, result=self.result)

    def __str__(self):
        calls = [f"{change}; f({arguments})" for change, arguments in self.steps]
        return "\n".join(["def helper" + self.functions().partition("def helper")[2], *calls])


def random_program(seed, size=4, calls=10):
    rng = random.Random(seed)
    wildness = rng.choice([0, 0, 0.05, 0.25])

    def draw(name, depth=0):
        if name == "BODY":
            lines = [statement(depth + 1) for _ in range(rng.randint(1, 2))]
            return "\n" + textwrap.indent("\n".join(lines), "    ")
        tame, _, wild = GRAMMAR[name].partition("|")
        entry = rng.choice((wild if wild and rng.random() < wildness else tame).split(";")).strip()
        return re.sub(r"\{([A-Z]+)\}", lambda match: draw(match[1], depth), entry.replace("~", "\n"))

    def statement(depth=0):
        return draw("BLOCK" if depth < 2 and rng.random() < 0.2 else "STATEMENT", depth)

    helper = [line for line in (statement(), statement()) if "helper" not in line]
    body = [statement() for _ in range(rng.randint(1, size))]
    steps = [(draw("BETWEEN") if rng.random() < 0.4 else "pass", draw("ARGUMENTS")) for _ in range(calls)]
    return Program(helper, body, draw("UPDATE"), draw("RESULT"), steps)


def described(thing, seen):
    """Its contents as plain data, in which an object that comes again is told by its number."""
    kind = type(thing)
    if thing is None or kind in (bool, int, float, str) or isinstance(thing, np.generic):
        return repr(thing)
    if kind is tuple:
        return [described(x, seen) for x in thing]
    if id(thing) in seen:
        return f"object {seen[id(thing)][0]}"
    seen[id(thing)] = len(seen), thing
    if isinstance(thing, rt.Tensor | np.ndarray):
        return kind.__name__, str(thing.dtype), thing.tolist()
    if isinstance(thing, dict):
        return kind.__name__, [(key, described(x, seen)) for key, x in thing.items()]
    if kind in (list, set, collections.deque):
        return kind.__name__, [described(x, seen) for x in (sorted(thing) if kind is set else thing)]
    if kind is types.FunctionType:
        return "function"
    names = getattr(kind, "__slots__", None) or vars(thing)
    return kind.__name__, [(name, described(getattr(thing, name), seen)) for name in names]


WATCHED = """g h calls flag a b slotted record space items log table tensors named either some_list some_table objects
    members window tally groups ordered array t v kept bag results"""


def observe(program, decorate):
    """All that can be seen after each call, and how many calls ran the body."""
    module = types.ModuleType("program_with_state")
    names, history, ran = vars(module), [], set()

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_name == "f" and frame.f_globals is names:
            ran.add(len(history))
            sys.setprofile(None)

    sys.modules[module.__name__] = module
    try:
        exec(_STATE, names)
        exec(program.functions(), names)
        f, names["results"] = decorate(module.f), [None]
        for change, arguments in program.steps:
            with contextlib.suppress(LookupError):
                exec(change, names)
            given, error, profiler = eval(arguments, names), None, sys.getprofile()
            with contextlib.redirect_stdout(io.StringIO()) as output, warnings.catch_warnings():
                warnings.simplefilter("ignore", PerformanceWarning)
                sys.setprofile(profile)
                try:
                    module.results.append(f(*given))
                except (LookupError, TypeError, ValueError, AssertionError, StopIteration, RuntimeError) as raised:
                    error = repr(raised)
                finally:
                    sys.setprofile(profiler)
            seen = {}
            state = {name: described(names[name], seen) for name in WATCHED.split()}
            state |= {"error": error, "output": output.getvalue(), "argument": described(given, seen)}
            state["cell"] = repr(module.get())
            state["classes"] = [repr(vars(x).get(y)) for x in (module.Base, module.Child) for y in ("shared", "extra")]
            history.append(state)
        rest = next(module.ticks), list(module.stream), module.numpy_rng.random(), module.python_rng.random()
        return [*history, {"what the iterators and generators give next": rest}], len(ran)
    finally:
        del sys.modules[module.__name__]


def compare(program):
    """The first difference from eager code or None, and how many calls skipped the body."""
    (expected, _), (got, ran) = observe(program, lambda f: f), observe(program, rt.function)
    differences = (
        f"After call {step}, {name} is {ours[name]} and not {theirs[name]}."
        for step, (ours, theirs) in enumerate(zip(got, expected, strict=True))
        for name in theirs
        if ours[name] != theirs[name]
    )
    return next(differences, None), len(program.steps) - ran
