"""What the release learns in each project: every step's numbers, and a digest of the final weights.

`python -m tests.release.golden` trains the release, never the working tree, and writes golden.json.
"""

import hashlib
import json
import platform
import tempfile
from importlib import metadata
from pathlib import Path

from safetensors import deserialize

from tests.release import versions
from tests.release.projects import NAME, PROJECTS, runs_of, write_project

FILE = versions.HERE / "golden.json"
TIMINGS = {"seconds", "time", "phases"}
LIBRARIES = ("torch", "deepspeed", "transformers", "peft", "numpy", "tokenizers")


def machine():
    """Describe what the last bits of a result depend on, other than wb."""
    import torch

    # The maths libraries choose their kernels by the processor's maker, model and instructions.
    fields = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU part")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = sorted({line for line in lines if line.partition(":")[0].strip() in fields})
    return {
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "cpu_digest": hashlib.sha256("\n".join(processor).encode()).hexdigest()[:16],
        "threads": versions.THREADS,
        "python": ".".join(platform.python_version_tuple()[:2]),
        "libc": " ".join(platform.libc_ver()),
        **{name: metadata.version(name) for name in LIBRARIES},
    }


def digest(folder):
    """Hash the names, dtypes, shapes and bits of a model's tensors, however they are spread over files."""
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors.update(deserialize(file.read_bytes()))
    assert tensors, f"{folder} holds no weights"
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor['dtype']} {tensor['shape']}".encode() + bytes(tensor["data"]))
    return total.hexdigest()


def without_timings(metrics):
    """Return a curve with only the metrics that are the same each time that it is trained."""
    return [{key: entry[key] for key in entry if key not in TIMINGS} for entry in metrics]


def result(version, root, run):
    """Return a run's status, its metrics without timings, and a digest of each model that it saved."""
    # In a process of its own, which is quicker than starting server.py for this alone.
    report = json.loads(version.run([*versions.WB, "runs", "show", run, "--json"], root))
    return {
        "status": report["status"],
        "metrics": without_timings(report["metrics"]),
        "weights": {folder.name: digest(folder) for folder in sorted((root / "runs" / run).glob("model*"))},
    }


def results(version, root, project):
    """Return the `result` of each of a project's runs, by name."""
    return {run: result(version, root, run) for run in runs_of(project)}


def train(version, root, project):
    """Train a new project without a break, and return its `results`."""
    version.run([*versions.WB, "train", "--name", NAME], write_project(root, project))
    for run in runs_of(project):
        version.assert_trained(root / "runs" / run, attempt=1)
    return results(version, root, project)


def assert_same_curve(metrics, expected):
    """Compare two curves bit for bit: JSON keeps every digit of a float. A later version may add metrics."""
    assert len(metrics) == len(expected)
    for entry, pinned in zip(metrics, expected, strict=True):
        assert {key: entry.get(key, "missing") for key in pinned} == pinned, f"at step {pinned['step']}"


def assert_same_results(actual, expected):
    """Check that every run finished, with the expected curve and weights."""
    assert list(actual) == list(expected)
    for run, pinned in expected.items():
        assert actual[run]["status"] == "finished", run
        assert_same_curve(actual[run]["metrics"], pinned["metrics"])
        assert actual[run]["weights"] == pinned["weights"], run


def main():
    """Record golden.json."""
    with tempfile.TemporaryDirectory() as folder:
        release = versions.release(Path(folder))
        projects = {project: train(release, Path(folder, project), project) for project in PROJECTS}
    recorded = {"commit": versions.RELEASE, "machine": machine(), "projects": projects}
    FILE.write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main()
