"""Builds the `Dataset` that a project's settings describe, and checks that it suits the objective."""

from hashlib import sha256
from pathlib import Path
from typing import Any

from workbench.config.project import Project
from workbench.config.schema import SourceSettings
from workbench.data import stats
from workbench.data.cache import digest, load_stores
from workbench.data.dataset import Dataset, indices_in_slice
from workbench.data.encoding import Progress
from workbench.data.order import MAX_DRAWS_SHUFFLED_TOGETHER
from workbench.data.report import BLOCK_SIZE_CODES
from workbench.data.sources import DataSource, columns_of, find_source
from workbench.data.store import Store
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.objectives import DataKind, learning_from

_KIND_IN_WORDS: dict[DataKind, str] = {
    "text": "text",
    "conversations": "conversations",
    "pairs": "preference pairs",
    "feedback": "completions that are labelled good or bad",
    "prompts": "prompts without answers",
}


def prepare(project: Project, model: str, progress: Progress | None = None) -> Dataset:
    """Prepare the data for a run, and refuse any that the run could not learn from.

    `model` is a folder or a Hugging Face name, as `locate_model` returns it.
    """
    dataset = _load(project, model, progress, max_examples=None)
    for store in (*dataset.stores, *dataset.eval_stores):
        if misfit := _misfit(project, store):
            raise WorkbenchError.of(misfit)
        _refuse_if_empty(store)
        if store.kind == "text" and project.settings.spec.data_kind != "text":
            message = (
                "plain text has no answers, so every token is trained, "
                f"as under objective: {_objectives_for('text')}"
            )
            fix = "If other columns hold answers, make a prompt and a response of them with data.format."
            dataset.findings.append(Finding("warning", store.name, message, fix))
    check_order(project, dataset)
    return dataset


def examine(
    project: Project, model: str, progress: Progress | None = None, max_examples: int | None = None
) -> Dataset:
    """Prepare the data to be looked at, even if it is empty or of the wrong kind for the objective.

    With `max_examples`, a large source is read only until it has given that many.
    """
    dataset = _load(project, model, progress, max_examples)
    for store in (*dataset.stores, *dataset.eval_stores):
        if misfit := _misfit(project, store):
            message = f"{misfit.message}; `wb train` would refuse it. {misfit.fix}"
            dataset.findings.append(Finding.at("warning", misfit.place, message, code=misfit.code))
    return dataset


def check_order(project: Project, dataset: Dataset) -> None:
    """Refuse data whose training order cannot be worked out: an empty source, or too much to shuffle."""
    for store, indices in dataset.train.parts:
        _refuse_if_empty(store)
        if not len(indices):
            message = f"holds none of the {len(store):,} examples of {store.name}"
            raise WorkbenchError(message, where=project.where("data.slice"), fix="Widen it.")
    if project.settings.data.global_sample_mapping and dataset.draws > MAX_DRAWS_SHUFFLED_TOGETHER:
        raise WorkbenchError(
            f"the run draws {dataset.draws:,} examples, past the limit of {MAX_DRAWS_SHUFFLED_TOGETHER:,} "
            "that can be shuffled together",
            where=project.where("data.global_sample_mapping"),
            fix="Set it to false, or shorten the run.",
        )


def _misfit(project: Project, store: Store) -> Finding | None:
    """Return an error if the objective cannot learn from this kind of data."""
    spec = project.settings.spec
    if store.kind in spec.data_kinds:
        return None
    message = (
        f"holds {_KIND_IN_WORDS[store.kind]}, "
        f"but objective {spec.name} learns from {_KIND_IN_WORDS[spec.data_kind]}"
    )
    fix = _how_to_use(store.kind)
    if (store.kind, spec.data_kind) == ("conversations", "feedback"):
        fix = f"Name the labels in data.columns.label, or set objective: {_objectives_for(store.kind)}."
    elif store.kind == "prompts" and spec.on_policy_setting:
        fix = f"Set {spec.key(spec.on_policy_setting)}: true, which needs none. {fix}"
    elif store.kind == "text" and spec.on_policy_setting:
        fix = f"Set {spec.key(spec.on_policy_setting)}: false."
    return Finding("error", store.name, message, fix, code="wrong_data_kind")


def _objectives_for(kind: DataKind) -> str:
    """Name the objectives that are meant for a kind of data, joined by "or"."""
    return " or ".join(sorted(spec.name for spec in learning_from(kind)))


def _how_to_use(kind: DataKind) -> str:
    """Say which settings would train on a kind of data that the project's objective has refused."""
    suited = _objectives_for(kind)
    imitating = _objectives_for("conversations")
    match kind:
        case "text":
            return f"Set objective: {suited}."
        case "conversations":
            return f"Set objective: {suited}, or name a column to read as plain text in data.columns.text."
        case "feedback":
            return f"Set objective: {suited}; or, to imitate the good ones, {imitating}."
        case "pairs":
            return (
                f"Set objective: {suited}; or, to imitate the chosen answers, {imitating} with "
                "data.columns: {rejected: null}."
            )
        case "prompts":  # more often than not, these are conversations whose completions were not recognised
            return (
                f"If a column holds the answers, set objective: {imitating} "
                "and name it in data.columns.response, or make them with data.format.response."
            )


