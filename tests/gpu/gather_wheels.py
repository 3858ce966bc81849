"""Gather the wheels for `make test-gpu` and `make bench-gpu` on an offline machine with its own torch."""

import argparse
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).resolve().parents[2]
FOR_TESTS = ["bitsandbytes", "hypothesis", "pytest", "pytest-xdist", "trl"]
WITHOUT_WHEEL = {"deepspeed"}  # published as source, from which pip builds a wheel for any machine
GLIBC_MINORS = range(17, 29)  # pip matches each platform tag exactly


def versions_in(freeze):
    """Return the versions in the output of `pip list --format freeze`, by name."""
    pins = (line.partition("==") for line in freeze.splitlines())
    return {canonicalize_name(name): version.strip() for name, _, version in pins if version}


def is_met(requirement, versions):
    name = canonicalize_name(requirement.name)
    return name == "torch" or (name in versions and requirement.specifier.contains(versions[name], True))


def needs_of(wheel, extras, python):
    with zipfile.ZipFile(wheel) as archive:
        folder = next(path for path in zipfile.Path(archive).iterdir() if path.name.endswith(".dist-info"))
        requirements = [Requirement(line) for line in PathDistribution(folder).requires or []]
    machine = {"python_version": python, "python_full_version": f"{python}.0", "sys_platform": "linux"}
    return [
        need
        for need in requirements
        if not need.marker or any(need.marker.evaluate(machine | {"extra": extra}) for extra in {"", *extras})
    ]


def fetch(names, folder, python, processor):
    def pip(verb, *arguments):
        common = ["--quiet", "--no-deps", "--constraint", ROOT / "constraints.txt"]
        subprocess.run([sys.executable, "-m", "pip", verb, *common, *arguments], check=True)

    if built := names & WITHOUT_WHEEL:
        pip("wheel", "--no-build-isolation", "--wheel-dir", folder, *built)
    if published := names - WITHOUT_WHEEL:
        tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
        platforms = [f"--platform={tag}_{processor}" for tag in tags]
        target = ["--only-binary=:all:", f"--python-version={python}", *platforms]
        pip("download", *target, "--dest", folder, *published)


def gather(folder, python, processor, installed):
    """Follow the requirements level by level, and stop at each that `installed` already meets."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *FOR_TESTS]
    level, followed = [Requirement(line) for line in wanted], set()
    while level := [need for need in level if not is_met(need, installed) and str(need) not in followed]:
        followed |= set(map(str, level))
        fetch({canonicalize_name(need.name) for need in level}, folder, python, processor)
        wheels = {parse_wheel_filename(path.name)[0]: path for path in folder.glob("*.whl")}
        level = [
            further
            for need in level
            for further in needs_of(wheels[canonicalize_name(need.name)], need.extras, python)
        ]
    (folder / "requirements.txt").write_text("\n".join(wanted) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="that machine's version of Python")
    parser.add_argument("--processor", default="x86_64")
    parser.add_argument("--has", type=Path, help="that machine's `pip list --format freeze`")
    asked = parser.parse_args()
    wheels = ROOT / "wheels"
    shutil.rmtree(wheels, ignore_errors=True)
    wheels.mkdir()
    gather(wheels, asked.python, asked.processor, versions_in(asked.has.read_text()) if asked.has else {})
    print(f"{wheels} holds {sum(path.stat().st_size for path in wheels.iterdir()) >> 20} MiB.")
