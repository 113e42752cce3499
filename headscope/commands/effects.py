"""From an experiment to a result: exactly, or by estimates with the top ones verified."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from headscope.commands.kept import sufficiency
from headscope.engine.circuit import within_circuit
from headscope.engine.estimates import estimated
from headscope.engine.experiment import Experiment
from headscope.engine.intervals import mean_interval
from headscope.engine.loop import Loop, digest
from headscope.engine.progress import progress_bar
from headscope.engine.replacements import ZERO, Mean
from headscope.engine.shard import Method, exactly
from headscope.engine.sweep import Sums, lengths_of, sweep
from headscope.errors import HeadscopeError, require_count
from headscope.front.record import PrecisionRecord, RunRecord
from headscope.model.devices import allows_tf32
from headscope.model.rows import Bools, slot_of
from headscope.results.doses import Doses
from headscope.results.effects import Effects
from headscope.results.forecast import Forecast
from headscope.results.rows import label_rows, per_example_rows, set_column
from headscope.results.sufficiency import Sufficiency

if TYPE_CHECKING:
    from headscope.jobs.store import Store


class _Form(NamedTuple):
    """What it takes, beside the sums, to make a table."""

    labels: Mapping[str, Sequence[Any]]
    is_kl: bool
    with_kl: bool
    has_gap: bool

    def store(self, loop: Loop, present: Bools) -> None:
        as_bytes = np.frombuffer(json.dumps(self._asdict()).encode(), np.uint8)
        loop.sink.put("form", {"json": as_bytes, "present": present})


@dataclass(frozen=True)
class Sweeper:
    """How a command runs its experiment."""

    progress: bool | None = False
    seed: int = 0
    estimate: bool = False
    verify: int = 0
    is_plain: bool = True  # no folder and no cluster has a plan for the shards

    def __post_init__(self) -> None:
        object.__setattr__(self, "verify", require_count("--verify", self.verify, least=0))
        object.__setattr__(self, "estimate", bool(self.estimate or self.verify))

    def record(self) -> dict[str, Any]:
        return {"estimate": self.estimate, "verify": self.verify}

    def check(self, experiment: Experiment) -> None:
        if self.estimate and not experiment.metric.is_smooth:
            raise HeadscopeError(
                f"{experiment.metric.name} has no gradient to estimate from; drop --estimate and "
                "--verify, or choose another --metric"
            )

    @property
    def _method(self) -> Method:
        return partial(estimated, seed=self.seed) if self.estimate else exactly

    def forecast(self, loop: Loop, experiment: Experiment, run: RunRecord) -> Forecast:
        from headscope.jobs.forecast import forecast

        takes_means = isinstance(experiment.replacement, Mean)
        trial = replace(experiment, replacement=ZERO) if takes_means else experiment
        verified = min(self.verify, len(experiment.variants))
        row = forecast(loop, trial, self._method, verified, takes_means)
        return Forecast({**run, "dry_run": True}, None, pd.DataFrame([row]), {})

    def effects(
        self,
        loop: Loop,
        experiment: Experiment,
        labels: Mapping[str, Sequence[Any]],
        run: RunRecord,
    ) -> Effects:
        """One row per variant, named by `labels`."""
        replacement, present = experiment.replacement, _present(experiment)
        form = _Form(labels, experiment.metric.is_kl, experiment.with_kl, replacement.has_gap)
        form.store(loop, present)
        first_loop, first = self._first_stage(loop, experiment)
        with progress_bar("Estimating" if self.estimate else "Sweeping", self.progress) as bar:
            sums = sweep(first_loop, first, self._method, "sweep", bar)
        run["precision"] = precision_record(loop, sums)
        result = _result(form, present, sums, run)
        if not self.estimate:
            return result
        guesses = result.df["effect"].to_numpy()
        top = np.sort(np.argsort(-np.abs(guesses), kind="stable")[: self.verify])
        if len(top):
            chosen = replace(self._prepared(loop, first), variants=[first.variants[i] for i in top])
            with progress_bar("Verifying", self.progress) as bar:
                # Named after its variants, since a redone estimate may rank them otherwise.
                exact = sweep(loop, chosen, exactly, f"verify{digest(top.tolist())[:8]}", bar)
            sums.values[top] = exact.values - exact.baseline + sums.baseline
            sums.kl[top], run["precision"] = exact.kl, precision_record(loop, exact)
            result = _result(form, present, sums, run)
        result.df = result.df.assign(exact=np.isin(result.df.index, top), estimate=guesses)
        result.per_example["exact"] = result.df["exact"].repeat(len(experiment.examples)).to_numpy()
        if len(top):
            result.tables["verification"] = _verification(result.df[result.df["exact"]])
        return result

    def sufficiency(
        self,
        loop: Loop,
        experiment: Experiment,
        labels: Mapping[str, Sequence[Any]],
        run: RunRecord,
    ) -> Sufficiency:
        """The variants are the sets that `labels` names, then the first one's members."""
        everyone = np.ones((len(experiment.variants), len(experiment.examples)), bool)
        _Form(labels, experiment.metric.is_kl, True, False).store(loop, everyone)
        prepared, sets = self._prepared(loop, experiment), labels["nodes"]
        with progress_bar("Sweeping", self.progress) as bar:
            sums = sweep(loop, prepared, partial(within_circuit, n_sets=len(sets)), "sweep", bar)
        run["precision"] = precision_record(loop, sums)
        return sufficiency(sets, sums, run)

    def _first_stage(self, loop: Loop, experiment: Experiment) -> tuple[Loop, Experiment]:
        if not (self.estimate and self.is_plain):
            return loop, self._prepared(loop, experiment)
        # No variants are stacked, which leaves room for more tokens.
        budget, mean = loop.worker.budget, experiment.replacement
        roomy = Loop.here(loop.worker.network, replace(budget, tokens=2 * budget.tokens))
        is_one_shard = len(roomy.plan.shards(lengths_of(experiment))) == 1
        if isinstance(mean, Mean) and mean.reference is experiment.examples and is_one_shard:
            return roomy, replace(experiment, replacement=replace(mean, in_pass=True))
        return roomy, self._prepared(loop, experiment)

    def _prepared(self, loop: Loop, experiment: Experiment) -> Experiment:
        if not isinstance(mean := experiment.replacement, Mean):
            return experiment
        with progress_bar("Taking means", self.progress) as bar:
            return replace(experiment, replacement=mean.prepared(loop, experiment.places, bar))


