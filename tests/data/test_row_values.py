"""What a row carries to the user's scoring functions, and prompts that end in the assistant's turn."""

from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from tests.data.projects import assistant, prepared, project_of, user
from workbench.data.prepare import prepare
from workbench.errors import WorkbenchError
from workbench.models.locate import locate_model
from workbench.nn.reward_text import with_reply
from workbench.scoring.checks import require_references
from workbench.scoring.scorers import parse_metric


def text_of(dataset, index):
    tokenizer = Tokenizer.from_file(str(dataset.tokenizer_file))
    return tokenizer.decode(dataset.examples[index].input_ids.tolist(), skip_special_tokens=False)


@pytest.mark.parametrize("objective", ["grpo", "sft"])
def test_a_row_keeps_its_columns_and_has_none_for_those_of_other_rows(tmp_path, objective):
    rows = [
        {"prompt": "a", "answer": 1.5, "tests": [{"in": 1}]},
        {"prompt": [user("b")], "answer": "2", "n": 3},
    ]
    first, second = prepared(tmp_path, rows, objective=objective).examples
    assert first.row_values["columns"] == {"answer": 1.5, "tests": [{"in": 1}], "n": None}
    assert second.row_values == {"columns": {"answer": "2", "tests": None, "n": 3}, "is_chat": True}
    assert "is_chat" not in first.row_values


def test_other_columns_are_no_part_of_the_fingerprint_that_old_runs_resume_by(tmp_path):
    rows = [{"prompt": "a", "answer": "1"}, {"prompt": "a", "answer": "1", "level": 2}]
    stores = [prepared(tmp_path, [row], objective="grpo").stores[0] for row in rows]
    assert stores[0].facts["fingerprint"] == stores[1].facts["fingerprint"]


def test_a_ground_truth_may_be_a_number_a_list_or_an_object(tmp_path):
    truths = [7, {"target": ["é"]}, [1, 2]]
    rows = [{"prompt": "q", "reward_model": {"ground_truth": truth}} for truth in truths]
    rows += [
        {"prompt": "q", "ground_truth": {"target": 3}},
        {"prompt": "q", "completion": [assistant("yes")]},
    ]
    rows += [{"prompt": "q", "reward_model": {"style": "model"}}]
    examples = prepared(tmp_path, rows, objective="grpo").examples
    assert [each.row_values["ground_truth"] for each in examples[:4]] == [*truths, {"target": 3}]
    references = ["7", '{"target": ["é"]}', "[1, 2]", '{"target": 3}', "yes", None]
    assert [each.reference for each in examples] == references
    require_references([parse_metric("json")], examples[:5])
    with pytest.raises(WorkbenchError, match=r"rows\.jsonl:2: its reference is a list or an object"):
        require_references([parse_metric("number")], examples)


def test_the_assistants_turn_at_a_prompts_end_is_continued_unless_it_is_a_finished_answer(tmp_path):
    rows = [
        {"prompt": [user("3+4?"), assistant("Working: ")], "answer": "7"},
        {"messages": [user("3+4?"), assistant("Working: ")], "answer": "7"},
        {"messages": [user("3+4?"), assistant("It is 7.")], "answer": "7"},
        {"prompt": "3+4?", "answer": "7"},
    ]
    project = project_of(tmp_path, rows, objective="grpo")
    dataset = prepare(project, locate_model(project))
    plain = text_of(dataset, 3)
    assert [text_of(dataset, index) for index in range(3)] == [f"{plain}Working: "] * 2 + [plain]
    notes = " ".join(f"{finding.place}: {finding.message}" for finding in dataset.findings)
    assert "rows.jsonl:1: a prompt ends with" in notes and "rows.jsonl:3: a last turn" in notes
    assert with_reply(dataset.examples[0].messages, "7") == [user("3+4?"), assistant("Working: 7")]

    begun_before = prepare(replace(project, corrects_rows=False), locate_model(project))
    assert "Working: <|end|>" in text_of(begun_before, 0)
