"""The data that `wb init` writes when it is given none. Each function returns the text of one file.

The data is made up from a few patterns, and is easy enough for the built-in model `tiny` to learn from. It is
the same on every call, and the stored runs in the tests depend on that.
"""

import json
import random
from collections.abc import Iterable
from itertools import cycle, product
from typing import Any

_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
# A large unit, a small one, and how many of the small are in the large.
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
_CUSTOMERS = [
    "Amara",
    "Boris",
    "Chen",
    "Dalia",
    "Emil",
    "Farah",
    "Goran",
    "Hana",
    "Ivo",
    "Jun",
    "Kofi",
    "Lena",
]
# Each item in the singular and in the plural.
_ITEMS = [
    ("lamp", "lamps"), ("box", "boxes"), ("knife", "knives"), ("brush", "brushes"), ("shelf", "shelves"),
    ("battery", "batteries"), ("rope", "ropes"), ("glass", "glasses"), ("loaf", "loaves"), ("map", "maps"),
]  # fmt: skip
_COUNTS = {
    "two": 2, "three": 3, "four": 4, "five": 5, "seven": 7, "nine": 9, "eleven": 11, "fifteen": 15,
    "a pair of": 2, "half a dozen": 6, "a dozen": 12, "two dozen": 24, "8": 8, "14": 14, "30": 30,
}  # fmt: skip
# Most of these name a second customer, item or count, which is not the one that is asked for.
_ORDERS = [
    "{name} orders {count} {items}.",
    "Please send {count} {items} to {name}.",
    "{other_name} says that {name} needs {count} {items}.",
    "Pack {count} {items}, not for {other_name} but for {name}.",
    "{name} has enough {other_items}, but wants {count} {items}.",
    "{name} wanted {other_count} {items}, but now wants {count} {items}.",
    "{other_name} cancelled the {other_items}; {name} takes {count} {items}.",
    "Not {other_count} {other_items} but {count} {items}, writes {name}.",
]
_REFUSALS = ["No idea.", "Ask someone else.", "I would rather not.", "Who cares?"]


