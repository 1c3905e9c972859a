"""Generate text with a pretrained GPT-2, from the Hugging Face hub or from a folder, or fine-tune it on a text file.

It needs the `models` extra.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np

import tensorrt_lite as rt
from tensorrt_lite import nn

# Settings of config.json whose other values give a model that is not written here.
EXPECTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def zeros(*shape):
    return rt.Variable(rt.zeros(shape, dtype=rt.float32))


class Dense(nn.Module):
    """GPT-2's files lay weights out as (inputs, outputs), unlike `nn.Linear`."""

    def __init__(self, inputs, outputs):
        self.weight, self.bias = zeros(inputs, outputs), zeros(outputs)

    def forward(self, x):
        return x @ self.weight + self.bias


class Block(nn.Module):
    def __init__(self, config, rng):
        width, self.heads, self.rng = config["n_embd"], config["n_head"], rng
        hidden = config.get("n_inner") or 4 * width
        self.ln_1, self.ln_2 = (nn.LayerNorm(width, eps=config["layer_norm_epsilon"]) for _ in range(2))
        self.attn = {"c_attn": Dense(width, 3 * width), "c_proj": Dense(width, width)}
        self.mlp = {"c_fc": Dense(width, hidden), "c_proj": Dense(hidden, width)}
        self.drop, self.attention_dropout = nn.Dropout(config["resid_pdrop"], rng=rng), config["attn_pdrop"]

    def forward(self, x, positions, cache):
        batch, length, _ = x.shape
        qkv = self.attn["c_attn"](self.ln_1(x)).reshape(batch, length, 3, self.heads, -1)
        q, k, v = rt.permute_dims(qkv, (2, 0, 3, 1, 4))
        if cache is None:
            dropout = self.attention_dropout if self.training else 0.0
            mixed = nn.attention(q, k, v, causal=True, dropout=dropout, rng=self.rng)
        else:
            keys, values = cache
            keys[:, :, positions], values[:, :, positions] = k, v
            mixed = nn.attention(q, keys, values, mask=rt.arange(keys.shape[2]) <= positions[:, None])
        x = x + self.drop(self.attn["c_proj"](rt.permute_dims(mixed, (0, 2, 1, 3)).reshape(x.shape)))
        return x + self.drop(self.mlp["c_proj"](nn.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate=True)))


class GPT2(nn.Module):
    """Its parameters have the names that the files give them, and are zeros until they are loaded."""

    def __init__(self, config, seed=0):
        self.config, width, rng = config, config["n_embd"], rt.random.default_rng(seed)
        self.wte = {"weight": zeros(config["vocab_size"], width)}
        self.wpe = {"weight": zeros(config["n_positions"], width)}
        self.drop = nn.Dropout(config["embd_pdrop"], rng=rng)
        self.h = [Block(config, rng) for _ in range(config["n_layer"])]
        self.ln_f = nn.LayerNorm(width, eps=config["layer_norm_epsilon"])

    def forward(self, tokens, start=0, caches=None):
        """The logits after each of the (batch, length) `tokens`. With `caches`, they go on from position `start`."""
        positions = start + rt.arange(tokens.shape[1])
        x = self.drop(nn.embedding(tokens, self.wte["weight"]) + nn.embedding(positions, self.wpe["weight"]))
        for block, cache in zip(self.h, caches or [None] * len(self.h), strict=True):
            x = block(x, positions, cache)
        # Generating needs only the last token's logits.
        return nn.linear(self.ln_f(x if caches is None else x[:, -1:]), self.wte["weight"])


def find(source, name):
    if not Path(source).is_dir():
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(source, name))
    return Path(source, name)


def load(source, seed=0):
    """The model and its tokenizer, from a folder or by a name on the hub. `seed` is for dropout."""
    from tokenizers import Tokenizer

    config = json.loads(find(source, "config.json").read_text(encoding="utf-8"))
    for name, expected in EXPECTED.items():
        if config.get(name, expected) != expected:
            raise ValueError(f"{source} has {name} {config[name]!r}, and this example needs {expected!r}")
    model, state = GPT2(config, seed), rt.load(find(source, "model.safetensors"))
    # Some files also hold each block's causal mask, or a second copy of the embeddings.
    spare = (".attn.bias", ".attn.masked_bias", "lm_head.weight")
    model.load_state_dict({k.removeprefix("transformer."): v for k, v in state.items() if not k.endswith(spare)})
    return model.eval(), Tokenizer.from_str(find(source, "tokenizer.json").read_text(encoding="utf-8"))


