"""The trial of the rewards on the references, before a run is made."""

import pytest

from tests.data.projects import project_of
from workbench.data.prepare import prepare
from workbench.errors import WorkbenchError
from workbench.launch.reward_trial import try_scorers
from workbench.models.locate import locate_model

FUNCTIONS = """
def sound(completions, answer, completion_ids, level):
    return [text == right and len(ids) == 1 for text, right, ids in zip(completions, answer, completion_ids)]

def mistyped(completion, level):
    return completion == level

def strict(solution_str, ground_truth):
    return 1 if solution_str == f"#### {ground_truth}" else -1

def lenient(completion, reference):
    return 0 if completion == reference else -1

def brevity(completion):
    return -len(completion)

def silent(completions):
    return [None] * len(completions)

def broken(completion, level):
    return 1 / (level - 2)

def misspelt(completions, levels): ...
"""


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    root = tmp_path_factory.mktemp("trial")
    (root / "r.py").write_text(FUNCTIONS)
    (root / "lacking.py").write_text("from not_there import f")
    rows = [{"prompt": f"q{n}", "answer": str(n), "level": n} for n in range(4)]
    project = project_of(root, rows, objective="grpo")
    dataset = prepare(project, locate_model(project))

    def findings(*rewards, is_queued=False):
        found = try_scorers(project.changed({"grpo.rewards": list(rewards)}), dataset, is_queued)
        assert all(finding.level == "warning" for finding in found)
        return [f"{finding.place}: {finding.message} {finding.fix}" for finding in found]

    return findings


def test_rewards_that_tell_the_right_answer_and_penalties_get_no_warning(trial):
    assert not trial("r.py:sound", "r.py:lenient", "r.py:brevity", "exact", {"pattern": "x", "weight": -1})


def test_a_warning_names_each_reward_under_which_the_right_answer_earns_nothing(trial):
    mistyped, strict, silent, broken, pattern = trial(
        "r.py:mistyped", "r.py:strict", "r.py:silent", "r.py:broken", {"pattern": "<answer>"}
    )
    assert "under r.py:mistyped, the right answer earns nothing in 4 of the 4 rows" in mistyped
    assert "under r.py:strict" in strict and "written as #### ANSWER" in strict
    assert "under r.py:silent" in silent and "gives None" in silent
    assert "r.py:broken" in broken and "ZeroDivisionError" in broken and "rows.jsonl:3" in broken
    assert "written as <answer>ANSWER</answer>" in pattern


def test_a_missing_column_is_refused_and_so_is_a_module_unless_another_machine_may_have_it(trial):
    with pytest.raises(WorkbenchError, match="is given no `levels`") as raised:
        trial("r.py:misspelt", is_queued=True)
    assert raised.value.fix.startswith("Did you mean level?")
    with pytest.raises(WorkbenchError, match="not_there"):
        trial("lacking.py:f")
    assert "not_there" in trial("lacking.py:f", is_queued=True)[0]
