"""The table of workloads: their sizes, and the ratios to reach and to aim for."""

from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from . import inputs


@dataclass(frozen=True)
class Workload:
    name: str
    program: str  # The function of this name in each contender's module runs it.
    sizes: dict[str, Any]
    odd_sizes: dict[str, Any]
    reach: float | None = None  # The ratios are the CPU's: a GPU has other targets.
    aim: float | None = None
    eager: bool = False
    gpu: bool = False
    graphs: bool = False  # Whether torch.compile runs it with mode="reduce-overhead".
    entrants: tuple[str, ...] | None = None  # By default, the CPU's eager or traced contenders.
    # Whether `program` is instead a module of `contenders`, with the functions `inputs`, `ours` and `pytorch`.
    is_model: bool = False
    is_slow: bool = False  # Whether a call takes seconds, so that it is timed in only half of the rounds.

    @property
    def dtype(self) -> str:
        """What the contenders cast their float32 inputs to, and their results back from."""
        return self.sizes.get("dtype", "float32")

    @property
    def checked_calls(self) -> int:
        """How many calls come before the comparison, of which the last must take the path that is timed."""
        # The second shows that state carries over. A CUDA graph is warmed up, recorded, and then replayed.
        # A fourth step would bring one of the ReLU inputs of the mlp within rounding of zero.
        return 3 if self.gpu else 2

    def resized(self, **sizes: Any) -> "Workload":
        return replace(self, sizes=self.sizes | sizes)

    def make_inputs(self) -> inputs.Inputs:
        make = import_module(f"{__package__}.contenders.{self.program}").inputs if self.is_model else None
        return (make or _INPUTS[self.program])(np.random.default_rng(0), **self.sizes)


_INPUTS = {
    "chain": inputs.chain,
    "chain_gradient": inputs.chain,
    "element_reads": inputs.elements,
    "element_writes": inputs.elements,
    "slice_updates": inputs.matrix,
    "scalar_steps": inputs.scalars,
    "tiny_gradient": inputs.pointwise,
    "sgd_step": inputs.mlp,
    "pointwise": inputs.pointwise,
    "copy": inputs.pointwise,
    "multiply_add": inputs.multiply_add,
    "product": inputs.product,
    "mixed_ops": inputs.mixed_ops,
    "attention": inputs.attention,
    "convolution": inputs.convolution,
    "stencil": inputs.stencil,
    "rows": inputs.rows,
    "wave": inputs.wave,
    "scanned_wave": lambda rng, checkpoint, **sizes: inputs.wave(rng, **sizes) | {"checkpoint": checkpoint},
    "transformer": inputs.transformer,
}

# Each pair holds the published sizes, then nearby odd ones that no tile or vector width divides.
_CHAIN = {"elements": 16, "steps": 100}, {"elements": 17, "steps": 101}
_ELEMENTS = {"shape": (64, 64), "count": 200}, {"shape": (67, 61), "count": 199}
_SLICES = {"shape": (64, 64)}, {"shape": (67, 61)}
_TINY_MLP = {"widths": (64, 32, 10), "batch": 32}, {"widths": (67, 31, 11), "batch": 33}
# These batches leave no ReLU input within rounding of zero, where two right gradients could differ.
_MLP = {"widths": (784, 256, 256, 10), "batch": 128}, {"widths": (781, 259, 253, 11), "batch": 129}
_POINTWISE = {"elements": 4 * 2**20}, {"elements": 4_100_003}
_ROWS = {"count": 2048, "width": 1024}, {"count": 2039, "width": 1031}
_WAVE = {"shape": (256, 256), "steps": 32}, {"shape": (251, 263), "steps": 31}
_TRANSFORMER = (
    {"batch": 8, "length": 128, "width": 256, "heads": 8},
    {"batch": 7, "length": 131, "width": 259, "heads": 7},
)
# distilgpt2's sizes. It adds `new` tokens to a prompt of this shape, or trains on a batch of it.
_GPT2 = {"layers": 6, "width": 768, "heads": 12, "words": 50257}
_ODD_GPT2 = {"layers": 6, "width": 781, "heads": 11, "words": 50021}
_DECODING = _GPT2 | {"shape": (1, 16), "new": 32}, _ODD_GPT2 | {"shape": (1, 17), "new": 31}
_TRAINING = _GPT2 | {"shape": (2, 129), "new": 0}, _ODD_GPT2 | {"shape": (3, 84), "new": 0}
_RESNET18 = {"widths": (64, 128, 256, 512), "classes": 1000}
_IMAGES = _RESNET18 | {"batch": 8, "image": (224, 224)}, _RESNET18 | {"batch": 7, "image": (211, 227)}

# A whole model races PyTorch eager alone.
_model = partial(Workload, reach=0.8, aim=1.0, entrants=("ours", "torch"), is_model=True)

_TABLE = [
    Workload("small-ops", "chain", *_CHAIN, reach=1.2, aim=2, eager=True),
    Workload("small-tape", "chain_gradient", *_CHAIN, reach=1.0, aim=1.5, eager=True),
    Workload("element-read", "element_reads", *_ELEMENTS, reach=1.0, aim=3, eager=True),
    Workload("element-write", "element_writes", *_ELEMENTS, reach=1.0, aim=3, eager=True),
    Workload("slice-update", "slice_updates", *_SLICES, reach=1.0, aim=3, eager=True),
    Workload("scalar-ops", "scalar_steps", {"steps": 100}, {"steps": 101}, reach=1.0, aim=3, eager=True),
    Workload("tiny-grad", "tiny_gradient", {"elements": 16}, {"elements": 17}, reach=1.0, aim=2, eager=True),
    Workload("eager-mlp", "sgd_step", *_MLP, reach=0.9, aim=1.3, eager=True),
    Workload("tiny-mlp", "sgd_step", *_TINY_MLP, reach=1.5, aim=3),
    Workload("mlp", "sgd_step", *_MLP, reach=1.0, aim=1.5),
    Workload("pointwise", "pointwise", *_POINTWISE, reach=1.5, aim=2.5),
    Workload("rows", "rows", *_ROWS, reach=2.0, aim=3.5),
    Workload("wave", "wave", *_WAVE, reach=1.3, aim=3),
    Workload("transformer", "transformer", *_TRANSFORMER, reach=1.0, aim=1.5),
    _model("gpt2-decode", "gpt2", *_DECODING),
    _model("gpt2-train", "gpt2", *_TRAINING, is_slow=True),
    _model("resnet", "resnet", *_IMAGES),
]
NAMES = [workload.name for workload in _TABLE]


def select(name: str, *, odd: bool = False) -> Workload:
    workload = _TABLE[NAMES.index(name)]
    return workload.resized(**workload.odd_sizes) if odd else workload
