"""Writes the API reference, api.md and api/, from the signatures and docstrings: `python docs/make_api.py`."""

import ast
import contextlib
import functools
import inspect
import re
import textwrap
import typing
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import tensorrt_lite as rt
from tensorrt_lite import cupy

DOCS = Path(__file__).parent
MISSING = "NO DESCRIPTION"
_HEAD = "<!-- Written by docs/make_api.py. Edit the docstrings, and run it. -->"
_RULES = """\
`import tensorrt_lite as rt`. The names on these pages are public, and later releases keep them. Any other is private,
even if it can be imported. An argument that is an array may be a tensor, a variable, a NumPy or CuPy array, a number or
nested lists. A *pytree* is any nesting of tuples, lists, dicts, named tuples and dataclasses, as in JAX.
A class that
is shown with no parentheses is not called directly."""
_RETURNED = """\
These are handed to you, and the names of their classes are private. Releases may add attributes."""
# What these lack a docstring for is described by NumPy's manual.
_MODELS = {"Tensor": "ndarray", "Generator": "random.Generator", "RandomState": "random.RandomState", "ufunc": "ufunc"}


def _is_ours(thing: Any) -> bool:
    return str(getattr(inspect.unwrap(thing), "__module__", "")).startswith("tensorrt_lite")


def _signature(function: Any, *, is_method: bool = False) -> str:
    parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return re.sub(r"<class '(\w+)'>|dtype\('(\w+)'\)", r"\1\2", str(inspect.Signature(parameters[is_method:])))


def _entry(title: str, text: str | None) -> str:
    return "- " + textwrap.indent(f"`{title}`: {inspect.cleandoc(text or MISSING)}", "  ").lstrip()


def _listed(names: list[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in names) + ".", 120)


@functools.cache
def _attributes(kind: type) -> dict[str, str | None]:
    """What a class declares or sets on `self`, each with the string that follows its declaration."""
    found: dict[str, str | None] = {}
    if _is_ours(kind):
        (definition,) = ast.parse(inspect.getsource(kind)).body
        for line, after in pairwise([*definition.body, None]):
            if isinstance(line, ast.AnnAssign):
                found[line.target.id] = after.value.value if isinstance(after, ast.Expr) else None
        for node in ast.walk(definition):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                found.setdefault(node.attr, None)
    return found


def _types_in(hint: Any) -> Iterator[type]:
    if isinstance(kind := typing.get_origin(hint) or hint, type) and _is_ours(kind):
        yield kind
    for part in typing.get_args(hint):
        yield from _types_in(part)


