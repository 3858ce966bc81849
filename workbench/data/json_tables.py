"""Takes the rows out of a JSON file that is one whole table, as pandas' `to_json` writes by default."""

from typing import Any

from workbench.data.columns import count_known_names

_KEYS_OF_A_TURN = {"role", "from", "content", "value", "messages"}


def rows_of_table(value: Any) -> list[dict[str, Any]] | None:
    """Return the rows of a table, or None if the value is no table. The comments name pandas' `orient`."""
    if not isinstance(value, dict) or not value:
        return None
    if value.keys() == {"schema", "data"} and _is_list_of(dict, value["data"]):  # table
        return list(value["data"])
    if value.keys() - {"index"} == {"columns", "data"} and _is_list_of(list, value["data"]):  # split
        names = value["columns"]
        is_header = _is_list_of(str, names) and len(set(names)) == len(names)
        if is_header and all(len(cells) == len(names) for cells in value["data"]):
            return [dict(zip(names, cells, strict=True)) for cells in value["data"]]
        return None

    parts = list(value.values())
    if _is_list_of(dict, parts):
        labels = list(dict.fromkeys(label for part in parts for label in part))
        if not _are_numbers(labels):
            if _are_numbers(value):  # index
                return parts
            if _KEYS_OF_A_TURN & {*map(str.lower, labels)} or any(len(part) < len(labels) for part in parts):
                return None  # it is one row, whose values are objects
            if count_known_names(labels, {}) > 1:  # index, of names
                return parts
        return [{name: column.get(label) for name, column in value.items()} for label in labels]  # columns
    # A list for each column, as `Dataset.to_dict` gives. One row may also have only lists: of turns or ids.
    if _is_list_of(list, parts) and len(set(map(len, parts))) == 1:
        has_turns = any(isinstance(item, dict) for part in parts for item in part[:1])
        if not has_turns and not _is_list_of(int, value.get("input_ids")) and count_known_names(value, {}):
            return [dict(zip(value, cells, strict=True)) for cells in zip(*parts, strict=True)]
    return None


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _are_numbers(keys: Any) -> bool:
    return all(key.isdecimal() for key in keys)
