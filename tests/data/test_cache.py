import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from tests.data.model_folders import unmarked_template, write_model
from tests.data.projects import numbered, prepared, project_of, refusal, told, write_rows
from workbench.data import cache
from workbench.data.encoding import Encoder
from workbench.data.prepare import examine, prepare
from workbench.models.config import model_config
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
    assert encoded == ["rows.jsonl"] and told(first) == told(second)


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
    start = examine(project, locate_model(project), most=3)
    assert len(start.examples) < 3500 and "only the start was read" in told(start)
    assert len(prepare(project, locate_model(project), lambda _, rows: progress.append(rows)).train) == 3500
    assert progress == [0, 1024, 2048, 3072]


def test_the_hub_is_asked_for_a_configuration_once(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"vocab_size": 7}')
    download = Mock(return_value=tmp_path / "config.json")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert [model_config(project_of(tmp_path), "asked/once") for _ in range(2)] == [{"vocab_size": 7}] * 2
    assert download.call_count == 1
