import random
import re
from itertools import pairwise

import pytest

from tests.data.projects import prepared, write_rows
from workbench.data.likeness import MIN_SIMILARITY, likeness


def sentences(count, words=20, seed=0):
    rng = random.Random(seed)
    return [" ".join(f"w{rng.randrange(5000)}" for _ in range(words)) for _ in range(count)]


def near(root, train, held_out, **settings):
    write_rows(root / "eval.jsonl", held_out)
    found = likeness(prepared(root, train, eval="eval.jsonl", **settings)).near_duplicates
    return {(each.held_out.line, each.trained.line): each.similarity for each in found}


def dice(first, second):
    a, b = (set(pairwise(["", *re.findall(r"\w+", text.lower())])) for text in (first, second))
    return 2 * len(a & b) / (len(a) + len(b))


@pytest.mark.parametrize("objective", ["grpo", "pretrain"])
def test_the_rows_found_are_those_of_comparing_every_pair(tmp_path, objective):
    rng = random.Random(1)
    train = sentences(60)
    held_out = [
        " ".join(f"new{word}" if rng.random() < 0.1 else word for word in text.split()).upper()
        for text in train[:40]
    ]
    expected = {
        (i, j): pytest.approx(similarity)
        for i, first in enumerate(held_out, 1)
        for j, second in enumerate(train, 1)
        if (similarity := dice(first, second)) >= MIN_SIMILARITY
    }
    assert 10 < len(expected) < 40
    key = "prompt" if objective == "grpo" else "text"
    rows = [[{key: text} for text in texts] for texts in (train, held_out)]
    assert near(tmp_path, *rows, objective=objective) == expected


def test_a_shared_format_makes_no_rows_alike_and_exact_copies_are_overlap(tmp_path):
    rows = [{"prompt": text, "answer": "yes"} for text in sentences(40, words=4)]
    held_out = [*rows[30:], rows[0], {"prompt": rows[1]["prompt"].title() + "!", "answer": "Yes."}]
    form = {"prompt": sentences(1, words=60, seed=1)[0] + " {{ prompt }}"}
    assert near(tmp_path, rows[:30], held_out, format=form, system="Be brief.") == {(12, 2): 1.0}


def test_text_without_spaces(tmp_path):
    train = [{"prompt": "请问明天早上开往对岸小岛的第一班渡船是几点钟出发", "answer": "九点"}]
    assert near(
        tmp_path, train, [{"prompt": train[0]["prompt"].replace("明", "后"), "answer": "九点"}]
    ).keys() == {(1, 1)}


def test_rows_that_are_held_out_of_one_file(tmp_path):
    texts = sentences(20)
    dataset = prepared(
        tmp_path, [{"prompt": text, "answer": end} for text in texts for end in "ab"], eval_fraction=0.3
    )
    held_out = {example.line for example in dataset.eval["rows.jsonl"]}
    twins = {(line, line + 1 if line % 2 else line - 1) for line in held_out}
    found = {(each.held_out.line, each.trained.line) for each in likeness(dataset).near_duplicates}
    assert found and found == {(line, twin) for line, twin in twins if twin not in held_out}


def conflicts(root, rows, **settings):
    found = likeness(prepared(root, rows, **settings))
    assert found.conflicts == len(found.first_conflicts)
    return [[place.line for place in places] for places in found.first_conflicts]


@pytest.mark.parametrize("objective", ["sft", "grpo"])
def test_equal_prompts_with_different_answers(tmp_path, objective):
    cases = [("q", "a"), ("r", "a"), ("q ", "a"), ("q", "b"), ("r", "a "), ("q", "c")]
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in cases]
    rows.append({"system": "Lie.", "prompt": "r", "answer": "z"})
    assert conflicts(tmp_path, rows, objective=objective) == [[1, 4, 6]]


def test_preferences_conflict_only_if_they_judge_the_same_completions_otherwise(tmp_path):
    pairs = [
        {"prompt": "q", "chosen": chosen, "rejected": rejected} for chosen, rejected in ("ab", "cb", "ba")
    ]
    assert conflicts(tmp_path, pairs, objective="dpo") == [[1, 3]]
    cases = [("a", True), ("b", False), ("a", False)]
    rows = [{"prompt": "q", "completion": text, "label": label} for text, label in cases]
    assert conflicts(tmp_path, rows, objective="kto") == [[1, 3]]
