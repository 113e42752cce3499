"""Edits of any node, by hooks on transformers, a prompt at a time. None of it uses headscope."""

import re
from contextlib import ExitStack

import torch
from oracle import output_projections


def _taps(model):
    """Name → the module, and whether its input (rather than its output) is that activation."""
    body = model.base_model
    blocks = body.h if hasattr(body, "h") else body.layers
    final = next(getattr(body, n) for n in ("ln_f", "final_layer_norm", "norm") if hasattr(body, n))
    taps = {f"resid{len(blocks)}": (final, True), "embed": (blocks[0], True)}
    for layer, (block, projection) in enumerate(
        zip(blocks, output_projections(model), strict=True)
    ):
        normed_after = hasattr(block, "post_feedforward_layernorm")
        before_mlp = ("pre_feedforward_layernorm", "ln_2", "post_attention_layernorm")
        taps |= {
            f"resid{layer}": (block, True),
            f"heads{layer}": (projection, True),
            f"attn{layer}": (block.post_attention_layernorm if normed_after else projection, False),
            f"into{layer}": (
                next(getattr(block, n) for n in before_mlp if hasattr(block, n)),
                True,
            ),
            f"mlp{layer}": (block.post_feedforward_layernorm if normed_after else block.mlp, False),
        }
    return taps


def locate(model, node):
    """A printed node without a position → its activation's name, and its columns there."""
    if head := re.fullmatch(r"(\d+)\.(\d+)", node):
        width = getattr(model.config, "head_dim", None) or (
            model.config.hidden_size // model.config.num_attention_heads
        )
        return f"heads{head[1]}", slice(int(head[2]) * width, (int(head[2]) + 1) * width)
    return node, slice(None)


@torch.no_grad()
def run(model, tokens, edits=()):
    """Log-probabilities and every activation [pos, width].

    An edit is (node, position or None, activations by name), and applies in the order given.
    """
    seen = {}

    def visit(name, x):
        x = x.clone()
        for node, position, values in edits:
            where, columns = locate(model, node)
            rows = slice(None) if position is None else position
            if where == name:
                x[0, rows, columns] = values[name][rows, columns]
        seen[name] = x[0]
        return x

    with ExitStack() as hooks:
        for name, (module, is_input) in _taps(model).items():
            if is_input:
                hook = module.register_forward_pre_hook(
                    lambda _, x, n=name: (visit(n, x[0]), *x[1:])
                )
            else:
                hook = module.register_forward_hook(lambda _, x, y, n=name: visit(n, y))
            hooks.enter_context(hook)
        logits = model(torch.tensor([list(tokens)]), use_cache=False).logits
    return logits[0].double().log_softmax(-1), seen


def replacements(model, method, reference, length, donor=None):
    """Every activation's zero, mean or resample, for a prompt of this length."""
    if method == "resample":
        order = [0, *list(range(1, len(reference[donor]))) * length][:length]
        return {name: x[order] for name, x in run(model, reference[donor])[1].items()}
    every, values = [run(model, tokens)[1] for tokens in reference], {}
    for name in every[0]:
        first = torch.stack([seen[name][0] for seen in every]).mean(0)
        rest = torch.cat([seen[name][1:] for seen in every]).mean(0)
        values[name] = torch.stack([first, *[rest] * (length - 1)]) * (method == "mean")
    return values


@torch.no_grad()
def unembedded(model, x):
    """Log-probabilities from vectors that go straight into the final norm."""
    final = _taps(model)[f"resid{model.config.num_hidden_layers}"][0]
    logits = model.get_output_embeddings()(final(x))
    if cap := getattr(model.config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    return logits.double().log_softmax(-1)
