"""A context's function library: programs by name."""

import builtins
from contextvars import ContextVar
from typing import Any, NamedTuple, final

from tensorrt_lite._base.arguments import among
from tensorrt_lite._base.blocks import block_variable
from tensorrt_lite._base.locks import new_lock
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, NotFoundError


class Lookup(NamedTuple):
    """A library was read when it had this `version`, and gave `program`, if any."""

    library: "FunctionLibrary"
    version: int
    program: Any


# A function that is being traced collects these, since its graph depends on them.
lookups: ContextVar[list[Lookup] | None] = block_variable("lookups", None)


def _check_name(where: str, name: Any) -> None:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"functions.{where}: expected a string as the name, got {type(name).__name__}.")


@final
class FunctionLibrary:
    """`Context.functions`. It holds what is added to it and nothing else, and any thread may use it."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._programs: dict[str, Any] = {}
        self._counts: dict[str, int] = {}
        self._version = 0

    def __repr__(self) -> str:
        return f"<function library {self.list()}>"

    def __contains__(self, name: object) -> bool:
        return name in self.list()

    @entry_point
    def add(self, program: Any, name: str | None = None) -> str:
        """Hold `program` under `name`, by default its own, and return that name.

        Adding the same definition again is counted, and takes as many removals.
        """
        # Programs are of a higher layer, and are known here by what they can do.
        if not hasattr(type(program), "_has_definition_of"):
            raise ArgumentTypeError(
                f"functions.add: expected a Program, got {type(program).__name__}. Get one from "
                "function(f).lower(*args) or load_function."
            )
        name = program.name if name is None else name
        _check_name("add", name)
        if not name:
            raise ArgumentError("functions.add: the name is empty. Pass another as `name`.")
        with self._lock:
            if name not in self._programs:
                self._programs[name], self._counts[name] = program, 0
                self._version += 1
            elif not program._has_definition_of(self._programs[name]):
                raise ArgumentError(
                    f"functions.add: another definition has the name {name!r}. Remove it first, or pass another `name`."
                )
            self._counts[name] += 1
        return name

    @entry_point
    def get(self, name: str) -> Any:
        """The `Program` of this name."""
        with self._lock:
            self._note(self._programs.get(name) if isinstance(name, str) else None)
            self._check_has("get", name)
            return self._programs[name]

    @entry_point
    def remove(self, name: str) -> None:
        """Undo one `add`. Whoever has got the program can still call it."""
        with self._lock:
            self._check_has("remove", name)
            self._counts[name] -= 1
            if not self._counts[name]:
                del self._programs[name], self._counts[name]
                self._version += 1

    def list(self) -> builtins.list[str]:
        """The names, sorted."""
        with self._lock:
            self._note(None)
            return sorted(self._programs)

    def _note(self, program: Any) -> None:
        if (noted := lookups.get()) is not None:
            noted.append(Lookup(self, self._version, program))

    def _check_has(self, where: str, name: str) -> None:
        _check_name(where, name)
        if name not in self._programs:
            raise NotFoundError(f"functions.{where}: the library has no {name!r}. {among(name, self.list())}")