def _refuse_if_empty(store: Store) -> None:
    if len(store):
        return
    warnings = [finding for finding in store.findings if finding.level == "warning"]
    reasons = "; ".join(warning.message for warning in warnings)
    if any(warning.code in BLOCK_SIZE_CODES for warning in warnings):
        fix = "Raise data.block_size, or shorten the rows."
    else:
        fixes = (warning.fix for warning in warnings if warning.code == "labelled_bad")
        fix = next(fixes, "Is it the right file?")
    raise WorkbenchError(f"no example is left: {reasons}", where=store.name, fix=fix)


def _load(project: Project, model: str, progress: Progress | None, max_examples: int | None) -> Dataset:
    """Tokenize the project's sources or find them in the cache, and gather what there is to say of them."""
    data = project.settings.data
    entries = _entries(project)
    stores, tokenizer_file = load_stores(project, model, find_sources(project), progress, max_examples)
    manifest = _manifest(project, entries, stores, tokenizer_file)

    _, level, reason = stores[0].facts["block_size"]
    findings = [Finding.at(level, project.where("data.block_size"), reason)]
    if data.slice != [0, 1]:
        findings.append(_add_slice(project, stores[: len(entries)], manifest))
    for store in stores:
        findings += store.findings
    dataset = Dataset(manifest, project.cache)
    # Several stores may hold the same note, such as the one about the chat template.
    dataset.findings = [*dict.fromkeys(findings), *_evaluation_findings(project, dataset)]
    return dataset


def _entries(project: Project) -> list[SourceSettings]:
    train = project.settings.data.train
    return [SourceSettings(path=train)] if isinstance(train, str) else train


def find_sources(project: Project) -> list[DataSource]:
    """Find the source for each entry of `data.train`, and after them that of `data.eval`."""
    data = project.settings.data
    entries = _entries(project)
    if len({entry.path for entry in entries}) < len(entries):
        fix = "List it once, and give it a larger weight."
        raise WorkbenchError("lists a source twice", where=project.where("data.train"), fix=fix)
    # One file of pairs can feed a whole pipeline, so a stage that wants conversations takes the chosen
    # sides. Outside a pipeline, pairs under such an objective are more likely a mistake, and are refused.
    forced_columns: dict[Any, Any] = {}
    if project.stage and project.settings.spec.data_kind == "conversations":
        forced_columns = {"rejected": None}
    sources = []
    for entry in entries:
        columns = columns_of(project, entry.path) | forced_columns
        sources.append(find_source(project, "data.train", entry.path, columns))
    if data.eval is not None:
        sources.append(find_source(project, "data.eval", data.eval, columns_of(project) | forced_columns))
    return sources


def _manifest(
    project: Project, entries: list[SourceSettings], stores: list[Store], tokenizer_file: Path
) -> dict[str, Any]:
    """Record all that a `Dataset` is opened from. `stores` are those of `entries`, then of `data.eval`."""
    settings = project.settings
    described = [{"name": store.name, "folder": _path_in_cache(project, store.folder)} for store in stores]
    train = [store | {"weight": entry.weight} for store, entry in zip(described, entries, strict=False)]
    return {
        "fingerprint": digest([store.facts["fingerprint"] for store in stores]),
        "block_size": stores[0].facts["block_size"][0],
        "train": train,
        "eval": described[len(entries) :],
        "tokenizer": _path_in_cache(project, tokenizer_file),
        "seed": settings.seed,
        # A resumed run reads these five back, to get the same tokens from the same files.
        "day": project.day.isoformat(),
        "short_floats": project.short_floats,
        "as_prompted": project.as_prompted,
        "detects_labels": project.detects_labels,
        "corrects_rows": project.corrects_rows,
        **settings.data.model_dump(include={"eval_fraction", "global_sample_mapping"}),
        **settings.train.model_dump(include={"epochs", "steps", "batch_size"}),
    }


def _path_in_cache(project: Project, path: Path) -> str:
    """Return a path relative to the cache, so that the project can be moved.

    What was found in a read-only `.wb/` is outside `project.cache`, and keeps its absolute path.
    """
    cache = project.cache
    return str(path.relative_to(cache) if path.is_relative_to(cache) else path.absolute())


def _add_slice(project: Project, stores: list[Store], manifest: dict[str, Any]) -> Finding:
    """Add `data.slice` to the manifest and its fingerprint, and return a note on how much it takes."""
    where = project.where("data.slice")
    bounds = project.settings.data.slice
    for store in stores:
        if store.kind == "text":
            message = f"{store.name} is plain text, whose blocks run across rows"
            raise WorkbenchError(message, where=where, fix="Give each stage a file of its own.")
    selections = [indices_in_slice(store, bounds) for store in stores]
    # Deleting a skipped row from the file changes no token, but does change which rows the slice holds.
    selection_digests = [sha256(indices.astype("<u8").tobytes()).hexdigest() for indices in selections]
    manifest["slice"] = bounds
    manifest["fingerprint"] = digest([manifest["fingerprint"], selection_digests])
    message = f"takes {sum(map(len, selections)):,} of {sum(map(len, stores)):,} examples"
    return Finding.at("note", where, message)


def _evaluation_findings(project: Project, dataset: Dataset) -> list[Finding]:
    data = project.settings.data
    where = project.where("data.eval" if data.eval else "data.eval_fraction")
    if shared := stats.overlap(dataset):
        message = (
            f"{shared:,} of the rows evaluated on are also trained on, which flatters the evaluation loss"
        )
        return [Finding.at("warning", where, message)]
    if data.eval_fraction and dataset.train and not dataset.eval and not data.eval:
        message = "one example is too few to hold any out, so there is no evaluation"
        return [Finding.at("note", where, message)]
    return []
