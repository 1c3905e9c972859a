"""Classify an image file with a pretrained ResNet of timm's, from the Hugging Face hub or from a folder.

It needs the `models` extra.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import tensorrt_lite as rt
from tensorrt_lite import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != outputs:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        return nn.relu(self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


def stage(inputs, outputs, depth, stride):
    return nn.Sequential(Block(inputs, outputs, stride), *[Block(outputs, outputs, 1) for _ in range(depth - 1)])


class ResNet(nn.Module):
    """ResNet-18 by default, with timm's names for its parameters."""

    def __init__(self, widths=(64, 128, 256, 512), depths=(2, 2, 2, 2), classes=1000):
        self.conv1, self.bn1 = nn.Conv2d(3, widths[0], 7, 2, 3, bias=False), nn.BatchNorm2d(widths[0])
        self.layer1, self.layer2, self.layer3, self.layer4 = map(
            stage, (widths[0], *widths), widths, depths, (1, 2, 2, 2)
        )
        self.fc = nn.Linear(widths[-1], classes)

    def forward(self, images):
        x = nn.max_pool2d(nn.relu(self.bn1(self.conv1(images))), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(rt.mean(x, axis=(2, 3)))


def from_state(state):
    """The model that has these weights, in evaluation mode. Their names and shapes give its sizes."""
    stages = [f"layer{number}." for number in (1, 2, 3, 4)]
    widths = [state[f"{prefix}0.conv1.weight"].shape[0] for prefix in stages]
    depths = [sum(name.startswith(prefix) and name.endswith(".conv1.weight") for name in state) for prefix in stages]
    model = ResNet(widths, depths, state["fc.weight"].shape[0])
    model.load_state_dict(state)
    return model.eval()


def find(source, name):
    if Path(source).is_dir():
        return Path(source, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, name))


def load(source):
    """The model and its config, from a folder or by a name on the hub."""
    config = json.loads(find(source, "config.json").read_text(encoding="utf-8"))
    return from_state(rt.load(find(source, "model.safetensors"))), config


def preprocess(path, settings):
    """Scale the image to cover the input and a margin, cut the input from its middle, and normalise it."""
    from PIL import Image, ImageOps

    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    _, height, width = settings["input_size"]
    covered = [int(length / settings["crop_pct"]) for length in (width, height)]
    wanted, actual = max(zip(covered, image.size, strict=True), key=lambda pair: pair[0] / pair[1])
    size = [length * wanted // actual for length in image.size]
    image = image.resize(size, Image.Resampling[settings["interpolation"].upper()])
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    pixels = np.asarray(image.crop((left, top, left + width, top + height))) / 255
    return ((pixels - settings["mean"]) / settings["std"]).transpose(2, 0, 1).astype(np.float32)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", type=Path)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a name on the hub, or a folder")
    parser.add_argument("--labels", type=Path, help="a text file with the name of one class on each line")
    parser.add_argument("--top", type=int, default=5, help="how many classes to print")
    arguments = parser.parse_args()
    if arguments.top < 1:
        parser.error(f"--top must be at least 1, got {arguments.top}")

    try:
        model, config = load(arguments.model)
        image = preprocess(arguments.image, config["pretrained_cfg"])
        names = config.get("label_names")
        if arguments.labels:
            names = arguments.labels.read_text(encoding="utf-8").splitlines()
    except KeyError as error:
        parser.error(f"{arguments.model} is not a ResNet of timm's: it has no {error}")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if names is not None and len(names) != model.fc.out_features:
        parser.error(f"the model has {model.fc.out_features} classes, but there are {len(names)} labels")

    # One image is not worth compiling for. For many, call `rt.function(model)`.
    logits = model(image[None])[0]
    logits, chances = logits.numpy(), nn.softmax(logits).numpy()
    for index in np.argsort(-logits)[: arguments.top]:
        print(f"{chances[index]:6.1%}  logit {logits[index]:8.4f}  class {index}", *[names[index]] if names else [])


if __name__ == "__main__":
    main()
