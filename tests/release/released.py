"""What a release promises, in a form that any version of headscope can be asked for.

tests/formats/1 holds the answers of commit 0fe8d3e.
"""

import inspect
from pathlib import Path

import typer

import headscope as hs
from headscope_cli.main import app

VERSION_1 = Path(__file__).parents[1] / "formats" / "1"
TEXTS = [
    "The council met on Monday and the council voted on Friday.",
    "one two three one two three one",
    "Dogs bark at the moon",
    "x = 1\ny = x + 1",
]
SHORT = {"tokens": 512, "context": 32}
PRUNE = {**SHORT, "eval_tokens": 128, "remove": 4, "step": 2}


def last_logit(logits):
    return logits[-1, 3]


CALLS = {
    "ablate": lambda m, **more: hs.ablate(m, TEXTS, **more),
    "ablate-text": lambda m: hs.ablate(m, tokens=128, context=32, metric="kl", layer="1-2"),
    "ablate-zero": lambda m, **more: hs.ablate(m, TEXTS, method="zero", metric=last_logit, **more),
    "ablate-resample": lambda m: hs.ablate(m, TEXTS, method="resample", seed=3),
    "ablate-together": lambda m, **more: hs.ablate(
        m, TEXTS, heads="0.1,2.2", together=True, controls=3, **more
    ),
    "ablate-verify": lambda m, **more: hs.ablate(m, TEXTS, verify=3, **more),
    "ablate-view": lambda m: hs.ablate(m.without("0.0").without("1.1", mean_over=TEXTS), TEXTS),
    "patch": lambda m, **more: hs.patch(m, n=4, by_position=True, **more),
    "patch-pattern": lambda m: hs.patch(m, n=4, site="pattern", restore=True, metric="prob-diff"),
    "patch-logits": lambda m: hs.patch(m, n=4, to="logits"),
    "patch-path": lambda m: hs.patch(m, n=4, to="2.1:qk,1.0:v", estimate=True),
    "attribute": lambda m: hs.attribute(m, n=4),
    "detect": lambda m: hs.detect(m, n=2, confirm=True),
    "circuits": lambda m: hs.circuits(m, layer=1, token="a"),
    "composition": lambda m: hs.circuits(m, into="2.1"),
    "prune": lambda m, **more: hs.prune(m, **PRUNE, **more),
    "prune-michel": lambda m: hs.prune(m, **PRUNE, method="michel", repair="none"),
    "prune-gates": lambda m: hs.prune(m, **PRUNE, method="gates", repair="mean"),
    "prune-ablation": lambda m: hs.prune(m, **PRUNE, method="ablation", repair="mean"),
    "prune-task": lambda m: hs.prune(m, task="ioi", n=16, remove=4, step=2, metric="loss"),
    "compare": lambda m: hs.compare([hs.ablate(m, TEXTS), hs.ablate(m, TEXTS, method="zero")]),
    "check": lambda m: hs.check(m, TEXTS),
    "report": lambda m: hs.report(m, TEXTS[:2], exact=True),
}
# The unfinished folders, and the units that each had when it was stopped.
STOPPED_AFTER = {"ablate-zero": 2, "ablate-together": 3, "ablate-verify": 4, "patch": 5, "prune": 3}
DOCUMENTED = {
    "Model": "heads n_layers d_model max_length head weights select run without save",
    "Run": "log_probs q k v pattern output write residual",
    "Result": "per_example top ranked plot save table to_json",
    "Factored": "svd eigenvalues norm effective_rank dense T shape",
    "MultiHeadAttention": "forward",
}


def parameters(function):
    """[name, kind, default] for each."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)[:60]]
        for p in inspect.signature(function).parameters.values()
    ]


def python_interface():
    things = {name: getattr(hs, name) for name in hs.__all__}
    things |= {f"tasks.{name}": getattr(hs.tasks, name) for name in hs.tasks.__all__}
    things |= {f"{n}.__init__": things[n].__init__ for n in ("Factored", "MultiHeadAttention")}
    for owner, members in DOCUMENTED.items():
        things |= {f"{owner}.{name}": getattr(things[owner], name) for name in members.split()}
    return {
        name: parameters(thing) if inspect.isfunction(thing) else []
        for name, thing in things.items()
    }


def flags():
    """Per command and flag: its default, and whether it takes no value."""
    return {
        name: {
            flag: [repr(option.default), getattr(option, "is_flag", False)]
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
        }
        for name, command in typer.main.get_command(app).commands.items()
    }
