"""Choose round numbers for the ticks of an axis, and label them."""

import math
from collections.abc import Sequence

from workbench.views.text import number

Ticks = list[tuple[float, str]]
"""Each tick's position on the axis, with its label."""

_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_CLOCK_STEPS = (
    *(1, 2, 5, 10, 15, 30),
    *(minutes * _MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * _HOUR for hours in (1, 2, 3, 6, 12, 24)),
)


def _round_step(min_step: float) -> float:
    """Return the smallest number that is 1, 2 or 5 times a power of ten, and at least `min_step`."""
    power = 10.0 ** math.floor(math.log10(min_step))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= min_step)


def _multiples(low: float, high: float, step: float) -> list[float]:
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _label(value: float) -> str:
    """Write a tick's value exactly, in as few characters as that takes."""
    value = float(f"{value:.12g}")  # drops the error in a product such as 3 * 0.1
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        is_shorter = size > 1e3 or value % 10 == 0  # 1.25k, but 1255
        if size <= abs(value) < size * 1000 and is_shorter:
            return f"{value / size:.9g}{suffix}"
    if 0 < abs(value) < 1e-3 or abs(value) >= 1e9:
        mantissa, exponent = f"{value:.9e}".split("e")
        return f"{float(mantissa):.9g}e{int(exponent)}"
    return number(value, 9)


def _labelled(values: Sequence[float]) -> Ticks:
    return [(value, _label(value)) for value in values]


def linear(low: float, high: float, max_ticks: int, integers: bool = False) -> Ticks:
    """Choose evenly spaced ticks. It exceeds `max_ticks` if need be to get two, since one gives no scale."""
    for count in range(max(max_ticks, 2), max_ticks + 6):
        step = _round_step((high - low) / count)
        if integers:
            step = max(step, 1)
        values = _multiples(low, high, step)
        if len(values) > 1:
            break
    return _labelled(values)


def logarithmic(low: float, high: float, max_ticks: int) -> Ticks:
    """Choose ticks for a logarithmic axis. `low`, `high` and the ticks' positions are all in log10."""
    low = max(low, -300)
    high = min(high, 300)
    decades = high - low
    if decades > 2 + max_ticks / 3:  # room only for powers of ten, and perhaps not for all
        powers = _multiples(low, high, math.ceil(decades / max(max_ticks, 2)))
        ticks = _labelled([10.0**power for power in powers])
    elif decades > 0.9:  # room for two or three ticks in each decade
        factors = (1, 2, 5) if decades * 3 <= max_ticks + 1 else (1, 3)
        values = [
            factor * 10.0**power for power in range(math.floor(low), int(high) + 1) for factor in factors
        ]
        ticks = _labelled([value for value in values if low <= math.log10(value) <= high])
    elif decades > 0:  # within one decade, evenly spaced values read best
        ticks = linear(10**low, 10**high, max_ticks)
    else:
        ticks = []
    return [(math.log10(value), label) for value, label in ticks]


def _clock_label(seconds: int) -> str:
    label = ""
    for size, unit in ((_DAY, "d"), (_HOUR, "h"), (_MINUTE, "m"), (1, "s")):
        count, seconds = divmod(seconds, size)
        if count:
            label += f"{count}{unit}"
    return label or "0"


def clock(low: float, high: float, max_ticks: int) -> Ticks:
    """Choose ticks for an axis of seconds, with labels such as `1h30m`."""
    min_step = (high - low) / max(max_ticks, 2)
    step: float
    if min_step <= _DAY:
        step = next(step for step in _CLOCK_STEPS if step >= min_step)
    else:
        step = _round_step(min_step / _DAY) * _DAY
    return [(value, _clock_label(round(value))) for value in _multiples(low, high, step)]
