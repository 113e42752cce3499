"""What a sweep would take, from one timed piece of it."""

import time
from dataclasses import replace

import psutil
import torch

from headscope.engine.experiment import Experiment
from headscope.engine.layout import fed_length
from headscope.engine.loop import Executor
from headscope.engine.progress import silent
from headscope.engine.readout import Readout
from headscope.engine.replacements import Mean, Zero
from headscope.engine.shard import Shard
from headscope.engine.sweep import Method, exactly
from headscope.model.devices import fetch
from headscope.model.network import Network

_BYTES_PER_RESULT = 160  # for a variant and an example: its sums, and its row of `per_example`
_ESTIMATE_PASSES = 4  # one forward, and up to three backward


def forward_flops(network: Network, length: int) -> list[float]:
    """Per layer and token, in examples of this length."""
    flops = []
    for block in network.blocks:
        attention, mlp = block.attention, block.mlp
        linears = attention.qkv, attention.out, mlp.up, mlp.down, mlp.gate
        keys = min(length / 2, attention.scoring.window or length)
        products = sum(linear.weight.numel() for linear in linears if linear is not None)
        flops.append(2 * products + 4 * keys * attention.n_heads * attention.d_head)
    return flops


@torch.no_grad()
def forecast(
    executor: Executor, experiment: Experiment, method: Method, verified: int
) -> dict[str, float]:
    """The work, and estimates of its memory and its time in this one process."""
    network, budget, variants = executor.worker.network, executor.worker.budget, experiment.variants
    shards, groups = executor.plan.units(experiment, method)
    lengths = [fed_length(example, experiment.metric) for example in experiment.examples]
    size = sum(lengths[index] for index in shards[0])
    layers = forward_flops(network, max(lengths))
    takes_means = isinstance(experiment.replacement, Mean)
    trial = replace(experiment, replacement=Zero()) if takes_means else experiment

    start = time.perf_counter()
    shard = Shard(network, Readout(network.unembedding, network.logit_cap), trial, shards[0])
    unembedding = 2 * network.unembedding.numel() * shard.scorer.normalizes

    def flops(index: int) -> float:
        rows, scored = shard.live(variants[index].position)
        return rows.count * sum(layers[variants[index].first_layer :]) + scored.count * unembedding

    each = [flops(index) for index in range(len(variants))]
    plain = size * sum(layers) + shard.layout.rows.count * unembedding
    setup = plain + size * sum(layers) * (not isinstance(trial.replacement, Zero))
    if method is exactly:
        timed = groups[len(groups) // 2][: budget.variants(len(shards[0]), size)]
        shard.wanted = [variants[index] for index in timed]
        measured, work = setup + sum(each[index] for index in timed), setup + sum(each)
    else:
        measured = setup + plain * (_ESTIMATE_PASSES - 1)
        work = measured + (setup + verified * sum(each) / len(each)) * bool(verified)
    fetch(method(shard, budget, silent)[1])
    rate = measured / (time.perf_counter() - start)

    total = (work + size * sum(layers) * takes_means) * sum(lengths) / size
    on_gpu = network.device.type == "cuda"
    widest = max(block.mlp.up.weight.shape[1] for block in network.blocks)
    in_a_pass = 4 * max(budget.tokens, size) * (2 * widest + 8 * network.d_model)
    return {
        "examples": len(lengths),
        "tokens": sum(lengths),
        "variants": len(variants),
        "units": len(shards) * len(groups),
        "flops": total,
        "flops_per_second": rate,
        "seconds": total / rate,
        "working_bytes": torch.cuda.max_memory_allocated()
        if on_gpu
        else psutil.Process().memory_info().rss + in_a_pass,
        "result_bytes": len(variants) * len(lengths) * _BYTES_PER_RESULT,
    }
