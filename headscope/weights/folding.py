"""A view's edits as a change of weights and biases, where they are no more than that."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headscope.errors import HeadscopeError
from headscope.model.edits import Shifted
from headscope.model.layers import Linear, Norm
from headscope.model.network import Block, Network
from headscope.model.nodes import Node, Place
from headscope.weights.families import FAMILIES
from headscope.weights.families.parts import pruning_record

_Affine = tuple[Tensor, Tensor]  # x ← keep · x + shift; [head, …] for the heads' outputs


def _cannot(node: object, reason: str) -> HeadscopeError:
    return HeadscopeError(f"the edit of {node} cannot be saved as weights: {reason}")


def _affine_maps(network: Network) -> dict[Place, _Affine]:
    """All of the view's edits at each place, composed in their order."""
    maps: dict[Place, _Affine] = {}
    for edit in network.edits:
        for node in edit.nodes:
            if node.position is not None:
                raise _cannot(node, "weights act alike at every position; edit all positions")
            if not (edit.source is None or isinstance(edit.source, Shifted)):
                raise _cannot(
                    node,
                    "its mean depends on the position, and a bias does not; zero it, or use "
                    "prune(model, heads=…, remove='100%', repair='mean')",
                )
        for (layer, site), nodes in edit.places.items():
            shape = [len(network.heads_of(layer)), 1] if site == "out" else [1]
            ones = torch.ones(shape, device=network.device)
            keep, shift = maps.get((layer, site), (ones, 0 * ones))
            if isinstance(edit.source, Shifted):
                maps[layer, site] = keep, shift + edit.source.values[layer, site]
                continue
            heads = [network.heads_of(layer).index(n.head) for n in nodes if n.head is not None]
            factors = ones.clone()
            factors[heads or 0] = edit.keep
            maps[layer, site] = keep * factors, shift * factors
    return maps


def _mapped(linear: Linear, keep: Tensor, shift: Tensor) -> Linear:
    weight, bias = linear.weight, linear.bias
    if (keep != 1).any():
        weight = (weight * keep).to(weight.dtype)
    return replace(linear, weight=weight, bias=(bias * keep + shift).to(bias.dtype))


def _mapped_norm(node: Node, norm: Norm, keep: Tensor, shift: Tensor) -> Norm:
    if shift.any():
        raise _cannot(node, "the norm that comes before it has no bias; steer its heads instead")
    return replace(norm, weight=(norm.gain * keep - norm.offset).to(norm.weight.dtype))


def _folded_block(block: Block, node: Node, keep: Tensor, shift: Tensor) -> Block:
    attention = block.attention
    if node.site == "out":
        W_O, out = attention.W_O.float(), attention.out
        weight = (W_O * keep[..., None]).flatten(0, 1).to(out.weight.dtype)
        bias = (out.bias + (W_O * shift[..., None]).sum((0, 1))).to(out.bias.dtype)
        out = replace(out, weight=weight, bias=bias)
        return replace(block, attention=replace(attention, out=out))
    if node.site == "attn" and block.after_attention:
        norm = _mapped_norm(node, block.after_attention, keep, shift)
        return replace(block, after_attention=norm)
    if node.site == "attn":
        out = _mapped(attention.out, keep, shift)
        return replace(block, attention=replace(attention, out=out))
    if block.after_mlp:
        return replace(block, after_mlp=_mapped_norm(node, block.after_mlp, keep, shift))
    return replace(block, mlp=replace(block.mlp, down=_mapped(block.mlp.down, keep, shift)))


def _folded_embeddings(network: Network, keep: Tensor, shift: Tensor) -> Network:
    """A changed embedding is no longer tied to the unembedding."""
    tokens, positions = network.embedding, network.position_embedding
    if positions is None:
        changed = tokens * keep + shift / network.embedding_scale
        return replace(network, embedding=changed.to(tokens.dtype))
    positions = (positions * keep + shift).to(positions.dtype)
    tokens = (tokens * keep).to(tokens.dtype) if keep != 1 else tokens
    return replace(network, embedding=tokens, position_embedding=positions)


def folded(network: Network, config: Any, dense: bool) -> Network:
    """A network without edits that computes what this view does, and that `config` can hold."""
    maps, blocks = _affine_maps(network), list(network.blocks)
    is_cut = bool(pruning_record(config)) and not dense
    can_bias_attention = is_cut or FAMILIES[config.model_type].allows_output_bias
    # The class, since a config may carry an option that its family never reads.
    can_bias_mlp = blocks[0].mlp.down.has_bias or hasattr(type(config), "mlp_bias")
    for node in sorted((Node(site, layer) for layer, site in maps), key=lambda node: node.order):
        keep, shift = maps[node.place]
        if node.place == (0, "resid"):
            network = _folded_embeddings(network, keep, shift)
            continue
        if node.site == "resid" and keep != 1:
            raise _cannot(node, "no weight multiplies the stream itself; scale what writes to it")
        has_bias = can_bias_attention if node.site in ("out", "attn") else can_bias_mlp
        if shift.any() and not has_bias:
            name = f"the heads of layer {node.layer}" if node.site == "out" else node
            raise _cannot(name, f"a {config.model_type} checkpoint has no bias there to hold it")
        layer = node.layer - (node.site == "resid")  # the MLP before it adds the shift
        blocks[layer] = _folded_block(blocks[layer], node, keep, shift)
    return replace(network, blocks=tuple(blocks), edits=())


def with_mlp_biases(network: Network, config: Any) -> Network:
    """Switches on the config's `mlp_bias`, if an edit has made such a bias."""
    downs = [block.mlp.down for block in network.blocks]
    if not any(down.bias.any() and not down.has_bias for down in downs):
        return network
    config.mlp_bias = True

    def biased(block: Block) -> Block:
        maps = {name: getattr(block.mlp, name) for name in ("gate", "up", "down")}
        marked: dict[str, Any] = {n: replace(x, has_bias=True) for n, x in maps.items() if x}
        return replace(block, mlp=replace(block.mlp, **marked))

    return replace(network, blocks=tuple(map(biased, network.blocks)))
