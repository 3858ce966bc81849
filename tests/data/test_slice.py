import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tests.data.projects import assistant, numbered, prepared, project_of, refusal, user
from workbench.data.order import in_slice
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model


def staged(root, rows=None, **settings):
    project = replace(project_of(root, rows, **settings), stage="a")
    return prepare(project, locate_model(project))


def rows_of(dataset):
    return {example.row for part in (dataset.train, *dataset.eval.values()) for example in part}


def test_slices_that_meet_hold_each_row_once():
    rng = random.Random(0)
    for _ in range(200):
        rows, cuts = rng.randrange(300), [0, *sorted(round(rng.random(), 2) for _ in range(3)), 1]
        parts = [in_slice(rows, bounds) for bounds in pairwise(cuts)]
        assert np.sum(parts, axis=0).tolist() == [1] * rows
        assert all(
            abs(part.sum() - rows * (b - a)) <= 1 for part, (a, b) in zip(parts, pairwise(cuts), strict=True)
        )


def test_the_shuffle_is_pinned():
    assert np.flatnonzero(in_slice(10, [0, 0.4])).tolist() == [0, 6, 8, 9]


def test_three_objectives_share_no_row_whatever_they_drop(tmp_path):
    rows = [
        {"prompt": "q" * (1 + n % 7 * 9), "chosen": f"y{n}", "rejected": "no" * (n % 5)} for n in range(100)
    ]
    common = {"skip_bad_rows": True, "eval_fraction": 0.2, "too_long": "drop"}
    stages = [
        staged(tmp_path, rows, slice=[0, 0.2], seed=1, **common),
        staged(tmp_path, slice=[0.2, 0.6], objective="reward", seed=2, block_size=64, **common),
        staged(tmp_path, slice=[0.6, 1], objective="ppo", seed=3, block_size=40, **common),
    ]
    assert [len(stage.examples) < 100 for stage in stages] == [False, True, True]
    assert len(rows_of(stages[0])) == 20
    for stage in stages:
        expected = set(np.flatnonzero(in_slice(100, stage.manifest["slice"])) + 1)
        assert rows_of(stage) == expected & {example.row for example in stage.examples} != set()
    assert sum(len(rows_of(stage)) for stage in stages) == len(set.union(*map(rows_of, stages)))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": "\n\nHuman: q\n\nAssistant:", "chosen": " a", "rejected": " b"},
        {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"},
        {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]},
    ],
)
def test_pairs_give_a_stage_their_chosen_side_or_their_prompt(tmp_path, row):
    (learnt,), (asked,) = staged(tmp_path, [row]).train, prepared(tmp_path, objective="ppo").train
    (plain,) = prepared(tmp_path, [{"prompt": "q", "completion": "a"}]).train
    assert (learnt.rejected, learnt.labels.tolist()) == (None, plain.labels.tolist())
    assert learnt.input_ids.tolist() == plain.input_ids.tolist()
    assert (asked.input_ids.tolist(), asked.reference) == (
        plain.input_ids[: np.argmax(plain.labels >= 0)].tolist(),
        "a",
    )


def test_a_slice_that_has_moved_has_another_fingerprint(tmp_path):
    rows, settings = numbered(20), {"slice": [0, 0.5], "skip_bad_rows": True}
    before = prepared(tmp_path, [{"prompt": "q", "completion": ""}, *rows], **settings)
    after = prepared(tmp_path, rows, **settings)
    assert before.stores[0].facts["fingerprint"] == after.stores[0].facts["fingerprint"]
    assert before.manifest["fingerprint"] != after.manifest["fingerprint"]
    assert "slice" not in prepared(tmp_path, slice=[0, 1]).manifest


def test_an_empty_slice_and_a_slice_of_text_are_refused(tmp_path):
    assert "holds none of the 3" in refusal(prepared, tmp_path, numbered(3), slice=[0, 0.1])
    assert "plain text" in refusal(
        prepared, tmp_path, [{"text": "a b"}], objective="pretrain", slice=[0, 0.5]
    )
