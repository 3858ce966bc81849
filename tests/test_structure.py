"""The rules of docs/architecture.md that the import linter cannot state."""

import ast
import re
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

from workbench.objectives import OBJECTIVES

ROOT = Path(__file__).parents[1]
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for folder in ("workbench", "commands")
    for path in sorted((ROOT / folder).rglob("*.py"))
}
MAY_NAME_OBJECTIVES = (
    "workbench/objectives.py",
    "workbench/config/objective_settings.py",
    "workbench/nn/losses.py",
    "workbench/worker/objectives/",
    "workbench/config/recipes.py",
)
# These two are also the names of a metric and of a stored key.
PLAIN_WORDS = {"reward", "pretrain"}


def names_of_objectives(source):
    """Each place where the source text names an objective, or picks one row of the table."""
    acronyms = "|".join(OBJECTIVES.keys() - PLAIN_WORDS)
    everything = "|".join(OBJECTIVES)
    found = re.findall(rf"(?i)(?<![a-z])(?:{acronyms})(?![a-z])", source)
    found += re.findall(rf"""objective['"`]?[:= ]+['"`]?(?:{everything})\b""", source)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module == "workbench.objectives":
            found += [alias.name for alias in node.names if alias.name.lower() in OBJECTIVES]
        elif isinstance(node, ast.Compare | ast.Subscript):
            code = ast.unparse(node)
            if re.search(r"(?i)objective|spec\.name", code) and re.search(f"'({everything})'", code):
                found.append(code)
    return found


@pytest.mark.parametrize(
    "source",
    [
        "# as under DPO",
        "is_ppo = True",
        "x = settings.objective == 'reward'",
        "x = job.settings['objective'] in ('pretrain',)",
        "x = OBJECTIVES['reward']",
        "x = project.changed({'objective': 'reward'})",
        "fix = 'Set objective: pretrain.'",
        "from workbench.objectives import PRETRAIN",
    ],
)
def test_each_way_of_naming_an_objective_is_noticed(source):
    assert names_of_objectives(source)


def test_only_the_table_the_objectives_own_classes_and_the_recipes_name_an_objective():
    others = {path: text for path, text in SOURCES.items() if not path.startswith(MAY_NAME_OBJECTIVES)}
    assert len(others) > 100
    assert {path: found for path, text in others.items() if (found := names_of_objectives(text))} == {}


@pytest.fixture(scope="module")
def imports():
    """By module, the modules that it imports, also inside functions and for type checking."""
    graph = grimp.build_graph("workbench", cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


@pytest.mark.parametrize(
    ("package", "allowed"), [("worker", {"worker", "simulation"}), ("simulation", {"simulation"})]
)
def test_what_is_started_as_a_process_is_not_imported(imports, package, allowed):
    def is_inside(module):
        return f"{module}.".startswith(f"workbench.{package}.")

    importers = {module for module, imported in imports.items() if any(map(is_inside, imported))}
    assert {module.split(".")[1] for module in importers} == allowed


def test_no_modules_import_each_other_in_a_cycle(imports):
    # The table's rows are functions of the settings, and name their class in annotations only.
    table = {"workbench.objectives": imports["workbench.objectives"] - {"workbench.config.schema"}}
    assert set(TopologicalSorter(imports | table).static_order()) == imports.keys()


def public_definitions(body):
    return [node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name[0] != "_"]


def test_no_two_classes_share_a_name():
    paths = defaultdict(list)
    for path, text in SOURCES.items():
        for node in public_definitions(ast.parse(text).body):
            if isinstance(node, ast.ClassDef):
                paths[node.name].append(path)
    assert {name: found for name, found in paths.items() if len(found) > 1} == {}


def test_every_module_and_its_public_functions_and_classes_say_what_they_do():
    silent = []
    for path, text in SOURCES.items():
        module = ast.parse(text)
        for node in [module, *public_definitions(module.body)]:
            if not ast.get_docstring(node):
                silent.append(f"{path}: {getattr(node, 'name', 'the module')}")
    assert silent == []
