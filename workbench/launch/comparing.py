"""Whether the data, models and files of a resumed run are still those that it began with."""

import json

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.launch.draft import Draft
from workbench.runs.job import Job
from workbench.runs.layout import Run, read_json


def compare(before: Job, run: Run, draft: Draft) -> list[Finding]:
    """Raises if the run cannot go on as the draft."""
    _require_same_data(before, draft)
    findings = _compare_models(before, draft)
    _require_same_optimizer(run, draft)
    findings += [*edited_files(before, draft.job), *_compare_machines(before, draft.job)]
    if before.steps != draft.job.steps and draft.project.settings.data.global_sample_mapping:
        message = "another length reshuffles all epochs, so examples will not be drawn equally often"
        findings.append(Finding.at("warning", draft.project.where("data.global_sample_mapping"), message))
    return findings


def _require_same_data(before: Job, draft: Draft) -> None:
    now, where = draft.job, draft.project.where
    fix = "Put back the files that it began with, its chat template too, or start a new run."
    weights = [[source["weight"] for source in job.data["train"]] for job in (before, now)]
    if before.data["fingerprint"] != now.data["fingerprint"] or weights[0] != weights[1]:
        message = "the data or its tokenization has changed, so the run's place in it is unknown"
        raise WorkbenchError(message, where=where("data.train"), fix=fix)
    if len({job.extras.get("pretrain", {}).get("fingerprint") for job in (before, now)}) > 1:
        raise WorkbenchError("has changed since the run began", where=where("ppo.pretrain_data"), fix=fix)
    # A prompt's tokens do not show how its answer is to end.
    if before.extras.get("stop_token_ids") not in (None, now.extras.get("stop_token_ids")):
        message = "answers would end at other tokens than those that the run began with"
        raise WorkbenchError(message, where=where("data.chat_template"), fix=fix)


def _compare_models(before: Job, draft: Draft) -> list[Finding]:
    findings, fix = [], "Put back the model that it began with, or start a new run."
    if before.model_digest != draft.job.model_digest:
        message = "its config.json is not the one that the run began with"
        raise WorkbenchError(message, where=draft.project.where("model"), fix=fix)
    for key, now in draft.job.extras.get("frozen", {}).items():
        then, where = before.extras.get("frozen", {}).get(key, now), draft.project.where(key)
        if any(then[part] and now[part] not in (None, then[part]) for part in ("weights", "adapter")):
            message = "its weights are not those that the run began with, and no checkpoint holds them"
            raise WorkbenchError(message, where=where, fix=fix)
        if then["revision"] and then["revision"] != now["revision"]:  # which an edited model card changes too
            message = f"the run began with revision {then['revision']}, and it has been updated since"
            findings.append(Finding.at("warning", where, message, "If its weights changed, start a new run."))
    return findings


def _require_same_optimizer(run: Run, draft: Draft) -> None:
    then, now = read_json(run.deepspeed_json, dict), json.loads(json.dumps(draft.deepspeed))
    for config in (then, now):
        del config["optimizer"]["params"]["lr"]
    for key in ("optimizer", "fp16", "data_types"):
        if then.get(key) != now.get(key):
            raise WorkbenchError(
                f"DeepSpeed's `{key}` has changed, and the checkpoint would overrule it",
                where=run.deepspeed_json,
                fix="Put back deepspeed.template and deepspeed.overrides, or start a new run.",
            )


def edited_files(before: Job, now: Job) -> list[Finding]:
    """Not refused, since the edit may mend what made the run fail."""
    then = before.extras.get("files", {})
    return [
        Finding("warning", name, "edited since the run last read it")
        for name, digest in now.extras.get("files", {}).items()
        if then.get(name, digest) != digest
    ]


def _compare_machines(before: Job, after: Job) -> list[Finding]:
    then, now = (
        job.environment["versions"] | {"ranks": job.plan["world_size"], "GPUs": job.environment["gpus"]}
        for job in (before, after)
    )
    return [
        Finding("note", name, f"was {then.get(name)}, and is now {value}: results agree only to rounding")
        for name, value in now.items()
        if then.get(name) != value
    ]
