"""`Program`: one trace of a function on its own, which can be read, called and saved."""

from collections.abc import Sequence
from typing import Any, Self, final

from tensorrt_lite._base.suggest import choices
from tensorrt_lite._compiler.executable import kernel_sources
from tensorrt_lite._core.scope import current_scope
from tensorrt_lite._core.tensor import Tensor
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._tracing.call.calling import match_call, name_variables
from tensorrt_lite._tracing.call.convention import Convention
from tensorrt_lite._tracing.call.routine import Routine
from tensorrt_lite._tracing.definitions import Definition
from tensorrt_lite._tracing.graph import Graph, finished
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError, TracingError

TARGETS = ("c", "cuda")


@final
class Program:
    """What a function is traced to for one signature. `function(f).lower(*args)` and `load_function` give it."""

    # A traced function that calls this one takes these tensors as inputs.
    _python_state = ("_held",)

    name: str
    """The name of the function."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentTypeError("Program is not called directly. Use function(f).lower(*args) or load_function.")

    def _set_up(
        self,
        name: str,
        routine: Routine,
        convention: Convention,
        held: list[Tensor],
        aliases: tuple[int, ...] | None,
        variables: Sequence[tuple[str, Variable]],
        flaw: str | None = None,
    ) -> Self:
        """The routine's handles are the arguments and then the `held`. A `flaw` is why it cannot run again."""
        self.name = name
        self._routine = routine
        self._convention = convention
        self._held = held
        self._aliases = aliases or ()
        self._variables = name_variables(routine, convention, variables)
        self._flaw = flaw
        self._graph: Graph | None = None
        return self

    def __repr__(self) -> str:
        return f"<Program {self.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run it, on arguments that are nested, shaped and typed as those that it was lowered with."""
        self._check_can_run()
        scope, bound = current_scope(), self._convention.bind(self.name, args, kwargs)
        match = match_call(self.name, self._routine, self._convention, bound, self._held, self._aliases)
        return self._routine.run(match, bound, scope)

    def _check_can_run(self) -> None:
        if self._flaw is not None:
            raise TracingError(
                f"This program of {self.name} cannot run on its own, since {self._flaw}. If that happens only at "
                "the first call, lower the function again. Otherwise keep that state in a Variable."
            )

    @property
    def variables(self) -> dict[str, Variable]:
        """The variables that it uses, each under the name by which the function reached it."""
        return dict(self._variables)

    @property
    def graph(self) -> Graph:
        """The ops that are left after simplification. Print it to read them."""
        if self._graph is None:
            definition = Definition(self._routine, self._convention, self._held, self._aliases)
            self._graph = finished(self._routine.runner.graph, definition)
        return self._graph

    def kernels(self, target: str) -> list[str]:
        """The complete source of each generated kernel, in the order in which they run.

        `target` is "c" or "cuda", on any machine. On a GPU, matrix products are cuBLAS's and have no source.
        """
        if target not in TARGETS:
            raise ArgumentError(f"kernels: there is no target {target!r}. {choices(target, TARGETS)}")
        return [source for stage in self._routine.runner.stages for source in kernel_sources(stage.graph, target)]
