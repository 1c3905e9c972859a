"""A program as text, and how to call it with any namespace."""

import functools
import re
import textwrap
from dataclasses import dataclass, replace

import numpy as np

from tests.generated import oracle

NAME = re.compile(r"\b[a-z]\d+\b")
CONSTANTS = {"inf": float("inf"), "nan": float("nan")}


@dataclass(frozen=True)
class Program:
    """Each of `inputs` is a Python float, or an array with an expression in `x` that takes a view of it."""

    seed: int
    inputs: dict
    steps: tuple
    outputs: tuple

    @functools.cached_property
    def text(self):
        body = textwrap.indent("\n".join([*self.steps, f"return [{', '.join(self.outputs)}]"]), "    ")
        return f"def program({', '.join(self.inputs)}):\n{body}\n"

    def function(self, xp):
        names = {"xp": xp, "__name__": "generated", **CONSTANTS}
        exec(compile(self.text, f"<program {self.seed}>", "exec"), names)
        return names["program"]

    def arguments(self, xp):
        return [argument(xp, given) for given in self.inputs.values()]

    @functools.cached_property
    def given(self):
        return self.arguments(oracle)

    @functools.cached_property
    def expected(self):
        with np.errstate(all="ignore"):
            return self.function(oracle)(*self.given)

    def giving(self, outputs):
        """The part of this program that `outputs` need."""
        needed, steps = set(outputs), []
        for step in reversed(self.steps):
            if needed & set(defined_by(step)):
                steps.insert(0, step)
                needed.update(NAME.findall(step))
        inputs = {name: given for name, given in self.inputs.items() if name in needed}
        return replace(self, inputs=inputs, steps=tuple(steps), outputs=tuple(outputs))

    def __str__(self):
        return "\n".join([*(f"# {name}: {_describe(given)}" for name, given in self.inputs.items()), self.text])


def defined_by(step):
    return [
        name
        for line in step.splitlines()
        if line[0] in "v("
        for name in re.findall(r"v\d+", line.split(" = ")[0].split("[")[0])
    ]


def argument(xp, given):
    return given if type(given) is float else eval(given[1], {"xp": xp, "x": xp.asarray(given[0])})


def _describe(given):
    if type(given) is float:
        return repr(given)
    array, view = given
    numbers = array.tolist() if array.size <= 6 else f"{array.ravel()[:4].tolist()} ..."
    return f"{'' if view == 'x' else f'{view} of '}{array.dtype}{list(array.shape)} {numbers}"
