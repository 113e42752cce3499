"""The shapes that results' tables share."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from headscope.engine.intervals import Floats
from headscope.front.model import Model
from headscope.model.nodes import Head


def head_columns(heads: Sequence[Head]) -> dict[str, list[int]]:
    return {"layer": [head.layer for head in heads], "head": [head.head for head in heads]}


def add_groups(rows: pd.DataFrame, model: Model) -> pd.DataFrame:
    """With the column `group` after `head`: the key/value head that each head reads."""
    places = zip(rows["layer"], rows["head"], strict=True)
    groups = [None if pd.isna(head) else model.head((layer, head)).group for layer, head in places]
    rows = rows.copy()
    rows.insert(list(rows).index("head") + 1, "group", pd.Series(groups, dtype=rows["head"].dtype))
    return rows


def per_example_rows(names: pd.DataFrame, **columns: Floats) -> pd.DataFrame:
    """Each row of `names` once per example. Columns are [row, example] or [example]."""
    shape = len(names), next(iter(columns.values())).shape[-1]
    rows = names.loc[names.index.repeat(shape[1])].reset_index(drop=True)
    spread = {"example": np.arange(shape[1]), **columns}
    return rows.assign(**{name: np.broadcast_to(x, shape).ravel() for name, x in spread.items()})
