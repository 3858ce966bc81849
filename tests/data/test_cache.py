import inspect
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.data.model_folders import unmarked_template, write_model
from tests.data.projects import findings_of, numbered, prepared, project_of, refusal, write_rows
from workbench.config.schema import keys_with
from workbench.config.traits import KEEPS_TOKENS, SHAPES_TOKENS
from workbench.data import cache, tokenizer
from workbench.data.encoding import Encoder
from workbench.data.prepare import examine, prepare
from workbench.models.adapters import base_of
from workbench.models.config import model_config, model_limits, tokenizer_source
from workbench.models.locate import locate_model


@pytest.fixture
def encoded(monkeypatch):
    """The names of the sources that have been tokenized."""
    names, encode = [], Encoder.encode

    def recording(self, source, *arguments):
        names.append(source.name)
        encode(self, source, *arguments)

    monkeypatch.setattr(Encoder, "encode", recording)
    return names


def test_a_second_start_tokenizes_nothing_and_says_the_same(tmp_path, encoded):
    first = prepared(tmp_path, numbered(20), block_size=7)
    second = prepared(tmp_path, numbered(20), block_size=7, seed=3, global_sample_mapping=True)
    assert encoded == ["rows.jsonl"] and findings_of(first) == findings_of(second)


def test_an_edit_that_keeps_size_and_time_is_noticed(tmp_path):
    before, path = prepared(tmp_path, numbered(2, "q")), tmp_path / "rows.jsonl"
    times = path.stat()
    write_rows(path, numbered(2, "r"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert prepared(tmp_path).manifest["fingerprint"] != before.manifest["fingerprint"]


def test_whatever_changes_the_tokens_is_noticed(tmp_path):
    model, seen = write_model(tmp_path / "m"), []

    def note(**settings):
        seen.append(prepared(tmp_path, numbered(2), model=model, **settings).manifest["fingerprint"])

    note()
    note(train_on_prompt=True)
    note(columns={"prompt": "completion", "response": "prompt"})
    write_model(tmp_path / "m", eos_token="<|im_end|>")
    note()
    write_model(tmp_path / "m", unmarked_template("chatml"))
    note()
    for style in ("llama3", "gemma"):
        (tmp_path / "own.jinja").write_text(unmarked_template(style))
        note(chat_template="own.jinja")
    assert len(set(seen)) == len(seen)


OTHER_VALUES = {
    "data.train": [{"path": "rows.jsonl", "weight": 2}],
    "data.slice": [0, 0.5],
    "data.eval": "eval.jsonl",
    "data.eval_fraction": 0.5,
    "data.columns": {"input": None},
    "data.format": {"prompt": "Q: {{ prompt }}"},
    "data.system": "Be brief.",
    "data.encoding": "cp1252",
    "data.skip_bad_rows": True,
    "data.chat_template": "plain",
    "data.chat_template_kwargs": {"enable_thinking": False},
    "data.split_turns": True,
    "data.add_tokens": ["<new>"],
    "data.train_on_prompt": True,
    "data.too_long": "drop",
    "data.block_size": 64,
    "data.global_sample_mapping": True,
}


def store_of(project):
    return prepare(project, locate_model(project)).stores[0].folder


@pytest.mark.parametrize("key", sorted(keys_with(SHAPES_TOKENS) | keys_with(KEEPS_TOKENS)))
def test_a_setting_gives_a_new_store_only_if_it_shapes_the_tokens(tmp_path, key):
    write_rows(tmp_path / "eval.jsonl", numbered(2, "e"))
    project = project_of(tmp_path, numbered(8))
    changed = project.changed({key: OTHER_VALUES[key]})
    assert changed.value(key) != project.value(key)
    assert (store_of(changed) != store_of(project)) == (key in keys_with(SHAPES_TOKENS))


def test_objectives_share_a_store_only_if_they_read_rows_alike(tmp_path):
    pairs = [{"prompt": "q", "chosen": "a", "rejected": "b"}]
    dpo, reward, ppo = (store_of(project_of(tmp_path, pairs, objective=x)) for x in ("dpo", "reward", "ppo"))
    assert dpo == reward != ppo


@pytest.mark.parametrize(
    ("objective", "row", "stores"), [("sft", numbered(1)[0], 2), ("pretrain", {"text": "abc"}, 1)]
)
def test_the_day_matters_only_where_a_template_writes_it(tmp_path, objective, row, stores):
    (tmp_path / "dated.jinja").write_text('{{ strftime_now("%d") }}' + tokenizer.built_in_template("plain"))
    for template, expected in (("plain", 1), ("dated.jinja", stores)):
        project = project_of(tmp_path, [row], objective=objective, chat_template=template)
        assert len({store_of(replace(project, day=date(2001, 2, day))) for day in (3, 4)}) == expected


def test_the_key_covers_the_code_that_decides_tokens():
    deciding = [Encoder, tokenizer.load_tokenizer, model_limits, tokenizer_source, base_of]
    templates = Path(tokenizer.__file__).parent.glob("*.jinja")
    assert {*(Path(inspect.getfile(code)) for code in deciding), *templates} <= set(cache.code_files())


def test_code_in_a_subfolder_is_in_the_key_and_bytecode_is_not(tmp_path, monkeypatch):
    code = shutil.copytree(Path(cache.__file__).parent, tmp_path / "code")
    (code / "formats/__pycache__").mkdir(parents=True)
    (code / "formats/new.py").write_text("A = 1")
    monkeypatch.setattr(cache, "_CODE_FOLDERS", (code,))
    project = project_of(tmp_path, numbered(2))
    before = store_of(project)
    (code / "formats/__pycache__/new.pyc").write_text("compiled")
    assert store_of(project) == before
    (code / "formats/new.py").write_text("A = 2")
    assert store_of(project) != before


def test_starts_at_the_same_time_write_once(tmp_path, encoded):
    project = project_of(tmp_path, numbered(500))
    model = locate_model(project)
    Encoder(project, model)  # transformers' lazy imports are not safe from several threads
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(lambda _: prepare(project, model), range(3)))
    assert encoded == ["rows.jsonl"] and [len(dataset.train) for dataset in datasets] == [500] * 3


def test_a_damaged_store_is_made_again(tmp_path):
    store = prepared(tmp_path, numbered(3)).stores[0]
    expected = store[2].input_ids.tolist()
    os.truncate(store.folder / "tokens.bin", 8)
    assert prepared(tmp_path).train[2].input_ids.tolist() == expected


def test_a_file_that_changes_while_it_is_read_leaves_no_store(tmp_path):
    project = project_of(tmp_path, numbered(3))
    error = refusal(
        prepare, project, locate_model(project), lambda *_: write_rows(tmp_path / "rows.jsonl", numbered(1))
    )
    assert "changed while it was being read" in error
    assert not [path for path in (tmp_path / ".wb/tokens").iterdir() if path.is_dir()]


def test_a_preview_of_a_large_file_stops_early_and_is_not_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_LARGE_BYTES", 1000)
    project, progress = project_of(tmp_path, numbered(3500)), []
    start = examine(project, locate_model(project), max_examples=3)
    assert len(start.examples) < 3500 and "only the start was read" in findings_of(start)
    assert len(prepare(project, locate_model(project), lambda _, rows: progress.append(rows)).train) == 3500
    assert progress == [0, 1024, 2048, 3072]


def test_the_hub_is_asked_for_a_configuration_once(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"vocab_size": 7}')
    download = Mock(return_value=tmp_path / "config.json")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert [model_config(project_of(tmp_path), "asked/once") for _ in range(2)] == [{"vocab_size": 7}] * 2
    assert download.call_count == 1
