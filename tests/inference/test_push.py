"""`wb export --push`, through the real huggingface_hub, against a mock of the Hub."""

import socket

import pytest
from huggingface_hub import constants

from tests.inference.mock_hub import TOKEN, Repository, serving_hub
from tests.inference.support import write_llama
from workbench.inference import exporting


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """No other address can be reached from the test, and no token but its own is read."""
    with serving_hub() as hub:
        connect = socket.create_connection

        def connect_to_mock(address, *arguments, **options):
            if "http://{}:{}".format(*address) != hub.address:
                pytest.fail(f"a connection to {address}")
            return connect(address, *arguments, **options)

        monkeypatch.setattr(socket, "create_connection", connect_to_mock)
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # it makes its own connections
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield hub


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("push") / "model")


@pytest.fixture
def export(hub, run, model, tmp_path):
    return lambda *flags, expect=0: run(tmp_path, "export", model, "out", "--no-check", *flags, expect=expect)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_every_file_arrives_in_a_private_repository(hub, export, tmp_path):
    assert export("--push", "ferry", "--json")["pushed"] == f"{hub.address}/me/ferry"
    assert hub.repositories == {"me/ferry": Repository(private=True, files=contents(tmp_path / "out"))}
    assert "model.safetensors" in hub.repositories["me/ferry"].files


def test_it_is_public_only_when_asked(hub, export):
    out, _ = export("--push", "lab/ferry", "--public")
    assert f"Uploaded as public: {hub.address}/lab/ferry" in out
    assert not hub.repositories["lab/ferry"].private


def test_weights_that_would_be_loaded_instead_go_and_other_files_stay(hub, export, tmp_path):
    kept = {"notes.md": b"mine", "model.gguf": b"old"}
    stale = dict.fromkeys(
        ["adapter_config.json", "model-00001-of-00002.safetensors", "model.safetensors"], b"old"
    )
    hub.repositories["me/ferry"] = Repository(private=True, files=kept | stale)
    export("--push", "me/ferry")
    assert hub.repositories["me/ferry"].files == kept | contents(tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "token", "role", "message"),
    [
        (["--push", "me/open"], TOKEN, "write", "me/open exists and is public"),
        (["--push", "closed", "--public"], TOKEN, "write", "me/closed exists and is private"),
        (["--push", "a/b/c"], TOKEN, "write", "'a/b/c' is not a repository's name"),
        (["--push", ""], TOKEN, "write", "'' is not a repository's name"),
        (["--push", "other/ferry"], TOKEN, "write", "other is neither you nor one of your organizations"),
        (["--push", "ferry"], TOKEN, "read", "your token may only read"),
        (["--push", "ferry"], "expired", "write", "cannot log in to Hugging Face"),
        (["--push", "ferry"], "", "write", "you are not logged in"),
        (["--public"], TOKEN, "write", "is only for an upload"),
    ],
)
def test_a_refusal_comes_before_the_work(hub, export, monkeypatch, tmp_path, flags, token, role, message):
    existing = {"me/open": Repository(private=False), "me/closed": Repository(private=True)}
    hub.role, hub.repositories = role, dict(existing)
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(exporting, "export", lambda *_: pytest.fail("the export began"))
    _, err = export(*flags, expect=2)
    assert message in " ".join(err.split())
    assert hub.repositories.keys() == existing.keys()
    assert not (tmp_path / "out").exists()


def test_nothing_goes_to_a_repository_that_became_public_meanwhile(hub, export, monkeypatch, tmp_path):
    write = exporting.export

    def slow_export(*arguments):
        hub.repositories["me/ferry"] = Repository(private=False)
        return write(*arguments)

    monkeypatch.setattr(exporting, "export", slow_export)
    _, err = export("--push", "ferry", expect=1)
    assert "Nothing was uploaded" in " ".join(err.split())
    assert (hub.repositories["me/ferry"].files, hub.large_files) == ({}, {})
    assert (tmp_path / "out/model.safetensors").is_file()


def test_a_failed_upload_keeps_the_export_and_says_how_to_repeat_it(hub, export, run, model, tmp_path):
    hub.is_full = True
    _, err = export("--push", "ferry", expect=1)
    said = " ".join(err.split())
    assert "storage limit reached" in said and "hf upload me/ferry" in said and "--private" in said
    run(tmp_path, "export", model, "again", "--no-check")
    assert contents(tmp_path / "out") == contents(tmp_path / "again")
