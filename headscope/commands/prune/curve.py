"""The measurements of a pruning run, as the tables of its result."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from headscope.commands.prune import gains
from headscope.commands.prune.steps import Point, Pruner
from headscope.engine.intervals import Floats, mean_interval
from headscope.results.rows import per_example_rows


def _rows(points: Sequence[Point], whole: Floats) -> tuple[pd.DataFrame, Floats]:
    changes = np.array([point.sums[0] - whole[0] for point in points])
    effect, low, high = mean_interval(changes, whole[1])
    names = [[str(head) for head in point.heads] for point in points]
    rows = pd.DataFrame({"removed": [*map(len, names)], "heads": names})
    return rows.assign(effect=effect, low=low, high=high), changes


def tables(
    pruner: Pruner, controls: Sequence[tuple[int, Point]] = ()
) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """The rows, and further tables. Each control comes with the number of its random order."""
    own, model, points, whole = pruner.settings, pruner.model, pruner.points, pruner.whole
    rows, changes = _rows(points, whole)
    sets = [point.heads for point in points]
    sizes = gains.sizes_without(model.network, model.config, sets, own.output_bias)
    rows["parameters"], rows["kv_bytes"] = np.array(sizes).T
    if own.is_task and own.metric.compares_answers:
        rows["kept"] = 1 + rows["effect"] / pruner.baseline if pruner.has_behaviour else np.nan
    elif own.is_task:
        rows["kept"] = np.exp(-rows["effect"])
    if own.repair == "refit":
        rows["quick"] = [point.quick for point in points]
    sums, weights = whole
    columns = {"baseline": sums / weights, "effect": changes / weights, "weight": weights}
    further = {"per_example": per_example_rows(rows[["removed"]], **columns)}
    if controls:
        random = _rows([point for _, point in controls], whole)[0]
        further["controls"] = random.assign(order=[order for order, _ in controls])
        rows["control"] = rows["removed"].map(random.groupby("removed")["effect"].mean())
    return rows, further
