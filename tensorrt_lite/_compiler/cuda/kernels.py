"""CUDA for a fused kernel. A second kernel follows if blocks leave partial totals: no atomic decides a sum."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from tensorrt_lite._base import dtypes
from tensorrt_lite._compiler.cuda.geometry import BLOCK, WARP, LaunchGeometry
from tensorrt_lite._compiler.loops.ir import Fold, Loop, MemRef
from tensorrt_lite._compiler.loops.scalars import literal, local_type, offset, stored, stored_type, to_memory
from tensorrt_lite._compiler.loops.writer import KernelWriter, SourceWriter, read_source
from tensorrt_lite._compiler.passes.fusion import FusedLoop, Kernel

NAME = "rt_kernel"
# The addresses come from device memory, so that a captured launch can be given new ones. Without the
# second bound, the compiler spills registers to fit more blocks on a multiprocessor.
_SIGNATURE = f'extern "C" __global__ void __launch_bounds__({BLOCK}, 1) {NAME}(char *const *args)'
_POINTER = "{kind} *__restrict__ {name} = rt_global<{kind}>(args[{position}]);"


class Launch(NamedTuple):
    source: str
    # Each argument is a buffer and an offset in elements.
    args: list[tuple[MemRef, int]]
    blocks: int
    threads: int = BLOCK


def generate(kernel: Kernel, flags: Mapping[Loop, MemRef]) -> list[Launch]:
    """`flags` holds, for each loop with a check, a zeroed word in which to leave a refused number."""
    writer = _CudaWriter(kernel, flags)
    return [writer.launch(), *([_finish(writer.partials)] if writer.partials else [])]


def with_prelude(body: str) -> str:
    halves = ["#include <cuda_fp16.h>\n"] if "_f16(" in body else []
    return "\n".join([*halves, read_source("loops/types.h", "cuda/cuda.h", "loops/helpers.h"), body])


class _CudaWriter(KernelWriter):
    def __init__(self, kernel: Kernel, flags: Mapping[Loop, MemRef]) -> None:
        super().__init__(kernel)
        self.flags = flags
        self.geometry = geometry = LaunchGeometry(self.nest)
        self.columns = self.folds_of(Fold.LEADING)
        self.partials = {
            loop: MemRef(geometry.partial_count(loop.fold) * loop.result.size, dtypes.accumulator(loop.result.dtype))
            for loop in self.folds
            if geometry.partial_count(loop.fold) > 1 or (loop.fold is Fold.LEADING and not geometry.keeps_row)
        }

    def launch(self) -> Launch:
        nest, geometry = self.nest, self.geometry
        finished_later = {loop.result for loop in self.partials}
        arguments = self.inputs() + [self.output(x) for x in nest.stored if x not in finished_later]
        arguments += [(f"part{self.numbers[loop.result]}", partial, 0) for loop, partial in self.partials.items()]
        arguments += [(f"flag{k}", self.flags[x.loop], 0) for k, x in enumerate(nest.members) if x.loop.check]
        with self.block(_SIGNATURE):
            self.emit(f"typedef {geometry.index_type} ix;")
            args = self.declare(arguments, _POINTER)
            self.emit(f"const ix group = (ix)blockIdx.x * {BLOCK // geometry.group} + threadIdx.x / {geometry.group};")
            self.emit(f"const ix lane = threadIdx.x % {geometry.group};")
            self.emit(f"const ix tile = group % {geometry.tiles}, row_group = group / {geometry.tiles};")
            self.emit(f"const bool is_live = row_group < {geometry.row_groups};")
            self.body()
        return Launch(with_prelude(self.text()), args, geometry.blocks)

    def body(self) -> None:
        nest, geometry = self.nest, self.geometry
        self.load_invariants()
        self.start_totals(Fold.ALL)
        if self.columns:
            self.start_columns()
        # Every thread of a block goes round equally often, since all must reach each barrier.
        with self.block(f"for (ix first_row = 0; first_row < {geometry.rows}; first_row += {geometry.row_groups})"):
            self.emit(f"const bool is_active = is_live && first_row + row_group < {geometry.rows};")
            self.emit("const ix row = is_active ? first_row + row_group : 0;")
            for x in nest.carried if geometry.keeps_row else ():
                self.emit(f"{local_type(x.dtype)} carry{self.numbers[x]}[{geometry.turns * geometry.pack}];")
            self.row(geometry.split)
        if self.columns and geometry.keeps_row:
            with self.each_pack("is_live"), self.each_element(geometry.pack):
                for loop in self.columns:
                    self.store_total(loop, self.column(loop), "row_group", "p + e")
        for loop in self.folds_of(Fold.ALL):
            self.reduce_across(loop, BLOCK)
            with self.block("if (threadIdx.x == 0)"):
                self.store_total(loop, self.total(loop), "blockIdx.x", "0")

    def row_value(self, member: FusedLoop) -> None:
        self.compute(member, "is_active && ")
        self.store_row_value(member.loop)

    def row_total(self, loop: Loop) -> None:
        self.reduce_across(loop, self.geometry.group)
        self.define_result(loop.result, self.total(loop))
        self.store_row_value(loop)

    def store_row_value(self, loop: Loop) -> None:
        if loop.result in self.nest.stored:
            k = self.numbers[loop.result]
            with self.block("if (is_active && lane == 0)"):
                self.store_total(loop, f"total{k}" if loop.fold else f"v{k}", "tile", "row")

    def store_total(self, loop: Loop, total: str, part: str, position: str) -> None:
        k = self.numbers[loop.result]
        if loop in self.partials:
            self.emit(f"part{k}[(i64){part} * {loop.result.size} + {position}] = {total};")
        else:
            self.emit(f"out{k}[{position}] = {stored(total, loop.result.dtype)};")

    def start_columns(self) -> None:
        geometry = self.geometry
        for loop in self.columns if geometry.keeps_row else ():
            share = geometry.turns * geometry.pack
            self.emit(f"{local_type(loop.result.dtype)} column{self.numbers[loop.result]}[{share}];")
        with self.each_pack("is_live"), self.each_element(geometry.pack):
            for loop in self.columns:
                self.emit(f"{self.column(loop)} = {literal(loop.identity, loop.result.dtype)};")

    def column(self, loop: Loop) -> str:
        k, geometry = self.numbers[loop.result], self.geometry
        if geometry.keeps_row:
            return f"column{k}[turn * {geometry.pack} + e]"
        return f"part{k}[row_group * {geometry.row_length} + p + e]"

    @contextmanager
    def each_pack(self, condition: str) -> Iterator[None]:
        """A loop over this thread's packs of a row. Each starts at `p`."""
        geometry = self.geometry
        # Only an unrolled loop lets arrays live in registers.
        unroll = "RT_UNROLL " if geometry.keeps_row else ""
        with self.block(f"{unroll}for (ix turn = 0; turn < {geometry.turns}; turn++)"):
            self.emit(f"const ix p = ((turn * {geometry.tiles} + tile) * {geometry.group} + lane) * {geometry.pack};")
            with self.block(f"if ({condition} && p < {geometry.row_length // geometry.pack * geometry.pack})"):
                yield

    def each_element(self, pack: int) -> AbstractContextManager[None]:
        return self.block(f"RT_UNROLL for (int e = 0; e < {pack}; e++)")

    def one_pass(self, members: Sequence[FusedLoop], number: int) -> None:
        geometry = self.geometry
        with self.each_pack("is_active"):
            self.one_pack(members, number, geometry.pack)
        if left_over := geometry.row_length % geometry.pack:
            with self.block(f"if (group == 0 && lane < {left_over})"):
                self.emit(f"const ix p = {geometry.row_length - left_over} + lane;")
                self.one_pack(members, number, 1)

    def earlier_members(self, members: Sequence[FusedLoop], number: int) -> list[FusedLoop]:
        """The members of earlier passes whose results this pass has to fetch, or to compute again."""
        nest = self.nest
        needed = {buffer for member in members for buffer, _ in member.operands}
        earlier = []
        for member in reversed(nest.members):
            result = member.loop.result
            if result in needed and not member.is_row_value and nest.pass_of[result] < number:
                earlier.append(member)
                needed.update(() if self.geometry.keeps_row else (buffer for buffer, _ in member.operands))
        return earlier[::-1]

    def one_pack(self, members: Sequence[FusedLoop], number: int, pack: int) -> None:
        nest, geometry = self.nest, self.geometry
        earlier = self.earlier_members(members, number)
        computed = members if geometry.keeps_row else [*earlier, *members]
        read = dict.fromkeys(access for member in computed for access in member.operands if access in nest.axes)
        loads = [access for access in read if any(axis.stride for axis in nest.axes[access][geometry.split :])]
        stores = [x.loop.result for x in members if not (x.loop.fold or x.loop.place) and x.loop.result in nest.stored]
        self.emit(f"const ix line = p / {nest.shape[-1]}, j = p % {nest.shape[-1]};")
        for access in loads:
            k, axes = self.load_numbers[access], nest.axes[access]
            outer, inner = axes[: geometry.split], axes[geometry.split : -1]
            self.emit(f"const ix at{k} = {offset('row', outer)} + {offset('line', inner)};")
            if geometry.is_packed(access, pack):
                kind = f"Pack<{stored_type(access.dtype)}, {pack}>"
                self.emit(f"const {kind} loaded{k} = *(const {kind} *)(in{k} + at{k} + j);")
        for buffer in stores:
            self.emit(f"Pack<{stored_type(buffer.dtype)}, {pack}> made{self.numbers[buffer]};")
        with self.each_element(pack):
            for access in loads:
                k = self.load_numbers[access]
                if geometry.is_packed(access, pack):
                    self.define_load(access, f"loaded{k}.at[e]")
                else:
                    self.load(access, f"at{k} + {offset('(j + e)', nest.axes[access][-1:])}")
            for member in earlier:
                result = member.loop.result
                kept = f"carry{self.numbers[result]}[turn * {pack} + e]"
                self.define_result(result, kept if geometry.keeps_row else self.value(member))
            for member in members:
                result, k = member.loop.result, self.numbers[member.loop.result]
                self.compute(member, "")
                if result in stores:
                    self.emit(f"made{k}.at[e] = {to_memory(f'v{k}', result.dtype)};")
                if place := self.place(member):
                    self.emit(f"out{k}[{place}] = {to_memory(f'v{k}', result.dtype)};")
                if result in nest.carried and geometry.keeps_row:
                    self.emit(f"carry{k}[turn * {pack} + e] = v{k};")
        for buffer in stores:
            k, kind = self.numbers[buffer], f"Pack<{stored_type(buffer.dtype)}, {pack}>"
            self.emit(f"*({kind} *)(out{k} + row * {geometry.row_length} + p) = made{k};")

    def compute(self, member: FusedLoop, guard: str) -> None:
        loop, operands = member.loop, self.operands(member)
        k = self.numbers[loop.result]
        if loop.check:
            self.emit(f"if ({guard}({loop.check.condition.format(*operands)})) *flag{k} = {operands[-1]};")
        if loop.fold is None:
            self.define_result(loop.result, self.value(member))
        else:
            self.emit(loop.combine(self.column(loop) if loop.fold is Fold.LEADING else f"total{k}", operands[0]))

    def reduce_across(self, loop: Loop, threads: int) -> None:
        """Give each of `threads` adjacent threads the total of them all."""
        total, kind = self.total(loop), local_type(loop.result.dtype)
        with self.block(f"RT_UNROLL for (int reach = {min(threads, WARP) // 2}; reach > 0; reach /= 2)"):
            self.emit(f"const {kind} other = __shfl_xor_sync(0xFFFFFFFFu, +{total}, reach);")
            self.emit(loop.combine(total, "other"))
        if threads <= WARP:
            return
        with self.block(""):
            self.emit(f"__shared__ {kind} warps[{BLOCK // WARP}];")
            self.emit(f"if (threadIdx.x % {WARP} == 0) warps[threadIdx.x / {WARP}] = {total};")
            self.emit("__syncthreads();")
            self.emit(f"const int first = threadIdx.x / {threads} * {threads // WARP};")
            self.emit(f"{total} = warps[first];")
            add_next = loop.combine(total, "warps[first + w]")
            self.emit(f"RT_UNROLL for (int w = 1; w < {threads // WARP}; w++) {add_next}")
            # The next row must not overwrite what a slow warp has yet to read.
            self.emit("__syncthreads();")


