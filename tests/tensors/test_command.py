import csv
import io
import json
import math
import shlex
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.cli import COMMAND, wb, wb_json
from tests.tensors.support import assert_describes
from workbench.models.weights import locate_weights


@pytest.fixture
def folder(tmp_path):
    save_file({"ln.weight": torch.ones(768, dtype=torch.bfloat16)}, tmp_path / "good.safetensors")
    torch.save(
        {"ln.weight": torch.full((768,), math.nan), "big": torch.tensor([1e5, 1e-9])}, tmp_path / "bad.pt"
    )
    return tmp_path


def test_json_beside_a_broken_project(folder):
    (folder / "wb.yaml").write_text("model: [")
    row = {"name": "ln.weight", "shape": [768], "dtype": "bfloat16", "count": 768, "mean": 1, "std": 0}
    assert wb_json("inspect", "good.safetensors", "--check", cwd=folder) == {
        "tensors": [row | {"min": 1, "max": 1, "zeros": 0, "nan": 0, "inf": 0}],
        "total": {"tensors": 1, "parameters": 768, "bytes": 1536},
        "findings": [],
    }


def test_only_check_makes_an_error_fail(folder):
    assert "holds NaN: ln.weight" in wb("inspect", "bad.pt", cwd=folder).stdout
    flags = ("--check", "--cast", "fp16", "--diff", "good.safetensors", "--sort", "nan", "--reverse")
    spoilt, big = wb_json("inspect", "bad.pt", *flags, cwd=folder, expect=1)["tensors"]
    assert (spoilt["mean"], spoilt["relative_change"], spoilt["changed"]) == (None, None, 768)
    assert (big["overflow"], big["underflow"]) == (1, 1)


def test_names_stay_text(tmp_path):
    names = ["[bold]a[/]", "b\x1b[2J", "=1+1", "c\nd", "e\ud800"]
    torch.save({name: torch.tensor([-1.5, math.inf]) for name in names}, tmp_path / "x.pt")
    for columns in ("80", "200"):
        table = wb("inspect", "x.pt", cwd=tmp_path, env={"FORCE_COLOR": "1", "COLUMNS": columns}).stdout
        assert "[bold]a[/]" in table and r"b\x1b[2J" in table and r"c\nd" in table and "\x1b[2J" not in table
    rows = list(csv.DictReader(io.StringIO(wb("inspect", "x.pt", "--csv", cwd=tmp_path).stdout)))
    assert [row["name"] for row in rows] == ["'=1+1", "[bold]a[/]", r"b\x1b[2J", r"c\nd", r"e\ud800"]
    assert (rows[0]["mean"], rows[0]["shape"], rows[0]["inf"]) == ("-1.5", "[2]", "1")
    assert {row["name"] for row in wb_json("inspect", "x.pt", cwd=tmp_path)["tensors"]} == set(names)


def test_an_ascii_terminal(tmp_path):
    torch.save({"é": torch.ones(1)}, tmp_path / "x.pt")
    assert r"\xe9" in wb("inspect", "x.pt", cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"}).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing.pt", "nothing.pt: no such file"),
        ("latest", "no run 'latest'"),
        ("bad.pt --sort meen", "Did you mean mean?"),
        ("bad.pt --sort overflow", "Add --cast"),
        ("bad.pt --cast int4", "cannot cast to 'int4'"),
        ("bad.pt --filter wieght", "Did you mean weight?"),
        ("bad.pt --state master", "not a DeepSpeed checkpoint"),
        ("bad.pt --step 3", "not a run"),
        ("bad.pt --json --csv", "not allowed with"),
        ("bad.pt --tui", "needs a terminal"),
    ],
)
def test_bad_usage(folder, arguments, message):
    result = wb("inspect", *arguments.split(), cwd=folder, expect=2)
    assert message in result.stderr and not result.stdout


def test_a_model_that_cannot_be_downloaded(tmp_path):
    result = wb("inspect", "some/model", cwd=tmp_path, expect=2, env={"HF_HUB_OFFLINE": "1"})
    assert "some/model: not a file, folder or run, and Hugging Face cannot be reached" in result.stderr


@pytest.mark.parametrize(
    ("line", "needed", "spared"),
    [
        ("inspect tiny", "numpy", "torch textual"),
        ("inspect bad.pt", "numpy", "torch textual pydantic"),
        ("inspect good.safetensors --filter ln --sort max --state weights --json", "numpy", "torch pydantic"),
        ("inspect good.safetensors --step 3", "numpy", "torch pydantic"),
        ("inspect --help", "workbench.commands.inspect", "numpy pydantic"),
        ("--help", "typer", "rich pydantic workbench.commands.inspect workbench.commands.train"),
    ],
)
def test_only_what_is_needed_is_imported(folder, line, needed, spared):
    script = (
        "import atexit, sys, workbench.commands.app as app\n"
        "atexit.register(lambda: print(*sys.modules))\n"
        "app.main()"
    )
    command = [sys.executable, "-c", script, *line.split()]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == (2 if "--step" in line else 0), result.stderr  # a file has no steps
    imported = set(result.stdout.splitlines()[-1].split())
    assert needed in imported and not imported & set(spared.split())


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("--json x.pt", "a-1 b c"),
        ("x.pt --json --json --filter=b --filter c", "b c"),
        ("--filter -1 x.pt --json", "a-1"),
        ("x.pt --json --filter=", "a-1 b c"),
        ("x.pt --sort nothing --sort=MEAN --state=weights --json", "c b a-1"),
        ("--json -- -x.pt", "a-1 b c"),
        ("-1 --json --filter -1", "a-1"),
        ("'-the file.pt' --json", "a-1 b c"),
    ],
)
def test_ways_to_write_the_arguments(tmp_path, line, names):
    tensors = {"a-1": torch.tensor(3.0), "b": torch.tensor(2.0), "c": torch.tensor(1.0)}
    for name in ("x.pt", "-x.pt", "-1", "-the file.pt"):
        torch.save(tensors, tmp_path / name)
    document = json.loads(wb("inspect", *shlex.split(line), cwd=tmp_path).stdout)
    assert [row["name"] for row in document["tensors"]] == names.split()


@pytest.mark.parametrize("flags", [[], ["--json"], ["--csv"]])
def test_a_closed_pipe_ends_the_command_quietly(tmp_path, flags):
    save_file({f"t{index}": torch.ones(1) for index in range(5000)}, tmp_path / "x.safetensors")
    command = [*COMMAND, "inspect", "x.safetensors", *flags]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_a_finding_has_only_its_documented_keys(folder):
    (finding,) = wb_json("inspect", "bad.pt", cwd=folder)["findings"]
    assert list(finding) == ["level", "where", "message", "fix", "file", "line"]


def test_importing_workbench_imports_nothing_heavy():
    code = "import sys, workbench; print({'numpy', 'torch', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.real
@pytest.mark.parametrize(
    "name",
    ["distilbert/distilgpt2", "openai-community/gpt2", "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M"],
)
def test_real_models_by_name(tmp_path, name):
    rows = wb_json("inspect", name, "--check", cwd=tmp_path)["tensors"]
    tensors = load_file(locate_weights(name))
    assert {row["name"] for row in rows} == tensors.keys()
    for row in rows:
        assert_describes(row, tensors[row["name"]])
