"""What the writers of C and of CUDA have in common: names, indentation, and the order of a row's work."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._compiler.loops.ir import POSITIONS, Access, Fold, Loop, MemRef
from tensorrt_lite._compiler.loops.loop_nest import LoopNest
from tensorrt_lite._compiler.loops.scalars import convert, from_memory, literal, local_type, offset, stored_type
from tensorrt_lite._compiler.passes.fusion import FusedLoop, Kernel


@functools.cache
def read_source(*names: str) -> str:
    """Files of C or CUDA, by their paths in the compiler's package."""
    return "\n".join((Path(__file__).parents[1] / name).read_text("utf-8") for name in names)


def defines(macros: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


class SourceWriter:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def emit(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.emit(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.emit("}")

    def declare(self, arguments: Sequence[tuple[str, MemRef, int]], template: str) -> list[tuple[MemRef, int]]:
        """A pointer for each named argument. Gives the arguments as a launch lists them."""
        for position, (name, buffer, _) in enumerate(arguments):
            kind = ("const " if name.startswith(("in", "table")) else "") + stored_type(buffer.dtype)
            self.emit(template.format(kind=kind, name=name, position=position))
        return [(buffer, start) for _, buffer, start in arguments]

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"


class KernelWriter(SourceWriter, ABC):
    """Load `k` reads `in{k}` into `x{k}`. Member `k` computes `v{k}`, and stores it in `out{k}`."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.nest = nest = LoopNest(kernel)
        self.numbers = {member.loop.result: number for number, member in enumerate(nest.members)}
        self.load_numbers = {access: number for number, access in enumerate(nest.loads)}
        self.folds = [member.loop for member in nest.members if member.loop.fold]

    def operands(self, member: FusedLoop) -> list[str]:
        texts = []
        for access, cast in zip(member.operands, member.loop.casts, strict=True):
            is_own = access.buffer in self.numbers
            name = f"v{self.numbers[access.buffer]}" if is_own else f"x{self.load_numbers[access]}"
            texts.append(name if access.dtype == cast else convert(name, cast))
        return texts

    def value(self, member: FusedLoop) -> str:
        loop = member.loop
        table = f"{'out' if loop.place else 'table'}{self.numbers[loop.result]}"
        return loop.expression.format(*self.operands(member), table=table)

    def place(self, member: FusedLoop) -> str | None:
        return member.loop.place and member.loop.place.format(*self.operands(member))

    def input(self, access: Access) -> tuple[str, MemRef, int]:
        """The name of an operand's array, its buffer and its first element."""
        if result := self.nest.reused.get(access):
            return self.output(result)
        return f"in{self.load_numbers[access]}", access.buffer, access.layout.offset

    def inputs(self) -> list[tuple[str, MemRef, int]]:
        """The arrays that are only read."""
        loads = [self.input(x) for x in self.nest.loads if x.buffer is not POSITIONS and x not in self.nest.reused]
        loops = [member.loop for member in self.nest.members]
        return loads + [(f"table{k}", x.table, x.start) for k, x in enumerate(loops) if x.table and not x.place]

    def output(self, result: MemRef) -> tuple[str, MemRef, int]:
        loop = self.nest.makers[result].loop
        return f"out{self.numbers[result]}", result, loop.start if loop.place else 0

    def define_load(self, access: Access, element: str) -> None:
        dtype = access.dtype
        self.emit(f"const {local_type(dtype)} x{self.load_numbers[access]} = {from_memory(element, dtype)};")

    def load(self, access: Access, position: str) -> None:
        element = f"{self.input(access)[0]}[{position}]"
        self.define_load(access, f"{access.layout.offset}LL + {position}" if access.buffer is POSITIONS else element)

    def load_invariants(self) -> None:
        for access in self.nest.loads:
            if not any(axis.stride for axis in self.nest.axes[access]):
                self.load(access, "0")

    def total(self, loop: Loop) -> str:
        return f"total{self.numbers[loop.result]}"

    def running_dtype(self, loop: Loop) -> DType:
        """That of a thread's own total."""
        return loop.result.dtype

    def start_totals(self, fold: Fold) -> None:
        for loop in self.folds_of(fold):
            dtype = self.running_dtype(loop)
            self.emit(f"{local_type(dtype)} {self.total(loop)} = {literal(loop.identity, dtype)};")

    def folds_of(self, fold: Fold) -> list[Loop]:
        return [loop for loop in self.folds if loop.fold is fold]

    def row(self, split: int) -> None:
        """All the work on the row numbered `row`, which the first `split` axes give."""
        nest = self.nest
        for access in nest.loads:
            outer, inner = nest.axes[access][:split], nest.axes[access][split:]
            if any(axis.stride for axis in outer) and not any(axis.stride for axis in inner):
                self.load(access, offset("row", outer))
        self.start_totals(Fold.TRAILING)
        for number, members in enumerate([*nest.passes, []]):
            for member in nest.before[number]:
                self.row_value(member)
            if members:
                self.one_pass(members, number)
            for member in members:
                if member.loop.fold is Fold.TRAILING:
                    self.row_total(member.loop)

    @abstractmethod
    def row_value(self, member: FusedLoop) -> None: ...

    @abstractmethod
    def one_pass(self, members: Sequence[FusedLoop], number: int) -> None: ...

    @abstractmethod
    def row_total(self, loop: Loop) -> None: ...

    def define_result(self, result: MemRef, value: str) -> None:
        # Not `const`: GCC 12's parser would put a zero in its place, and then take `0 - fabs(x)` for `-fabs(x)`.
        self.emit(f"{local_type(result.dtype)} v{self.numbers[result]} = {convert(value, result.dtype)};")
