"""Models on Hugging Face: fetched before the job, and held to the commit that the run began with."""

import json
import shutil
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.cli import wb, wb_json
from tests.projects import create, project_at, write_project
from workbench.errors import WorkbenchError
from workbench.launch.cluster import Cluster
from workbench.launch.decide import LaunchSpec
from workbench.launch.prepare import prepare_launch
from workbench.models import config, hub, tiny
from workbench.models.adapters import base_of
from workbench.runs.outcome import Outcome

OLD, NEW = "a" * 40, "b" * 40


def publish(folder, seed):
    """Write the built-in model with the weights of this seed, in two shards."""
    shutil.copytree(tiny.materialise(folder.parent / ".built", seed), folder)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        held = {name: tensor for name, tensor in tensors.items() if shards[name] == shard}
        save_file(held, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return tensors


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An offline cache with two commits of own/model, and a function that moves its main branch."""
    repository = tmp_path / "hub/models--own--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/v1").write_text(OLD)
    for seed, commit in enumerate((OLD, NEW)):
        publish(repository / "snapshots" / commit, seed)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def move_main(commit):
        (repository / "refs/main").write_text(commit)
        config._snapshot_folder.cache_clear()
        return repository / "snapshots" / commit

    move_main(NEW)
    yield move_main
    config._snapshot_folder.cache_clear()


def launch(root, model):
    return prepare_launch(LaunchSpec(project_at(write_project(root), {"model": model}), "a"), Cluster())


@pytest.mark.parametrize(("revision", "commit"), [("", NEW), ("@v1", OLD), (f"@{OLD}", OLD)])
def test_a_run_records_the_commit_that_it_got(cache, tmp_path, revision, commit):
    job = launch(tmp_path, f"own/model{revision}").job
    assert (job.model, job.revision) == (f"own/model@{commit}", commit)


def test_every_role_keeps_its_commit_when_the_branch_moves(cache, tmp_path):
    for commit in (NEW, OLD):
        snapshot = cache(commit)
        scorer = tmp_path / "hub/models--own--scorer/snapshots" / commit
        shutil.copytree(snapshot, scorer)
        as_classifier = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "score"}}
        stored = json.loads((scorer / "config.json").read_text())
        (scorer / "config.json").write_text(json.dumps(stored | as_classifier))
    branch = tmp_path / "hub/models--own--scorer/refs/main"
    branch.parent.mkdir()
    branch.write_text(OLD)
    settings = {"model": "own/model", "objective": "grpo", "grpo.reward_model": "own/scorer"}
    attempt = create(project_at(write_project(tmp_path), settings), "a")
    Outcome("stopped").write(attempt.outcome)

    cache(NEW)
    branch.write_text(NEW)
    for name in ("a", "fork"):
        job = prepare_launch(LaunchSpec.continuing(attempt.run, [], name), Cluster()).job
        assert (job.model, job.extras["reward_model"]) == (f"own/model@{OLD}", f"own/scorer@{OLD}")


@pytest.mark.parametrize("missing", ["model.safetensors.index.json", "model-00002-of-00002.safetensors"])
def test_weights_that_are_not_cached_are_missed_at_once_and_for_the_true_reason(cache, tmp_path, missing):
    (cache(NEW) / missing).unlink()
    with pytest.raises(WorkbenchError, match=r"the weights of own/model.*HF_HUB_OFFLINE is set") as raised:
        launch(tmp_path, "own/model")
    assert f"hf download own/model --revision {NEW}" in raised.value.fix


@pytest.mark.parametrize("name", ["own/model@", "own/model@../x", "own/model@a@b", "own/model@a b"])
def test_a_revision_that_is_no_name_is_refused(tmp_path, name):
    with pytest.raises(WorkbenchError, match="is not a folder"):
        launch(tmp_path, name)


def test_a_folder_may_have_an_at_sign(tmp_path, monkeypatch):
    (tmp_path / "a@b").mkdir()
    monkeypatch.chdir(tmp_path)
    assert [hub.split_revision(name)[1] for name in ("a@b", "/c@d", "c@refs/pr/1")] == [
        None,
        None,
        "refs/pr/1",
    ]


@pytest.mark.parametrize(("revision", "base"), [(OLD, f"own/model@{OLD}"), ("a-trainer", "own/model")])
def test_an_adapter_names_its_bases_commit(tmp_path, revision, base):
    stored = {"base_model_name_or_path": "own/model", "revision": revision}
    (tmp_path / "adapter_config.json").write_text(json.dumps(stored))
    assert base_of(str(tmp_path)) == base


class Hub(BaseHTTPRequestHandler):
    """Serves /own/model/resolve/REVISION/FILE from the server's `folder`, with the Hub's headers."""

    def do_GET(self):
        revision, _, name = unquote(self.path).removeprefix("/own/model/resolve/").partition("/")
        commit = self.server.main if revision == "main" else revision
        path = Path(self.server.folder, commit, name)
        if commit not in (OLD, NEW):
            is_file = self.path.startswith("/own/model/resolve/")
            status, headers, body = (
                404,
                {"X-Error-Code": "RevisionNotFound" if is_file else "EntryNotFound"},
                b"",
            )
        elif path.is_file():
            body = path.read_bytes()
            status, headers = 200, {"X-Repo-Commit": commit, "ETag": f'"{sha1(body).hexdigest()}"'}
        else:
            status, headers, body = 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_run_is_fetched_on_the_login_node_and_keeps_its_base_to_the_end(tmp_path):
    root = write_project(tmp_path / "project")
    old, new = (publish(tmp_path / "served" / commit, seed) for seed, commit in enumerate((OLD, NEW)))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.main = tmp_path / "served", OLD
        threading.Thread(target=server.serve_forever, daemon=True).start()
        online = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
        }
        flags = ["--model=own/model", "--set=lora={rank: 2, targets: [q_proj]}", "--steps=2", "--name=a"]
        said = wb("train", *flags, "--slurm", "--print", cwd=root, env=online).stderr
        assert "Downloading own/model, file 1 of 2" in said
        said = wb("train", "--model=own/model@gone", cwd=root, env=online, expect=2).stderr
        assert "has no revision gone" in " ".join(said.split())

        wb("train", *flags, "--no-tui", cwd=root, env=online | {"HF_HUB_OFFLINE": "1"})
        adapter = json.loads((root / "runs/a/model/adapter_config.json").read_text())
        assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("own/model", OLD)

        server.main = NEW
        wb("export", "a", "out", cwd=root, env=online)
        server.shutdown()
    exported = load_file(root / "out/model.safetensors")
    name = "model.embed_tokens.weight"
    assert np.array_equal(exported[name], old[name]) and not np.array_equal(old[name], new[name])
    assert not (tmp_path / "hub/models--own--model/snapshots" / NEW).exists()
    assert OLD in json.dumps(wb_json("runs", "list", cwd=root))


@pytest.mark.real
def test_a_real_model_can_be_named_by_its_commit(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    job = launch(tmp_path, name).job
    assert hub.COMMIT.fullmatch(job.revision)
    assert hub.cached_file(job.model, "model.safetensors")
    assert launch(tmp_path, f"{name}@{job.revision}").job.model == job.model
