"""Multi-head attention, with PyTorch's parameters."""

from tensorrt_lite._base.arguments import as_count
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.dispatch import as_tensor
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite._ops.shape.shaping import moveaxis, reshape
from tensorrt_lite.errors import ArgumentError, ShapeError
from tensorrt_lite.nn import init
from tensorrt_lite.nn._attention import attention
from tensorrt_lite.nn._functions import as_fraction, generator_of, linear
from tensorrt_lite.nn._layers import Linear
from tensorrt_lite.nn._module import Module, filled
from tensorrt_lite.random import Generator

_NAME = "MultiheadAttention"


class MultiheadAttention(Module):
    """Attention between sequences of shape (..., length, embed_dim). Keys and values may have widths of their own."""

    @entry_point
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        kdim: int | None = None,
        vdim: int | None = None,
        rng: Generator | None = None,
    ) -> None:
        self.embed_dim = width = as_count(_NAME, "embed_dim", embed_dim)
        self.num_heads = as_count(_NAME, "num_heads", num_heads)
        if width % self.num_heads:
            raise ArgumentError(f"{_NAME}: embed_dim must be a multiple of num_heads, got {width} and {num_heads}.")
        self.dropout = as_fraction(_NAME, "dropout", dropout)
        self.rng = None if rng is None else generator_of(_NAME, rng)
        self.kdim, self.vdim = (width if x is None else as_count(_NAME, "kdim or vdim", x) for x in (kdim, vdim))
        is_packed = self.kdim == self.vdim == width
        self.in_proj_weight = Variable(init.xavier_uniform((3 * width, width))) if is_packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if is_packed else Variable(init.xavier_uniform((width, x))) for x in (width, self.kdim, self.vdim)
        )
        self.in_proj_bias = filled((3 * width,), 0) if bias else None
        self.out_proj = Linear(width, width, bias=False)
        self.out_proj.bias = filled((width,), 0) if bias else None

    @entry_point
    def forward(
        self,
        query: TensorLike,
        key: TensorLike | None = None,
        value: TensorLike | None = None,
        *,
        causal: bool = False,
        mask: TensorLike | None = None,
    ) -> Tensor:
        """`key` is `query` by default, and `value` is `key`. `causal` and `mask` are those of `attention`."""
        query = as_tensor(query)
        key = query if key is None else as_tensor(key)
        value = key if value is None else as_tensor(value)
        self._check_shapes([query, key, value], None if mask is None else as_tensor(mask))
        q, k, v = (
            moveaxis(reshape(x, (*x.shape[:-1], self.num_heads, self.embed_dim // self.num_heads)), -2, -3)
            for x in self._projected(query, key, value)
        )
        heads = attention(q, k, v, causal, mask=mask, dropout=self.dropout if self.training else 0.0, rng=self.rng)
        merged = reshape(moveaxis(heads, -3, -2), (*heads.shape[:-3], query.shape[-2], self.embed_dim))
        return self.out_proj(merged)  # type: ignore[no-any-return]

    def _check_shapes(self, inputs: list[Tensor], mask: Tensor | None) -> None:
        shapes, widths = [x.shape for x in inputs], [self.embed_dim, self.kdim, self.vdim]
        if min(map(len, shapes)) < 2 or [shape[-1] for shape in shapes] != widths:
            raise ShapeError(f"{_NAME}: expected (..., length, width) with the widths {widths}, got {shapes}.")
        if mask is not None and 2 < mask.ndim <= len(shapes[0]):
            raise ShapeError(
                f"{_NAME}: a mask of shape {mask.shape} could be for each example or for each head. Give it the axes "
                "(batch, heads, queries, keys), with a length of 1 where it is shared."
            )

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        thirds = [slice(i * self.embed_dim, (i + 1) * self.embed_dim) for i in range(3)]
        if packed is not None and query is key is value:
            together = linear(query, packed, bias)
            return [together[..., third] for third in thirds]
        apart = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        weights = apart if packed is None else [packed[third] for third in thirds]
        triples = zip((query, key, value), weights, thirds, strict=True)
        return [linear(x, weight, None if bias is None else bias[third]) for x, weight, third in triples]
