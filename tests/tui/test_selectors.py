"""Textual ignores a selector that matches nothing, so a renamed widget would silently lose its style."""

import ast
import importlib
import re
from pathlib import Path

import pytest
from textual import containers, widgets
from textual.css.tokenize import tokenize
from textual.dom import DOMNode
from textual.widgets._toast import Toast

from workbench import tui

FOLDER = Path(tui.__file__).parent
SOURCES = sorted(FOLDER.rglob("*.py"))
STYLESHEETS = sorted(FOLDER.rglob("*.tcss"))


def widget_class_names():
    names = {*widgets.__all__, *vars(containers), Toast.__name__}
    for path in SOURCES:
        parts = path.relative_to(FOLDER).with_suffix("").parts
        module = importlib.import_module(".".join([tui.__name__, *parts]).removesuffix(".__init__"))
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, DOMNode):
                names.add(value.__name__)
    return names


def strings_in(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def selectors(css, *kinds):
    names = {f"selector{start}{kind}" for start in ("", "_start") for kind in kinds}
    return {token.value for token in tokenize(css, ("", "")) if token.name in names}


def queries():
    pattern = r'(?:query\w*\(|AUTO_FOCUS = )"([^"]+)"'
    return [query for path in SOURCES for query in re.findall(pattern, path.read_text())]


@pytest.fixture
def css():
    """The stylesheets, and an empty rule for each selector that the code queries."""
    return "\n".join([*(path.read_text() for path in STYLESHEETS), *(f"{query} {{}}" for query in queries())])


def test_every_type_selector_names_a_widget_class(css):
    types = selectors(css, "")
    assert {"Banner", "Chart", "Button"} <= types
    assert types - widget_class_names() == set()


def test_every_id_and_class_selector_is_set_somewhere(css):
    words = {word for path in SOURCES for text in strings_in(path) for word in text.split()}
    names = {selector[1:] for selector in selectors(css, "_id", "_class")}
    assert {"panel", "-narrow", "side-charts"} <= names
    assert names - words == set()
