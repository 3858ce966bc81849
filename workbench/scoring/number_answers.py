"""Finds the number that a text gives as its answer: the last one in its last box, or else its last one."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

# Matches 7, 1,234.5, .5 and 2e-3.
_PLAIN = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\w))?"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"  # braces, nested up to three deep
_ARGUMENT = rf"\s*(?:{_GROUP}|\\[a-zA-Z]+|\w)"
_POWER = rf"\^(?:{_GROUP}|-?\d+)"
# An operator that makes a number into something else. A degree sign, ^{\circ}, does not.
_OPERATOR = rf"\\[dtc]?frac{_ARGUMENT}{_ARGUMENT}|\\sqrt(?:\[\w+\])?{_ARGUMENT}|\\pi(?![a-z])|π|√\d*"
_TERM = re.compile(
    rf"""
    (?P<unit>(?<=[a-zA-Z}}]){_POWER})
    | (?P<minus>(?<![\w)])-(?:\\?\$)?)?  # a minus after a word or a bracket is a dash or a subtraction
      (?P<body>
        (?:{_PLAIN}[ ]?(?:\\times|\\cdot|×)[ ]?10{_POWER})
        | (?:(?:{_PLAIN}[ ]?)?(?:{_OPERATOR}))++(?:/\d+)?
        | {_PLAIN}(?!\^\{{?\\circ){_POWER}
        | (?<![\d/])(?:\d+[ ](?=\d+/))?{_PLAIN}[ ]?/[ ]?{_PLAIN}(?![\d/])  # but not a date, 3/4/2020
        | {_PLAIN}
      )
    """,
    re.VERBOSE,
)
_SIGNED = rf"\s*(-?{_PLAIN})\s*"
_LATEX_FRACTION = re.compile(
    rf"(?:(\d+) ?)?\\[dtc]?frac\s*(?:\{{{_SIGNED}\}}|(\d))\s*(?:\{{{_SIGNED}\}}|(\d))"
)
_SLASHED_FRACTION = re.compile(rf"(?:(\d+) )?({_PLAIN}) ?/ ?({_PLAIN})")
_SCIENTIFIC = re.compile(rf"({_PLAIN}) ?(?:\\times|\\cdot|×) ?10\^\{{?(-?\d{{1,3}})\}}?")
_BOX = re.compile(rf"\\(?:boxed|fbox)\s*({_GROUP})")


def _value(plain: str) -> Fraction:
    return Fraction(Decimal(plain.replace(",", "")))


def _evaluate(body: str) -> Fraction | str:
    """Return the value of a number or a fraction. Anything else, such as a root, stays as its text."""
    if re.fullmatch(_PLAIN, body):
        return _value(body)
    if scientific := _SCIENTIFIC.fullmatch(body):
        return _value(scientific[1]) * Fraction(10) ** int(scientific[2])
    if fraction := _LATEX_FRACTION.fullmatch(body) or _SLASHED_FRACTION.fullmatch(body):
        whole, *parts = fraction.groups()
        numerator, denominator = (_value(part) for part in parts if part)
        if denominator:
            value = numerator / denominator
            # Only a proper fraction makes a mixed number. In "step 2 7/2" the 2 is a number of its own.
            if whole and 0 < value < 1:
                return _value(whole) + value
            if not whole or body.startswith(f"{whole} "):
                return value
    return re.sub(r"\s|(?<=\\)[dtc](?=frac)", "", body)


def _normalized(text: str) -> str:
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)  # 2½ is not 21/2
    text = re.sub("[¼-¾⅐-⅞]", lambda found: unicodedata.normalize("NFKC", found[0]), text)
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3}(?!\d))", ",", text)  # LaTeX's thousands
    return text.replace("−", "-").replace("⁄", "/")


def final_number(text: str) -> Fraction | str | None:
    """Return the number that `text` ends on, or None if it has none.

    A root, a power or a multiple of π is returned as text, so that it equals only the same text.
    """
    text = _normalized(text)
    for part in [*reversed(_BOX.findall(text)), text]:
        terms = list(_TERM.finditer(part))
        # The 2 of m^2 counts only where there is no other number.
        if numbers := [term for term in terms if re.search(r"\d", term["body"] or "")]:
            value, is_negative = _evaluate(numbers[-1]["body"]), bool(numbers[-1]["minus"])
            if not is_negative:
                return value
            return f"-{value}" if isinstance(value, str) else -value
        if units := [term["unit"] for term in terms if term["unit"]]:
            return units[-1]
    return None


def same_number(completion: str, reference: str) -> bool:
    """Return whether both texts give the same number as their answer."""
    number = final_number(completion)
    return number is not None and number == final_number(reference)
