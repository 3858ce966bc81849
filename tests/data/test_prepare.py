import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tests.data.model_folders import write_model, write_style
from tests.data.projects import (
    assistant,
    examined,
    findings_of,
    numbered,
    prepared,
    project_of,
    refusal,
    user,
    write_rows,
)
from workbench.config.schema import Settings
from workbench.data import stats
from workbench.data.dataset import open_dataset
from workbench.data.prepare import check_order, prepare
from workbench.data.report import WARNINGS
from workbench.models.locate import locate_model
from workbench.objectives import OBJECTIVES

PAIR = {"prompt": "q", "chosen": "yes", "rejected": "no"}
END = 256


def lines(examples):
    return [example.line for example in examples]


def test_steps_cut_one_stream_into_batches(tmp_path):
    dataset = prepared(tmp_path, numbered(10), run={"epochs": 3, "batch_size": 4})
    batches = [dataset.batch(step) for step in range(1, dataset.steps + 1)]
    assert list(map(len, batches)) == [4] * 7 + [2]
    assert Counter(index for batch in batches for index in batch) == dict.fromkeys(range(10), 3)
    endless = prepared(tmp_path, run={"steps": 10**12, "batch_size": 4})
    assert endless.batch(7) == batches[6] and len(endless.batch(10**12)) == 4
    with pytest.raises(IndexError):
        dataset.batch(9)
    assert "past the limit" in refusal(prepared, tmp_path, run={"steps": 10**12}, global_sample_mapping=True)


def test_the_held_out_rows_follow_the_seed_alone(tmp_path):
    def held(**settings):
        return lines(prepared(tmp_path, numbered(40), eval_fraction=0.2, **settings).eval["rows.jsonl"])

    assert len(held()) == 8 and held() != held(seed=1)
    assert held() == held(global_sample_mapping=True, run={"epochs": 3, "batch_size": 2})
    assert sorted(held() + lines(prepared(tmp_path, eval_fraction=0.2).train)) == list(range(1, 41))


def test_few_rows(tmp_path):
    assert len(prepared(tmp_path, numbered(2), eval_fraction=0.01).eval["rows.jsonl"]) == 1
    dataset = prepared(tmp_path, numbered(1), eval_fraction=0.5)
    assert dataset.eval == {} and "no evaluation" in findings_of(dataset)


def test_sources_mix_by_weight_and_are_evaluated_apart(tmp_path):
    write_rows(tmp_path / "a.jsonl", numbered(10))
    write_rows(tmp_path / "b.jsonl", [{"x": f"x{n}", "y": "y"} for n in range(30)])
    other = {"path": "b.jsonl", "columns": {"prompt": "x", "response": "y"}}
    for sources, expected in (
        ([{"path": "a.jsonl", "weight": 3}, other], [27, 9]),
        (["a.jsonl", other], [9, 27]),
    ):
        dataset = prepared(tmp_path, train=sources, eval_fraction=0.1, run={"batch_size": 36})
        files = Counter(dataset.train[index].file for index in dataset.batch(1))
        assert [files["a.jsonl"], files["b.jsonl"]] == expected
        assert {name: len(held) for name, held in dataset.eval.items()} == {"a.jsonl": 1, "b.jsonl": 3}
    assert "twice" in refusal(prepared, tmp_path, train=["a.jsonl", "a.jsonl"])


def test_a_worker_reopens_a_moved_project_without_its_sources(tmp_path):
    (tmp_path / "old").mkdir()
    dataset = prepared(tmp_path / "old", numbered(9), eval_fraction=0.2)
    manifest, expected = json.loads(json.dumps(dataset.manifest)), dataset.train[3]
    (tmp_path / "old/rows.jsonl").unlink()
    (tmp_path / "old").rename(tmp_path / "new")
    reopened = open_dataset(manifest, tmp_path / "new/.wb")
    assert reopened.batch(1) == dataset.batch(1) and reopened.stop_token_ids == [END]
    assert reopened.train[3].labels.tolist() == expected.labels.tolist()
    assert expected.labels.dtype == expected.input_ids.dtype == np.int64
    assert isinstance(reopened.stores[0].index, np.memmap)
    assert "missing or damaged" in refusal(open_dataset, manifest, tmp_path / "old/.wb")


