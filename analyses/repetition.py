"""GPT-2's induction heads turned down and up: how much does its text repeat itself?

python analyses/repetition.py --figure docs/figures/repetition.png
"""

import random
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from study import parser, print_table, save_panels

import headscope as hs
from headscope.data.text import SAMPLE
from headscope.engine.intervals import mean_interval
from headscope.results import plots

RUN = 4  # tokens


def repetition(texts: Sequence[Sequence[int]]) -> dict[str, float]:
    """The share of runs of tokens that already occurred in the same text, with its interval."""
    runs = [[tuple(text[i : i + RUN]) for i in range(len(text) - RUN + 1)] for text in texts]
    counts = np.array([[len(each) - len(set(each)), len(each)] for each in runs], float)
    mean, low, high = map(float, mean_interval(*counts.T))
    return {"effect": mean, "low": max(low, 0), "high": min(high, 1)}


def main() -> None:
    options = parser(__doc__, n=32)
    options.add_argument("--factors", type=float, nargs="+", default=[0, 0.5, 1, 2, 4])
    options.add_argument("--tokens", type=int, default=96, help="new ones for each prompt")
    options.add_argument("--temperature", type=float, default=0.7)
    args, model = options.parse_args(), hs.load("gpt2")
    heads, rng = hs.detect(model, n=4).with_role("induction"), random.Random(args.seed)
    others: list[hs.Head] = []
    for head in heads:
        others.append(rng.choice([h for h in model.select(head.layer) if h not in heads + others]))
    lines = [line.split() for line in SAMPLE.read_text(encoding="utf-8").splitlines()]
    prompts = [" ".join(x[:8]) for x in rng.sample([x for x in lines if len(x) > 30], args.n)]
    how = {"max_tokens": args.tokens, "temperature": args.temperature, "seed": args.seed}
    unedited = model.generate(prompts, as_ids=True, **how)

    curves, shown = {}, {}
    for name, chosen in {"induction heads": heads, "other heads of their layers": others}.items():
        texts = {
            x: unedited if x == 1 else model.scaled(chosen, x).generate(prompts, as_ids=True, **how)
            for x in args.factors
        }
        curves[name] = pd.DataFrame({"scale": x, **repetition(texts[x])} for x in texts)
        shown[name] = texts
    doses = hs.ablate(
        model, heads=heads, together=True, controls=0, scale=args.factors, tokens=16 * args.n
    )
    print(f"induction heads {heads}, others {others}; unedited loss {doses.baseline:.2f}\n")
    cells = [
        ["{effect:.1%} ({low:.1%} to {high:.1%})".format(**row) for _, row in rows.iterrows()]
        for rows in curves.values()
    ]
    losses = doses.df.set_index("scale")["effect"][args.factors].map("{:+z.2f}".format)
    header = ["factor", *curves, "change in loss on text"]
    print_table(header, zip(map("{:g}".format, args.factors), *cells, losses, strict=True))
    for index, prompt in enumerate(prompts[:3]):
        print(f"\n{prompt}")
        for factor, made in shown["induction heads"].items():
            print(f"  × {factor:g}: {model.tokenizer.decode(made[index])!r}")

    def draw(ax: Axes) -> Axes:
        label = f"share of {RUN}-token runs that repeat"
        plots.curves(ax, curves, "scale", "effect", "factor on the output (1 is unedited)", label)
        ax.set_ylim(0, 1)
        ax.legend(frameon=False, loc="upper left")
        return ax

    save_panels(args.figure, [("Repetition in GPT-2's text", draw), ("Loss on text", doses.plot)])


if __name__ == "__main__":
    main()
