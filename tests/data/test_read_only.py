"""Commands in a project that cannot be written to."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.cli import COMMAND, wb
from tests.data.projects import numbered, prepared, write_rows

# Mounts the first argument read-only over itself, and runs the rest in the same folder as before.
MOUNT = 'mount --bind "$0" "$0" && mount -o remount,ro,bind "$0" && cd "$PWD" && exec "$@"'


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "project"
    write_rows(root / "rows.jsonl", numbered(20))
    (root / "wb.yaml").write_text("model: tiny\ndtype: fp32\ndata:\n  train: rows.jsonl\n")
    return root


@pytest.fixture
def user_cache(tmp_path):
    return tmp_path / "cache/wb"


@pytest.fixture
def run_read_only(root, user_cache):
    """Runs a command in the project, with the project or one folder of it read-only. Returns its stdout."""

    def run(*command, folder=root):
        paths = [folder, *folder.rglob("*")]
        modes = [path.stat().st_mode for path in paths]
        prefix = []
        if os.geteuid() == 0:  # root ignores permissions
            mounting = ["unshare", "-m", "sh", "-c", MOUNT, str(folder)]
            unprivileged = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
            prefix = next(filter(works, (mounting, unprivileged)), None)
            if prefix is None:
                pytest.skip("root can neither mount nor give up its capabilities here")
        try:
            for path, mode in zip(paths, modes, strict=True):
                path.chmod(mode & ~0o222)
            assert subprocess.run([*prefix, "touch", folder / "probe"], capture_output=True).returncode
            result = subprocess.run(
                [*prefix, *command],
                cwd=root,
                env=os.environ | {"XDG_CACHE_HOME": str(user_cache.parent)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
        finally:
            for path, mode in zip(paths, modes, strict=True):
                path.chmod(mode)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def works(prefix):
    return shutil.which(prefix[0]) and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0


def stores_in(cache):
    return [path.parent for path in cache.glob("tokens/*/facts.json")]


def test_with_no_cache_of_its_own_a_project_uses_the_users(run_read_only, user_cache):
    assert json.loads(run_read_only(*COMMAND, "data", "stats", "--json"))["rows"] == 20
    assert "⟦a0<|end|>⟧" in run_read_only(*COMMAND, "data", "preview")
    assert len(stores_in(user_cache)) == 1


@pytest.mark.parametrize("folder", [".", ".wb/tokens"])
def test_a_read_only_cache_is_read_and_what_it_lacks_goes_to_the_users(
    root, run_read_only, user_cache, folder
):
    prepared(root)
    stats = [*COMMAND, "data", "stats", "--json"]
    assert json.loads(run_read_only(*stats, folder=root / folder))["tokens"] == 180
    assert stores_in(user_cache) == []
    assert (
        json.loads(run_read_only(*stats, "--set", "data.block_size=8", folder=root / folder))["tokens"] == 160
    )
    assert len(stores_in(user_cache)) == len(stores_in(root / ".wb")) == 1


def test_a_runs_tokens_reopen_from_a_read_only_cache_without_their_source(root, run_read_only):
    manifest = prepared(root).manifest
    (root / "rows.jsonl").unlink()
    script = (
        "from workbench.config.project import load\n"
        "from workbench.data.dataset import reopen_dataset\n"
        f"print(len(reopen_dataset(load(), {manifest!r}).train))"
    )
    assert run_read_only(sys.executable, "-c", script) == "20\n"


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_eval_doctor_and_chat(root, run_read_only, lora_rank):
    wb("train", "--name", "a", "--steps=1", "--set=samples.every=0", f"--set=lora.rank={lora_rank}", cwd=root)
    expected = json.loads(wb("eval", "a", "--json", cwd=root).stdout)
    assert json.loads(run_read_only(*COMMAND, "eval", "a", "--json")) == expected
    shutil.rmtree(root / ".wb")
    assert json.loads(run_read_only(*COMMAND, "eval", "a", "--json")) == expected
    assert "rows.jsonl" in run_read_only(*COMMAND, "doctor")
    assert run_read_only(*COMMAND, "chat", "tiny", "--prompt", "hi", "--max-new-tokens", "4")
