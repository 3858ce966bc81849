"""`wb data`: show the examples, counts and order that a run would train on, without training."""

from typing import Annotated, Any

from typer import Option

from workbench.commands.app import COMMANDS
from workbench.commands.common.group import command_app
from workbench.commands.common.options import Data, Json, Model, Set, Stage, load_stages
from workbench.commands.common.output import out, print_findings, print_json
from workbench.commands.common.progress import preparing_data
from workbench.config.project import Project
from workbench.data.dataset import Dataset, Example
from workbench.data.likeness import likeness
from workbench.data.prepare import check_order, examine
from workbench.data.stats import statistics
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.models.lazy_transformers import forgo_torch
from workbench.models.locate import locate_model
from workbench.views import data as views
from workbench.views import data_preview

MAX_DRAWS_LISTED = 10_000_000

app = command_app(
    name="data",
    no_args_is_help=True,
    help=f"{COMMANDS['data']}\n\nExample: wb data preview --data chats.jsonl --model tiny",
)


def _examine(project: Project, max_examples: int | None = None) -> Dataset:
    """Prepare the data behind a progress display, and print its notes and warnings."""
    forgo_torch()
    with preparing_data() as progress:
        dataset = examine(project, locate_model(project), progress, max_examples)
    print_findings(dataset.findings)
    return dataset


def _load_project(
    assignments: list[str] | None, stage: str | None, data: str | None, model: str | None
) -> Project:
    """Load the stage that was asked for, or else the first. With --data, no wb.yaml is needed."""
    first, *later = load_stages(assignments, required=data is None, stage=stage, data=data, model=model)
    if later:
        others = ", ".join(str(project.stage) for project in later)
        print_findings([Finding("note", "--stage", f"this is stage {first.stage}; the others are {others}")])
    return first


def _as_json(example: Example) -> dict[str, Any]:
    """Describe an example as `wb data preview --json` prints it."""

    def tokens(side: Example) -> dict[str, Any]:
        return {"input_ids": side.input_ids.tolist(), "labels": side.labels.tolist(), "cut": side.cut}

    described: dict[str, Any] = {"row": example.row, "file": example.file, "line": example.line}
    if example.rejected:
        return described | {"chosen": tokens(example), "rejected": tokens(example.rejected)}
    described |= tokens(example)
    if example.reference is not None:
        described["reference"] = example.reference
    if example.is_good is not None:
        described["is_good"] = example.is_good
    return described


@app.command()
def preview(
    rows: Annotated[int, Option("--rows", min=1, metavar="N", help="How many examples to show.")] = 3,
    data: Data = None,
    model: Model = None,
    stage: Stage = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Show the first examples, with the loss mask marked.

    Example: wb data preview --rows 5 --data chats.jsonl
    """
    dataset = _examine(_load_project(assignments, stage, data, model), max_examples=rows)
    examples = dataset.examples[:rows]
    if as_json:
        print_json({"examples": [_as_json(example) for example in examples]})
        return
    for text in data_preview.preview(examples, dataset.tokenizer_file):
        out.print(text, soft_wrap=True)


@app.command()
def stats(
    data: Data = None,
    model: Model = None,
    stage: Stage = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Count rows, tokens and steps, chart the lengths, and name the rows that repeat or contradict others.

    Example: wb data stats --set data.block_size=512
    """
    dataset = _examine(_load_project(assignments, stage, data, model))
    alike = likeness(dataset)
    if as_json:
        print_json(statistics(dataset, alike))
    else:
        out.print(views.statistics(dataset, alike))


@app.command()
def order(
    data: Data = None,
    model: Model = None,
    stage: Stage = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """List the training examples in the order that the run draws them.

    Example: wb data order --set data.global_sample_mapping=true --json
    """
    project = _load_project(assignments, stage, data, model)
    dataset = _examine(project)
    check_order(project, dataset)
    if not as_json:
        out.print(views.order(dataset))
    elif dataset.draws > MAX_DRAWS_LISTED:
        raise WorkbenchError(
            f"the run draws {dataset.draws:,} examples, past the limit of {MAX_DRAWS_LISTED:,} to list",
            fix="List a shorter run, as with --set train.steps=1000.",
        )
    else:
        print_json({"order": [dataset.order[position] for position in range(dataset.draws)]})
