"""A script that uses the release's public Python names still runs, and gets the same results."""

import json

import pytest

from tests.release import golden
from tests.release.shapes import assert_keeps_keys
from tests.release.versions import HERE

pytestmark = pytest.mark.slow

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def use(version, folder):
    result = version.forked(HERE / "use_python_names.py", cwd=folder)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) | {"run": version.json("runs", "show", "runs/loop", cwd=folder)}


@pytest.fixture(scope="module")
def expected(release, tmp_path_factory):
    return use(release, tmp_path_factory.mktemp("script"))


@pytest.fixture(scope="module")
def actual(current, tmp_path_factory):
    return use(current, tmp_path_factory.mktemp("script"))


def incompatibilities(before, after):
    """List why a call that suits the parameters `before` could fail, or mean something else, with `after`."""
    by_name = {parameter["name"]: parameter for parameter in after}
    kinds = {parameter["kind"] for parameter in after}
    problems = []
    for index, old in enumerate(before):
        name = old["name"]
        if old["kind"] in VARIADIC:
            if old["kind"] not in kinds:
                problems.append(f"*{name} is gone")
            continue
        new = by_name.get(name)
        if new is None:
            problems.append(f"{name} is gone")
        elif new["kind"] not in (old["kind"], "POSITIONAL_OR_KEYWORD"):
            problems.append(f"{name} has become {new['kind']}")
        elif old["kind"] in POSITIONAL and after.index(new) != index:
            problems.append(f"{name} has moved")
        elif "default" in old and new.get("default") != old["default"]:
            problems.append(f"{name} has lost its default {old['default']}")

    known = {parameter["name"] for parameter in before}
    for new in after:
        if new["name"] not in known and new["kind"] not in VARIADIC and "default" not in new:
            problems.append(f"{new['name']} is new and required")
    return problems


def test_every_name_keeps_a_compatible_signature(expected, actual):
    documented = {"parameter_overview().as_dict", "WorkbenchCallback", "Recorder().step", "Recorder().eval"}
    assert documented <= set(expected["signatures"])
    for name, parameters in expected["signatures"].items():
        assert name in actual["signatures"]
        # The hooks are called by transformers and not by users. tests/integrations trains with them.
        if parameters is not None and not name.startswith("WorkbenchCallback().on_"):
            assert incompatibilities(parameters, actual["signatures"][name]) == [], name
    assert actual["is_trainer_callback"]


def test_an_overview_keeps_its_keys_and_prints_as_a_table(expected, actual):
    assert_keeps_keys(actual["overview"], expected["overview"])
    for tensor, released in zip(actual["overview"]["tensors"], expected["overview"]["tensors"], strict=True):
        assert {key: tensor[key] for key in released} == released
    for table in actual["tables"]:
        assert "weight" in table and "bias" in table


def test_a_recorded_loop_keeps_its_keys_and_curve(expected, actual):
    assert_keeps_keys(actual["run"], expected["run"])
    golden.assert_same_curve(actual["run"]["metrics"], golden.without_timings(expected["run"]["metrics"]))
