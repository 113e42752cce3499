"""The model as users hold it: weights, a tokenizer, and where they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

from headscope.data.columns import Columns, ColumnsLike
from headscope.data.examples import Example
from headscope.data.sources import Data, Prompt, prompts_to_run, to_examples
from headscope.data.tokenizer import Tokenizer
from headscope.data.writing import PathLike
from headscope.engine.batching import Budget
from headscope.engine.loop import Loop
from headscope.engine.means import means
from headscope.errors import HeadscopeError
from headscope.front.run import Run
from headscope.model.devices import dtype_name
from headscope.model.edits import Constant, Edit
from headscope.model.head import AttentionHead
from headscope.model.network import Network
from headscope.model.nodes import (
    Head,
    HeadLike,
    HeadsLike,
    LayersLike,
    Node,
    parse_head,
    parse_heads,
    parse_layers,
    parse_nodes,
)
from headscope.model.projections import HeadWeights
from headscope.model.rows import check_positions
from headscope.model.vocabulary import Vocabulary
from headscope.weights.export import export
from headscope.weights.families.parts import pruning_record, shape_of


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A loaded model. It holds no experiment state, and nothing changes it."""

    network: Network
    tokenizer: Tokenizer
    config: Any  # the transformers config
    name: str
    revision: str | None  # the hub commit
    folder: Path | None  # None for a model that came from memory
    fingerprint: str | None  # changes with the files that were loaded
    removed: Mapping[str, str] = field(default_factory=dict)  # node → what replaces it
    revision_name: str | None = None  # as it was asked for, such as step1000
    origin: "Model | None" = None  # of a view: the model without its edits

    def __repr__(self) -> str:
        view = f", without {', '.join(self.removed)}" if self.removed else ""
        return (
            f"Model({self.name}: {self.n_layers} layers, {len(self.heads)} heads, "
            f"d_model {self.d_model}, {dtype_name(self.dtype)} on {self.device}{view})"
        )

    @property
    def n_layers(self) -> int:
        return len(self.network.blocks)

    @property
    def d_model(self) -> int:
        return self.network.d_model

    @property
    def max_length(self) -> int:
        return self.tokenizer.max_length

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def dtype(self) -> torch.dtype:
        return self.network.embedding.dtype

    @property
    def is_rotary(self) -> bool:
        return self.network.position_embedding is None

    @property
    def is_grouped(self) -> bool:
        """Whether query heads share key/value heads."""
        return shape_of(self.config).group_size > 1

    @property
    def heads(self) -> list[Head]:
        """Every head that is switched on, in order."""
        return [
            head
            for layer, block in enumerate(self.network.blocks)
            for number in block.attention.head_numbers
            if (head := Head(layer, number)) not in self.removed
        ]

    @property
    def edited_nodes(self) -> list[Node]:
        return [node for edit in self.network.edits for node in edit.nodes]

    @property
    def W_E(self) -> Tensor:
        """[vocab, d_model]: each token's vector as it enters the stream, without its position."""
        embedding, scale = self.network.embedding, self.network.embedding_scale
        return embedding if scale == 1 else embedding * scale

    @property
    def W_U(self) -> Tensor:
        """[d_model, vocab]: from the final norm's output to the logits, before any soft cap."""
        return self.network.unembedding.T

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.network, self.tokenizer)

    def head(self, name: HeadLike, *, raw: bool = False) -> AttentionHead:
        """One head's weights and circuits. `raw` leaves the norms out of the circuits."""
        return AttentionHead(self.find(name), self.network, self.vocabulary, raw)

    def weights(self, layer: int) -> HeadWeights:
        """A layer's `W_Q W_K W_V W_O` and biases with a leading head axis; `.fuse()` goes back."""
        (index,) = parse_layers([layer], self.n_layers)
        return self.network.blocks[index].attention.per_head()

    def find(self, name: HeadLike) -> Head:
        """The head of that name, which must exist."""
        head = parse_head(name)
        if not 0 <= head.layer < self.n_layers:
            raise HeadscopeError(
                f"head {head} is out of range: this model has layers 0 to {self.n_layers - 1}"
            )
        numbers = self.network.blocks[head.layer].attention.head_numbers
        if head.head not in numbers and 0 <= head.head < shape_of(self.config).n_heads:
            raise HeadscopeError(f"head {head} was pruned from this model; name one that is left")
        if head.head not in numbers:
            raise HeadscopeError(
                f"head {head} is out of range: layer {head.layer} has heads "
                f"{', '.join(map(str, numbers))}"
            )
        return head

    def select(self, layer: LayersLike | None = None, heads: HeadsLike | None = None) -> list[Head]:
        """The heads that `--layer` and `--heads` name, in order; all of them by default."""
        layers = range(self.n_layers) if layer is None else parse_layers(layer, self.n_layers)
        if heads is None:
            chosen = [head for head in self.heads if head.layer in layers]
        else:
            chosen = sorted(map(self.find, parse_heads(heads)))
        for head in chosen:
            if head.layer not in layers:
                raise HeadscopeError(f"head {head} is outside --layer {layer}; drop one option")
            if head in self.removed:
                raise HeadscopeError(f"head {head} is removed in this view; use the whole model")
        if not chosen and heads is None and pruning_record(self.config):
            raise HeadscopeError("every head of the chosen layers was pruned; choose other layers")
        if not chosen:
            raise HeadscopeError("no head is selected; name some with --layer or --heads")
        return chosen

    def select_nodes(self, nodes: HeadsLike, layer: LayersLike | None = None) -> list[Node]:
        """The nodes that `--nodes` names within `--layer`, in the order of the forward pass."""
        layers = range(self.n_layers) if layer is None else parse_layers(layer, self.n_layers)
        streams = range(self.n_layers + 1) if layer is None else layers
        kinds = {
            "heads": [Node.of(head) for head in self.heads if head.layer in layers],
            "attn": [Node("attn", index) for index in layers],
            "mlp": [Node("mlp", index) for index in layers],
            "resid": [Node("resid", index) for index in streams],
        }
        chosen: list[Node] = []
        for node, position in parse_nodes(nodes):
            if isinstance(node, str):
                chosen += [x.at(position) for x in kinds[node] if x.name not in self.removed]
                continue
            last = self.n_layers - (node.site != "resid")
            if node.head is not None:
                self.find(node.name)
            elif node.layer > last:
                raise HeadscopeError(
                    f"{node} is out of range: this model has {node.site}0 to {node.site}{last}"
                )
            if layer is not None and node.site != "embed" and node.layer not in layers:
                raise HeadscopeError(f"{node} is outside --layer {layer}; drop one option")
            chosen.append(node.at(position))
        return sorted(dict.fromkeys(chosen), key=lambda node: node.order)

    @overload
    def run(self, prompt: str, heads: HeadsLike = ..., **options: Any) -> Run: ...
    @overload
    def run(self, prompt: Sequence[str], heads: HeadsLike = ..., **options: Any) -> list[Run]: ...
    @overload
    def run(self, prompt: Prompt, heads: HeadsLike = ..., **options: Any) -> Run: ...
    @overload
    def run(self, prompt: Data, heads: HeadsLike = ..., **options: Any) -> Any: ...
    def run(  # type: ignore[misc]
        self,
        prompt: Data,
        heads: HeadsLike = (),
        *,
        no_bos: bool = False,
        chat: bool = False,
        columns: ColumnsLike | None = None,
    ) -> Run | list[Run]:
        """Run a prompt (text, token ids or a chat), storing the activations of `heads` alone.

        A list or a table of prompts, or a tokenizer's batch, gives a list of runs.
        """
        encoded, single = prompts_to_run(
            prompt, self.tokenizer, bos=not no_bos, chat=chat, columns=Columns.parse(columns)
        )
        chosen = [self.find(head) for head in parse_heads(heads)]
        for tokens in encoded:
            check_positions(self.edited_nodes, [Example(tokens)])
        runs = [
            Run(self.network, tokens, self.tokenizer.labels(tokens), chosen, self.find)
            for tokens in encoded
        ]
        return runs[0] if single else runs

    @torch.no_grad()
    def without(
        self,
        heads: HeadsLike,
        *,
        mean_over: Data | None = None,
        no_bos: bool = False,
        chat: bool = False,
        columns: ColumnsLike | None = None,
    ) -> "Model":
        """A view on the same weights in which some nodes give zero, or their mean over some data.

        Args:
            heads: heads, or any other nodes, such as `"9.9,mlp10@END"`.
        """
        nodes, source, replacement = self.select_nodes(heads), None, "zero"
        if not nodes:
            return self
        if mean_over is not None:
            examples = to_examples(
                mean_over, self.tokenizer, bos=not no_bos, chat=chat, columns=Columns.parse(columns)
            )
            loop = Loop.here(self.network, Budget.of(self.network))
            source = Constant(means(loop, examples.items, {node.place for node in nodes}))
            replacement = f"mean over {examples.summary} ({examples.record()['sha256'][:12]})"
        edits = *self.network.edits, Edit(tuple(nodes), source=source)
        names = [node.name if node.position is None else str(node) for node in nodes]
        return replace(
            self,
            network=replace(self.network, edits=edits),
            removed={**self.removed, **dict.fromkeys(names, replacement)},
            origin=self.origin or self,
        )

    def save(self, folder: PathLike, *, dense: bool = False, force: bool = False) -> Path:
        """Write a pruned model as a checkpoint.

        Args:
            dense: an ordinary checkpoint with zeros for the heads, which needs no custom code.
            force: replace a model that is in the folder. Other files there are kept.
        """
        if self.removed or not pruning_record(self.config):
            raise HeadscopeError(
                "only pruned models are saved; for a view's heads, use "
                "prune(model, heads=…, remove='100%').model"
            )
        backend = self.tokenizer.backend
        return export(self.network, self.config, backend, self.folder, folder, dense, force)

    def record(self) -> dict[str, Any]:
        """What a result stores about its model."""
        return {
            "name": self.name,
            "revision": self.revision,
            "revision_name": self.revision_name,
            "family": self.config.model_type,
            "layers": self.n_layers,
            "heads": len(self.heads),
            "rotary": self.is_rotary,
            "pruning": pruning_record(self.config).get("history", []),
            "device": str(self.device),
            "dtype": dtype_name(self.dtype),
            "without": {str(head): how for head, how in self.removed.items()},
        }
