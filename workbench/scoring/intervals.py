"""95 % intervals for the difference between two models' means over the same rows.

The textbook interval, the mean ± 2 standard errors, is too short at 50 rows in just the usual cases: where
few rows differ, and where a few long or hard rows carry the loss.
"""

import math

import numpy as np

Z = 1.959963984540054
"""The 97.5th percentile of the normal distribution."""
SKEW_FACTOR = 1.25
"""A small sample has missed most of a long tail, and so understates its skew. Chosen by simulation."""


def t_quantile(degrees: int) -> float:
    """Return the 97.5th percentile of Student's t, within 0.2 % (Abramowitz and Stegun, 26.7.5)."""
    if degrees <= 2:
        return {1: 12.7062, 2: 4.3027}[degrees]
    terms = (
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
        (79 * Z**9 + 776 * Z**7 + 1482 * Z**5 - 1920 * Z**3 - 945 * Z) / 92160,
    )
    return Z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def _tango_high(gained: int, lost: int, rows: int) -> float:
    low, high = (gained - lost) / rows, 1.0
    for _ in range(50):  # bisection
        difference = (low + high) / 2
        # The likeliest probability of losing a row, given this difference, is the root of a quadratic.
        linear = (2 * rows - gained + lost) * difference - gained - lost
        discriminant = linear**2 + 8 * rows * lost * difference * (1 - difference)
        losing = (math.sqrt(max(discriminant, 0)) - linear) / (4 * rows)
        variance = rows * (2 * losing + difference * (1 - difference))
        if (gained - lost - rows * difference) ** 2 <= Z**2 * variance:
            low = difference
        else:
            high = difference
    return low


def tango_interval(gained: int, lost: int, rows: int) -> tuple[float, float]:
    """Return the interval of (gained - lost) / rows, for rows that are either right or wrong.

    It is the score interval of Tango (1998), "Equivalence test and confidence interval for the difference in
    proportions for the paired-sample design". It leaves out 0 exactly when McNemar's test rejects.
    """
    return -_tango_high(lost, gained, rows), _tango_high(gained, lost, rows)


def jackknife_interval(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the interval of the first column's weighted mean less the second's. Both are (rows, 2).

    It is Student's interval on the jackknife's standard error, which takes the row as the unit: the tokens
    of one row are not independent. Skewed rows leave the truth on the side of their long tail, so that side
    is stretched as Wilson's interval would be, by √(1 + a²) + a with a = z × skewness / (2 √rows).
    """
    rows = len(values)
    if rows < 2:
        return -math.inf, math.inf
    totals = weights.sum(0)
    means = (values * weights).sum(0) / totals
    # How much each row adds to the difference: the difference, less the difference without that row.
    shifts = (values - means) * weights / (totals - weights)
    influences = shifts[:, 0] - shifts[:, 1]
    influences -= influences.mean()
    difference, spread = float(means[0] - means[1]), float(influences.std())
    if spread == 0:
        return difference, difference
    margin = t_quantile(rows - 1) * spread * math.sqrt(rows - 1)
    skewness = float(((influences / spread) ** 3).mean())
    a = SKEW_FACTOR * Z * abs(skewness) / (2 * math.sqrt(rows))
    stretched = margin * (math.hypot(1, a) + a)
    if skewness > 0:
        return difference - margin, difference + stretched
    return difference - stretched, difference + margin


def score_interval(scores: np.ndarray) -> tuple[float, float]:
    """Return the interval of the first column's mean less the second's. `scores` is (rows, 2)."""
    differences = scores[:, 0] - scores[:, 1]
    are_shares = scores.min() >= 0 and scores.max() <= 1
    # Where no row differs, one that was not drawn still might, by as much as the scores' range.
    step = float(np.abs(differences).max()) or (1.0 if are_shares else float(np.ptp(scores)))
    if np.allclose(np.abs(differences[differences != 0]), step, rtol=1e-9, atol=0):
        low, high = tango_interval(int((differences > 0).sum()), int((differences < 0).sum()), len(scores))
        return step * low, step * high
    low, high = jackknife_interval(scores, np.ones_like(scores))
    if are_shares:
        return max(low, -1.0), min(high, 1.0)
    return low, high
