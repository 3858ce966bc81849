"""Comparing the keys and value types of two JSON documents."""

from collections import defaultdict


def types_by_path(document):
    """Map each path in a document, such as `.metrics[].loss`, to the types of the values that are there."""
    found = defaultdict(set)

    def visit(value, path):
        found[path].add(type(value).__name__)
        if isinstance(value, dict):
            for key, item in value.items():
                visit(item, f"{path}.{key}")
        elif isinstance(value, list):
            for item in value:
                visit(item, f"{path}[]")

    visit(document, "")
    return dict(found)


def assert_keeps_keys(document, released):
    """Check that a document has at least the keys of the release's, with values of the same types."""
    actual = types_by_path(document)
    changes = [
        f"{path} was {sorted(types)}, and is {sorted(actual.get(path, ['missing']))}"
        for path, types in types_by_path(released).items()
        if actual.get(path) != types
    ]
    assert not changes, "\n".join(changes)
