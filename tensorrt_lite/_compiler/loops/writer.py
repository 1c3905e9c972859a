"""What the writers of C and of CUDA have in common: names, indentation, and one element's work."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._compiler.loops.loop_nest import Nest
from tensorrt_lite._compiler.loops.scalars import convert, from_memory, local_type, to_memory
from tensorrt_lite._compiler.loops.work import POSITIONS, Access, Buffer, Loop
from tensorrt_lite._compiler.passes.fusion import Member


def total_dtype(loop: Loop) -> DType:
    """The dtype in which partial totals are put together."""
    return dtypes.float64 if dtypes.is_float(loop.result.dtype) else loop.result.dtype


def combine(loop: Loop, total: str, operand: str) -> str:
    return f"{total} = {loop.expression.format(total, operand)};"


def stored_total(total: str, loop: Loop) -> str:
    return to_memory(convert(total, loop.result.dtype), loop.result.dtype)


class Writer:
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

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"


class KernelWriter(Writer):
    """Load `k` reads `in{k}` into `x{k}`. Member `k` computes `v{k}`, and stores it in `out{k}`."""

    def __init__(self, nest: Nest) -> None:
        super().__init__()
        self.nest = nest
        self.numbers = {member.loop.result: number for number, member in enumerate(nest.members)}
        self.load_numbers = {access: number for number, access in enumerate(nest.loads)}
        self.folds = [member.loop for member in nest.members if member.loop.fold]

    def operands(self, member: Member) -> list[str]:
        texts = []
        for access, cast in zip(member.operands, member.loop.casts, strict=True):
            is_own = access.buffer in self.numbers
            name = f"v{self.numbers[access.buffer]}" if is_own else f"x{self.load_numbers[access]}"
            texts.append(name if access.buffer.dtype == cast else convert(name, cast))
        return texts

    def value(self, member: Member) -> str:
        loop = member.loop
        table = f"{'out' if loop.place else 'table'}{self.numbers[loop.result]}"
        return loop.expression.format(*self.operands(member), table=table)

    def place(self, member: Member) -> str | None:
        return member.loop.place and member.loop.place.format(*self.operands(member))

    def input(self, access: Access) -> tuple[str, Buffer, int]:
        """The name of an operand's array, its buffer and its first element."""
        if result := self.nest.reused.get(access):
            return self.output(result)
        return f"in{self.load_numbers[access]}", access.buffer, access.layout.offset

    def inputs(self) -> list[tuple[str, Buffer, int]]:
        """The arrays that are only read."""
        loads = [self.input(x) for x in self.nest.loads if x.buffer is not POSITIONS and x not in self.nest.reused]
        loops = [member.loop for member in self.nest.members]
        return loads + [(f"table{k}", x.table, x.start) for k, x in enumerate(loops) if x.table and not x.place]

    def output(self, result: Buffer) -> tuple[str, Buffer, int]:
        loop = self.nest.makers[result].loop
        return f"out{self.numbers[result]}", result, loop.start if loop.place else 0

    def define_load(self, access: Access, element: str) -> None:
        dtype = access.buffer.dtype
        self.emit(f"const {local_type(dtype)} x{self.load_numbers[access]} = {from_memory(element, dtype)};")

    def define_result(self, result: Buffer, value: str) -> None:
        # Not `const`: GCC 12's parser would put a zero in its place, and then take `0 - fabs(x)` for `-fabs(x)`.
        self.emit(f"{local_type(result.dtype)} v{self.numbers[result]} = {convert(value, result.dtype)};")
