"""Scaling and steering by hooks on transformers, also through its `generate`. No headscope."""

from contextlib import ExitStack, contextmanager

import torch
from node_oracle import _taps, locate


@contextmanager
def edited(model, edits):
    """An edit is (node, position in the prompt or None, factor, vector), in the order given."""
    visited = set()

    def visit(name, x):
        is_prompt, x = name not in visited, x.clone()
        visited.add(name)
        for node, position, factor, vector in edits:
            where, columns = locate(model, node)
            if where == name and (position is None or is_prompt):
                cells = 0, slice(None) if position is None else position, columns
                x[cells] = x[cells] * factor + vector
        return x

    with ExitStack() as hooks, torch.no_grad():
        for name, (module, is_input) in _taps(model).items():
            if is_input:
                hook = module.register_forward_pre_hook(
                    lambda _, x, n=name: (visit(n, x[0]), *x[1:])
                )
            else:
                hook = module.register_forward_hook(lambda _, x, y, n=name: visit(n, y))
            hooks.enter_context(hook)
        yield


def log_probs(model, tokens, edits=()):
    with edited(model, edits):
        return model(torch.tensor([list(tokens)])).logits[0].log_softmax(-1)


def greedy(model, tokens, count, edits=()):
    """The new tokens, without an end token."""
    ids = torch.tensor([list(tokens)])
    with edited(model, edits):
        made = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, pad_token_id=0
        )
    new, ends = made[0, len(tokens) :].tolist(), model.generation_config.eos_token_id
    return new[:-1] if new[-1] in (ends if isinstance(ends, list) else [ends]) else new


def example_view(model):
    """A chain of every kind of edit on a headscope model, and the same as edits for `edited`."""
    generator = torch.Generator().manual_seed(0)
    wide, narrow = (
        torch.randn(width, generator=generator)
        for width in (model.d_model, model.head("1.0").W_O.shape[0])
    )
    view = (
        model.without("0.1,mlp1@END")
        .scaled({"1.0": 3, "attn2": 0.5, "mlp0@1": -1})
        .steered({"1.0": narrow, "resid2": wide, "resid1@0": wide}, strength=0.5)
        .scaled("1.0", 0.8)
    )
    return view, [
        ("0.1", None, 0, 0),
        ("mlp1", -1, 0, 0),
        ("1.0", None, 3, 0),
        ("attn2", None, 0.5, 0),
        ("mlp0", 1, -1, 0),
        ("1.0", None, 1, narrow / 2),
        ("resid2", None, 1, wide / 2),
        ("resid1", 0, 1, wide / 2),
        ("1.0", None, 0.8, 0),
    ]
