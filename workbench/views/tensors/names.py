"""Fits dotted names into a column so that no two look alike.

`model.layers.11.self_attn.q_proj.weight` may become `…11.self…q_proj…`. The parts between dots are called
words here, and the words before a name's first layer number are its prefix.
"""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from workbench.views.text import printable

ELLIPSIS = "…"
_MAX_ROUNDS = 3


def one_line(name: str) -> str:
    """Escape whatever in a name a terminal would not print as text, newlines and tabs too."""
    if name.isprintable():
        return name
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in printable(name))


def width_of(text: str) -> int:
    """Count the terminal cells that `text` takes. This is much faster than Rich for ASCII."""
    return len(text) if text.isascii() else cell_len(text)


def _is_index(word: str) -> bool:
    return word.isdigit() or word == "*"


def _prefix(words: Sequence[str]) -> tuple[str, ...]:
    """Return the words before the first index, or none if there is no index."""
    for position, word in enumerate(words):
        if _is_index(word):
            return tuple(words[:position])
    return ()


def _join(words: Sequence[str]) -> str:
    """Join words with dots. A run of dropped words becomes one ellipsis, with no dots beside it."""
    text = ".".join(words)
    while f"{ELLIPSIS}.{ELLIPSIS}" in text:
        text = text.replace(f"{ELLIPSIS}.{ELLIPSIS}", ELLIPSIS)
    return text.replace(f".{ELLIPSIS}", ELLIPSIS).replace(f"{ELLIPSIS}.", ELLIPSIS)


def _cut_middle(text: str, width: int) -> str:
    """Keep as much of the start and the end of `text` as fits, with an ellipsis between them."""
    if width_of(text) <= width:
        return text
    tail = set_cell_size(text[::-1], (width - 1) // 2)[::-1].lstrip()
    head = set_cell_size(text, max(0, width - 1 - width_of(tail)))
    return head.rstrip(ELLIPSIS + " ") + ELLIPSIS + tail.lstrip(ELLIPSIS)


def _fit(name: str, width: int, widest_sibling: int, needed: set[str]) -> str:
    """Shorten one name by dropping words, and then letters. Indices and `needed` words are not dropped.

    `widest_sibling` is the width of the widest name with the same prefix.
    """
    words = name.split(".")
    prefix_length = len(_prefix(words))
    last = len(words) - 1
    # The prefix is dropped first, then a final `weight`, then the words after the prefix. Apart from that
    # `weight`, the name's last two words stay, since they say most.
    droppable = list(range(min(prefix_length, last - 1)))
    if last > 0 and words[last] == "weight":
        droppable.append(last)
    droppable += range(prefix_length, last - 1)

    text = name
    for position in droppable:
        # Siblings lose the same words of their prefix, so that their layer numbers line up.
        slack = widest_sibling - width_of(name) if position < prefix_length else 0
        if width_of(text) + slack <= width:
            break
        word = words[position]
        if word in needed or _is_index(word):
            continue
        letters_that_fit = len(word) - (width_of(text) - width)
        if prefix_length <= position < last and letters_that_fit >= 4:
            words[position] = word[:letters_that_fit] + ELLIPSIS
        else:
            words[position] = ELLIPSIS
        text = _join(words)
    if len(words) == 1:
        return _cut_middle(text, width)
    return _trim_words(words, text, width)


def _trim_words(words: list[str], text: str, width: int) -> str:
    """Take letters from whichever word is longest, until `text`, which is `words` joined, fits."""
    while width_of(text) > width:
        longest = max(range(len(words)), key=lambda position: len(words[position]))
        length = len(words[longest])
        if length <= 4 or len(words) > 24:  # too little to gain, or too slow
            return _cut_middle(text, width)
        # Cut no more than is needed, and no further than just below the second longest word.
        excess = width_of(text) - width
        second_length = sorted(map(len, words))[-2]
        kept = max(3, length - excess - 1, second_length - 2)
        words[longest] = words[longest][:kept] + ELLIPSIS
        text = _join(words)
    return text


def _clashes(fitted: dict[str, str]) -> list[list[str]]:
    """List the groups of names whose shortened forms, in `fitted`, look the same."""
    names_by_text: dict[str, list[str]] = {}
    for name, text in fitted.items():
        names_by_text.setdefault(text.strip(), []).append(name)
    return [names for names in names_by_text.values() if len(names) > 1]


def _common_length(items: Sequence[Sequence[str]]) -> int:
    """Count the letters, or the words, that all the items begin with."""
    length = 0
    for column in zip(*items, strict=False):
        if len(set(column)) > 1:
            break
        length += 1
    return length


def _distinguishing_words(names: Sequence[str]) -> set[str]:
    """Return each name's word at the first position where they do not all agree."""
    split = [name.split(".") for name in names]
    position = _common_length(split)
    return {words[position] for words in split if position < len(words)}


def _fit_all(escaped: dict[str, str], width: int) -> dict[str, str]:
    """Shorten each name's escaped text, keeping what tells it from the others as far as there is room."""
    prefixes = {name: _prefix(text.split(".")) for name, text in escaped.items()}
    widest: dict[tuple[str, ...], int] = {}
    for name, text in escaped.items():
        widest[prefixes[name]] = max(widest.get(prefixes[name], 0), width_of(text))

    # Wherever names come out alike, keep the words in which they differ, and try again.
    needed: set[str] = set()
    for _ in range(_MAX_ROUNDS):
        fitted = {name: _fit(text, width, widest[prefixes[name]], needed) for name, text in escaped.items()}
        distinguishing: set[str] = set()
        for clash in _clashes(fitted):
            distinguishing |= _distinguishing_words([escaped[name] for name in clash])
        if distinguishing <= needed:
            break
        needed |= distinguishing

    # Names that are still alike are shown from shortly before the first letter in which they differ.
    for clash in _clashes(fitted):
        start = max(0, _common_length([escaped[name] for name in clash]) - width // 4)
        for name in clash:
            text = ELLIPSIS + escaped[name][start:] if start else escaped[name]
            fitted[name] = _cut_middle(text, width)
    return fitted


def _number_clashes(fitted: dict[str, str], width: int) -> None:
    """As a last resort, end the names that look alike in `~1`, `~2` and so on."""
    taken = {text.strip() for text in fitted.values()}
    serial = 0
    for clash in _clashes(fitted):
        for name in clash:
            text = fitted[name]
            while text.strip() in taken:
                serial += 1
                suffix = f"~{serial}"
                room = width - len(suffix)
                text = _cut_middle(fitted[name], room) + suffix if room > 0 else suffix
            fitted[name] = text


def shorten(names: Sequence[str], width: int) -> list[str]:
    """Return printable forms of `names` that take at most `width` cells, and differ wherever the names do."""
    fitted = {name: one_line(name) for name in names}
    if any(width_of(text) > width for text in fitted.values()):
        fitted = _fit_all(fitted, width)
    _number_clashes(fitted, width)
    return [fitted[name] for name in names]
