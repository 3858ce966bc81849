"""Starter data: made-up, generated from a few patterns, and easy enough for `tiny` to learn from."""

import json
import random
from collections.abc import Iterable
from itertools import product
from typing import Any

_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_UNITS = [
    ("metres", "centimetres", 100),
    ("hours", "minutes", 60),
    ("weeks", "days", 7),
    ("feet", "inches", 12),
]
_BOATS = ["ferry", "trawler", "barge", "schooner", "tug", "pilot boat", "dredger", "yacht"]
_CARGO = ["timber", "salt", "apples", "wool", "slate", "barley", "rope", "lamp oil"]
_WEATHER = ["calm", "foggy", "bright and cold", "wet", "windy", "warm and still"]
_DIRECTIONS = ["north", "east", "south", "west"]
_REFUSALS = ["No idea.", "Ask someone else.", "I would rather not.", "Who cares?"]


def _jsonl(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def conversations() -> str:
    pairs = [
        (f"How many {small} are in {amount} {large}?", f"{amount} {large} are {amount * factor} {small}.")
        for amount, (large, small, factor) in product(range(2, 52), _UNITS)
    ]
    for (index, day), gap in product(enumerate(_DAYS), range(2, 8)):
        pairs.append((f"Which day is {gap} days after {day}?", f"It is {_DAYS[(index + gap) % 7]}."))
    random.Random(0).shuffle(pairs)
    turns = ([{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs)
    return _jsonl({"messages": messages} for messages in turns)


def harbour_log() -> str:
    choose = random.Random(0).choice
    return "".join(
        f"{_DAYS[day % 7]}, day {day + 1}. The morning was {choose(_WEATHER)}. "
        f"A {choose(_BOATS)} came in from the {choose(_DIRECTIONS)} with {choose(_CARGO)}, "
        f"and the {choose(_BOATS)} left at {choose(range(1, 13))} o'clock.\n"
        for day in range(1000)
    )


def preferences() -> str:
    """A whole sentence is preferred to a refusal, to half of one, and to one with slips of the pen."""
    rng, rows = random.Random(0), []
    for boat, cargo, direction in product(_BOATS, _CARGO, _DIRECTIONS):
        for day in rng.sample(_DAYS, 3):
            answer = f"The {boat} sails {direction} on {day}."
            slips = list(answer)
            for place in rng.sample(range(len(slips)), rng.randint(1, 4)):
                slips[place] = rng.choice([letter for letter in "aeinorst" if letter != slips[place]])
            worse = [
                rng.choice(_REFUSALS),
                answer[: rng.randrange(5, len(answer) - 5)].strip(),
                "".join(slips),
            ]
            prompt = f"Write the log line: {boat}, {cargo}, {direction}, {day}."
            rows.append({"prompt": prompt, "chosen": answer, "rejected": rng.choices(worse, [1, 1, 3])[0]})
    rng.shuffle(rows)
    return _jsonl(rows)


def sums() -> str:
    rows = [
        {"prompt": f"What is {first} plus {second}?", "reference": str(first + second)}
        for first, second in product(range(1, 21), repeat=2)
    ]
    random.Random(0).shuffle(rows)
    return _jsonl(rows)