def test_long_examples_are_truncated_or_dropped_and_counted(tmp_path):
    rows = [{"prompt": "q", "completion": "x" * length} for length in (5, 6, 20)]
    dataset = prepared(tmp_path, rows, block_size=10)
    assert [example.cut for example in dataset.train] == [0, 1, 15]
    assert [example.labels[-1] for example in dataset.train] == [END, *b"xx"]
    assert "2 of 3 rows were truncated" in findings_of(dataset)
    counts = {"rows": 3, "examples": 3, "tokens": 30, "supervised_tokens": 18, "truncated": 2, "dropped": 0}
    assert stats.totals(dataset) == counts | {"skipped": 0}
    dataset = prepared(tmp_path, block_size=10, too_long="drop")
    assert lines(dataset.train) == [1] and stats.totals(dataset)["dropped"] == 2


def test_pairs_and_prompts_are_stored_whole(tmp_path):
    alike = {"prompt": "q", "chosen": "x" * 20 + "a", "rejected": "x" * 20 + "b"}
    dataset = prepared(tmp_path, [alike, PAIR, PAIR | {"rejected": "yes"}], objective="dpo", block_size=10)
    pair = dataset.train[0]
    assert pair.labels.tolist() == [-100] * 4 + [*b"yes", END]
    assert pair.rejected.labels.tolist() == [-100] * 4 + [*b"no", END]
    assert "leaves nothing to learn (line 1)" in findings_of(
        dataset
    ) and "same chosen and rejected" in findings_of(dataset)
    rows = [{"prompt": "q" * 9}, {"prompt": "q", "reference": "é"}, {"prompt": "q"}]
    dataset = prepared(tmp_path, rows, objective="grpo", block_size=10)
    assert [example.reference for example in dataset.train] == ["é", None]


@pytest.mark.parametrize(
    ("objective", "row", "fix"),
    [
        ("sft", PAIR, "{rejected: null}"),
        ("sft", {"prompt": "q"}, "columns.response"),
        ("pretrain", numbered(1)[0], "objective: sft"),
    ],
)
def test_data_that_does_not_fit_the_objective_is_shown_but_not_trained(tmp_path, objective, row, fix):
    assert fix in refusal(prepared, tmp_path, [row], objective=objective)
    dataset = examined(tmp_path, objective=objective)
    assert len(dataset.examples) == 1 and "would refuse" in findings_of(dataset)


@pytest.mark.parametrize(
    ("like", "kind"),
    [("pretrain", "text"), ("sft", "conversations"), ("dpo", "pairs"), ("grpo", "prompts")],
)
def test_a_new_objective_reads_data_as_others_of_its_kind_do(tmp_path, monkeypatch, like, kind):
    # A stage can read this row as any of the four kinds.
    project = replace(project_of(tmp_path, [PAIR | {"text": "abc"}], objective=like), stage="a")
    model = locate_model(project)
    expected = prepare(project, model).manifest["fingerprint"]
    shutil.rmtree(tmp_path / ".wb/tokens")
    monkeypatch.setitem(OBJECTIVES, "seventh", replace(OBJECTIVES[like], name="seventh"))
    settings = Settings.model_construct(**dict(project.settings) | {"objective": "seventh"})
    dataset = prepare(replace(project, settings=settings), model)
    assert (dataset.stores[0].kind, dataset.manifest["fingerprint"]) == (kind, expected)


def test_the_advice_on_a_misfit_names_every_objective_that_suits(tmp_path, monkeypatch):
    assert "Set objective: dpo or reward; or" in refusal(prepared, tmp_path, [PAIR])
    monkeypatch.setitem(OBJECTIVES, "kto", replace(OBJECTIVES["dpo"], name="kto"))
    assert "Set objective: dpo or kto or reward; or" in refusal(prepared, tmp_path)


