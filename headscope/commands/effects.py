"""From an experiment to a result: exactly, or by estimates with the top ones verified."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from headscope.engine.estimates import estimated
from headscope.engine.experiment import Experiment, slot_of
from headscope.engine.intervals import mean_interval
from headscope.engine.loop import Executor, assemble
from headscope.engine.progress import progress_bar
from headscope.engine.sweep import Method, Sums, exactly
from headscope.errors import HeadscopeError
from headscope.jobs import forecast as costs
from headscope.jobs.store import Store, digest
from headscope.model.rows import Bools
from headscope.results.effects import Effects
from headscope.results.forecast import Forecast
from headscope.results.rows import per_example_rows


class _Form(NamedTuple):
    """What it takes, beside the sums, to make a table."""

    labels: Mapping[str, Sequence[Any]]
    is_kl: bool
    with_kl: bool
    has_gap: bool


@dataclass(frozen=True)
class Runner:
    """How experiments are run."""

    executor: Executor
    progress: bool | None = False
    seed: int = 0
    estimate: bool = False
    verify: int = 0

    @property
    def _method(self) -> Method:
        return partial(estimated, seed=self.seed) if self.estimate else exactly

    def forecast(self, experiment: Experiment, run: dict[str, Any]) -> Forecast:
        verified = min(self.verify, len(experiment.variants))
        row = costs.forecast(self.executor, experiment, self._method, verified)
        return Forecast({**run, "dry_run": True}, None, pd.DataFrame([row]), {})

    def effects(
        self, experiment: Experiment, labels: Mapping[str, Sequence[Any]], run: dict[str, Any]
    ) -> Effects:
        """One row per variant, named by `labels`."""
        is_kl, present = experiment.metric.name == "kl", _present(experiment)
        form = _Form(labels, is_kl, experiment.with_kl, experiment.replacement.has_gap)
        as_bytes = np.frombuffer(json.dumps(form._asdict()).encode(), np.uint8)
        self.executor.store.put("form", {"json": as_bytes, "present": present})
        if not self.estimate:
            return _result(form, present, self._sums("sweep", experiment, "Sweeping"), run)
        in_one_go = experiment.replacement.mean_of_examples and not self.executor.in_units
        gated = replace(experiment, means_from_shard=in_one_go)
        sums = self._sums("sweep", gated, "Estimating", self._method)
        guesses = _result(form, present, sums, run).df["effect"].to_numpy()
        top = np.sort(np.argsort(-np.abs(guesses), kind="stable")[: self.verify])
        if len(top):
            chosen = replace(experiment, variants=[experiment.variants[index] for index in top])
            # Named after its variants, since an estimate that is redone may rank them otherwise.
            exact = self._sums(f"verify{digest(top.tolist())[:8]}", chosen, "Verifying")
            sums.values[top] = exact.values - exact.baseline + sums.baseline
            sums.kl[top] = exact.kl
        result = _result(form, present, sums, run)
        result.df = result.df.assign(exact=np.isin(result.df.index, top), estimate=guesses)
        result.per_example["exact"] = result.df["exact"].repeat(len(experiment.examples)).to_numpy()
        if len(top):
            result.tables["verification"] = _verification(result.df[result.df["exact"]])
        return result

    def _sums(
        self, stage: str, experiment: Experiment, label: str, method: Method = exactly
    ) -> Sums:
        if not experiment.means_from_shard:
            experiment.replacement.prepare()
        with progress_bar(label, self.progress) as report:
            return self.executor.sweep(stage, experiment, report, method)


def unfinished(store: Store) -> Effects:
    """What a store's units say so far. Each row covers the examples that it has been run on."""
    stored = store.get("form")
    if stored is None or not any(store.every("sweep-")):
        raise HeadscopeError(f"{store.folder} holds no finished work yet; run its command again")
    sums, done = assemble(store.every("sweep-"), *stored["present"].shape)
    run = {**store.manifest["run"], "partial": f"{int(100 * done.mean())}% of the sweep is done"}
    form = _Form(**json.loads(stored["json"].tobytes()))
    result = _result(form, stored["present"], sums, run, done)
    result.df["examples"] = (stored["present"] * done).sum(1).astype(int)
    if run["options"]["estimate"]:
        result.df["exact"] = False
    return result


def _present(experiment: Experiment) -> Bools:
    """[variant, example]: false where an example is too short to have a variant's position."""
    has = {
        position: [position is None or slot_of(position, e) >= 0 for e in experiment.examples]
        for position in {variant.position for variant in experiment.variants}
    }
    return np.array([has[variant.position] for variant in experiment.variants])


def _result(
    form: _Form, present: Bools, sums: Sums, run: dict[str, Any], done: Bools | bool = True
) -> Effects:
    names, present = pd.DataFrame(form.labels), present & done
    sizes = np.where(sums.weights > 0, sums.weights, np.nan)  # 0 for examples not yet run
    changes, weights = (sums.values - sums.baseline) * present, sums.weights * present
    effect, low, high = mean_interval(changes, weights)
    if form.is_kl:
        low = np.maximum(low, 0)
    rows = names.assign(effect=effect, low=low, high=high)
    columns = {
        "baseline": sums.baseline / sizes,
        "effect": np.where(present, changes / sizes, np.nan),
        "weight": weights,
    }
    if form.with_kl:
        rows["kl"] = mean_interval(sums.kl, sums.kl_weights * done).mean
        columns["kl"] = np.where(done, sums.kl / np.maximum(sums.kl_weights, 1), np.nan)
    baseline, tables = float(sums.baseline.sum() / sums.weights.sum()), {}
    if form.has_gap:
        gaps = sums.other - sums.baseline
        gap = mean_interval(gaps * present, weights)
        # Dividing by a gap that may be zero gives numbers of any size and sign.
        clear = ~((gap.low <= 0) & (gap.high >= 0)) & (np.abs(gap.mean) > 1e-5)
        clear &= (present.sum(-1) > 1) | (present.shape[-1] == 1)  # a lone example hides its noise
        share = mean_interval(changes, gaps * present, counts=present.astype(float))
        for name, values in zip(("share", "share_low", "share_high"), share, strict=True):
            rows[name] = np.where(clear, values, np.nan)
        columns["gap"] = gaps / sizes
        whole = mean_interval(gaps[None], sums.weights)
        tables["gap"] = pd.DataFrame(
            {
                "other": baseline + whole.mean,
                "gap": whole.mean,
                "low": whole.low,
                "high": whole.high,
            }
        )
    return Effects(
        run, baseline, rows, {"per_example": per_example_rows(names, **columns), **tables}
    )


def _verification(rows: pd.DataFrame) -> pd.DataFrame:
    """How well the estimates did where the exact effect is known."""
    errors, pair = (rows["estimate"] - rows["effect"]).abs(), rows[["estimate", "effect"]]
    found = {
        "verified": len(rows),
        "rank_correlation": pair.corr("spearman").to_numpy()[0, 1] if len(rows) > 2 else np.nan,
        "same_sign": int((np.sign(rows["estimate"]) == np.sign(rows["effect"])).sum()),
        "median_error": errors.median(),
        "max_error": errors.max(),
    }
    return pd.DataFrame([found])
