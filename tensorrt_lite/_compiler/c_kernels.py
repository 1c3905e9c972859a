"""C for a fused kernel.

Its work is cut into chunks for the thread pool: blocks of rows and, where rows need not be seen whole,
blocks of each row's tiles. The cut depends on the shape alone, so sums repeat on any number of threads.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._compiler.fusion import Kernel, Member
from tensorrt_lite._compiler.nest import Nest
from tensorrt_lite._compiler.scalars import literal, local_type, offset, stored_type, to_memory
from tensorrt_lite._compiler.work import POSITIONS, Access, Buffer, Fold, Loop
from tensorrt_lite._compiler.writer import KernelWriter, combine, stored_total

# Elements in one run of a vector loop. A tile of each value being folded stays in the first-level cache.
TILE = 1024
LANES = 32
# Scalar operations that make a chunk worth handing to another thread, and the most chunks.
CHUNK_COST = 1 << 16
MAX_CHUNKS = 256
# Each block of rows has its own column totals, which one thread adds up at the end.
MAX_COLUMN_BLOCKS = 32


class Launch(NamedTuple):
    """A C function `RT_KERNEL(args, chunk, scratch)`, and how to call it."""

    source: str
    # Each argument is a buffer and an offset in elements.
    args: list[tuple[Buffer, int]]
    chunks: int
    # Whether a last call, with chunk -1, has to follow.
    has_finish: bool
    scratch_bytes: int


def generate(kernel: Kernel) -> Launch:
    return _Writer(Nest(kernel)).launch()


def _is_long(loop: Loop) -> bool:
    return "rt_" in loop.expression


def _total_dtype(loop: Loop) -> DType:
    return dtypes.float64 if dtypes.is_float(loop.result.dtype) else loop.result.dtype


class _Writer(KernelWriter):
    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        self.last = nest.shape[-1]
        self.tiles = math.ceil(self.last / TILE)
        self.segments = nest.row_length // self.last * self.tiles
        cost = sum(12 if _is_long(member.loop) else 1 for member in nest.members) + len(nest.loads)
        wanted = max(1, min(nest.rows * nest.row_length * cost // CHUNK_COST, MAX_CHUNKS))
        self.takes_turns = nest.members[0].loop.may_collide
        wanted = 1 if self.takes_turns else wanted
        if any(loop.fold is Fold.LEADING for loop in self.folds):
            self.segment_blocks = 1 if nest.has_row_values else min(wanted, self.segments)
            self.row_blocks = max(1, min(wanted // self.segment_blocks, nest.rows // 16, MAX_COLUMN_BLOCKS))
        else:
            self.row_blocks = min(wanted, nest.rows)
            self.segment_blocks = 1 if nest.has_row_values else min(wanted // self.row_blocks, self.segments)
        self.chunks = self.row_blocks * self.segment_blocks
        self.partials = {
            loop.result: Buffer(self.chunks, _total_dtype(loop))
            if loop.fold is Fold.ALL
            else Buffer(self.row_blocks * nest.row_length, dtypes.accumulator(loop.result.dtype))
            for loop in self.folds
            if loop.fold is Fold.ALL
            or (loop.fold is Fold.LEADING and (self.row_blocks > 1 or dtypes.is_half(loop.result.dtype)))
        }

    def launch(self) -> Launch:
        with self.block("int RT_KERNEL(char *const *args, i64 chunk, char *scratch)"):
            args, scratch_bytes = self.declare_arguments(), self.declare_scratch()
            if self.partials:
                with self.block("if (chunk < 0)"):
                    self.finish()
                    self.emit("return 0;")
            self.emit("int failed = 0;")
            self.emit("u16 pace = 0, tick = 0;")
            self.body()
            self.emit('__asm__("" : : "r"(pace));')
            self.emit("return failed;")
        return Launch(self.text(), args, self.chunks, bool(self.partials), scratch_bytes)

    def declare_arguments(self) -> list[tuple[Buffer, int]]:
        reads, writes = self.inputs(), list(map(self.output, self.nest.stored))
        writes += [(f"part{self.numbers[result]}", partial, 0) for result, partial in self.partials.items()]
        for position, (name, buffer, _) in enumerate(reads + writes):
            const = "const " if position < len(reads) else ""
            self.emit(f"{const}{stored_type(buffer.dtype)} *restrict {name} = (void *)args[{position}];")
        return [(buffer, start) for _, buffer, start in reads + writes]

    def declare_scratch(self) -> int:
        arrays = [("carry", buffer, self.nest.row_length) for buffer in self.nest.carried]
        arrays += [("tile", loop.result, TILE) for loop in self.folds if loop.fold is not Fold.LEADING]
        used = 0
        for name, buffer, length in arrays:
            self.emit(
                f"{local_type(buffer.dtype)} *restrict {name}{self.numbers[buffer]} = (void *)(scratch + {used});"
            )
            # The extra line keeps arrays of a power-of-two size out of each other's cache sets.
            used += math.ceil(length * max(buffer.dtype.itemsize, 4) / 64) * 64 + 64
        return used

    def body(self) -> None:
        nest = self.nest
        self.emit(
            f"const i64 row_block = chunk / {self.segment_blocks}, segment_block = chunk % {self.segment_blocks};"
        )
        for name, count, blocks in [
            ("row", nest.rows, self.row_blocks),
            ("segment", self.segments, self.segment_blocks),
        ]:
            self.emit(f"const i64 first_{name} = {name}_block * {count} / {blocks};")
            self.emit(f"const i64 end_{name} = ({name}_block + 1) * {count} / {blocks};")
        for access in nest.loads:
            if not any(axis.stride for axis in nest.axes[access]):
                self.declare_load(access, "0")
        self.start_totals(Fold.ALL)
        if columns := [loop for loop in self.folds if loop.fold is Fold.LEADING]:
            with self.each_segment(), self.block("for (i64 j = begin; j < end; j++)"):
                for loop in columns:
                    self.emit(f"{self.column(loop)} = {literal(loop.identity, loop.result.dtype)};")
        with self.block("for (i64 row = first_row; row < end_row; row++)"):
            self.row()
        for loop in self.folds:
            if loop.fold is Fold.ALL:
                self.emit(f"part{self.numbers[loop.result]}[chunk] = total{self.numbers[loop.result]};")

    def row(self) -> None:
        nest = self.nest
        for access in nest.loads:
            outer, inner = nest.axes[access][: nest.split], nest.axes[access][nest.split :]
            if any(axis.stride for axis in outer) and not any(axis.stride for axis in inner):
                self.declare_load(access, offset("row", outer))
        self.start_totals(Fold.TRAILING)
        for number, members in enumerate([*nest.passes, []]):
            for member in nest.before[number]:
                self.compute(member, "row")
            if members:
                self.one_pass(members, number)
            for loop in (member.loop for member in members if member.loop.fold is Fold.TRAILING):
                self.define(loop.result, f"total{self.numbers[loop.result]}", "row")

    def start_totals(self, fold: Fold) -> None:
        for loop in self.folds:
            if loop.fold is fold:
                dtype = _total_dtype(loop)
                self.emit(f"{local_type(dtype)} total{self.numbers[loop.result]} = {literal(loop.identity, dtype)};")

    @contextmanager
    def each_segment(self) -> Iterator[None]:
        """A loop over tiles of the last axis. `line` numbers a row's other axes."""
        if self.segments == 1:
            with self.block(""):
                self.emit(f"const i64 line = 0, begin = 0, end = {self.last};")
                yield
            return
        with self.block("for (i64 segment = first_segment; segment < end_segment; segment++)"):
            self.emit(f"const i64 line = segment / {self.tiles}, begin = segment % {self.tiles} * {TILE};")
            self.emit(f"const i64 end = rt_minimum(begin + {TILE}, {self.last});")
            yield

    def one_pass(self, members: Sequence[Member], number: int) -> None:
        nest = self.nest
        read = dict.fromkeys(access for member in members for access in member.operands)
        loads = [x for x in read if x in nest.axes and any(axis.stride for axis in nest.axes[x][nest.split :])]
        wraps = sorted({self.last - nest.axes[x][-1].shift for x in loads if nest.axes[x][-1].shift})
        with self.each_segment():
            # A rolled operand jumps back once, so the tile is run in pieces that have no jump.
            with self.block("for (i64 from = begin, to; from < end; from = to)" if wraps else ""):
                self.emit("to = end;" if wraps else "const i64 from = begin, to = end;")
                for wrap in wraps:
                    self.emit(f"if (from < {wrap} && {wrap} < to) to = {wrap};")
                for access in loads:
                    *others, (length, stride, shift) = nest.axes[access]
                    jump = f" + (from < {length - shift} ? {shift} : {shift - length}) * (i64){stride}" if shift else ""
                    start = f"{offset('row', others[: nest.split])} + {offset('line', others[nest.split :])}{jump}"
                    self.emit(f"const i64 at{self.load_numbers[access]} = {start};")
                if not self.takes_turns:
                    self.emit("RT_VECTOR_LOOP")
                with self.block("for (i64 j = from; j < to; j++)"):
                    if self.last >= 2 * LANES and sum(_is_long(member.loop) for member in members) > 1:
                        self.emit("RT_TWO_VECTORS")
                    for access in loads:
                        self.declare_load(access, f"at{self.load_numbers[access]} + j * {nest.axes[access][-1].stride}")
                    for buffer in dict.fromkeys(buffer for buffer, _ in read):
                        if buffer in nest.carried and nest.pass_of[buffer] < number:
                            k = self.numbers[buffer]
                            self.emit(f"const {local_type(buffer.dtype)} v{k} = carry{k}[line * {self.last} + j];")
                    for member in members:
                        self.compute(member, f"row * {nest.row_length} + line * {self.last} + j")
            for member in members:
                if member.loop.fold in (Fold.TRAILING, Fold.ALL):
                    self.fold_tile(member.loop)

    def declare_load(self, access: Access, position: str) -> None:
        start = access.layout.offset
        self.define_load(
            access,
            f"{start} + {position}" if access.buffer is POSITIONS else f"in{self.load_numbers[access]}[{position}]",
        )

    def column(self, loop: Loop) -> str:
        k, place = self.numbers[loop.result], f"line * {self.last} + j"
        return (
            f"part{k}[row_block * {self.nest.row_length} + {place}]"
            if loop.result in self.partials
            else f"out{k}[{place}]"
        )

    def compute(self, member: Member, position: str) -> None:
        loop = member.loop
        operands = self.operands(member)
        if loop.check:
            self.emit(f"failed |= {loop.check.condition.format(*operands)};")
        if loop.fold is None:
            self.define(loop.result, self.value(member), self.place(member) or position)
        elif loop.fold is Fold.LEADING:
            self.emit(combine(loop, self.column(loop), operands[0]))
        else:
            self.emit(f"tile{self.numbers[loop.result]}[j - begin] = {operands[0]};")

    def define(self, result: Buffer, value: str, position: str) -> None:
        k = self.numbers[result]
        self.define_result(result, value)
        if result in self.nest.stored:
            self.emit(f"out{k}[{position}] = {to_memory(f'v{k}', result.dtype)};")
        if result in self.nest.carried:
            self.emit(f"carry{k}[line * {self.last} + j] = v{k};")

    def fold_tile(self, loop: Loop) -> None:
        """Independent lanes vectorise with no leave to reorder, and keep float sums short."""
        k, dtype = self.numbers[loop.result], loop.result.dtype
        lanes = LANES if self.last >= 2 * LANES else 8

        def each_lane(count: int, total: str, operand: str) -> None:
            self.emit(f"RT_LANE_LOOP for (int i = 0; i < {count}; i++) {combine(loop, total, operand)}")

        with self.block(""):
            self.emit("i64 j = 0;")
            if self.last >= 2 * lanes:
                self.emit(f"{local_type(dtype)} lane[{lanes}];")
                self.emit(f"for (int i = 0; i < {lanes}; i++) lane[i] = {literal(loop.identity, dtype)};")
                with self.block(f"for (; j + {lanes} <= end - begin; j += {lanes})"):
                    each_lane(lanes, "lane[i]", f"tile{k}[j + i]")
                while lanes > 4:
                    lanes //= 2
                    each_lane(lanes, "lane[i]", f"lane[i + {lanes}]")
                each_lane(lanes, f"total{k}", "lane[i]")
            self.emit(f"for (; j < end - begin; j++) {combine(loop, f'total{k}', f'tile{k}[j]')}")

    def finish(self) -> None:
        for loop in self.folds:
            if loop.result not in self.partials:
                continue
            k, dtype, width = self.numbers[loop.result], _total_dtype(loop), loop.result.size
            with self.block(f"for (i64 begin = 0; begin < {width}; begin += 64)"):
                each = f"for (i64 j = 0; j < rt_minimum({width} - begin, 64); j++)"
                self.emit(f"{local_type(dtype)} total[64];")
                self.emit(f"{each} total[j] = {literal(loop.identity, dtype)};")
                with self.block(f"for (i64 block = 0; block < {self.partials[loop.result].size // width}; block++)"):
                    self.emit(f"{each} {combine(loop, 'total[j]', f'part{k}[block * {width} + begin + j]')}")
                self.emit(f"{each} out{k}[begin + j] = {stored_total('total[j]', loop)};")
