"""C for a fused kernel."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorrt_lite._base import dtypes
from tensorrt_lite._compiler.cpu.geometry import TILE, VECTOR, Tiling, long_functions
from tensorrt_lite._compiler.loops.ir import Access, Fold, Loop, MemRef
from tensorrt_lite._compiler.loops.scalars import literal, local_type, offset, stored, to_memory
from tensorrt_lite._compiler.loops.writer import KernelWriter
from tensorrt_lite._compiler.passes.fusion import FusedLoop, Kernel

_CACHE_LINE = 64
# Unrolling a strip of more work would only take time to compile.
_MAX_UNROLLED = 24
# A column's total takes its terms one after another, so with more of them it needs double precision.
_MAX_NARROW_TERMS = 256


class KernelCall(NamedTuple):
    """A C function `RT_KERNEL(args, chunk, scratch)`, and how to call it."""

    source: str
    # Each argument is a buffer and an offset in elements.
    args: list[tuple[MemRef, int]]
    chunks: int
    # Whether a last call, with chunk -1, has to follow.
    has_finish: bool
    scratch_bytes: int


class _Pass(NamedTuple):
    number: int
    members: Sequence[FusedLoop]
    # The operands that vary along a row.
    loads: list[Access]


class CWriter(KernelWriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.geometry = geometry = Tiling(self.nest)
        self.last = geometry.last
        self.carriers = geometry.carriers()
        self.partials = {loop: partial for loop in self.folds if (partial := self.partial_totals(loop))}

    def partial_totals(self, loop: Loop) -> MemRef | None:
        """Where chunks leave their shares of a total that a last call finishes."""
        dtype, blocks = loop.result.dtype, self.geometry.row_blocks
        if loop.fold is not Fold.LEADING:
            return MemRef(self.geometry.chunks, loop.total_dtype) if loop.fold is Fold.ALL else None
        wide = loop.total_dtype if self.nest.rows > _MAX_NARROW_TERMS * blocks else dtypes.accumulator(dtype)
        return MemRef(blocks * self.nest.row_length, wide) if blocks > 1 or wide != dtype else None

    def launch(self) -> KernelCall:
        arguments = self.inputs() + list(map(self.output, self.nest.stored))
        arguments += [(f"part{self.numbers[loop.result]}", partial, 0) for loop, partial in self.partials.items()]
        # The widest vectors slow the clock for a while, which only a long kernel makes up for.
        if self.geometry.chunks > 1:
            self.emit("RT_WIDE")
        with self.block("int RT_KERNEL(char *const *args, i64 chunk, char *scratch)"):
            args = self.declare(arguments, "{kind} *restrict {name} = (void *)args[{position}];")
            scratch_bytes = self.declare_scratch()
            if self.partials:
                with self.block("if (chunk < 0)"):
                    self.finish()
                    self.emit("return 0;")
            self.emit("int failed = 0;")
            self.body()
            self.emit("return failed;")
        return KernelCall(self.text(), args, self.geometry.chunks, bool(self.partials), scratch_bytes)

    def declare_scratch(self) -> int:
        self.emit("u16 *restrict pace = (void *)scratch;")
        used = _CACHE_LINE
        for buffer in dict.fromkeys(self.carriers.values()):
            name, nbytes = f"carry{self.numbers[buffer]}", self.nest.row_length * max(buffer.dtype.itemsize, 4)
            self.emit(f"{local_type(buffer.dtype)} *restrict {name} = (void *)(scratch + {used});")
            # The extra line keeps arrays of a power-of-two size out of each other's cache sets.
            used += (math.ceil(nbytes / _CACHE_LINE) + 1) * _CACHE_LINE
        return used

    def body(self) -> None:
        nest, geometry = self.nest, self.geometry
        row_blocks, segment_blocks = geometry.row_blocks, geometry.segment_blocks
        self.emit(f"const i64 row_block = chunk / {segment_blocks}, segment_block = chunk % {segment_blocks};")
        for name, count, blocks in [("row", nest.rows, row_blocks), ("segment", geometry.segments, segment_blocks)]:
            self.emit(f"const i64 first_{name} = {name}_block * {count} / {blocks};")
            self.emit(f"const i64 end_{name} = ({name}_block + 1) * {count} / {blocks};")
        self.load_invariants()
        self.start_totals(Fold.ALL)
        if columns := self.folds_of(Fold.LEADING):
            with self.each_segment(), self.block("for (i64 j = begin; j < end; j++)"):
                for loop in columns:
                    self.emit(f"{self.column(loop)} = {literal(loop.identity, loop.result.dtype)};")
        with self.block("for (i64 row = first_row; row < end_row; row++)"):
            self.row(nest.split)
        for loop in self.folds_of(Fold.ALL):
            self.emit(f"part{self.numbers[loop.result]}[chunk] = {self.total(loop)};")

    def running_dtype(self, loop: Loop) -> dtypes.DType:
        return loop.total_dtype

    def row_value(self, member: FusedLoop) -> None:
        self.compute(member, "row")

    def row_total(self, loop: Loop) -> None:
        self.define(loop.result, self.total(loop), "row")

    @contextmanager
    def each_segment(self) -> Iterator[None]:
        """A loop over tiles of the last axis. `line` numbers a row's other axes."""
        tiles = self.geometry.tiles
        if self.geometry.segments == 1:
            with self.block(""):
                self.emit(f"const i64 line = 0, begin = 0, end = {self.last};")
                yield
            return
        with self.block("for (i64 segment = first_segment; segment < end_segment; segment++)"):
            self.emit(f"const i64 line = segment / {tiles}, begin = segment % {tiles} * {TILE};")
            self.emit(f"const i64 end = begin == {(tiles - 1) * TILE} ? {self.last} : begin + {TILE};")
            yield

    def one_pass(self, members: Sequence[FusedLoop], number: int) -> None:
        nest, strip = self.nest, self.geometry.strip
        read = dict.fromkeys(access for member in members for access in member.operands)
        loads = [x for x in read if x in nest.axes and any(axis.stride for axis in nest.axes[x][nest.split :])]
        wraps = sorted({self.last - nest.axes[x][-1].shift for x in loads if nest.axes[x][-1].shift})
        folds = [member.loop for member in members if member.loop.fold in (Fold.TRAILING, Fold.ALL)]
        with self.each_segment():
            for loop in folds:
                k, dtype = self.numbers[loop.result], loop.result.dtype
                self.emit(f"{local_type(dtype)} lane{k}[{strip}];")
                self.each_lane(strip, f"lane{k}[i] = {literal(loop.identity, dtype)};")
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
                self.piece(_Pass(number, members, loads), is_whole_tile=not wraps)
            for loop in folds:
                self.fold_lanes(loop)

    def piece(self, work: _Pass, *, is_whole_tile: bool) -> None:
        """In place of a scalar remainder, a last strip reaches back over elements that are done."""
        strip, rest = self.geometry.strip, self.last % self.geometry.strip
        may_overlap = self.last > VECTOR and not self.geometry.takes_turns
        self.emit("i64 s = from;")
        if may_overlap and not is_whole_tile and not any(member.loop.fold for member in work.members):
            # The second strip reaches back too, to where vectors are aligned.
            with self.block(f"while (s < to && to - from >= {VECTOR})"):
                self.emit(f"const i64 first = rt_minimum(rt_maximum(s & -{VECTOR}, from), to - {VECTOR});")
                self.emit("const int done = s - first;")
                self.strip(work, "first", VECTOR, "done")
                self.emit(f"s = first + {VECTOR};")
        elif self.last >= strip:
            with self.block(f"for (; s + {strip} <= to; s += {strip})"):
                self.prefetch(work.number)
                self.strip(work, "s", strip)
        if not is_whole_tile:
            self.strip(work, "s", "to - s")
        elif rest:
            done = -rest % VECTOR if may_overlap else 0
            with self.block("if (s < to)"):
                self.strip(work, f"to - {rest + done}", rest + done, done)

    def strip(self, work: _Pass, first: str, count: int | str, done: int | str = 0) -> None:
        """A loop over `count` elements. The results of the first `done` are left as they are."""
        nest, singles = self.nest, [member for member in work.members if member.loop.result.dtype.itemsize <= 4]
        is_paced = count == 2 * VECTOR and long_functions(singles) == long_functions(work.members) > 1
        if not self.geometry.takes_turns:
            self.emit("RT_VECTOR_LOOP")
        if count == 2 * VECTOR and not is_paced and len(work.members) < _MAX_UNROLLED:
            self.emit("RT_LANE_LOOP")
        with self.block(f"for (int i = 0; i < {count}; i++)"):
            self.emit(f"const i64 j = {first} + i;")
            if is_paced:
                self.emit("RT_TWO_VECTORS")
            for access in work.loads:
                self.load(access, f"at{self.load_numbers[access]} + j * {nest.axes[access][-1].stride}")
            for buffer in dict.fromkeys(buffer for member in work.members for buffer, _ in member.operands):
                if buffer in nest.carried and nest.pass_of[buffer] < work.number:
                    self.emit(f"const {local_type(buffer.dtype)} v{self.numbers[buffer]} = {self.carry(buffer)};")
            for member in work.members:
                self.compute(member, f"row * {nest.row_length} + line * {self.last} + j", done)

    def prefetch(self, number: int) -> None:
        geometry = self.geometry
        for stream in geometry.prefetched(number):
            name, buffer, _ = self.input(stream) if isinstance(stream, Access) else self.output(stream)
            for lead in range(geometry.lead, geometry.lead + geometry.strip, _CACHE_LINE // buffer.dtype.itemsize):
                position = f"row * {self.nest.row_length} + line * {self.last} + s + {lead}"
                self.emit(f"__builtin_prefetch({name} + {position}, 0, 2);")

    def carry(self, buffer: MemRef) -> str:
        return f"carry{self.numbers[self.carriers[buffer]]}[line * {self.last} + j]"

    def column(self, loop: Loop) -> str:
        k, place = self.numbers[loop.result], f"line * {self.last} + j"
        return f"part{k}[row_block * {self.nest.row_length} + {place}]" if loop in self.partials else f"out{k}[{place}]"

    def compute(self, member: FusedLoop, position: str, done: int | str = 0) -> None:
        loop, operands = member.loop, self.operands(member)
        if loop.check:
            self.emit(f"failed |= {f'(i >= {done}) & ' if done else ''}({loop.check.condition.format(*operands)});")
        if loop.fold is None:
            self.define(loop.result, self.value(member), self.place(member) or position, done)
        else:
            total = self.column(loop) if loop.fold is Fold.LEADING else f"lane{self.numbers[loop.result]}[i]"
            self.assign(total, loop.expression.format(total, operands[0]), done)

    def assign(self, target: str, value: str, done: int | str) -> None:
        self.emit(f"{target} = i < {done} ? {target} : ({value});" if done else f"{target} = {value};")

    def define(self, result: MemRef, value: str, position: str, done: int | str = 0) -> None:
        k = self.numbers[result]
        self.define_result(result, value)
        # Unless an operand is being overwritten, an element comes out the same the second time.
        done = done if self.nest.reused or self.nest.makers[result].loop.place else 0
        if result in self.nest.stored:
            self.assign(f"out{k}[{position}]", to_memory(f"v{k}", result.dtype), done)
        if result in self.nest.carried:
            self.assign(self.carry(result), f"v{k}", done)

    def each_lane(self, count: int, statement: str) -> None:
        self.emit(f"RT_LANE_LOOP for (int i = 0; i < {count}; i++) {statement}")

    def fold_lanes(self, loop: Loop) -> None:
        """Independent lanes vectorise with no leave to reorder, and keep float sums short."""
        k, lanes = self.numbers[loop.result], min(self.geometry.strip, self.last)
        while self.last >= VECTOR and lanes > 1:
            lanes //= 2
            self.each_lane(lanes, loop.combine(f"lane{k}[i]", f"lane{k}[i + {lanes}]"))
        self.emit(f"for (int i = 0; i < {lanes}; i++) {loop.combine(f'total{k}', f'lane{k}[i]')}")

    def finish(self) -> None:
        for loop, partial in self.partials.items():
            k, dtype, width = self.numbers[loop.result], loop.total_dtype, loop.result.size
            with self.block(f"for (i64 begin = 0; begin < {width}; begin += 64)"):
                each = f"for (i64 j = 0; j < rt_minimum({width} - begin, 64); j++)"
                self.emit(f"{local_type(dtype)} total[64];")
                self.emit(f"{each} total[j] = {literal(loop.identity, dtype)};")
                with self.block(f"for (i64 block = 0; block < {partial.size // width}; block++)"):
                    self.emit(f"{each} {loop.combine('total[j]', f'part{k}[block * {width} + begin + j]')}")
                self.emit(f"{each} out{k}[begin + j] = {stored('total[j]', loop.result.dtype)};")
