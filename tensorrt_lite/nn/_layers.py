"""The layers that neither normalise nor slide a window."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from tensorrt_lite._base.arguments import as_count
from tensorrt_lite._base.shapes import as_integer
from tensorrt_lite._base.tracebacks import entry_point
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.handles.variable import Variable
from tensorrt_lite.errors import ArgumentTypeError, IndexingError
from tensorrt_lite.nn import init
from tensorrt_lite.nn._functions import as_fraction, dropout, embedding, generator_of, linear
from tensorrt_lite.nn._module import Module
from tensorrt_lite.nn._traversal import Held
from tensorrt_lite.random import Generator


class Linear(Module):
    """`x @ weight.T + bias`. Both start uniform within `1 / sqrt(in_features)` of 0."""

    @entry_point
    def __init__(self, in_features: int, out_features: int, *, bias: bool = True) -> None:
        self.in_features = as_count("Linear", "in_features", in_features)
        self.out_features = as_count("Linear", "out_features", out_features)
        bound = 1 / math.sqrt(self.in_features)
        self.weight = Variable(init.uniform((self.out_features, self.in_features), -bound, bound))
        self.bias = Variable(init.uniform(self.out_features, -bound, bound)) if bias else None

    @entry_point
    def forward(self, x: TensorLike) -> Tensor:
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table of vectors, which start as standard normal draws."""

    @entry_point
    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        self.num_embeddings = as_count("Embedding", "num_embeddings", num_embeddings)
        self.embedding_dim = as_count("Embedding", "embedding_dim", embedding_dim)
        self.weight = Variable(init.normal((self.num_embeddings, self.embedding_dim)))

    @entry_point
    def forward(self, indices: TensorLike) -> Tensor:
        return embedding(indices, self.weight)


class Dropout(Module):
    """`dropout` in training mode, and nothing in evaluation mode."""

    @entry_point
    def __init__(self, p: float = 0.5, *, rng: Generator | None = None) -> None:
        self.p = as_fraction("Dropout", "p", p)
        self.rng = None if rng is None else generator_of("Dropout", rng)

    @entry_point
    def forward(self, x: TensorLike) -> Tensor:
        return dropout(x, self.p if self.training else 0.0, rng=self.rng)


class Sequential(Module):
    """Calls modules and functions in turn. Its parts are named by their positions."""

    @entry_point
    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        self._layers = list(map(_checked_layer, layers))

    @entry_point
    def forward(self, x: Any) -> Any:
        for layer in self._layers:
            x = layer(x)
        return x

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers)

    @entry_point
    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self._layers[index]) if isinstance(index, slice) else self._layers[self._position(index)]

    @entry_point
    def __setitem__(self, index: int, layer: Callable[[Any], Any]) -> None:
        self._layers[self._position(index)] = _checked_layer(layer)

    def _position(self, index: int) -> int:
        if not -len(self) <= (position := as_integer("Sequential", "an index", index)) < len(self):
            raise IndexingError(f"Sequential: there are {len(self)} layers, so index {position} is out of range.")
        return position

    def _outline(self) -> list[tuple[str, Any]]:
        return [(str(position), layer) for position, layer in enumerate(self._layers)]

    def _held(self) -> list[Held]:
        layers = [(str(at), ((True, "_layers"), (False, at)), layer) for at, layer in enumerate(self._layers)]
        return [found for held in super()._held() for found in (layers if held[0] == "_layers" else [held])]


def _checked_layer(layer: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if not callable(layer) or isinstance(layer, type):
        raise ArgumentTypeError(f"Sequential: expected modules or functions, each as an argument, got {layer!r}.")
    return layer
