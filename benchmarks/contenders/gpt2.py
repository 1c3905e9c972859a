"""GPT-2 decoding and training: the inputs, and each contender's program, which alone imports its library."""

from typing import Any

import numpy as np
from numpy.random import Generator

from ..inputs import Array, Inputs, _dense, _norm, _normal
from . import Case, Mode

_LR = 1e-5


def inputs(rng: Generator, layers: int, width: int, heads: int, words: int, shape: tuple[int, int], new: int) -> Inputs:
    """Random weights and tokens. The task is to add `new` tokens to those, or with 0 to take a training step."""
    # No dropout, so that the results can be compared, and no token that ends a text early.
    config = {"n_layer": layers, "n_embd": width, "n_head": heads, "vocab_size": words, "n_positions": 1024}
    config |= {"layer_norm_epsilon": 1e-5, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    config |= {"bos_token_id": None, "eos_token_id": None}
    pairs = {"ln_f": _norm(rng, width)}
    for n in range(layers):
        pairs |= {f"h.{n}.ln_{place}": _norm(rng, width) for place in (1, 2)}
        for name, wider_in, wider_out in [
            ("attn.c_attn", 1, 3),
            ("attn.c_proj", 1, 1),
            ("mlp.c_fc", 1, 4),
            ("mlp.c_proj", 4, 1),
        ]:
            pairs[f"h.{n}.{name}"] = _dense(rng, wider_in * width, wider_out * width)
    state = {f"{name}.{kind}": pair[i] for name, pair in pairs.items() for i, kind in enumerate(("weight", "bias"))}
    state["wte.weight"] = _normal(rng, words, width, scale=width**-0.5)
    # Positions that weigh this much keep a random model from saying one word for ever.
    state["wpe.weight"] = _normal(rng, 1024, width)
    return {"config": config, "state": state, "tokens": rng.integers(words, size=shape), "new": new}


def ours(mode: Mode, config: dict[str, Any], state: dict[str, Array], tokens: Array, new: int) -> Case:
    import tensorrt_lite as rt
    from examples import gpt2

    from .ours import _case, _read

    model = gpt2.GPT2(config).train(not new)
    model.load_state_dict(state)
    if new:
        return Case(lambda: gpt2.generate(model, tokens[0].tolist(), new), lambda ids: [np.array(ids)])
    # The example traces its own step.
    case = _case(mode._replace(traced=False), gpt2.train_step, model, rt.optim.AdamW(model, lr=_LR), rt.asarray(tokens))
    return Case(case.run, lambda loss: _read([loss, model(rt.asarray(tokens[:1, :4]))]))


def pytorch(mode: Mode, config: dict[str, Any], state: dict[str, Array], tokens: Array, new: int) -> Case:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    from .pytorch import _read

    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config(**config, attn_implementation="sdpa")).train(not new)
    model.transformer.load_state_dict({name: torch.tensor(array) for name, array in state.items()}, assign=True)
    model.tie_weights()
    ids = torch.tensor(tokens)
    if new:
        generate = torch.inference_mode()(lambda: model.generate(ids, max_new_tokens=new, do_sample=False))
        return Case(generate, lambda text: _read([text[0, ids.shape[1] :]]))
    optimizer = torch.optim.AdamW(model.parameters(), lr=_LR)

    def step() -> torch.Tensor:
        logits = model(ids[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Case(step, lambda loss: _read([loss, model(ids[:1, :4]).logits]))
