"""Finds weights on disk from what a user typed: a path, a run, a Hugging Face name, or `tiny`.

It serves commands such as `wb inspect`, which take more than a model: also a single file, or a checkpoint.
"""

import os
from pathlib import Path

from workbench.config.root import runs_folder
from workbench.errors import WorkbenchError, nearest
from workbench.models import hub
from workbench.runs.layout import Run, StepChoice, find_run, list_runs, lookup_run

_WHAT_TO_GIVE = "Give a checkpoint's file or folder, a run, a Hugging Face name, or tiny."
_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".json")


def weights_of_run(run: Run, step: StepChoice | None, needs_optimizer: bool = False) -> Path:
    """Return the folder of a run's weights at `step`.

    With no step, return its final model. If there is none, or the optimizer's state is needed, return its
    newest checkpoint, or else the newest step that it keeps as weights alone.
    """
    if step is None and not needs_optimizer and run.model.is_dir():
        return run.model
    # Imported here, so that `wb inspect` of a file or a finished run starts without the run's reader.
    from workbench.runs.best import no_checkpoint_error, weights_at

    if step is None:
        step = max(run.checkpoints() or run.kept_weights(), default=None)
    if step is None:
        raise no_checkpoint_error(run)
    return weights_at(run, step, needs_optimizer)


def _download(name: str, fix: str) -> Path:
    """Download only a Hub model's weight files. Return the single file, or the index of the shards."""
    from workbench.tensors.shards import WEIGHT_FILES

    try:
        if path := hub.download_weights(name, WEIGHT_FILES):
            return path
        cause = "its repository has no weights that wb reads"
    except WorkbenchError:
        raise
    except Exception as error:  # the Hub client lets its HTTP library's own errors through
        cause = "the download failed: " + " ".join(str(error).split())[:300]
        if explained := hub.explain(error, name):
            cause, fix = explained[0], f"{fix} {explained[1]}"
    raise WorkbenchError(f"not a file, folder or run, and {cause}", where=name, fix=fix)


def _find_by_name(name: str) -> Run | Path:
    """Resolve a name that is not an existing path."""
    # Imported here: a path needs no project, and the settings' schema is slow to import.
    from workbench.config import project
    from workbench.models.locate import locate_model

    runs = runs_folder()
    if name == "tiny":
        # The project, if there is one, gives the seed and the cache.
        with_tiny = project.load([project.Override(("model",), name, flag=name)], required=False)
        return Path(locate_model(with_tiny))
    if name == "latest" or name.startswith("run:"):
        return find_run(name.removeprefix("run:"), runs)
    if name and (run := lookup_run(name, runs)):
        return run
    match = nearest(name, [run.name for run in list_runs(runs)])
    fix = f"Did you mean the run {match}?" if match else _WHAT_TO_GIVE
    looks_like_path = name.endswith(_FILE_SUFFIXES) or name.startswith("runs/")
    if looks_like_path or not hub.HUB_NAME.fullmatch(name):
        raise WorkbenchError("no such file, folder or run", where=name or "''", fix=fix)
    return _download(name, fix)


def find_weights(reference: str, step: StepChoice | None = None) -> Run | Path:
    """Return the run, or the file or folder, that `reference` names. Only a run can have a `step`.

    A path that exists wins over a run of that name, and a run wins over a model on Hugging Face.
    """
    found: Run | Path = Path(os.path.expanduser(reference))
    if not reference or not os.path.lexists(str(found)):
        found = _find_by_name(reference)
    if isinstance(found, Path) and os.path.isfile(Run(found).marker):
        found = Run(found)
    if isinstance(found, Path) and step is not None:
        raise WorkbenchError(
            "not a run", where=reference, fix="Leave out --step, and give that step's folder."
        )
    return found


def locate_weights(reference: str, *, step: StepChoice | None = None, needs_optimizer: bool = False) -> Path:
    """Return the file or folder that `reference` names. For a run, `weights_of_run` chooses the folder."""
    found = find_weights(reference, step)
    return weights_of_run(found, step, needs_optimizer) if isinstance(found, Run) else found