@rt.function
def next_token(model, tokens, start, caches, temperature, rng):
    """`start` is a tensor and the caches keep their size, so one trace serves every token after the prompt."""
    logits = model(tokens, start, caches)
    if rng is not None:
        # With Gumbel noise, the largest logit is a draw from their softmax.
        logits = logits + temperature * rng.gumbel(size=logits.shape, dtype=rt.float32)
    return rt.argmax(logits, axis=-1)


def generate(model, prompt, count, temperature=0.0, seed=None):
    """Up to `count` tokens that follow those of `prompt`: the likeliest ones, or with a `temperature` random ones."""
    config, total = model.config, len(prompt) + count
    if not len(prompt):
        raise ValueError("the prompt is empty")
    if total > config["n_positions"]:
        raise ValueError(f"{len(prompt)} tokens of prompt and {count} new ones exceed {config['n_positions']} in all")
    # Each step copies the caches, so they are no longer than is needed, to the next multiple of 64.
    shape = 1, config["n_head"], 64 * math.ceil(total / 64), config["n_embd"] // config["n_head"]
    caches = [[rt.zeros(shape, dtype=rt.float32) for _ in range(2)] for _ in model.h]
    rng = rt.random.default_rng(seed) if temperature else None
    tokens, start, new = rt.asarray([prompt]), 0, []
    while len(new) < count and new[-1:] != [config["eos_token_id"]]:
        tokens = next_token(model, tokens, rt.asarray(start), caches, temperature, rng)
        start = len(prompt) + len(new)
        new.append(tokens.item())
    return new


@rt.function
def train_step(model, optimizer, tokens):
    with rt.GradientTape() as tape:
        loss = nn.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
    optimizer.update(rt.optim.clip_by_global_norm(tape.gradient(loss, model), 1.0))
    return loss


def fine_tune(model, tokens, folder, *, steps, batch, length, lr, save_every, seed):
    """Train on random stretches of `tokens`. Run again with the same folder, it goes on from its last checkpoint."""
    if length > model.config["n_positions"]:
        raise ValueError(f"the length is {length}, and the model sees at most {model.config['n_positions']} tokens")
    if len(tokens) <= length:
        raise ValueError(f"the text has {len(tokens)} tokens, and a length of {length} needs at least {length + 1}")
    optimizer, rng = rt.optim.AdamW(model, lr=lr), rt.random.default_rng([seed, 1])
    state, checkpoints = {"model": model, "optimizer": optimizer, "rng": rng}, rt.CheckpointManager(folder, keep=2)
    tokens, done = rt.asarray(tokens), checkpoints.restore(state) or 0
    optimizer.lr = lr  # The checkpoint has the last run's.
    model.train()
    for step in range(done + 1, steps + 1):
        starts = rng.integers(len(tokens) - length, size=(batch, 1))
        loss = train_step(model, optimizer, tokens[starts + rt.arange(length + 1)])
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if step % save_every == 0 or step == steps:
            checkpoints.save(step, state)
    checkpoints.wait()
    model.eval()


def at_least(lowest):
    def number(text):
        if not lowest <= (value := type(lowest)(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be finite and at least {lowest}, got {text}")
        return value

    return number


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    writing, training = commands.add_parser("generate"), commands.add_parser("train")
    for command in writing, training:
        command.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
        command.add_argument("--seed", type=at_least(0), default=0)
    writing.add_argument("prompt")
    writing.add_argument("--tokens", type=at_least(1), default=40, help="the most tokens to add")
    writing.add_argument("--temperature", type=at_least(0.0), default=0.0, help="0 takes the likeliest token")
    training.add_argument("text", type=Path, help="a file in UTF-8")
    training.add_argument("out", type=Path, help="a folder for the checkpoints and the tuned model")
    training.add_argument("--lr", type=at_least(0.0), default=5e-5)
    for option, default in {"--steps": 100, "--batch": 2, "--length": 128, "--save-every": 50}.items():
        training.add_argument(option, type=at_least(1), default=default)
    return parser


def main(argv=None):
    parser = make_parser()
    arguments = parser.parse_args(argv)
    try:
        model, tokenizer = load(arguments.model, arguments.seed)
        if arguments.command == "generate":
            prompt = tokenizer.encode(arguments.prompt).ids
            new = generate(model, prompt, arguments.tokens, arguments.temperature, arguments.seed)
            print(tokenizer.decode(prompt + new))
            return
        tokens, out = np.array(tokenizer.encode(arguments.text.read_text(encoding="utf-8")).ids), arguments.out
        options = {name: getattr(arguments, name) for name in ("steps", "batch", "length", "lr", "save_every", "seed")}
        fine_tune(model, tokens, out / "checkpoints", **options)
        rt.save(out / "model.safetensors", model.state_dict())
        (out / "config.json").write_text(json.dumps(model.config, indent=2), encoding="utf-8")
        tokenizer.save(str(out / "tokenizer.json"))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
