"""What a sweep would take, from one timed piece of it."""

import time

import psutil
import torch

from headscope.engine.experiment import Experiment
from headscope.engine.loop import Loop
from headscope.engine.progress import silent
from headscope.engine.shard import Method, Shard, exactly
from headscope.engine.sweep import choose_and_schedule, lengths_of
from headscope.model.devices import fetch
from headscope.model.edits import Edit
from headscope.model.network import Network

_BYTES_PER_RESULT = 160  # for a variant and an example: its sums, and its row of `per_example`
_ESTIMATE_PASSES = 4  # one forward, and up to three backward


def forward_flops(network: Network, length: int) -> list[float]:
    """Per layer and token, in examples of this length."""
    flops = []
    for block in network.blocks:
        attention = block.attention
        keys = min(length / 2, attention.scoring.window or length)
        products = sum(linear.weight.numel() for linear in block.linears)
        flops.append(2 * products + 4 * keys * attention.n_heads * attention.d_head)
    return flops


@torch.no_grad()
def forecast(
    loop: Loop, experiment: Experiment, method: Method, verified: int, takes_means: bool
) -> dict[str, float]:
    """The work, and estimates of its memory and its time in this one process."""
    network, budget, variants = loop.worker.network, loop.worker.budget, experiment.variants
    choice, shards, groups = choose_and_schedule(loop, experiment, method, "forecast")
    lengths = lengths_of(experiment)
    size, layers = sum(lengths[index] for index in shards[0]), forward_flops(network, max(lengths))
    middle = groups[len(groups) // 2][: budget.variants(len(shards[0]), size)]
    timed = [variants[index] for index in middle] if method is exactly else variants

    # A GPU's first pass also loads its kernels, which would be most of so short a timing.
    for _ in range(1 if network.device.type == "cpu" else 2):
        start = time.perf_counter()
        shard = Shard(loop.worker, experiment, shards[0])
        if method is exactly:
            fetch(choice.method(shard, [], silent)[0])
        ready = time.perf_counter()
        fetch(choice.method(shard, timed, silent)[1])
        setup_seconds, timed_seconds = ready - start, time.perf_counter() - ready
    unembedding = 2 * network.unembedding.numel() * shard.scorer.normalizes

    def flops(variant: Edit) -> float:
        rows, scored = shard.live(variant.start.positions)
        return rows.count * sum(layers[variant.start.layer :]) + scored.count * unembedding

    every = sum(map(flops, variants))
    plain = size * sum(layers) + shard.layout.rows.count * unembedding
    setup = plain + size * sum(layers) * (shard.supply.source is not None)
    means = size * sum(layers) * takes_means
    if method is exactly:
        work = setup + means + every
        seconds = setup_seconds * (1 + means / setup) + timed_seconds * every / max(
            1, sum(map(flops, timed))
        )
    else:
        measured = setup + plain * (_ESTIMATE_PASSES - 1)
        work = measured + means + (setup + verified * every / len(variants)) * bool(verified)
        seconds = (setup_seconds + timed_seconds) * work / measured
    total, rate = work * sum(lengths) / size, work / seconds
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
