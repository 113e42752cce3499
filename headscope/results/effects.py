"""The result of editing nodes: of `ablate` and of `patch`."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import pandas as pd

from headscope.data.examples import counted
from headscope.engine.metrics import METRICS
from headscope.errors import HeadscopeError
from headscope.model.devices import in_units
from headscope.model.rows import SINKS
from headscope.results import node_grids
from headscope.results.base import Result
from headscope.results.effect_table import (
    beside_controls,
    control_verdict,
    effect_table,
    interval_notes,
    reference_facts,
)
from headscope.results.rows import row_names, set_column
from headscope.results.sheet import Sheet, number
from headscope.results.verdict import verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_BARS = 24
QUIET_KL = 0.001  # in nats: below this, a window hardly changes what a head does


class Effects(Result):
    """Per node, or per set of nodes: the edited metric minus `baseline`."""

    @property
    def controls(self) -> pd.DataFrame:
        """With `together`: random sets of the same size, removed in the same way."""
        if "controls" not in self.tables:
            raise HeadscopeError("only a result made with together=True or keep= has controls")
        return self.tables["controls"]

    @property
    def _metric(self) -> str:
        return str(self.run["options"]["metric"])

    def _title(self) -> str:
        options = self.run["options"]
        members = set_column(self.df)
        names = self.df[members][0] if members else dict.fromkeys(row_names(self.df))
        what = counted(len(names), "node" if options.get("nodes") else "head")
        if not members and self.df["layer"].notna().all() and self.df["layer"].nunique() == 1:
            what += f" in layer {self.df['layer'][0]}"
        what += self._at_position()
        what += " together" if members else ""
        estimated = " (estimated)" if options.get("estimate") else ""
        if self.run["command"] == "ablate":
            how = "" if members else ", one at a time"
            if options.get("scale"):
                return f"Scaling {what}{how}"
            if window := options.get("window"):
                return (
                    f"{what} with only the first {SINKS} and latest {window} tokens{how}{estimated}"
                )
            return f"{options['method'].capitalize()} ablation of {what}{how}{estimated}"
        if options["to"]:
            targets = "the logits" if options["to"] == "logits" else options["to"]
            return f"Path patching from {what} to {targets}{estimated}"
        sites = ", ".join(node_grids.SITE_NAMES[site] for site in options["site"].split(","))
        sites = "" if options.get("nodes") and sites == "output" else f"the {sites} of "
        return f"Patching {sites}{what}{estimated}"

    def _sheet(self, rows: int) -> Sheet:
        sheet = Sheet(self._title(), self._facts() + self._precision() + self._baselines())
        sheet.notes.append(f"effect = edited {self._metric} − baseline, ranked by size")
        if members := set_column(self.df):
            names, shown = beside_controls(self.df, self.controls)
            sheet.tables.append(effect_table(f"<{members}", names, shown))
            sheet.notes.append(self._against_controls(members))
        else:
            shown = self.ranked().head(rows)
            names, roles = row_names(shown), self.run.get("roles")
            extra = (
                {"<role": [roles.get(name.partition("@")[0], "") for name in names]}
                if roles
                else None
            )
            heading = "<node" if "node" in shown else "<head"
            sheet.tables.append(effect_table(heading, names, self._with_tokens(shown), extra))
            sheet.notes += ["role: from `detect`, on repeated random tokens"] * bool(roles)
            if "exact" not in self.df and "partial" not in self.run:
                sheet.verdict = verdict(self.ranked(), self.run["data"], self._metric)
        if "kl" in self.df:
            margin = ", ± its 95% margin" * ("kl_high" in self.df)
            sheet.notes.append(
                f"kl = how far the predictions move, better or worse, in nats{margin}"
            )
        if "share" in self.df:
            sheet.notes.append(
                "share = effect / the gap between the two prompts"
                if self.df["share"].notna().any()
                else "no share is given: the gap between the two prompts cannot be told from zero"
            )
        sheet.notes += interval_notes(shown) + self._estimate_notes() + self._more(len(shown))
        sheet.verdict = " ".join(filter(None, [sheet.verdict, *self._cache_savings()]))
        return sheet

    def _cache_savings(self) -> list[str]:
        """Under `--method window`."""

        def share(saving: Mapping[str, int]) -> str:
            text = f"{saving['saved_bytes'] / saving['bytes']:.1%} of the KV cache"
            if saving["windowed_kv_heads"] == saving["heads"]:
                return text
            whole = counted(saving["windowed_kv_heads"], "whole key/value group")
            return f"{text} (they make {whole}, and only those shrink)"

        savings = self.run.get("kv_cache", {})
        if not (chosen := savings.get("chosen")):
            return []
        sizes = " of ".join(in_units(chosen[name]) for name in ("saved_bytes", "bytes"))
        sentences = [
            f"At {chosen['tokens']:,} tokens, a window on {counted(chosen['heads'], 'head')} would "
            f"save {share(chosen)}: {sizes}."
        ]
        if (quiet := savings.get("quiet")) and quiet["heads"] and chosen["heads"] > 1:
            sentences.append(
                f"The {quiet['heads']} with kl under {QUIET_KL} would save {share(quiet)}; effects "
                "do not add up, so test those with --together."
            )
        return sentences

    def _against_controls(self, members: str) -> str:
        """Ablating most heads is meant as a test of the others, where less effect is better."""
        heads = {name.partition("@")[0] for name in self.df[members][0] if name[0].isdigit()}
        left = self.run["model"]["heads"] - len(heads)
        can_keep = self.run["command"] == "ablate" and not self.run["options"].get("window")
        sizes = self.controls["effect"].dropna().abs() if len(self.controls) else ()
        if not (can_keep and 0 < left < len(heads) and len(self.df) == 1 and len(sizes)):
            return control_verdict(self.df, self.controls)
        beaten = sum(size > abs(self.df["effect"][0]) for size in sizes)
        return (
            f"the set left, of {counted(left, 'head')}, stays nearer the baseline than {beaten} of "
            f"{len(sizes)} random sets; --keep asks directly whether it suffices"
        )

    def _precision(self) -> list[tuple[str, str]]:
        used, asked = self.run.get("precision"), self.run["options"].get("precision")
        if not used or not asked:
            return []
        through = " through oneDNN" * used["onednn"]
        text = f"{self.run['model']['dtype']} products{through}"
        if used["low_precision"]:
            share = used["low_precision_share"]
            text = f"{used['low_precision']} products on the change"
            if share < 1:
                text += (
                    f" for {math.floor(100 * share)}% of the work, float32{through} for the rest"
                )
        return [("precision", f"{asked}: {text}" + "; TF32 is on" * used["tf32"])]

    def _with_tokens(self, rows: pd.DataFrame) -> pd.DataFrame:
        return node_grids.with_tokens(rows, self.run.get("position_tokens"))

    def _baselines(self) -> list[tuple[str, str]]:
        unit = METRICS[self._metric].unit if self._metric in METRICS else ""
        baseline = f"{self._metric} {number(self.baseline)} {unit}".rstrip()
        if "gap" not in self.tables:
            return [*reference_facts(self.run), ("baseline", baseline)]
        ran, donor = (
            ("corrupt", "clean") if self.run["options"]["restore"] else ("clean", "corrupt")
        )
        other = number(self.tables["gap"]["other"][0])
        facts = [
            ("patch", f"{ran} prompts run with activations from {donor} ones"),
            ("baseline", f"{baseline} on {ran} prompts; {other} on {donor} ones"),
        ]
        if self._metric == "loss" and not self.run["data"]["answers"]:
            facts.append(("", f"both are the loss of predicting the {ran} prompts' tokens"))
        return facts

    def _estimate_notes(self) -> list[str]:
        if "exact" not in self.df:
            return []
        notes = ["an estimate's interval does not cover the error of estimating"]
        rough = self.df[~self.df["exact"]]
        if "node" in rough and rough["node"].str.match(r"embed|resid|mlp0\b").any():
            notes.append(
                "estimates of embed, resid and mlp0 can miss nearly all of the effect, since a "
                "slope says little about so large a change; run those without --estimate"
            )
        if "verification" not in self.tables:
            return [*notes, "estimates screen; --verify K reruns the top K exactly"]
        check = self.tables["verification"].iloc[0]
        return [
            *notes,
            f"on the {check['verified']:.0f} verified rows, the estimates had rank correlation "
            f"{number(check['rank_correlation'], 2)}, the right sign in {check['same_sign']:.0f}, "
            f"median error {check['median_error']:.2g} and largest error {check['max_error']:.2g}",
        ]

    def _as_bars(self) -> bool:
        is_list = "position" not in self.df and "site" not in self.df
        return bool(set_column(self.df)) or (is_list and len(self.df) <= _MOST_BARS)

    def _grids(self, by: str) -> dict[str, pd.DataFrame]:
        return node_grids.grids(self._with_tokens(self.df), by, _MOST_BARS)

    def _figure_size(self) -> tuple[float, float]:
        if self._as_bars():
            return 6.4, 1.6 + 0.24 * (len(self.df) + len(self.tables.get("controls", ())))
        return node_grids.figure_size(self._grids("effect"))

    def _draw(self, ax: "Axes", by: str) -> None:
        from headscope.results import plots

        unit = METRICS[self._metric].unit if self._metric in METRICS else ""
        label = {
            "effect": f"change in {self._metric}" + f" ({unit})" * bool(unit),
            "kl": "KL from the unedited model (nats)",
            "share": f"share of the gap in {self._metric}",
        }.get(by, by)
        if set_column(self.df):
            names, rows = beside_controls(self.df, self.controls)
            plots.ranked_bars(ax, names, rows, by, label, [i > 0 for i in range(len(rows))])
        elif self._as_bars():
            rows = self.ranked(by)
            plots.ranked_bars(ax, row_names(rows), rows, by, label)
        else:
            plots.panels(ax, self._grids(by), label)
        plots.entitle(ax, self._title(), self._subtitle())