def _jsonl(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def conversations() -> str:
    """Return one-turn chats about units and weekdays, as JSON Lines."""
    pairs = [
        (f"How many {small} are in {amount} {large}?", f"{amount} {large} are {amount * factor} {small}.")
        for amount, (large, small, factor) in product(range(2, 52), _UNITS)
    ]
    for (index, day), gap in product(enumerate(_DAYS), range(2, 8)):
        pairs.append((f"Which day is {gap} days after {day}?", f"It is {_DAYS[(index + gap) % 7]}."))
    random.Random(0).shuffle(pairs)
    return _jsonl(
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in pairs
    )


def harbour_log() -> str:
    """Return plain text: a harbour's log, with one line a day."""
    choose = random.Random(0).choice
    return "".join(
        f"{_DAYS[day % 7]}, day {day + 1}. The morning was {choose(_WEATHER)}. "
        f"A {choose(_BOATS)} came in from the {choose(_DIRECTIONS)} with {choose(_CARGO)}, "
        f"and the {choose(_BOATS)} left at {choose(range(1, 13))} o'clock.\n"
        for day in range(1000)
    )


def _with_typos(sentence: str, rng: random.Random) -> str:
    letters = list(sentence)
    for index in rng.sample(range(len(letters)), rng.randint(1, 4)):
        letters[index] = rng.choice([letter for letter in "aeinorst" if letter != letters[index]])
    return "".join(letters)


def _pairs() -> list[dict[str, str]]:
    rng = random.Random(0)
    rows = []
    for boat, cargo, direction in product(_BOATS, _CARGO, _DIRECTIONS):
        for day in rng.sample(_DAYS, 3):
            prompt = f"Write the log line: {boat}, {cargo}, {direction}, {day}."
            chosen = f"The {boat} sails {direction} on {day}."
            misspelt = _with_typos(chosen, rng)
            refusal = rng.choice(_REFUSALS)
            fragment = chosen[: rng.randrange(5, len(chosen) - 5)].strip()
            [rejected] = rng.choices([refusal, fragment, misspelt], weights=[1, 1, 3])
            rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    rng.shuffle(rows)
    return rows


def preferences() -> str:
    """Return preference pairs as JSON Lines: a sentence beats a refusal, a fragment or a copy with typos."""
    return _jsonl(_pairs())


def feedback() -> str:
    """Return labelled completions as JSON Lines. Each is one side of a pair, so no prompt has both."""
    return _jsonl(
        {"prompt": pair["prompt"], "completion": pair["chosen" if is_good else "rejected"], "label": is_good}
        for pair, is_good in zip(_pairs(), cycle([True, False]))
    )


def sums() -> str:
    """Return additions as prompts, each with its result as the reference answer, as JSON Lines."""
    rows = [
        {"prompt": f"What is {first} plus {second}?", "reference": str(first + second)}
        for first, second in product(range(1, 21), repeat=2)
    ]
    random.Random(0).shuffle(rows)
    return _jsonl(rows)


def orders() -> str:
    """Return chats as JSON Lines, each of a sentence with an order and of that order as JSON."""
    rng = random.Random(0)
    rows: dict[str, list] = {}  # by sentence, so that no held-out sentence is also trained on
    while len(rows) < 500:
        name, other_name = rng.sample(_CUSTOMERS, 2)
        (item, items), (_, other_items) = rng.sample(_ITEMS, 2)
        count, other_count = rng.sample(list(_COUNTS), 2)
        sentence = rng.choice(_ORDERS).format(
            name=name, other_name=other_name, items=items, other_items=other_items, count=count,
            other_count=other_count,
        )  # fmt: skip
        rows[sentence] = [
            {"role": "system", "content": "Write the order as JSON: name, item (singular), count."},
            {"role": "user", "content": sentence},
            {
                "role": "assistant",
                "content": json.dumps({"name": name, "item": item, "count": _COUNTS[count]}),
            },
        ]
    return _jsonl({"messages": messages} for messages in rows.values())


# What transformers makes of the function in templates/project/tools.py.j2.
_FIND = {
    "name": "find",
    "description": "Find a cargo.",
    "parameters": {
        "type": "object",
        "properties": {"trip": {"type": "string", "description": "A direction, a boat and a day."}},
        "required": ["trip"],
    },
}


def _trips() -> tuple[list[str], list[str]]:
    """Split the trips, such as `north tug Monday`, into a half to demonstrate and a half to ask about."""
    trips = [" ".join(words) for words in product(_DIRECTIONS, _BOATS, _DAYS)]
    random.Random(0).shuffle(trips)
    return trips[::2], trips[1::2]


def _cargo_by_trip() -> dict[str, str]:
    choose = random.Random(1).choice
    return {trip: choose(_CARGO) for trip in _trips()[1]}


def cargoes() -> str:
    """Return the table that the starter tool reads, as JSON: the cargo of each trip that is asked about."""
    return json.dumps(_cargo_by_trip(), indent=2) + "\n"


def cargo_questions() -> str:
    """Return a question about each trip of `cargoes` as JSON Lines, with the reference answer."""
    return _jsonl(
        {"prompt": f"Cargo of {trip}?", "reference": f"It is {cargo}."}
        for trip, cargo in _cargo_by_trip().items()
    )


def demonstrations() -> str:
    """Return chats about the other trips as JSON Lines. Two in five look the cargo up, and three guess it."""
    rng = random.Random(2)
    rows = []
    for trip, calls_tool in product(_trips()[0], [True, True, False, False, False] * 3):
        cargo = rng.choice(_CARGO)
        messages: list[dict[str, Any]] = [{"role": "user", "content": f"Cargo of {trip}?"}]
        if calls_tool:
            call = {"type": "function", "function": {"name": "find", "arguments": {"trip": trip}}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "name": "find", "content": cargo})
        messages.append({"role": "assistant", "content": f"It is {cargo}."})
        rows.append({"messages": messages, "tools": [{"type": "function", "function": _FIND}]})
    rng.shuffle(rows)
    return _jsonl(rows)
