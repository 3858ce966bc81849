"""Fits dotted names into a column so that no two look alike."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

from workbench.views.text import printable

GAP = "…"
_ROUNDS = 3


def one_line(name: str) -> str:
    if name.isprintable():
        return name
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in printable(name))


def width_of(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _is_index(word: str) -> bool:
    return word.isdigit() or word == "*"


def _joined(words: Sequence[str]) -> str:
    """With one gap for each run of dropped words."""
    text = ".".join(words)
    while f"{GAP}.{GAP}" in text:
        text = text.replace(f"{GAP}.{GAP}", GAP)
    return text.replace(f".{GAP}", GAP).replace(f"{GAP}.", GAP)


def _cut(text: str, width: int) -> str:
    """The start and the end."""
    if width_of(text) <= width:
        return text
    tail = set_cell_size(text[::-1], (width - 1) // 2)[::-1].lstrip()
    return set_cell_size(text, max(0, width - 1 - width_of(tail))).rstrip(GAP + " ") + GAP + tail.lstrip(GAP)


def _fit(name: str, width: int, longest_kin: int, needed: set[str]) -> str:
    """Drops the lead-in, `weight`, other words, then letters. Indices and `needed` words stay."""
    words = name.split(".")
    lead = _lead(words)
    last = len(words) - 1
    text = name
    suffix = [last] if last and words[last] == "weight" else []
    for position in [*range(min(len(lead), last - 1)), *suffix, *range(len(lead), last - 1)]:
        # Names with the same lead-in lose the same words of it, so their layer numbers line up.
        extra = longest_kin - width_of(name) if position < len(lead) else 0
        if width_of(text) + extra <= width:
            break
        if words[position] not in needed and not _is_index(words[position]):
            letters = len(words[position]) - (width_of(text) - width)
            is_abbreviated = len(lead) <= position < last and letters >= 4
            words[position] = words[position][:letters] + GAP if is_abbreviated else GAP
            text = _joined(words)
    while (excess := width_of(text) - width) > 0:
        widest = max(range(len(words)), key=lambda position: len(words[position]))
        if len(words[widest]) <= 4 or len(words) > 24:
            return _cut(text, width)
        second = sorted(map(len, words))[-2] if last else 0
        keep = max(3, len(words[widest]) - excess - 1, min(second, len(words[widest])) - 2)
        words[widest] = words[widest][:keep] + GAP if last else _cut(name, width)
        text = _joined(words) if last else words[0]
    return text


def _lead(words: Sequence[str]) -> tuple[str, ...]:
    """The words before the first index."""
    return next((tuple(words[:position]) for position, word in enumerate(words) if _is_index(word)), ())


def _clashes(fitted: dict[str, str]) -> list[list[str]]:
    looks: dict[str, list[str]] = {}
    for name, text in fitted.items():
        looks.setdefault(text.strip(), []).append(name)
    return [names for names in looks.values() if len(names) > 1]


def shorten(names: Sequence[str], width: int) -> list[str]:
    """Printable names of at most `width` cells, which differ wherever `names` do."""
    shown = {name: one_line(name) for name in names}
    fitted = dict(shown)
    if any(width_of(text) > width for text in shown.values()):
        leads = {name: _lead(text.split(".")) for name, text in shown.items()}
        longest: dict[tuple[str, ...], int] = {}
        for name, text in shown.items():
            longest[leads[name]] = max(longest.get(leads[name], 0), width_of(text))
        needed: set[str] = set()
        for _ in range(_ROUNDS):
            fitted = {name: _fit(text, width, longest[leads[name]], needed) for name, text in shown.items()}
            telling = {
                word for clash in _clashes(fitted) for word in _telling([shown[name] for name in clash])
            }
            if telling <= needed:
                break
            needed |= telling
        for clash in _clashes(fitted):  # show the letters in which they differ
            start = max(0, _shared([shown[name] for name in clash]) - width // 4)
            for name in clash:
                fitted[name] = _cut(GAP + shown[name][start:] if start else shown[name], width)
    taken, serial = {text.strip() for text in fitted.values()}, 0
    for name in (name for clash in _clashes(fitted) for name in clash):
        text = fitted[name]
        while text.strip() in taken:
            serial += 1
            room = width - len(f"~{serial}")
            text = f"{_cut(fitted[name], room) if room > 0 else ''}~{serial}"
        fitted[name] = text
    return [fitted[name] for name in names]


def _shared(items: Sequence[Sequence[str]]) -> int:
    """How many letters or words they all begin with."""
    differ = [len(set(column)) > 1 for column in zip(*items, strict=False)]
    return [*differ, True].index(True)


def _telling(names: Sequence[str]) -> set[str]:
    """The first words in which these names differ."""
    split = [name.split(".") for name in names]
    position = _shared(split)
    return {words[position] for words in split if position < len(words)}
