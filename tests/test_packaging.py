import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {"workbench": "workbench", "commands": "workbench/commands", "templates": "workbench/templates"}


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in SOURCES:
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def test_the_wheel_holds_every_source_file_and_only_workbench(checkout, tmp_path):
    expected = {
        f"{target}/{path.relative_to(checkout / name)}"
        for name, target in SOURCES.items()
        for path in (checkout / name).rglob("*")
        if path.is_file()
    }
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.real
def test_installed_from_a_git_url_it_trains_with_no_compiler_on_the_path(checkout, tmp_path):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--message", "test"]):
        run(*git, *command)
    run(sys.executable, "-m", "venv", tmp_path / "env")
    programs = tmp_path / "env/bin"
    run(programs / "pip", "install", "--no-deps", f"git+file://{checkout}")
    # The libraries are borrowed from this environment; its editable `workbench` is not.
    packages = next((tmp_path / "env/lib").glob("*/site-packages"))
    (packages / "libraries.pth").write_text(site.getsitepackages()[0])
    bare = {"cwd": tmp_path, "env": {"PATH": "/nonexistent", "HOME": str(tmp_path)}}
    assert run(programs / "python", "-c", "import workbench; print(workbench.__file__)", **bare).startswith(
        str(packages)
    )
    run(programs / "wb", "init", "--model", "tiny", **bare)
    assert "finished" in run(programs / "workbench", "train", "--steps", "2", **bare)
    assert "lm_head.weight" in run(programs / "python", "-m", "workbench", "inspect", "latest", **bare)