def test_the_advice_on_an_empty_source_does_not_depend_on_wording(tmp_path, monkeypatch):
    monkeypatch.setitem(WARNINGS, "nothing_left", "lost")
    assert "Raise data.block_size" in refusal(prepared, tmp_path, numbered(2), block_size=2)
    unlearnt = {"messages": [user("q"), assistant("a") | {"weight": 0}]}
    bad = {"messages": [{"role": "block size", "content": "x"}]}
    error = refusal(prepared, tmp_path, [unlearnt, bad], skip_bad_rows=True)
    assert "'block size'" in error and error.endswith("Is it the right file?")


def test_a_store_whose_findings_have_no_code_opens(tmp_path):
    dataset = examined(tmp_path, numbered(2), block_size=2)
    (store,) = dataset.stores
    older = [{key: x[key] for key in ("level", "where", "message", "fix")} for x in store.facts["findings"]]
    (store.folder / "facts.json").write_text(json.dumps(store.facts | {"findings": older}))
    reopened = open_dataset(dataset.manifest, tmp_path / ".wb")
    assert reopened.stores[0].findings == [replace(finding, code="") for finding in store.findings]
    assert "no example is left: 2 of 2 rows" in refusal(check_order, project_of(tmp_path), reopened)


def test_plain_text_under_sft_is_said_to_be_trained_whole(tmp_path):
    assert "warning: rows.jsonl: plain text has no answers" in findings_of(
        prepared(tmp_path, [{"text": "abc"}])
    )


def test_duplicates_and_overlap(tmp_path):
    write_rows(tmp_path / "eval.jsonl", numbered(2) + numbered(3, "other"))
    dataset = prepared(tmp_path, numbered(6) + numbered(3), eval="eval.jsonl", eval_fraction=0.5)
    assert (len(dataset.train), stats.duplicates(dataset), stats.overlap(dataset)) == (9, 3, 2)
    assert "also trained on" in findings_of(dataset)
    assert stats.overlap(prepared(tmp_path, numbered(1) * 10, eval_fraction=0.3)) == 3
    write_rows(tmp_path / "eval.jsonl", [{"text": "second"}])
    assert stats.overlap(prepared(tmp_path, [{"text": "first"}, {"text": "second"}], eval="eval.jsonl")) == 1


def test_rows_that_fail_late_are_bad_rows_too(tmp_path):
    unlearnt = {"messages": [user("q"), assistant("a") | {"weight": 0}]}
    rows = [*numbered(1500), {"prompt": "q", "completion": "\ud83d"}, unlearnt]
    assert "rows.jsonl:1501: holds '\\ud83d', half of a character" in refusal(prepared, tmp_path, rows)
    totals = stats.totals(prepared(tmp_path, skip_bad_rows=True))
    assert [totals[key] for key in ("rows", "examples", "dropped", "skipped")] == [1502, 1500, 2, 1]
    assert "the answer is empty" in refusal(
        prepared, tmp_path, [{"prompt": "q", "completion": ""}], skip_bad_rows=True
    )


def test_models_that_cannot_serve(tmp_path):
    write_rows(tmp_path / "rows.jsonl", numbered(1))
    assert "only 100 embeddings" in refusal(
        prepared, tmp_path, model=write_style(tmp_path / "a", "chatml", config={"vocab_size": 100})
    )
    assert "no EOS token" in refusal(prepared, tmp_path, model=write_model(tmp_path / "b", eos_token=None))
    assert "no file own.jinja" in refusal(prepared, tmp_path, chat_template="own.jinja")
    (tmp_path / "c").mkdir()
    (tmp_path / "c/config.json").write_text('{"model_type": "gpt2"}')
    assert "cannot load the tokenizer" in refusal(prepared, tmp_path, model="c")


def test_a_models_own_code_is_never_run(tmp_path):
    model = write_model(
        tmp_path / "m", config={"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    )
    (tmp_path / "m/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "own code is not run" in refusal(prepared, tmp_path, numbered(1), model=model)
    assert not (tmp_path / "ran").exists()
