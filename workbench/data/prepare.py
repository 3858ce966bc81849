"""From a project's settings to a Dataset."""

from hashlib import sha256
from typing import Any

from workbench.config import schema
from workbench.config.project import Project
from workbench.data import stats
from workbench.data.cache import digest, load_stores
from workbench.data.dataset import Dataset, sliced
from workbench.data.encoding import Progress
from workbench.data.order import MOST_DRAWS_SHUFFLED_TOGETHER
from workbench.data.sources import find_source
from workbench.data.store import Store
from workbench.errors import WorkbenchError
from workbench.findings import Finding

_LEARNS_FROM = {
    "pretrain": ["text"],
    "sft": ["conversations", "text"],
    "reward": ["pairs"],
    "dpo": ["pairs"],
    "ppo": ["prompts"],
    "grpo": ["prompts"],
}
_HOW_TO_USE = {
    "text": "Set objective: pretrain.",
    "conversations": "Set objective: sft, or name a column to read as plain text in data.columns.text.",
    "pairs": "Set objective: dpo or reward; or, to imitate the chosen answers, sft with "
    "data.columns: {rejected: null}.",
    "prompts": "If a column holds the answers, set objective: sft and name it in data.columns.response.",
}


def prepare(project: Project, model: str, progress: Progress | None = None) -> Dataset:
    """The data of a run. Refuses what the run could not learn from."""
    dataset = _load(project, model, progress, None)
    for store in (*dataset.stores, *dataset.eval_stores):
        if problem := _misfit(project, store) or _emptiness(store):
            raise problem
        if (project.settings.objective, store.facts["kind"]) == ("sft", "text"):
            message = "plain text has no answers, so every token is trained, as under objective: pretrain"
            dataset.findings.append(Finding("warning", store.name, message))
    check_order(project, dataset)
    return dataset


def examine(
    project: Project, model: str, progress: Progress | None = None, most: int | None = None
) -> Dataset:
    """The data to look at, whether or not a run could use it. A large source ends after `most` examples."""
    dataset = _load(project, model, progress, most)
    for store in (*dataset.stores, *dataset.eval_stores):
        if problem := _misfit(project, store):
            message = f"{problem.message}; `wb train` would refuse it. {problem.fix}"
            dataset.findings.append(Finding("warning", problem.where, message))
    return dataset


def check_order(project: Project, dataset: Dataset) -> None:
    for store, kept in dataset.train.parts:
        if problem := _emptiness(store):
            raise problem
        if not len(kept):
            message = f"holds none of the {len(store):,} examples of {store.name}"
            raise WorkbenchError(message, where=project.where("data.slice"), fix="Widen it.")
    if project.settings.data.global_sample_mapping and dataset.draws > MOST_DRAWS_SHUFFLED_TOGETHER:
        raise WorkbenchError(
            f"the run draws {dataset.draws:,} examples, past the limit of {MOST_DRAWS_SHUFFLED_TOGETHER:,} "
            "that can be shuffled together",
            where=project.where("data.global_sample_mapping"),
            fix="Set it to false, or shorten the run.",
        )


def _misfit(project: Project, store: Store) -> WorkbenchError | None:
    objective, kind = project.settings.objective, store.facts["kind"]
    if kind in _LEARNS_FROM[objective]:
        return None
    what = {"pairs": "preference pairs", "prompts": "prompts without answers"}
    wanted = _LEARNS_FROM[objective][0]
    message = (
        f"holds {what.get(kind, kind)}, but objective {objective} learns from {what.get(wanted, wanted)}"
    )
    return WorkbenchError(message, where=store.name, fix=_HOW_TO_USE[kind])


def _emptiness(store: Store) -> WorkbenchError | None:
    if len(store):
        return None
    reasons = [finding["message"] for finding in store.facts["findings"] if finding["level"] == "warning"]
    is_length = any("block size" in reason for reason in reasons)
    fix = "Raise data.block_size, or shorten the rows." if is_length else "Is it the right file?"
    return WorkbenchError(f"no example is left: {'; '.join(reasons)}", where=store.name, fix=fix)


def _load(project: Project, model: str, progress: Progress | None, most: int | None) -> Dataset:
    settings, data = project.settings, project.settings.data
    entries = [schema.SourceSettings(path=data.train)] if isinstance(data.train, str) else data.train
    if len({entry.path for entry in entries}) < len(entries):
        fix = "List it once, and give it a larger weight."
        raise WorkbenchError("lists a source twice", where=project.where("data.train"), fix=fix)
    # One file of pairs can feed a whole pipeline. Outside one, sft on pairs is more likely a slip.
    off: dict[Any, Any] = {"rejected": None} if project.stage and settings.objective == "sft" else {}
    sources = [
        find_source(project, "data.train", entry.path, (entry.columns or data.columns) | off)
        for entry in entries
    ]
    if data.eval is not None:
        sources.append(find_source(project, "data.eval", data.eval, data.columns | off))
    stores, tokenizer = load_stores(project, model, sources, progress, most)
    block_size, level, reason = stores[0].facts["block_size"]
    described = [{"name": s.name, "folder": str(s.folder.relative_to(project.cache))} for s in stores]
    manifest = {
        "fingerprint": digest([store.facts["fingerprint"] for store in stores]),
        "block_size": block_size,
        "train": [about | {"weight": entry.weight} for about, entry in zip(described, entries, strict=False)],
        "eval": described[len(entries) :],
        "tokenizer": str(tokenizer.relative_to(project.cache)),
        "seed": settings.seed,
        "day": project.day.isoformat(),
        "short_floats": project.short_floats,
        **data.model_dump(include={"eval_fraction", "global_sample_mapping"}),
        **settings.train.model_dump(include={"epochs", "steps", "batch_size"}),
    }
    findings = [Finding.at(level, project.where("data.block_size"), reason)]
    if data.slice != [0, 1]:
        findings += _slice(project, stores[: len(entries)], manifest)
    dataset = Dataset(manifest, project.cache)
    findings += [Finding(**finding) for store in stores for finding in store.facts["findings"]]
    dataset.findings = [*dict.fromkeys(findings), *_evaluation_findings(project, dataset)]
    return dataset


def _slice(project: Project, stores: list[Store], manifest: dict[str, Any]) -> list[Finding]:
    where, bounds = project.where("data.slice"), project.settings.data.slice
    if text := next((store for store in stores if store.facts["kind"] == "text"), None):
        message = f"{text.name} is plain text, whose blocks run across rows"
        raise WorkbenchError(message, where=where, fix="Give each stage a file of its own.")
    chosen = [sliced(store, bounds) for store in stores]
    # A skipped row that is taken out of the file moves the slice, though it changes no token.
    places = [sha256(indices.astype("<u8").tobytes()).hexdigest() for indices in chosen]
    manifest |= {"slice": bounds, "fingerprint": digest([manifest["fingerprint"], places])}
    return [
        Finding.at("note", where, f"takes {sum(map(len, chosen)):,} of {sum(map(len, stores)):,} examples")
    ]


def _evaluation_findings(project: Project, dataset: Dataset) -> list[Finding]:
    data = project.settings.data
    where = project.where("data.eval" if data.eval else "data.eval_fraction")
    if shared := stats.overlap(dataset):
        message = (
            f"{shared:,} of the rows evaluated on are also trained on, which flatters the evaluation loss"
        )
        return [Finding.at("warning", where, message)]
    if data.eval_fraction and dataset.train and not dataset.eval and not data.eval:
        return [
            Finding.at("note", where, "one example is too few to hold any out, so there is no evaluation")
        ]
    return []
