"""Where each buffer of a program lies during a call, on any target."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Generic, Protocol, TypeVar, final

from tensorrt_lite._compiler import memory
from tensorrt_lite._compiler.loops.ir import Fallback, LoopProgram, MemRef
from tensorrt_lite._compiler.replay import run_node


class HasArguments(Protocol):
    @property
    def args(self) -> Sequence[tuple[MemRef, int]]: ...


Launch = TypeVar("Launch", bound=HasArguments)


@final
class BufferAssignment(Generic[Launch]):
    """A call has a list of slots: the workspace, the inputs, the outputs that launches write (`made`), the
    `constants`, and what fallbacks have `returned`. Every other buffer lies in the workspace, either where
    `fixed` says or, for its lifetime only, past the first `reserved` bytes.

    Each of `stages` is a fallback or a run of launches, with the slots that can be dropped after it.
    """

    def __init__(
        self, lowered: LoopProgram, steps: Sequence[Launch | Fallback], fixed: Mapping[MemRef, int], reserved: int
    ) -> None:
        uses = [dict.fromkeys(_buffers(step)) for step in steps]
        outputs = dict.fromkeys(output.buffer for output in lowered.outputs)
        every = dict.fromkeys(itertools.chain(*uses, outputs))
        self.constants = [x for x in every if x.constant is not None and x not in fixed]
        self.returned = [buffer for step in steps if isinstance(step, Fallback) for buffer in step.results]
        given = {*lowered.inputs, *self.constants, *self.returned}
        self.made = [buffer for buffer in outputs if buffer not in given]
        in_slots = [*lowered.inputs, *self.made, *self.constants, *self.returned]
        self.slots = {buffer: slot for slot, buffer in enumerate(in_slots, start=1) if buffer not in fixed}
        self.outputs = [(self.slots[output.buffer], output.shape) for output in lowered.outputs]
        temporaries = [[x for x in used if x not in self.slots and x not in fixed] for used in uses]
        offsets, self.workspace_bytes = memory.plan_offsets(temporaries, memory.aligned(reserved))
        self._offsets = {**offsets, **fixed}

        last_use = {buffer: number for number, used in enumerate(uses) for buffer in used}
        # The slot of each fallback's first operand, if it may overwrite that.
        self._spent: dict[Fallback, int] = {}
        droppable = set(self.returned) - set(outputs)
        self.stages: list[tuple[list[Launch] | Fallback, list[int]]] = []
        for number, step in enumerate(steps):
            if isinstance(step, Fallback):
                self.stages.append((step, []))
                operands = [x.buffer for x in step.operands]
                is_spent = step.node.overwrites and operands[0] in droppable and last_use[operands[0]] == number
                if is_spent and step.operands[0].is_whole and operands[0] not in operands[1:]:
                    self._spent[step] = self.slots[operands[0]]
            elif self.stages and isinstance(run := self.stages[-1][0], list):
                run.append(step)
            else:
                self.stages.append(([step], []))
            self.stages[-1][1].extend(self.slots[x] for x in uses[number] if x in droppable and last_use[x] == number)

    def fall_back(
        self, step: Fallback, slots: list[Any], xp: ModuleType, memory_at: Callable[[int, int], Sequence[Any]]
    ) -> list[tuple[int, Any]]:
        """Run an op's own kernel, and give each result with its slot. `memory_at` words a place for `xp.ndarray`."""
        spent = []
        if (slot := self._spent.get(step)) is not None:
            spent, slots[slot] = [slots[slot].reshape(step.operands[0].shape)], None
        operands = [
            xp.ndarray(x.shape, x.dtype, *memory_at(*self.place(x.buffer, x.layout.offset)), x.byte_strides)
            if x.buffer.size
            else xp.empty(x.shape, x.dtype)
            for x in step.operands[len(spent) :]
        ]
        return list(zip(map(self.slots.__getitem__, step.results), run_node(step.node, operands, spent), strict=True))

    def place(self, buffer: MemRef, start: int) -> tuple[int, int]:
        """The slot and the byte offset of a buffer's element."""
        return self.slots.get(buffer.home, 0), self._offsets.get(buffer.home, 0) + start * buffer.dtype.itemsize


def _buffers(step: HasArguments | Fallback) -> list[MemRef]:
    if isinstance(step, Fallback):
        return [*(access.buffer.home for access in step.operands), *step.results]
    return [buffer.home for buffer, _ in step.args]
