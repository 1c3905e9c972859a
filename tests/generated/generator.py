"""Draws a program step by step. The oracle runs each at once, and one that it cannot judge is drawn again."""

import textwrap

import numpy as np

from tests.generated import drawing
from tests.generated.bounds import is_float
from tests.generated.elementwise import OPERATORS, RULES
from tests.generated.operands import Operands
from tests.generated.program import NAME, Program, defined_by
from tests.generated.tape import Unfit

MAX_SIZE = 150_000
_MODULES = {"relu": "nn.", "erf": "special.", "expit": "special."}
_UNARY = [name for name, rule in RULES.items() if rule.arity == 1] + ["exp", "tanh", "relu", "sqrt", "log", "abs"] * 2
_BINARY = [name for name, rule in RULES.items() if rule.arity == 2] + ["add", "multiply", "subtract", "divide"] * 5
_PLAIN = {"unary": 16, "binary": 28, "select": 5, "cast": 5, "reduce": 11, "along": 4, "product": 4}
_PLAIN |= {"rearrange": 9, "index": 7, "write": 5, "join": 4, "layer": 3}
# Some programs are one long kernel, in which the C compiler gets to rewrite many pairs of ops.
_CHAINED = {"unary": 8, "binary": 10, "select": 2, "cast": 5}
_NESTING = {"gradient": 14, "cond": 0.8, "while_loop": 0.5, "scan": 0.8, "vmap": 0.8}


def generate(seed):
    with np.errstate(all="ignore"):
        return _Generator(seed).program()


