"""Trying the unedited model on a few examples, to catch data that was read otherwise than meant."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headscope.data.examples import Example, Examples, counted, quoted, tried_places
from headscope.engine.batching import Budget
from headscope.engine.intervals import Floats
from headscope.engine.metrics import METRICS
from headscope.engine.sweep import measure
from headscope.errors import warn
from headscope.front.model import Model

_MARGIN = 2.0  # nats by which another spelling must be likelier
_RESPELLED = 6  # examples on which it is scored
_CLEAR_PREFERENCE = 0.75  # the share of examples in which an answer beats the wrong one
_LEAST_GAIN = 1.0  # nats by which it beats other examples' answers, on average
_NEAR_MISS = 0.05  # the probability per token of an answer that is likely, if never the likeliest


class Trial:
    def __init__(self, model: Model, budget: Budget) -> None:
        self._model, self._budget = model.origin or model, budget

    def notes(self, examples: Examples) -> list[str]:
        """For the header. What is doubtful is also a warning."""
        if not examples.items[0].answers:
            return self._without_answers(examples)
        tried = [examples.items[place] for place in tried_places(len(examples))]
        hits = self._measure(tried, "accuracy") > 0
        rest = f" tried, out of {len(examples):,}" * (len(tried) < len(examples))
        note = (
            f"unedited accuracy {hits.mean():.0%}: the answer is the likeliest in {hits.sum()} of "
            f"{counted(len(tried), 'example')}{rest}"
        )
        doubts = [self._likelier_spelling(examples, tried, hits)]
        if not doubts[0] and not hits.any():
            doubts.append(self._inability(examples, tried))
        for doubt in filter(None, doubts):
            warn(doubt)
        return [note, *(f"warning: {doubt}" for doubt in doubts if doubt)]

    def _measure(self, examples: Sequence[Example], metric: str) -> Floats:
        sums, weights = measure(self._model.network, examples, METRICS[metric], self._budget)
        return np.asarray(sums / weights)

    def _without_answers(self, examples: Examples) -> list[str]:
        if unused := examples.details.get("unused_columns"):
            warn(
                f"no answer was recognised in {examples.details['source']}, so the prompts' own "
                f"loss is scored (columns left unused: {', '.join(map(quoted, unused[:8]))}); if "
                f"one holds the answers, name it, as in --columns answer={unused[-1][:30]}"
            )
        if examples.details.get("chat"):
            return ["no answers: the whole chat is scored, with the template's own tokens"]
        return ["no answers: the prompts' own tokens are scored"] * bool(unused)

    def _likelier_spelling(
        self, examples: Examples, tried: Sequence[Example], hits: np.ndarray
    ) -> str | None:
        best, doubt, scored = _MARGIN, None, []
        for mode, others in examples.respelled.items():
            differing = [i for i, other in enumerate(others) if other.answers != tried[i].answers]
            pairs = [replace(others[i], wrong=tried[i].answers) for i in differing[:_RESPELLED]]
            if hits[differing].all() or pairs in scored:
                continue
            scored.append(pairs)
            gains = self._measure(pairs, "logit-diff")
            if gains.mean() >= best:
                best, shown = gains.mean(), pairs[int(gains.argmax())]
                spelled = self._model.tokenizer.spelled
                ending = spelled(self._model.tokenizer.without_start(shown.tokens)[-8:])
                other, read = (quoted(spelled(each[0])) for each in (shown.answers, shown.wrong))
                doubt = (
                    f"after {ending!r} the answer is scored as {read}, but the "
                    f"model expects {other}: that spelling is {best:.1f} nats likelier, on average "
                    f"over {counted(len(pairs), 'example')}; to score it, use --answers {mode}"
                )
        return doubt

    def _inability(self, examples: Examples, tried: Sequence[Example]) -> str | None:
        """For a model that never makes the answer the likeliest."""
        borrowed = [
            replace(example, wrong=following.answers)
            for example, following in zip(tried, [*tried[1:], tried[0]], strict=True)
            if not set(example.answers) & set(following.answers)
        ]
        if pairs := tried if tried[0].wrong else borrowed:
            gains = self._measure(pairs, "logit-diff")
            is_clear = bool(tried[0].wrong) or gains.mean() >= _LEAST_GAIN
            if is_clear and (gains > 0).mean() >= _CLEAR_PREFERENCE:
                return None
            rival = "the wrong one" if tried[0].wrong else "another example's"
            wins, gain = (gains > 0).sum(), gains.mean()
            evidence = f"prefers it to {rival} in {wins}, by {gain:z.1f} nats on average"
        else:
            probability = math.exp(-self._measure(tried, "loss").mean())
            if probability >= _NEAR_MISS:
                return None
            evidence = f"gives it a probability of {probability:.2g} a token"
        is_numeric = examples.respelled.get("ids", tried)[0].answers != tried[0].answers
        return (
            "the unedited model cannot do this task: it gives the answer in none of "
            f"{counted(len(tried), 'example')}, and {evidence}, so effects may mean little; check "
            f"the first example{', and whether it needs --answers ids' * is_numeric}"
        )
