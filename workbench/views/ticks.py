"""Round numbers for an axis, and their labels."""

import math
from collections.abc import Sequence

from workbench.views.text import number

Ticks = list[tuple[float, str]]
_CLOCK = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)


def _multiples(low: float, high: float, step: float) -> list[float]:
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _labelled(values: Sequence[float]) -> Ticks:
    """With as few digits as say each of them exactly."""

    def written(value: float) -> str:
        for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
            if size <= abs(value) < size * 1000 and (value % (size / 100) == 0 or size > 1e3):
                return f"{value / size:.9g}{suffix}"
        if 0 < abs(value) < 1e-3 or abs(value) >= 1e9:
            mantissa, exponent = f"{value:.9e}".split("e")
            return f"{float(mantissa):.9g}e{int(exponent)}"
        return number(value, 9)

    return [(value, written(float(f"{value:.12g}"))) for value in values]


def linear(low: float, high: float, most: int, whole: bool = False) -> Ticks:
    """At least two wherever there is room, since one alone gives no scale."""
    for count in range(max(most, 2), most + 6):
        step = _round_step((high - low) / count)
        if len(values := _multiples(low, high, max(step, 1) if whole else step)) > 1:
            break
    return _labelled(values)


def logarithmic(low: float, high: float, most: int) -> Ticks:
    """The limits and the positions are powers of ten."""
    low, high = max(low, -300), min(high, 300)
    if high - low > 2 + most / 3:
        powers = _multiples(low, high, math.ceil((high - low) / max(most, 2)))
        ticks = _labelled([10.0**power for power in powers])
    elif high - low > 0.9:
        factors = (1, 2, 5) if (high - low) * 3 <= most + 1 else (1, 3)
        values = [
            factor * 10.0**power for power in range(math.floor(low), int(high) + 1) for factor in factors
        ]
        ticks = _labelled([value for value in values if low <= math.log10(value) <= high])
    else:
        ticks = linear(10**low, 10**high, most) if high > low else []
    return [(math.log10(value), label) for value, label in ticks]


def clock(low: float, high: float, most: int) -> Ticks:
    least = (high - low) / max(most, 2)
    step = next((step for step in _CLOCK if step >= least), None) or _round_step(least / 86400) * 86400

    def written(seconds: int) -> str:
        parts = zip(
            (seconds // 86400, seconds // 3600 % 24, seconds // 60 % 60, seconds % 60), "dhms", strict=True
        )
        return "".join(f"{count}{unit}" for count, unit in parts if count) or "0"

    return [(value, written(round(value))) for value in _multiples(low, high, step)]