class _Generator(Operands):
    def program(self):
        self.is_chain = self.chance(0.15)
        shape = (self.random.choice([70, 131]),) if self.is_chain else drawing.shape(self.random)
        self.visible.append(self.input(shape, self.dtype))
        steps = self.steps(self.random.randint(2, 6) + 10 * self.is_chain)
        made = [name for step in steps for name in defined_by(step)]
        unread = [name for name in made if sum(name in NAME.findall(step) for step in steps) == 1]
        outputs = dict.fromkeys([*unread[-3 - 5 * self.is_chain :], *self.random.sample(made, self.chance(0.3))])
        return Program(self.seed, self.inputs, tuple(steps), ()).giving(list(outputs))

    def steps(self, count):
        weights = _PLAIN | {kind: n for kind, n in _NESTING.items() if kind not in self.within and len(self.within) < 2}
        weights, steps = _CHAINED if self.is_chain else weights, []
        while len(steps) < count:
            (kind,) = self.random.choices(list(weights), list(weights.values()))
            name = self.visible[-1] if self.chance(0.7) else self.random.choice(self.visible)
            visible, within = list(self.visible), list(self.within)
            try:
                step = getattr(self, kind)(name, self.values[name])
                step = step if " = " in step else f"{self.name('v')} = {step}"
                exec(step, self.values)
                results = list(dict.fromkeys(defined_by(step)))
                if all(self.is_telling(self.values[result]) for result in results):
                    steps.append(step)
                    visible += results
            except (TypeError, ValueError, IndexError, OverflowError):
                pass
            self.visible, self.within = visible, within
        return steps

    def is_telling(self, x):
        if x.size > MAX_SIZE or x.ndim > 5 or x.is_vague.sum() > x.size / 4:
            return False
        # Later steps learn little from a result that is empty, mostly NaN, or one number throughout.
        is_dull = not x.size or np.isnan(x.value).mean() > 0.5 or (x.size > 3 and (x.value == x.value.flat[0]).all())
        return not is_dull or self.chance(0.3)

    # Each of these gives the text of a step that reads `x`, which is called `name`.

    def unary(self, name, x):
        op = self.random.choice(_UNARY)
        if op in ("reciprocal", "erf", "expit") and not is_float(x.dtype):
            raise Unfit("NumPy leaves the integer 1 / 0 to the processor, and SciPy promotes in its own way")
        return f"xp.{_MODULES.get(op, '')}{op}({name})"

    def binary(self, name, x):
        op = self.random.choice(_BINARY)
        left, right = self.random.sample([name, self.operand(x.shape, x.dtype)], 2)
        if op == "pow" and self.chance(0.6):
            left, right = name, self.random.choice(["2", "3", "4", "0.5", "(-1)", "2.0", "0", "1"])
        if op == "pow" and not getattr(self.values.get(right), "is_exact", True):
            raise Unfit("an exponent in doubt may be negative")
        return (
            f"{left} {OPERATORS[op][0]} {right}"
            if op in OPERATORS and self.chance(0.8)
            else f"xp.{op}({left}, {right})"
        )

    def select(self, name, x):
        if self.chance(0.3):
            return f"xp.clip({name}, {self.partner(x.shape, x.dtype) if self.chance(0.3) else 0}, 1)"
        mask = f"{name} > {self.operand(x.shape, x.dtype)}" if self.chance(0.6) else self.input(x.shape, "bool")
        return f"xp.where({mask}, {', '.join(self.random.sample([name, self.operand(x.shape, x.dtype)], 2))})"

    def cast(self, name, x):
        return f"xp.astype({name}, '{self.random.choice(drawing.DTYPES)}')"

    def reduce(self, name, x):
        op = self.random.choice(
            ["sum"] * 6 + ["max", "min", "mean"] * 2 + ["prod", "var", "any", "all", "argmax", "argmin"]
        )
        if x.dtype.kind == "c" and op not in ("sum", "any", "all"):
            raise Unfit("it has no bounds for complex numbers")
        axes = tuple(axis for axis in range(x.ndim) if self.chance(0.5))
        axis = None if self.chance(0.2) else axes if self.chance(0.4) and "arg" not in op else self.axis(x)
        return f"xp.{op}({name}, axis={axis}, keepdims={self.chance(0.6)})"

    def along(self, name, x):
        op = self.random.choice(
            [
                "nn.softmax",
                "nn.log_softmax",
                "nn.layer_norm",
                "nn.gelu",
                "cumulative_sum",
                "cumulative_prod",
                "sort",
                "argsort",
            ]
        )
        if x.dtype.kind == "c" and op != "cumulative_sum":
            raise Unfit("it has no bounds for complex numbers")
        rest = {"nn.layer_norm": ", None, None", "nn.gelu": ""}.get(op, f", axis={self.axis(x)}")
        return f"xp.{op}({name}{rest})"

    def layer(self, name, x):
        if not is_float(x.dtype) or not 0 < x.size < 3000 or not x.ndim:
            raise Unfit("layers take floats, and these would take too long")
        kind, length = self.random.random(), x.shape[-1]
        if kind < 0.2:
            return f"xp.nn.layer_norm({name}, {self.input((length,), x.dtype)}, {self.input((length,), x.dtype)})"
        if kind < 0.4:
            return f"xp.nn.cross_entropy({name}, {self.positions(x.shape[:-1], length)} % {length})"
        if kind < 0.7 and x.ndim > 1:
            keys = (*x.shape[:-2], self.random.choice([1, 5, 33, min(x.shape[-2], 70)]))
            k, v = (self.input((*keys, dim), x.dtype) for dim in (length, self.random.choice([3, 16])))
            return f"xp.nn.attention({name}, {k}, {v}, causal={self.chance(0.5)})"
        shape = (1, 1, 1, *x.shape)[-4:]
        weight = self.input((self.random.choice([1, 3, 17]), shape[1], *self.random.choices([1, 2, 3], k=2)), x.dtype)
        options = f"stride={self.random.randint(1, 2)}, padding={self.random.randint(0, 1)}"
        return f"xp.nn.conv2d(xp.reshape({name}, {shape}), {weight}, {options})"

    def product(self, name, x):
        other, is_left = self.random.choice([1, 2, 3, 5, 13, 33, 50]), self.chance(0.6)
        if x.size * other > 20 * MAX_SIZE:
            raise Unfit("it would take too long")
        depth = x.shape[-1 if is_left or x.ndim == 1 else -2]
        batch = self.random.choice([(), (), x.shape[:-2], (2,) + (1,) * (x.ndim - 2)])
        shape = (depth,) if self.chance(0.15) else (*batch, depth, other) if is_left else (*batch, other, depth)
        factor = self.input(shape, x.dtype if self.chance(0.85) else self.random.choice(drawing.DTYPES))
        product = f"{name} @ {factor}" if is_left else f"{factor} @ {name}"
        return f"xp.nn.relu({product} + {self.partner((other,), x.dtype)})" if self.chance(0.3) else product

    def rearrange(self, name, x):
        random = self.random
        op = random.choice(
            ["permute_dims", "reshape", "roll"] * 3 + ["flip", "broadcast_to", "tile", "repeat", "tril", "triu"]
        )
        if op == "permute_dims":
            rest = tuple(random.sample(range(x.ndim), x.ndim))
        elif op == "reshape":
            rest = random.choice([(-1,), (-1, *x.shape[-1:]), (*x.shape[:1], -1), x.shape[::-1], (2, -1), (-1, 1, 3)])
        elif op == "roll":
            axes = tuple(random.sample(range(x.ndim), random.randint(1, 2)))
            shifts = tuple(random.choice([1, -1, 2, random.randint(-70, 70)]) for _ in axes)
            rest = f"{shifts}, axis={axes}" if self.chance(0.85) else shifts[0]
        elif op == "broadcast_to":
            rest = (2, *(3 if length == 1 else length for length in x.shape))
        elif op == "tile":
            rest = (random.randint(1, 2), 2)
        elif op in ("tril", "triu"):
            rest = f"k={random.randint(-2, min(2, x.shape[-2]))}"
        else:
            rest = f"{'2, ' * (op == 'repeat')}axis={self.axis(x)}"
        return f"xp.{op}({name}, {rest})"

    def index(self, name, x):
        if self.chance(0.8):
            return f"{name}[{self.key(x, self.chance(0.4))}]"
        axis = self.axis(x)
        shape = list(x.shape)
        shape[axis] = self.random.randint(1, 3)
        op, shape = ("take", shape[axis]) if self.chance(0.4) else ("take_along_axis", shape)
        return f"xp.{op}({name}, {self.positions(tuple(np.atleast_1d(shape).tolist()), x.shape[axis])}, axis={axis})"

    def write(self, name, x):
        kind, result = self.random.random(), self.name("v")
        if kind < 0.25:
            key = self.positions((self.random.choice([1, 4, 40]),), x.shape[0])
            shape = eval(f"{name}[{key}]", self.values).shape
            return f"xp.scatter_add({name}, {key}, xp.astype({self.partner(shape, x.dtype, False)}, '{x.dtype}'))"
        if kind < 0.35:
            key, shape = self.input(x.shape[: self.random.randint(1, x.ndim)], "bool"), ()
        else:
            key = self.key(x, self.chance(0.4))
            shape = eval(f"{name}[{key}]", self.values).shape
        new = self.operand(shape, x.dtype, may_grow=False)
        is_added = kind > 0.75 and getattr(self.values.get(new), "dtype", None) is x.dtype
        return f"{result} = xp.asarray({name}, copy=True)\n{result}[{key}] {'+' * is_added}= {new}"

    def join(self, name, x):
        axis, kind = self.axis(x), self.random.random()
        if kind < 0.45:
            widths = tuple((self.random.randint(0, 2), self.random.choice([0, 1, 1, 4])) for _ in x.shape)
            modes = ["'constant'", "constant_values=1", "'edge'", "'reflect'", "'symmetric'", "'wrap'"]
            return f"xp.pad({name}, {widths}, {self.random.choice(modes)})"
        shape = list(x.shape)
        shape[axis] = shape[axis] if kind < 0.7 else self.random.randint(0, 5)
        other = self.input(tuple(shape), x.dtype if self.chance(0.7) else self.random.choice(drawing.DTYPES))
        parts = self.random.sample([name, name, other], self.random.randint(2, 3))
        return f"xp.{'stack' if kind < 0.55 else 'concat'}([{', '.join(parts)}], axis={axis})"

    def block(self, kind, likes, count):
        """The names of a function's parameters, its steps, and the names that it can return, the latest last."""
        outside, names = list(self.visible), [self.name("p") for _ in likes]
        self.values.update(zip(names, likes, strict=True))
        self.visible += names
        self.within.append(kind)
        steps, made = self.steps(self.random.randint(1, count)), self.visible[len(outside) :]
        self.visible, self.within = outside, self.within[:-1]
        return names, steps, made

    def define(self, parameters, steps, result):
        steps = Program(self.seed, {}, tuple(steps), ()).giving(NAME.findall(result)).steps
        body = textwrap.indent("\n".join([*steps, f"return {result}"]), "    ")
        return (name := self.name("f")), f"def {name}({', '.join(parameters)}):\n{body}\n"

    def like(self, x, names):
        """The latest of `names` that has the shape of `x`, in its dtype."""
        name = [name for name in names if self.values[name].shape == x.shape][-1]
        if self.values[name].dtype == x.dtype:
            return name
        # A branch that is not taken is traced all the same, and this cast would be refused.
        drops_a_part = self.values[name].dtype.kind == "c" and x.dtype.kind != "c"
        return f"xp.astype({f'xp.real({name})' if drops_a_part else name}, '{x.dtype}')"

    def gradient(self, name, x):
        primals = [name, self.partner(x.shape, x.dtype)][: self.random.randint(1, 2)]
        if not all(is_float(self.values[primal].dtype) for primal in primals):
            raise Unfit("only floats have gradients")
        parameters, steps, made = self.block("gradient", [self.values[primal] for primal in primals], 5)
        result = self.values[made[-1]]
        if not is_float(result.dtype):
            raise Unfit("only floats have gradients")
        self.within.append("gradient")
        upstream, results = self.input(result.shape, result.dtype), ", ".join(self.name("v") for _ in primals)
        if self.chance(0.5):
            f, text = self.define(parameters, steps, f"xp.sum({made[-1]} * {upstream})")
            return f"{text}({results},) = xp.grad({f}, {tuple(range(len(primals)))})({', '.join(primals)})"
        (f, text), pull = self.define(parameters, steps, made[-1]), self.name("f")
        return f"{text}{self.name('v')}, {pull} = xp.vjp({f}, {', '.join(primals)})\n({results},) = {pull}({upstream})"

    def cond(self, name, x):
        branches = []
        for _ in range(2):
            parameters, steps, made = self.block("cond", [x], 2)
            branches.append(self.define(parameters, steps, f"({self.like(x, made)},)"))
        (yes, first), (no, second) = branches
        test = f"xp.sum({name}) > 0" if self.chance(0.5) else self.input((), "bool")
        return f"{first}{second}({self.name('v')},) = xp.cond({test}, {yes}, {no}, {name})"

    def while_loop(self, name, x):
        (parameter,), steps, made = self.block("while_loop", [x], 2)
        f, text = self.define(["turns", parameter], steps, f"turns - 1, {self.like(x, made)}")
        start = self.given((np.array(self.random.randint(0, 3)), "x"))
        loop = f"xp.while_loop(lambda state: state[0] > 0, lambda state: {f}(*state), ({start}, {name}))"
        return f"{text}{self.name('v')} = {loop}[1]"

    def scan(self, name, x):
        xs = name if x.ndim and 0 < x.shape[0] < 6 and self.chance(0.5) else self.input((3, *x.shape), x.dtype)
        state = self.input(x.shape[1:], x.dtype) if xs == name else name
        parameters, steps, made = self.block("scan", [self.values[state], self.values[xs][0]], 2)
        f, text = self.define(parameters, steps, f"{self.like(self.values[state], made)}, {self.random.choice(made)}")
        return f"{text}{self.name('v')}, {self.name('v')} = xp.scan({f}, {state}, {xs}, checkpoint={self.chance(0.2)})"

    def vmap(self, name, x):
        axis = self.random.choice([axis for axis, length in enumerate(x.shape) if 0 < length < 6])
        parameters, steps, made = self.block("vmap", [x[(slice(None),) * axis + (0,)]], 3)
        f, text = self.define(parameters, steps, f"({made[-1]},)")
        return f"{text}({self.name('v')},) = xp.vmap({f}, in_axes={axis})({name})"
