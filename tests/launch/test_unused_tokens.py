"""`wb runs prune --cache`."""

import gc
import json

import pytest
from filelock import FileLock

from tests.cli import call
from tests.data.projects import numbered, prepared
from tests.runs.ended import bytes_under, ended_run
from workbench.data.dataset import open_dataset


@pytest.fixture
def prune(tmp_path, monkeypatch, capsys):
    def run(*arguments, expect=0):
        code, out, err = call(monkeypatch, capsys, tmp_path, "runs", "prune", *arguments)
        assert code == expect, out + err
        return json.loads(out) if "--json" in arguments else err + out

    return run


def manifest_of(root, rows):
    manifest = prepared(root, numbered(rows)).manifest
    gc.collect()  # which closes its store
    return manifest


def test_only_tokens_that_nothing_uses_are_cleared(tmp_path, prune):
    cache = tmp_path / ".wb"
    of_run, of_damaged_run, being_written, unused = (manifest_of(tmp_path, rows) for rows in (2, 3, 4, 5))
    of_run_folder, of_damaged_folder, written_folder, unused_folder = (
        cache / each["train"][0]["folder"] for each in (of_run, of_damaged_run, being_written, unused)
    )
    being_read = prepared(tmp_path, numbered(6))
    ended_run(tmp_path, "a", data=of_run)
    job = ended_run(tmp_path, "b", data=of_damaged_run).attempts()[-1].job
    job.write_text(job.read_text()[:-2])
    before = bytes_under(cache / "tokens")

    assert "give --cache" in prune(expect=2)
    assert "Add --yes" in prune("--cache", expect=2)
    prune("a", "--yes")
    assert bytes_under(cache / "tokens") == before
    with FileLock(written_folder.with_suffix(".lock")):
        freed = prune("--cache", "--yes", "--json")["freed_bytes"]
    assert freed == before - bytes_under(cache / "tokens") > 0
    kept = {path for path in (cache / "tokens").iterdir() if path.is_dir()}
    assert kept == {of_run_folder, of_damaged_folder, written_folder, being_read.stores[0].folder}
    assert unused_folder not in kept and open_dataset(of_run, cache).tokenizer_file.is_file()


def test_with_no_run_the_cache_is_emptied_unless_it_is_behind_a_link(tmp_path, prune):
    manifest_of(tmp_path, 2)
    tokens = tmp_path / ".wb/tokens"
    tokens.rename(tmp_path / "shared")
    tokens.symlink_to(tmp_path / "shared")
    assert "behind a link" in prune("--cache", "--yes", expect=2)
    tokens.unlink()
    (tmp_path / "shared").rename(tokens)
    assert "Cleared" in prune("--cache", "--yes") and not any(tokens.iterdir())
    assert "nothing that is unused" in prune("--cache")
