"""Slow, plain experiments on transformers with hooks. Nothing here uses headscope."""

from contextlib import ExitStack

import torch


def output_projections(model):
    endings = "attn.c_proj", "attention.dense", "self_attn.o_proj", "attention.out_proj"
    return [module for name, module in model.named_modules() if name.endswith(endings)]


@torch.no_grad()
def log_probs(model, tokens, replaced=None, seen=None):
    """One unpadded example. `replaced` maps (layer, head) to outputs; `seen` collects them."""

    def hook(layer):
        def edit(_, inputs):
            heads = inputs[0][0].unflatten(-1, (model.config.num_attention_heads, -1)).clone()
            for (at, head), values in (replaced or {}).items():
                if at == layer:
                    heads[:, head] = values
            if seen is not None:
                seen[layer] = heads
            return heads.flatten(-2)[None]

        return edit

    with ExitStack() as hooks:
        for layer, projection in enumerate(output_projections(model)):
            hooks.enter_context(projection.register_forward_pre_hook(hook(layer)))
        return model(torch.tensor([tokens])).logits[0].double().log_softmax(-1)


def outputs(model, tokens):
    """[layer, pos, head, d_head]"""
    seen = {}
    log_probs(model, tokens, seen=seen)
    return torch.stack(list(seen.values()))


def mean_outputs(model, reference):
    """A function from a length to the mean outputs at that many positions."""
    every = [outputs(model, tokens) for tokens in reference]
    first = torch.cat([x[:, :1] for x in every], 1).mean(1, keepdim=True)
    rest = torch.cat([x[:, 1:] for x in every], 1).mean(1, keepdim=True)
    return lambda length: torch.cat([first, *[rest] * (length - 1)], 1)


def ablation(model, examples, sets, method, reference=None, donors=None, scored_from=1):
    """The baseline loss, and each set's change in loss and its KL, as means over tokens."""
    reference = reference or examples
    means = mean_outputs(model, reference) if method == "mean" else None
    loss, count = 0, 0
    effects, kls = torch.zeros(2, len(sets), dtype=torch.float64)
    for index, tokens in enumerate(examples):
        if method == "resample":
            donor = outputs(model, reference[donors[index]])
            order = [0, *list(range(1, donor.shape[1])) * len(tokens)]
            values = donor[:, order[: len(tokens)]]
        else:
            values = means(len(tokens)) if means else 0 * outputs(model, tokens)
        scored = slice(scored_from - 1, -1)
        targets = torch.tensor(tokens[scored_from:])[:, None]
        clean = log_probs(model, tokens)[scored]
        loss, count = loss - clean.gather(1, targets).sum(), count + len(targets)
        for row, heads in enumerate(sets):
            replaced = {(layer, head): values[layer, :, head] for layer, head in heads}
            edited = log_probs(model, tokens, replaced)[scored]
            effects[row] += (clean - edited).gather(1, targets).sum()
            kls[row] += (clean.exp() * (clean - edited)).sum()
    return float(loss / count), (effects / count).numpy(), (kls / count).numpy()


def each_head(result):
    return [[(layer, head)] for layer, head in result.df[["layer", "head"]].to_numpy()]
