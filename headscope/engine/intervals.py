"""Means over examples, with 95% intervals."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Floats: TypeAlias = NDArray[np.float64]


class Interval(NamedTuple):
    mean: Floats
    low: Floats
    high: Floats


def mean_interval(sums: Floats, weights: Floats, counts: Floats | None = None) -> Interval:
    """Σ sums / Σ weights along the last axis, which runs over examples.

    Tokens of one example are not independent, so the standard error is that of a ratio
    estimator over examples; with equal weights this is Student's t interval. An example counts
    where `counts` (by default its weight) is not 0. Fewer than two give NaN bounds.
    """
    weights = np.broadcast_to(weights, sums.shape)
    count = np.count_nonzero(weights if counts is None else counts, axis=-1)
    total = weights.sum(-1)
    total = np.where(total == 0, np.nan, total)
    freedom = np.where(count > 1, count - 1, np.nan)
    mean = sums.sum(-1) / total
    residuals = sums - mean[..., None] * weights
    error = np.sqrt((residuals**2).sum(-1) * count / freedom) / np.abs(total)
    half_width = stdtrit(freedom, 0.975) * error
    return Interval(mean, mean - half_width, mean + half_width)


def share_interval(shares: Floats, trials: int) -> Interval:
    """Wilson's, which keeps a width where every trial came out the same."""
    pull = 1.959964**2 / trials
    centre, half_width = shares + pull / 2, np.sqrt(pull * shares * (1 - shares) + pull**2 / 4)
    low, high = ((centre + side * half_width) / (1 + pull) for side in (-1, 1))
    return Interval(shares, low.clip(0, shares), high.clip(shares, 1))