def _finish(partials: Mapping[Loop, MemRef]) -> Launch:
    """Each block adds up the partial totals of a few adjacent elements of one result."""
    writer, blocks = SourceWriter(), 0
    arguments = [(f"in{k}", partial, 0) for k, partial in enumerate(partials.values())]
    arguments += [(f"out{k}", loop.result, 0) for k, loop in enumerate(partials)]
    with writer.block(_SIGNATURE):
        args = writer.declare(arguments, _POINTER)
        # One array for all results: the compiler would add up the sizes of several.
        writer.emit(f"__shared__ u64 shared[{BLOCK}];")
        for k, (loop, partial) in enumerate(partials.items()):
            size, kind = loop.result.size, local_type(loop.total_dtype)
            count = partial.size // size
            width = BLOCK if count < 8 else min(1 << (size - 1).bit_length(), WARP)
            first, blocks = blocks, blocks + math.ceil(size / width)
            with writer.block(f"if (blockIdx.x < {blocks})"):
                writer.emit(f"{kind} *const totals = ({kind} *)shared;")
                writer.emit(f"const i64 j = (i64)(blockIdx.x - {first}) * {width} + threadIdx.x % {width};")
                writer.emit(f"{kind} total = {literal(loop.identity, loop.total_dtype)};")
                each_part = f"for (i64 i = threadIdx.x / {width}; i < {count} && j < {size}; i += {BLOCK // width})"
                with writer.block(each_part):
                    writer.emit(f"const {kind} part = in{k}[i * {size} + j];")
                    writer.emit(loop.combine("total", "part"))
                with writer.block(f"for (int reach = {BLOCK // 2}; reach >= {width}; reach /= 2)"):
                    writer.emit("if (threadIdx.x >= reach && threadIdx.x < 2 * reach) totals[threadIdx.x] = total;")
                    writer.emit("__syncthreads();")
                    writer.emit(f"if (threadIdx.x < reach) {loop.combine('total', 'totals[threadIdx.x + reach]')}")
                total = stored("total", loop.result.dtype)
                writer.emit(f"if (threadIdx.x < {width} && j < {size}) out{k}[j] = {total};")
                writer.emit("return;")
    return Launch(with_prelude(writer.text()), args, blocks)
