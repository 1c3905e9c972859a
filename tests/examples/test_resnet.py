"""`examples/resnet.py` against PyTorch."""

import json
import re
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image

import tensorrt_lite as rt
from benchmarks.contenders import resnet as workload
from benchmarks.contenders import torch_resnet
from examples import resnet

pytestmark = pytest.mark.not_core

PRETRAINED = "timm/resnet18.a1_in1k"
SIZES = {"widths": (4, 6, 8, 12), "classes": 7}
SETTINGS = {
    "input_size": [3, 40, 40],
    "crop_pct": 0.8,
    "interpolation": "bilinear",
    "mean": [0.5, 0.4, 0.3],
    "std": [0.2, 0.3, 0.4],
}


@pytest.fixture
def folder(tmp_path):
    """A small random model, and a picture that covers its input and margin with no scaling."""
    random = np.random.default_rng(0)
    save_file(workload.inputs(random, 1, (1, 1), **SIZES)["state"], tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": SETTINGS}))
    Image.fromarray(random.integers(256, size=(50, 70, 3), dtype=np.uint8)).save(tmp_path / "picture.png")
    return tmp_path


@pytest.fixture
def run(monkeypatch, capsys):
    def lines(*arguments):
        monkeypatch.setattr(sys, "argv", ["resnet.py", *map(str, arguments)])
        resnet.main()
        pattern = r" *([0-9.]+)%  logit +(\S+)  class (\d+) ?(.*)"
        return [re.fullmatch(pattern, line).groups() for line in capsys.readouterr().out.splitlines()]

    return lines


def pytorchs_logits(weights, images, **sizes):
    model = torch_resnet.ResNet(**sizes).eval()
    model.load_state_dict(load_file(weights))
    with torch.inference_mode():
        return model(torch.tensor(images, dtype=torch.float32)).numpy()


def test_the_command_prints_pytorchs_logits_in_order_with_their_labels(folder, run):
    (folder / "labels.txt").write_text("\n".join(f"kind {number}" for number in range(7)))
    lines = run(folder / "picture.png", "--model", folder, "--labels", folder / "labels.txt", "--top", 7)
    with Image.open(folder / "picture.png") as picture:
        middle = (np.asarray(picture)[5:45, 15:55] / 255 - SETTINGS["mean"]) / SETTINGS["std"]
    (expected,) = pytorchs_logits(folder / "model.safetensors", middle.transpose(2, 0, 1)[None], **SIZES)
    chances, logits, classes, names = zip(*lines, strict=True)
    order = np.argsort(-expected)
    assert (list(map(int, classes)), list(names)) == (order.tolist(), [f"kind {number}" for number in order])
    np.testing.assert_allclose(np.array(logits, float), expected[order], atol=1e-3, rtol=0)
    assert sum(map(float, chances)) == pytest.approx(100, abs=0.4)


def test_the_traced_model_gives_pytorchs_logits(folder):
    images = np.random.default_rng(1).standard_normal((3, 3, 45, 38), dtype=np.float32)
    logits = rt.function(resnet.load(folder)[0])(rt.asarray(images)).numpy()
    expected = pytorchs_logits(folder / "model.safetensors", images, **SIZES)
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)


def test_a_picture_of_any_mode_is_scaled_by_its_shorter_side(tmp_path):
    stripes = np.zeros((300, 100), np.uint8)
    stripes[105:195, 5:95] = 255
    Image.fromarray(stripes).save(tmp_path / "grey.png")
    image = resnet.preprocess(tmp_path / "grey.png", SETTINGS | {"mean": [0] * 3, "std": [1] * 3})
    np.testing.assert_array_equal(image, np.ones((3, 40, 40), np.float32), strict=True)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("picture.png", "words", "cannot identify image file"),
        ("config.json", "{}", "has no 'pretrained_cfg'"),
        ("config.json", json.dumps({"pretrained_cfg": SETTINGS, "label_names": ["one"]}), "there are 1 labels"),
    ],
)
def test_a_bad_file_ends_with_a_message(folder, run, capsys, name, text, message):
    (folder / name).write_text(text)
    with pytest.raises(SystemExit, match="2"):
        run(folder / "picture.png", "--model", folder)
    assert message in capsys.readouterr().err


@pytest.mark.pretrained
def test_the_pretrained_model_gives_pytorchs_logits_and_knows_a_flower(tmp_path, run):
    paths = [tmp_path / name for name in ("flower.jpg", "china.jpg")]
    for path in paths:
        Image.fromarray(load_sample_image(path.name)).save(path, quality=95)
    model, config = resnet.load(PRETRAINED)
    images = np.stack([resnet.preprocess(path, config["pretrained_cfg"]) for path in paths])
    expected = pytorchs_logits(resnet.find(PRETRAINED, "model.safetensors"), images)
    for function in (model, rt.function(model)):
        np.testing.assert_allclose(function(rt.asarray(images)).numpy(), expected, atol=1e-3, rtol=0)
    classes = [int(number) for _, _, number, _ in run(paths[0])]
    assert classes == np.argsort(-expected[0])[:5].tolist()
    daisy = 985
    assert daisy in classes
