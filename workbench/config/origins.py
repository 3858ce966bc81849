"""Where each setting got its value: a line of wb.yaml, or a flag."""

from workbench.config.document import Key, dotted
from workbench.config.root import FILE_NAME


def place_of(origins: dict[Key, str], key: Key) -> str:
    for length in range(len(key), 0, -1):
        origin = origins.get(key[:length])
        # A key that the file leaves out has no line, even if its section has one.
        if origin and (length == len(key) or not origin.startswith(FILE_NAME)):
            return f"{origin}: {dotted(key)}"
    return dotted(key)


def forget(origins: dict[Key, str], key: Key) -> None:
    for known in [known for known in origins if known[: len(key)] == key]:
        del origins[known]
