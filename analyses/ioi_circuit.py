"""Do the 26 heads of Wang et al. 2022 (arXiv:2211.00593) suffice for indirect objects?

python analyses/ioi_circuit.py --figure docs/figures/ioi_circuit.png
"""

from typing import Any

import pandas as pd
from study import parser, print_table

import headscope as hs

PAPER_SHARE, PAPER_LOGIT_DIFFS = "87%", "3.56 → 3.10"
# By class, as in the paper's figure 2: the position where the heads act, and the heads.
CLASSES = {
    "previous token": ("S1+1", "2.2 4.11"),
    "duplicate token": ("S2", "0.1 0.10 3.0"),
    "induction": ("S2", "5.5 5.8 5.9 6.9"),
    "S-inhibition": ("END", "7.3 7.9 8.6 8.10"),
    "name mover": ("END", "9.6 9.9 10.0"),
    "negative name mover": ("END", "10.7 11.10"),
    "backup name mover": ("END", "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9"),
}
CIRCUIT = [f"{head}@{at}" for at, heads in CLASSES.values() for head in heads.split()]


def share(row: pd.Series) -> str:
    return f"{row['kept']:z.0%} ({row['kept_low']:z.0%} to {row['kept_high']:z.0%})"


def main() -> None:
    args = parser(__doc__, n=192).parse_args()
    model = hs.load("gpt2")
    task = hs.tasks.ioi(args.n, seed=args.seed, corrupt="all")  # as the paper's ABC prompts
    paper_s_way = hs.ablate(model, task, keep=CIRCUIT, seed=args.seed, plot=args.figure)
    others: dict[str, dict[str, Any]] = {
        "kept at all positions": {"keep": [node.partition("@")[0] for node in CIRCUIT]},
        "means over the clean prompts": {"reference": "clean"},
        "means over prompts with the other name repeated": {
            "data": hs.tasks.ioi(args.n, seed=args.seed)
        },
        "one donor in place of the mean": {"method": "resample"},
        "means pooled over positions": {"mean_by": "pooled"},
    }
    usual: dict[str, Any] = {"data": task, "keep": CIRCUIT, "controls": 0, "members": False}
    results = {"as in the paper": paper_s_way}
    results |= {name: hs.ablate(model, **usual | options) for name, options in others.items()}

    rows = [["Wang et al.", PAPER_SHARE, PAPER_LOGIT_DIFFS, ""]]
    for name, result in results.items():
        row, whole = result.df.iloc[0], result.baseline or 0
        change = f"{whole:.2f} → {whole + row['effect']:.2f}"
        rows.append([name, share(row), change, f"{(result.per_example['kept'] < 0.5).mean():.0%}"])
    print_table(
        [f"{args.n} prompts", "kept", "logit difference", "prompts that keep under half"], rows
    )
    print(f"\n{paper_s_way}")


if __name__ == "__main__":
    main()
