"""Finds the number that a text gives as its answer."""

import re
from decimal import Decimal

# Matches 7, -7, -$7, 1,234.5 and .5. A minus after a word or a bracket is a dash or a subtraction.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def final_number(text: str) -> Decimal | None:
    """Return the last number in `text`, or None if it has none."""
    found = _NUMBER.findall(text.replace("−", "-"))
    return Decimal(re.sub("[,$]", "", found[-1])) if found else None


def same_number(completion: str, reference: str) -> bool:
    """Return whether both texts give the same number as their answer."""
    number = final_number(completion)
    return number is not None and number == final_number(reference)
