"""Does the copy of a model in memory compute what the user's own object does?"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headscope.data.examples import Example, Tokens
from headscope.errors import first_line, warn
from headscope.model.devices import allows_tf32
from headscope.model.network import Hook, Network
from headscope.model.nodes import Place
from headscope.model.rows import Batch, Rows
from headscope.weights import in_memory
from headscope.weights.names import listed
from headscope.weights.sources import Difference, Provenance

_PROBED_TOKENS, _ROWS_AT_ONCE = 16, 128
_LARGEST = 1e30  # stands for infinity, which no result file can hold
_FLOOR, _MARGIN = 1e-3, 8  # the second is times what one rounding of each activation does


def largest_gap(ours: Tensor, theirs: Tensor) -> float:
    return float((ours.cpu() - theirs.cpu()).abs().nan_to_num(_LARGEST, _LARGEST).max())


def output_gap(ours: Tensor, theirs: Tensor, are_logits: bool) -> float:
    """In log-probabilities; or in final states, as a share of the largest."""
    if are_logits:
        return largest_gap(ours.float().log_softmax(-1), theirs.float().log_softmax(-1))
    return largest_gap(ours, theirs) / max(1.0, float(theirs.abs().max()))


def _rounding(network: Network, module: Any) -> float:
    """The relative error of the coarser of the two."""
    dtypes = {network.embedding.dtype, *(x.dtype for x in module.parameters())}
    if allows_tf32() and "cuda" in (network.device.type, module.device.type):
        dtypes.add(torch.float16)  # which has as many digits
    return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)


def _jitters(network: Network, size: float) -> dict[Place, Hook]:
    generator = torch.Generator(network.device).manual_seed(0)

    def jitter(x: Tensor, rows: Rows) -> Tensor:
        noise = torch.rand(x.shape, generator=generator, device=x.device) * 2 - 1
        return (x + x * noise * size).to(x.dtype)

    layers = range(len(network.blocks))
    return {(layer, site): jitter for layer in layers for site in ("resid", "q", "k")}


@torch.no_grad()
def difference(network: Network, module: Any, tokens: Tokens) -> Difference:
    """The largest gap on one prompt, and how large a one rounding could explain.

    Models differ a thousandfold in how they magnify rounding, so that is measured too.
    """
    with_logits = network.has_logits and module.get_output_embeddings() is not None
    try:
        theirs = in_memory.outputs_of(module, tokens, with_logits)
    except Exception as error:  # the user's hooks raise what they like
        return Difference(_LARGEST, _FLOOR, first_line(error))
    rows, gap, noise = Batch([Example(tokens)], network.device).rows(), 0.0, 0.0
    plain, jittered = (
        network.final_norm(network.forward(rows, hooks))[0]
        for hooks in ({}, _jitters(network, _rounding(network, module)))
    )
    for a, b, c in zip(*(x.split(_ROWS_AT_ONCE) for x in (plain, jittered, theirs)), strict=True):
        a, b = (network.logits(x) if with_logits else x for x in (a, b))
        gap = max(gap, output_gap(a, c, with_logits))
        noise = max(noise, output_gap(a, b, with_logits))
    return Difference(gap, _FLOOR + _MARGIN * noise)


def compared(provenance: Provenance, network: Network, name: str, max_length: int) -> Provenance:
    """With the difference on a few tokens. Any beyond rounding is also a warning."""
    module = provenance.original and provenance.original()
    if module is None:
        return provenance
    ordinary = min(len(network.embedding), 30_000)  # tokens that stand for images come later
    tokens = tuple(7919 * (i + 1) % ordinary for i in range(min(_PROBED_TOKENS, max_length)))
    altered = in_memory.alterations(module)
    is_capped = any(block.attention.scoring.cap for block in network.blocks)
    gap, tolerance, error = probed = difference(network, module, tokens)
    provenance = replace(provenance, difference=probed)
    problem = f"differs from your object by up to {gap:.2g} on {len(tokens)} tokens"
    if error is not None:
        problem = f"could not be compared with your object, which raised {error!r}"
    if gap <= tolerance and not altered:
        return provenance
    if gap <= tolerance and _rounding(network, module) < _FLOOR / 100:
        unseen = f"without {listed(altered)}, which changed nothing on {len(tokens)} tokens"
        return provenance.noting(f"the copy is {unseen}")
    if gap <= tolerance:
        problem = "may differ from your object, by less than half precision can show"
    if is_capped and module.config._attn_implementation == "sdpa":
        altered.append("the sdpa kernel, which ignores the cap on scores")
    cause = listed(altered) if altered else "whatever else was changed, such as an attribute"
    note = f"the copy {problem}: it has the weights and the config, and not {cause}"
    warn(f"{name}: {note}. To edit activations, use model.without, .scaled or .steered")
    return provenance.noting(f"warning: {note}")
