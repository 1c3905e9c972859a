"""ResNet-18 inference: its inputs, and each contender's program. A library is imported only by its own program."""

import math

import numpy as np
from numpy.random import Generator

from ..inputs import Array, Inputs, _normal
from . import Case, Mode

_WIDTHS = {"widths": (64, 128, 256, 512), "classes": 1000}
SIZES = {"batch": 8, "image": (224, 224), **_WIDTHS}, {"batch": 7, "image": (211, 227), **_WIDTHS}


def inputs(rng: Generator, batch: int, image: tuple[int, int], widths: tuple[int, ...], classes: int) -> Inputs:
    """Random images, and random weights under timm's names that keep every layer's outputs near 1."""
    state = {}

    def add(convolution: str, norm: str, *shape: int) -> None:
        state[f"{convolution}.weight"] = _normal(rng, *shape, scale=math.prod(shape[1:]) ** -0.5)
        for name, centre in [("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)]:
            state[f"{norm}.{name}"] = centre + _normal(rng, shape[0], scale=0.1)
        state[f"{norm}.num_batches_tracked"] = np.array(0)

    add("conv1", "bn1", widths[0], 3, 7, 7)
    for number, (before, width) in enumerate(zip((widths[0], *widths), widths, strict=False), start=1):
        for block, place, channels in [(0, 1, before), (0, 2, width), (1, 1, width), (1, 2, width)]:
            add(f"layer{number}.{block}.conv{place}", f"layer{number}.{block}.bn{place}", width, channels, 3, 3)
        if number > 1:
            add(f"layer{number}.0.downsample.0", f"layer{number}.0.downsample.1", width, before, 1, 1)
    state["fc.weight"] = _normal(rng, classes, widths[-1], scale=widths[-1] ** -0.5)
    state["fc.bias"] = _normal(rng, classes, scale=0.1)
    return {"state": state, "images": _normal(rng, batch, 3, *image), "widths": widths, "classes": classes}


def ours(mode: Mode, state: dict[str, Array], images: Array, widths: tuple[int, ...], classes: int) -> Case:
    import tensorrt_lite as rt
    from examples.resnet import ResNet

    from .ours import _case

    model = ResNet(widths, classes=classes).eval()
    model.load_state_dict(state)
    return _case(mode, model, rt.asarray(images))


def pytorch(mode: Mode, state: dict[str, Array], images: Array, widths: tuple[int, ...], classes: int) -> Case:
    import torch

    from .pytorch import _case, _compile, _load
    from .torch_resnet import ResNet

    model, batch = ResNet(widths, classes).eval(), _load(mode, images)
    model.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
    forward = _compile(mode, model.to(batch.device))
    return _case(mode, torch.inference_mode()(lambda: [forward(batch)]))
