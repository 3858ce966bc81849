import csv
import io
import math
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.cli import wb, wb_json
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


def test_only_check_makes_a_fault_fail(folder):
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


@pytest.mark.parametrize("target", ["tiny", "bad.pt"])
def test_neither_torch_nor_textual_is_imported(folder, target):
    log = wb("inspect", target, cwd=folder, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "textual"}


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