def precision_record(loop: Loop, sums: Sums) -> PrecisionRecord:
    """What a result stores about the products of its sweep."""
    on_cuda = loop.worker.network.device.type == "cuda"
    return {
        "low_precision": sums.choice.low_precision if sums.rounded else None,
        "low_precision_share": sums.rounded,
        "onednn": sums.choice.onednn,
        "tf32": on_cuda and allows_tf32(),
    }


def unfinished(store: "Store") -> Effects:
    """What a store's units say so far. Each row covers the examples that it has been run on."""
    stored = store.get("form")
    if stored is None or not any(store.every("sweep-")):
        raise HeadscopeError(f"{store.folder} holds no finished work yet; run its command again")
    sums = Sums.of(store.every("sweep-"), *stored["present"].shape)
    share = int(100 * sums.done.mean())
    run: RunRecord = store.manifest["run"] | {"partial": f"{share}% of the sweep is done"}
    form = _Form(**json.loads(stored["json"].tobytes()))
    if run["options"].get("keep"):
        return sufficiency(form.labels["nodes"], sums, run)
    result = _result(form, stored["present"], sums, run)
    if run["options"]["estimate"]:
        result.df["exact"] = False
    return result


def _present(experiment: Experiment) -> Bools:
    """[variant, example]: false where an example is too short for all of a variant's positions."""
    wanted = [variant.start.positions for variant in experiment.variants]
    has = {
        positions: [
            any(p is None or slot_of(p, e) >= 0 for p in positions) for e in experiment.examples
        ]
        for positions in set(wanted)
    }
    return np.array([has[positions] for positions in wanted])


def _result(form: _Form, present: Bools, sums: Sums, run: RunRecord) -> Effects:
    names, done, present = label_rows(form.labels), sums.done, present & sums.done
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
        kl = mean_interval(sums.kl, sums.kl_weights * done)
        rows = rows.assign(kl=kl.mean, kl_low=np.maximum(kl.low, 0), kl_high=kl.high)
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
    if "partial" in run:
        rows["examples"] = present.sum(1)
    tables = {"per_example": per_example_rows(names, **columns), **tables}
    if set_column(rows):  # the user's set, at any factors; random ones get a table of their own
        count = rows["scale"].nunique() if "scale" in rows else 1
        tables["per_example"] = tables["per_example"].iloc[: count * present.shape[1]].copy()
        tables["controls"] = rows.iloc[count:].reset_index(drop=True)
        effects = [tables["controls"]["effect"].iloc[first::count] for first in range(count)]
        rows = rows.iloc[:count].assign(
            control_mean=[each.mean() for each in effects],
            control_strongest=[max(each.dropna(), key=abs, default=np.nan) for each in effects],
        )
    return (Doses if "scale" in rows else Effects)(run, baseline, rows, tables)


def _verification(rows: pd.DataFrame) -> pd.DataFrame:
    """How well the estimates did where the exact effect is known."""
    errors, pair = (rows["estimate"] - rows["effect"]).abs(), rows[["estimate", "effect"]]
    summary = {
        "verified": len(rows),
        "rank_correlation": pair.corr("spearman").to_numpy()[0, 1] if len(rows) > 2 else np.nan,
        "same_sign": int((np.sign(rows["estimate"]) == np.sign(rows["effect"])).sum()),
        "median_error": errors.median(),
        "max_error": errors.max(),
    }
    return pd.DataFrame([summary])
