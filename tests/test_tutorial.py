import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli import wb_json


@pytest.mark.slow
def test_the_tutorials_commands_run_as_written(pytestconfig, tmp_path):
    blocks = re.findall(
        r"```sh\n(.*?)```", (pytestconfig.rootpath / "docs/tutorial.md").read_text(), re.DOTALL
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", "".join(blocks)],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "killed by SIGKILL" in done.stderr
    assert "▶ resumed" in done.stdout
    first, slower = (wb_json("runs", "show", name, cwd=tmp_path / "lesson") for name in ("first", "slower"))
    assert [entry["step"] for entry in first["metrics"]] == list(range(1, first["steps"] + 1))
    assert first["metrics"][-1]["loss"] < first["metrics"][0]["loss"] / 4
    assert first["metrics"][-1]["loss"] < slower["metrics"][-1]["loss"]
    assert wb_json("runs", "show", "aligned", cwd=tmp_path / "preferences")["objective"] == "dpo"
    assert (tmp_path / "my-model/model.safetensors").is_file()
    assert re.fullmatch(r"\d+ weeks are \d+ days\.", done.stdout.splitlines()[-1])
