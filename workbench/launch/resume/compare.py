"""Check that a resumed run's data, models, optimizer and files are still those that it began with.

Equal settings do not show this: a file can change under the same name.
"""

import json
from typing import Any

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.launch.inputs import RunInputs
from workbench.runs.job import Job, WeightsIdentity
from workbench.runs.layout import Run, read_json
from workbench.runs.reader import RunReader

_SAVED_SECTIONS = ("optimizer", "fp16", "data_types")
"""The sections of DeepSpeed's JSON that a checkpoint overrules when it is loaded."""


class InputsChangedError(WorkbenchError):
    """The run's checkpoints were trained on other data, other models or another optimizer."""


def compare_inputs(earlier: RunReader, inputs: RunInputs) -> list[Finding]:
    """Raise `InputsChangedError` if the run cannot continue on `inputs`, or list the harmless changes."""
    job, project = earlier.job, inputs.project
    _require_same_data(job, inputs)
    findings = _compare_models(job, inputs)
    _require_same_optimizer(earlier.run, inputs)
    findings += edited_files(job, inputs)
    if not inputs.is_for_other_machine:
        findings += _compare_machines(job, inputs)
    if job.steps != inputs.dataset.steps and project.settings.data.global_sample_mapping:
        message = "another length reshuffles all epochs, so examples will not be drawn equally often"
        findings.append(Finding.at("warning", project.where("data.global_sample_mapping"), message))
    return findings


def edited_files(job: Job, inputs: RunInputs) -> list[Finding]:
    """Warn of each edited template or scorer. It is not refused, as the edit may mend a failure."""
    before = job.extras.get("files", {})
    return [
        Finding("warning", name, "edited since the run last read it")
        for name, digest in inputs.extras["files"].items()
        if name in before and before[name] != digest
    ]


def _require_same_data(job: Job, inputs: RunInputs) -> None:
    project, manifest = inputs.project, inputs.dataset.manifest
    fix = "Put back the files that it began with, its chat template too, or start a new run."
    weights_before = [source["weight"] for source in job.data["train"]]
    weights_now = [source["weight"] for source in manifest["train"]]
    if job.data["fingerprint"] != manifest["fingerprint"] or weights_before != weights_now:
        message = "the data or its tokenization has changed, so the run's place in it is unknown"
        raise InputsChangedError(message, where=project.where("data.train"), fix=fix)

    spec = project.settings.spec
    text_before = job.extras.get("pretrain", {}).get("fingerprint")
    text_now = inputs.extras.get("pretrain", {}).get("fingerprint")
    if spec.mixed_text_setting and text_before != text_now:
        where = project.where(spec.key(spec.mixed_text_setting))
        raise InputsChangedError("has changed since the run began", where=where, fix=fix)

    # The fingerprint covers the prompts' tokens, which do not show how the template ends a completion.
    if "stop_token_ids" in job.extras and job.extras["stop_token_ids"] != inputs.extras.get("stop_token_ids"):
        message = "completions would end at other tokens than those that the run began with"
        raise InputsChangedError(message, where=project.where("data.chat_template"), fix=fix)


def _compare_models(job: Job, inputs: RunInputs) -> list[Finding]:
    fix = "Put back the model that it began with, or start a new run."
    if job.model_digest != inputs.model_digest:
        message = "its config.json is not the one that the run began with"
        raise InputsChangedError(message, where=inputs.project.where("model"), fix=fix)
    findings = []
    for key, now in inputs.extras.get("frozen", {}).items():
        before = job.extras.get("frozen", {}).get(key)
        if before is None:
            continue
        where = inputs.project.where(key)
        if _weights_differ(before, now):
            message = "its weights are not those that the run began with, and no checkpoint holds them"
            raise InputsChangedError(message, where=where, fix=fix)
        # Only a warning, since an edit of the model card makes a new revision too.
        if before["revision"] and before["revision"] != now["revision"]:
            message = f"the run began with revision {before['revision']}, and it has been updated since"
            findings.append(Finding.at("warning", where, message, "If its weights changed, start a new run."))
    return findings


def _weights_differ(before: WeightsIdentity, now: WeightsIdentity) -> bool:
    """Return whether two digests disagree. One that could not be taken proves nothing."""
    pairs = [(before["weights"], now["weights"]), (before["adapter"], now["adapter"])]
    return any(old and new and old != new for old, new in pairs)


def _require_same_optimizer(run: Run, inputs: RunInputs) -> None:
    before = read_json(run.deepspeed_json, dict)
    now = json.loads(json.dumps(inputs.deepspeed))  # a copy, with the types that the file would give
    for config in (before, now):
        del config["optimizer"]["params"]["lr"]  # wb sets it at every step, and a fork may change it
    for section in _SAVED_SECTIONS:
        if before.get(section) != now.get(section):
            raise InputsChangedError(
                f"DeepSpeed's `{section}` has changed, and the checkpoint would overrule it",
                where=run.deepspeed_json,
                fix="Put back deepspeed.template and deepspeed.overrides, or start a new run.",
            )


def _compare_machines(job: Job, inputs: RunInputs) -> list[Finding]:
    """Note each change of library version, GPUs or number of ranks. Any of them changes the rounding."""
    before: dict[str, Any] = {
        **job.environment["versions"],
        "ranks": job.plan["world_size"],
        "GPUs": job.environment["gpus"],
    }
    now: dict[str, Any] = {
        **inputs.environment["versions"],
        "ranks": inputs.plan.world_size,
        "GPUs": inputs.environment["gpus"],
    }
    return [
        Finding("note", name, f"was {before.get(name)}, and is now {value}: results agree only to rounding")
        for name, value in now.items()
        if before.get(name) != value
    ]
