"""Where each setting got its value: a line of wb.yaml, or a command-line flag."""

from dataclasses import replace

from workbench.config.document import Key, dotted
from workbench.findings import Place


def place_of(origins: dict[Key, Place], key: Key) -> Place:
    """Return the place of `key`: its own origin, or the flag that set a section around it."""
    for length in range(len(key), 0, -1):
        origin = origins.get(key[:length])
        # A key that the file leaves out has no line, even if its section has one.
        if origin and (length == len(key) or origin.line is None):
            # An origin has a key of its own when the value was copied from that key.
            return replace(origin, key=origin.key or dotted(key))
    return Place(dotted(key))


def forget(origins: dict[Key, Place], key: Key) -> None:
    """Remove the origins of `key` and of every key inside it."""
    for known in [known for known in origins if known[: len(key)] == key]:
        del origins[known]