class _Page:
    """The text for one module. `shown` has the classes that need no further description."""

    def __init__(self, shown: set[type]) -> None:
        self._shown = shown
        self._met: list[type] = []

    def _meet(self, function: Any) -> None:
        for version in [function, *typing.get_overloads(inspect.unwrap(function))]:
            with contextlib.suppress(NameError, TypeError):  # An alias in quotes cannot be evaluated elsewhere.
                self._met += [kind for hint in typing.get_type_hints(version).values() for kind in _types_in(hint)]

    def _function(self, name: str, function: Any, otherwise: str | None = None, *, is_method: bool = False) -> str:
        self._meet(function)
        is_async = inspect.iscoroutinefunction(inspect.unwrap(function))
        title = f"{'await ' * is_async}{name}{_signature(function, is_method=is_method)}"
        return _entry(title, function.__doc__ or otherwise)

    def _members(self, kind: type) -> list[str]:
        """Its own and those of private bases. A public base is described by itself."""
        public = [base for base in kind.__mro__[1:] if base in self._shown]
        own = [base for base in kind.__mro__ if _is_ours(base) and not any(issubclass(x, base) for x in public)]
        attributes = {name: text for base in reversed(own) for name, text in _attributes(base).items()}
        entries, plain, model = [], [], _MODELS.get(kind.__name__)
        names = [x for x in dict.fromkeys([*attributes, *[y for base in own for y in vars(base)]]) if x[0] != "_"]
        for name in names:
            member = getattr(kind, name, None)
            is_numpys = model and hasattr(functools.reduce(getattr, model.split("."), np), name)
            otherwise = f"As `numpy.{model}.{name}`." if is_numpys else inspect.getdoc(member) if member else None
            if inspect.isroutine(member):
                entries.append(self._function(name, member, otherwise, is_method=inspect.isfunction(member)))
            elif attributes.get(name):
                entries.append(_entry(name, attributes[name]))
            elif not isinstance(member, property):
                plain.append(name)
            elif not any(hasattr(base, name) for base in public):
                self._meet(member.fget)
                entries.append(_entry(name, member.__doc__ or otherwise))
        bases = [f"It is a `{base.__name__}`, with these besides." for base in public[:1]]
        return list(filter(None, [*bases, plain and f"Attributes: {_listed(plain)}", "\n".join(sorted(entries))]))

    def _class(self, kind: type, *, is_public: bool) -> list[str]:
        is_made = is_public and not _refuses_calls(kind)
        call = _signature(kind.__init__, is_method=True) if is_made and _is_ours(kind.__init__) else "()" * is_made
        text = kind.__doc__ or MISSING
        if text.startswith(f"{kind.__name__}("):  # It was made up from the fields.
            text = "A named tuple, as the array API standard defines it." if issubclass(kind, tuple) else MISSING
        return [f"### `{kind.__name__}{call}`", inspect.cleandoc(text), *self._members(kind)]

    def sections(self, module: ModuleType) -> Iterator[str]:
        groups: dict[str, list[str]] = {"Functions": [], "Array functions": [], "Errors and warnings": []}
        classes, others = [], []
        is_drop_in = module.__name__.startswith("tensorrt_lite.numpy")
        for name in sorted(module.__all__):
            thing = getattr(module, name)
            if isinstance(thing, ModuleType) and thing.__name__.startswith("tensorrt_lite"):
                continue
            is_new = inspect.isfunction(thing) or name in ("RandomState", "ufunc")
            if not callable(thing) or not _is_ours(thing) or (is_drop_in and not is_new):
                others.append(name)
            elif not isinstance(thing, type):
                is_array_function = module is rt and "._ops." in inspect.unwrap(thing).__globals__["__name__"]
                otherwise = f"As `{module.__name__.removeprefix('tensorrt_lite.')}.{name}`." if is_drop_in else None
                groups["Array functions" if is_array_function else "Functions"].append(
                    self._function(name, thing, otherwise)
                )
            elif issubclass(thing, Exception):
                bases = ", ".join(x.__name__ if _is_ours(x) else _dotted(x) for x in thing.__bases__)
                groups["Errors and warnings"].append(_entry(f"{name}({bases})", thing.__doc__))
            else:
                classes += self._class(thing, is_public=True)
        for title, entries in groups.items():
            yield from [f"## {title}", "\n".join(entries)] if entries else ()
        yield from ["## Classes", *classes] if classes else ()
        if others:
            meaning = "As in NumPy" if is_drop_in else "Dtypes, and the standard's constants"
            yield from ["## Other names", f"{meaning}:\n{_listed(others)}"]
        returned = []
        for kind in self._met:  # It grows meanwhile.
            if kind not in self._shown and self._members(kind):
                self._shown.add(kind)
                returned += self._class(kind, is_public=False)
        yield from ["## Other objects", _RETURNED, *returned] if returned else ()


def _refuses_calls(kind: type) -> bool:
    return f"{kind.__name__} is not called directly" in inspect.getsource(kind)


def _dotted(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")


def _modules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for name in sorted(module.__all__):
        if isinstance(inner := getattr(module, name), ModuleType) and inner.__name__.startswith("tensorrt_lite"):
            yield from _modules(inner)


def pages() -> dict[Path, str]:
    """The text of each file. A module's submodules share its page."""
    modules = [*_modules(rt), *_modules(rt.numpy)]
    shown = {x for module in modules for name in module.__all__ if isinstance(x := getattr(module, name), type)}
    parts: dict[Path, list[str]] = {DOCS / "api.md": ["# API reference", _RULES, "", *_Page(shown).sections(rt)]}
    index = ["| Module | Holds |", "|---|---|"]
    for module in modules[1:]:
        _, name, *inner = module.__name__.split(".")
        about = inspect.cleandoc(module.__doc__ or MISSING)
        text = [f"# `{module.__name__}`", about, *_Page(shown).sections(module)]
        parts.setdefault(DOCS / "api" / f"{name}.md", []).extend(text)
        index += [] if inner else [f"| [`{name}`](api/{name}.md) | {about.splitlines()[0]} |"]
    own = [_Page(shown)._function(name, getattr(cupy, name), None) for name in cupy._transfers.__all__]
    about = inspect.cleandoc(cupy.__doc__ or MISSING)
    parts[DOCS / "api" / "cupy.md"] = [f"# `{cupy.__name__}`", about, "## Functions", "\n".join(own)]
    index.append(f"| [`cupy`](api/cupy.md) | {about.splitlines()[0]} |")
    parts[DOCS / "api.md"][2] = "\n".join(index)
    return {path: "\n\n".join([_HEAD, *text]) + "\n" for path, text in parts.items()}


if __name__ == "__main__":
    (DOCS / "api").mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
