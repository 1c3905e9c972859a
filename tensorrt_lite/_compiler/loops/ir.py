"""The loop IR. It is work on buffers: what lowering makes of a graph, and fusion groups into kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias, final

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.dtypes import DType
from tensorrt_lite._base.layout import Layout
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._ir.graph import OpNode
from tensorrt_lite._runtime.backend import HostArray


@final
@dataclass(slots=True, eq=False)
class MemRef:
    """A buffer: a dense run of elements."""

    size: int
    dtype: DType
    constant: HostArray | None = None
    # The later buffer that is made by changing this one, and so has its memory.
    host: "MemRef | None" = None

    @property
    def home(self) -> "MemRef":
        return self.host.home if self.host else self

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


# Has no memory: each element is its own offset.
POSITIONS = MemRef(0, dtypes.int64)


class Access(NamedTuple):
    buffer: MemRef
    layout: Layout

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(axis.stride * self.dtype.itemsize for axis in self.layout.axes)

    @property
    def is_whole(self) -> bool:
        """Whether this is all of a real buffer, in order."""
        shape = self.layout.shape
        is_dense = self.layout == Layout.dense(shape) or self.buffer.size == 0
        return self.buffer is not POSITIONS and is_dense and math.prod(shape) == self.buffer.size


class Assertion(NamedTuple):
    """A C condition under which `node` refuses its last operand."""

    condition: str
    node: OpNode


class Fold(Enum):
    """Which axes of its domain a reduction folds."""

    TRAILING = auto()
    LEADING = auto()
    ALL = auto()


@final
@dataclass(slots=True, eq=False)
class Loop:
    """Work that is done at each point of a domain, which is the shape of every operand's layout.

    `expression` has `{0}`, `{1}`, ... for the operands, each cast to its entry in `casts` first. A
    reduction's expression combines `{0}`, the total so far, with `{1}`, its one operand.

    In the expression, `{table}` is the array of `table`'s elements from `start` on. With a `place`, which is an
    expression too, the result is `table` with each value written at its place. If there is no table yet, the
    result's other elements are left for later writes.
    """

    expression: str
    operands: list[Access]
    casts: Sequence[DType]
    result: MemRef
    results: list[MemRef] = field(init=False)
    domain: Shape = field(init=False)
    check: Assertion | None = None
    fold: Fold | None = None
    identity: float = 0
    # Whether this is a total of trailing axes, or is computed from such totals at their size.
    is_per_row: bool = False
    table: MemRef | None = None
    start: int = 0
    place: str | None = None
    # Whether two points may have one place, so that they have to take turns.
    may_collide: bool = False

    def __post_init__(self) -> None:
        self.domain, self.results = self.operands[0].shape, [self.result]

    @property
    def total_dtype(self) -> DType:
        """The dtype in which a reduction's partial totals are put together."""
        return dtypes.float64 if dtypes.is_float(self.result.dtype) else self.result.dtype

    def combine(self, total: str, operand: str) -> str:
        """The statement that takes an operand into a reduction's total."""
        return f"{total} = {self.expression.format(total, operand)};"


@final
@dataclass(slots=True, eq=False)
class Matmul:
    """A matrix product. Both operands have all of the result's batch axes."""

    operands: list[Access]
    results: list[MemRef]
    tf32: bool


@final
@dataclass(slots=True, eq=False)
class Fallback:
    """An op that has no generated form, and runs its own kernel."""

    node: OpNode
    operands: list[Access]
    results: list[MemRef]


@final
@dataclass(slots=True, eq=False)
class CustomCall:
    """A call of one of the target's own routines. It writes its first result through `layout`."""

    routine: Any
    node: OpNode
    operands: list[Access]
    results: list[MemRef]
    layout: Layout


Work: TypeAlias = Loop | Matmul | CustomCall | Fallback


def buffers_read(work: Work) -> list[MemRef]:
    tables = [work.table] if isinstance(work, Loop) and work.table else []
    return [buffer for buffer, _ in work.operands] + tables


def copy_of(source: MemRef, target: MemRef) -> Loop:
    return Loop("{0}", [Access(source, Layout.dense((source.size,)).squeeze())], [source.dtype], target)


@final
@dataclass(slots=True)
class LoopProgram:
    inputs: list[MemRef] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    outputs: list[Access] = field(default_factory=list)
