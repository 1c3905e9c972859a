"""The launches of attention's kernels. Lengths and strides are data, so one build serves every length."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tensorrt_lite._attention.blocks import DIGITS, batch_of, mask_and_dropout
from tensorrt_lite._base import dtypes
from tensorrt_lite._base.layout import Layout
from tensorrt_lite._base.shapes import Shape
from tensorrt_lite._compiler.cuda.geometry import PACK_BYTES
from tensorrt_lite._compiler.cuda.kernels import Launch, with_prelude
from tensorrt_lite._compiler.loops.ir import Access, MemRef
from tensorrt_lite._compiler.loops.scalars import from_memory, local_type, stored_type, to_memory
from tensorrt_lite._compiler.loops.writer import defines, read_source

MAX_ROW_BYTES, MAX_LENGTH = 512, 1 << 30
# As in attention.cu: a block's threads and rows, and the order of its arguments after the geometry.
_THREADS, _ROWS = 128, 64
_OPERANDS = ["q", "k", "v", "scale", "mask", "seed", "members", "rate", "gain"]
_OPERANDS += ["out", "saved", "g", "summary", "by_q", "by_k", "by_v"]
# With fewer batch axes than this, the source is the same.
_MIN_RANK = 2


def _named(inputs: Sequence[Access]) -> dict[str, Access]:
    mask, dropout = mask_and_dropout(inputs[4:])
    found = dict(zip(_OPERANDS, inputs[:4], strict=False)) | (dropout._asdict() if dropout else {})
    return found | {"mask": mask} if mask else found


def _dense(buffer: MemRef, *shape: int) -> Access:
    return Access(buffer, Layout.dense(shape))


def forward(operands: Sequence[Access], results: Sequence[MemRef], *, causal: bool) -> list[Launch]:
    named, batch = _named(operands), batch_of(operands)
    queries = named["q"].shape[-2]
    for name, result in zip(("out", "saved"), results, strict=True):
        named[name] = _dense(result, *batch, queries, result.size // (math.prod(batch) * queries))
    return _launches({"FORWARD": queries}, named, batch, causal)


def backward(operands: Sequence[Access], results: Sequence[MemRef], *, causal: bool) -> list[Launch]:
    """Queries and keys each have a pass that sums over the others, so no atomic decides a sum."""
    named, batch = _named(operands[3:]), batch_of(operands)
    named |= zip(("out", "saved", "g"), operands, strict=False)
    for name, result in zip("qkv", results, strict=True):
        named[f"by_{name}"] = _dense(result, *batch, *named[name].shape[-2:])
    (queries, depth), (keys, width) = named["q"].shape[-2:], named["v"].shape[-2:]
    summary = MemRef(math.prod(batch) * queries * 4, named["scale"].dtype)
    named["summary"] = _dense(summary, *batch, queries, 4)
    # The totals of wide keys and values would not fit a thread's registers together.
    is_wide = (depth + width) * results[0].dtype.itemsize > MAX_ROW_BYTES
    parts = dict.fromkeys(["KEYS", "VALUES"] if is_wide else ["KEYS | VALUES"], keys)
    return _launches({"QUERIES": queries} | parts, named, batch, causal)


def _is_packed(access: Access) -> bool:
    *others, last = access.layout.axes
    steps = [access.layout.offset, last.length, *(axis.stride for axis in others)]
    return last.stride == 1 and all(step * access.dtype.itemsize % PACK_BYTES == 0 for step in steps)


def _launches(parts: Mapping[str, int], named: Mapping[str, Access], batch: Shape, causal: bool) -> list[Launch]:
    """`parts` has the length that each kernel shares out among its blocks."""
    batch = (1,) * (_MIN_RANK - len(batch)) + batch
    (queries, depth), (keys, width) = named["q"].shape[-2:], named["v"].shape[-2:]
    strides = np.zeros((len(_OPERANDS), len(batch) + 2), np.int64)
    for name, (_, layout) in named.items():
        own = [axis.stride * (axis.length > 1) for axis in layout.axes]
        strides[_OPERANDS.index(name), strides.shape[1] - len(own) :] = own
    numbers = np.concatenate([[queries, keys, *batch], strides.ravel()])
    geometry = MemRef(numbers.size, dtypes.int64, numbers), 0
    args = [geometry, *((named[x].buffer, named[x].layout.offset) if x in named else geometry for x in _OPERANDS)]
    dtype, mask = named["q"].dtype, named["mask"].dtype if "mask" in named else dtypes.bool_
    settings = {
        "ELEMENT": stored_type(dtype),
        "REAL": local_type(dtype),
        "IS_BFLOAT": int(stored_type(dtype) == "bf16"),
        "WIDEN(x)": from_memory("x", dtype),
        "NARROW(x)": to_memory("x", dtype),
        "DEPTH": depth,
        "WIDTH": width,
        "RANK": len(batch),
        "IS_CAUSAL": int(causal),
        "IS_PACKED": int(all(_is_packed(named[name]) for name in "qkvg" if name in named)),
        "HAS_MASK": int("mask" in named),
        "MASK_ELEMENT": stored_type(mask),
        "MASKED(score, x)": "x ? score : -RT_INFINITY"
        if mask.kind == "b"
        else f"score + (real){from_memory('x', mask)}",
        "RATE_ELEMENT": stored_type(named["rate"].dtype) if "rate" in named else "f32",
        "DROPPED_DIGITS": DIGITS if "seed" in named else 0,
    }
    head, body = defines(settings), read_source("cuda/tensor_cores.h", "cuda/attention_tiles.h", "cuda/attention.cu")
    return [
        Launch(
            with_prelude(f"{head}#define PART ({part})\n{body}"), args, math.prod(batch) * -(-rows // _ROWS), _THREADS
        )
        for part, rows in parts.items()
    ]
