"""The GPT-2 example against the transformers library: a small random model, and the pretrained ones."""

import json

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel

import tensorrt_lite as rt
from examples import gpt2
from tests.support import ROOT, run_python

pytestmark = pytest.mark.not_core

PROMPT = "Once upon a time"
TEXT = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A folder as the hub has them, whose tokens are bytes."""
    folder, alphabet = tmp_path_factory.mktemp("gpt2"), sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"vocab_size": 257, "n_positions": 50, "n_embd": 36, "n_head": 3, "n_layer": 2}
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=256, eos_token_id=256))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(
    params=[
        "small",
        pytest.param("distilbert/distilgpt2", marks=pytest.mark.pretrained),
        pytest.param("openai-community/gpt2", marks=pytest.mark.pretrained),
    ]
)
def source(request):
    return request.getfixturevalue("small") if request.param == "small" else request.param


def reference(source):
    return GPT2LMHeadModel.from_pretrained(source).eval()


def greedy(theirs, prompt, count):
    return theirs.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0].tolist()


def test_logits_and_greedy_text(source):
    (model, tokenizer), theirs = gpt2.load(source), reference(source)
    tokens = np.reshape(tokenizer.encode(TEXT).ids[:98], (2, 49))
    expected = theirs(torch.tensor(tokens)).logits.detach().numpy()
    np.testing.assert_allclose(model(rt.asarray(tokens)).numpy(), expected, rtol=0, atol=1e-3)

    prompt, traces = tokenizer.encode(PROMPT).ids, gpt2.next_token.trace_count
    new = gpt2.generate(model, prompt, 30)
    assert prompt + new == greedy(theirs, prompt, 30)
    assert len(set(new)) > 5
    # One is for the prompt, and one for all that follows.
    assert gpt2.next_token.trace_count - traces == 2


def test_ten_training_steps_follow_pytorch(source):
    (model, tokenizer), theirs = gpt2.load(source), reference(source)
    optimizer, their_optimizer = rt.optim.AdamW(model, lr=1e-4), torch.optim.AdamW(theirs.parameters(), lr=1e-4)
    losses, expected, traces = [], [], gpt2.train_step.trace_count
    # Both are in evaluation mode, since their dropout would differ. Seeing a batch twice shows what was learnt.
    for tokens in [*np.reshape(tokenizer.encode(TEXT).ids[:330], (5, 2, 33))] * 2:
        losses.append(gpt2.train_step(model, optimizer, rt.asarray(tokens)).item())
        # Over 50,257 classes, PyTorch's float32 loss puts its gradients 3e-4 from those of float64.
        logits = theirs(torch.tensor(tokens[:, :-1])).logits.double()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(tokens[:, 1:]).flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        their_optimizer.step()
        their_optimizer.zero_grad()
        expected.append(loss.item())
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-3)
    assert np.mean(losses[5:]) < np.mean(losses[:5]) - 0.02
    assert gpt2.train_step.trace_count - traces == 1


def test_a_seed_repeats_a_sample_and_the_last_token_ends_a_text(small):
    model, _ = gpt2.load(small)
    first, again, other = (gpt2.generate(model, [1], 12, 1.0, seed) for seed in (5, 5, 6))
    assert first == again != other
    assert gpt2.generate(model, [1], 12, 1e-6, 5) == gpt2.generate(model, [1], 12) != first
    model.config["eos_token_id"] = first[4]
    assert gpt2.generate(model, [1], 12, 1.0, 5) == first[: first.index(first[4]) + 1]


def test_the_command_resumes_bit_for_bit_and_leaves_a_model(small, tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text(TEXT, encoding="utf-8")

    def train(out, steps):
        gpt2.main(["train", str(text), str(tmp_path / out), f"--model={small}", f"--steps={steps}", "--length=32"])
        return capsys.readouterr().out.splitlines()

    whole = train("whole", 4)
    assert train("resumed", 2) + train("resumed", 4) == whole
    assert len(whole) == 4
    tuned, resumed = (rt.load(tmp_path / out / "model.safetensors") for out in ("whole", "resumed"))
    assert all((tuned[name] == resumed[name]).all() for name in tuned)
    original, tokenizer = gpt2.load(small)
    assert (tuned["ln_f.bias"] != original.ln_f.bias).all()

    arguments = ["generate", PROMPT, "--tokens=9", f"--model={tmp_path / 'resumed'}"]
    code = f"import runpy, sys; sys.argv[1:] = {arguments}; runpy.run_path({gpt2.__file__!r}, run_name='__main__')"
    result = run_python(code, env={"PYTHONUTF8": "1"})
    expected = tokenizer.decode(greedy(reference(tmp_path / "resumed"), tokenizer.encode(PROMPT).ids, 9))
    assert (result.returncode, result.stderr, result.stdout.split()) == (0, "", expected.split())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["generate", ""], "the prompt is empty"),
        (["generate", "x" * 11], "11 tokens of prompt and 40 new ones exceed 50"),
        (["generate", "x", "--temperature=nan"], "must be finite and at least 0"),
        (["train", "short.txt", "out", "--length=5"], "the text has 5 tokens, and a length of 5 needs at least 6"),
        (["train", "short.txt", "out"], "the model sees at most 50 tokens"),
        (["train", "absent.txt", "out"], "absent.txt"),
        (["generate", "x", "--model=."], "config.json"),
        (["generate", "x", "--model=other"], "activation_function 'relu'"),
    ],
)
def test_bad_input_gets_a_clear_error(small, tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("short")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "config.json").write_text(json.dumps({"activation_function": "relu"}))
    with pytest.raises(SystemExit):
        gpt2.main([arguments[0], f"--model={small}", *arguments[1:]])
    assert words in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
