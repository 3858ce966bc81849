"""The outcome of a run's self-check, which is stored as its self-check.json."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from workbench.files import sync, write_text
from workbench.runs.job import SettingsDump
from workbench.runs.layout import Attempt, Run, read_json_if_intact

POLICY = "policy"
"""The name of the model that a run trains, among those that were checked."""


@dataclass(frozen=True)
class FastPath:
    """Which shortcuts a model is run with. Without any, it is run as transformers would run it."""

    packed: bool = True
    """Whether a micro-batch's examples lie end to end, and are not padded."""
    chunked: bool = True
    """Whether logits are computed only where the loss needs them, a chunk at a time."""
    cached: bool = True
    """Whether sampling uses the KV cache."""
    shared: bool = False
    """Whether a packed micro-batch computes only once the prefix that several sequences begin with. Only an
    objective with several sequences to a prompt asks for it, and a run that began without it goes on so."""


@dataclass(frozen=True)
class ModelCheck:
    """What the check decided for one model."""

    path: FastPath
    warnings: list[str] = field(default_factory=list)
    """For each shortcut that was given up, what is done instead and why."""
    differences: dict[str, float] = field(default_factory=dict)
    """By quantity, the relative difference that remains on `path`. Empty if nothing could be compared."""


def path_settings(settings: SettingsDump) -> dict[str, Any]:
    """Return the settings with which the user chooses a path."""
    return {key: settings["train"].get(key) for key in ("packing", "attention")}


@dataclass(frozen=True)
class RunCheck:
    """What the check decided for all of a run's models."""

    settings: dict[str, Any]
    """The `path_settings` under which it decided."""
    models: dict[str, ModelCheck] = field(default_factory=dict)
    """By role. It is empty if the run was begun by the first release, which had no check."""
    quick_kernels: bool = False
    """Whether a CPU with native bf16 takes the kernels of `nn/cpu_bf16.py`. They round differently, so a run
    that began without them goes on so."""

    @property
    def packed(self) -> bool | None:
        """Whether the policy's examples are packed. None if that was not recorded."""
        return self.models[POLICY].path.packed if POLICY in self.models else None

    @property
    def warnings(self) -> list[str]:
        """The warnings of all models, each as a sentence that names its model's role."""
        return [
            f"Self-check of the {role}: {warning}"
            for role, model in self.models.items()
            for warning in model.warnings
        ]

    def write(self, run: Run) -> None:
        """Write the run's self-check.json, so that it outlasts a power cut as a checkpoint does."""
        write_text(run.self_check, json.dumps(asdict(self), indent=2))
        sync(run.path)

    @classmethod
    def read(cls, run: Run) -> "RunCheck | None":
        """Read the run's self-check.json. Return None if there is none, or if it is damaged."""

        def convert(stored: Any) -> RunCheck:
            models = {
                role: ModelCheck(FastPath(**model["path"]), list(model["warnings"]), model["differences"])
                for role, model in stored["models"].items()
            }
            return cls(stored["settings"], models, bool(stored.get("quick_kernels")))

        try:
            return read_json_if_intact(run.self_check, convert)
        except FileNotFoundError:
            return None


def first_release_path(is_packed: bool) -> FastPath:
    """Return the path of a run that recorded none. It chunked its logits only if it was packed."""
    return FastPath(packed=is_packed, chunked=is_packed)


def check_to_keep(attempt: Attempt, settings: SettingsDump) -> RunCheck | None:
    """Return the check whose paths an attempt has to keep, if it starts from a checkpoint.

    None means that the user has asked for another path, by changing one of the `path_settings`.
    """
    kept = RunCheck.read(attempt.run)
    if kept is None:
        jobs = [earlier.job for earlier in attempt.run.attempts() if earlier.number < attempt.number]
        before = read_json_if_intact(jobs[-1], lambda job: job["settings"]) if jobs else None
        kept = RunCheck(path_settings(before or settings))
    return kept if kept.settings == path_settings(settings) else None
