"""`wb eval`: measures a model's loss and scores its completions, or compares several models row by row."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from workbench.commands.common.bar import progress_bar
from workbench.commands.common.generating import BatchSize, MaxNewTokens, Metric, Nproc, changes_of
from workbench.commands.common.group import command_app
from workbench.commands.common.options import Dtype, Json, Set, Step, overrides
from workbench.commands.common.output import out, print_findings, print_json
from workbench.commands.common.progress import tokenizing, working
from workbench.config.project import Override
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference.blame.rows import can_blame_row
from workbench.inference.examples import EvaluationSet
from workbench.inference.predictions_file import refuse_other_contents
from workbench.inference.same_rows import lead_of, same_rows
from workbench.inference.stored_model import StoredModel, find_stored_model
from workbench.inference.task import Task, fit_to_data, scorers_for
from workbench.models.weights import find_weights
from workbench.runs.layout import Run, StepChoice
from workbench.scoring.classes import class_report
from workbench.scoring.comparison import Comparison, compare
from workbench.scoring.rows import LOSS, ScoredRow, comparable_scores, write_rows
from workbench.views import scores
from workbench.views.text import counted, literal

if TYPE_CHECKING:
    from workbench.inference.evaluation import Measurement

app = command_app()

_KEYS_THAT_CHOOSE_ROWS = ("data", "seed", "objective")


def _find_models(references: Sequence[str], changes: list[Override], step: Any) -> list[StoredModel]:
    """Find each model. `step` is for those that are runs, and an error if none is."""
    are_runs = [step is None or isinstance(find_weights(reference), Run) for reference in references]
    return [
        find_stored_model(
            reference, changes, step=step if is_run or not any(are_runs) else None, reads_project=True
        )
        for reference, is_run in zip(references, are_runs, strict=True)
    ]


def _take_findings(sources: Sequence[StoredModel], seen: set[Finding]) -> None:
    """Print what has come up since the last call. Models that read one file have its findings in common."""
    for source in sources:
        print_findings(finding for finding in dict.fromkeys(source.findings) if finding not in seen)
        seen.update(source.findings)


def _measure_all(sources: list[StoredModel], sets: list[EvaluationSet], task: Task) -> "list[Measurement]":
    with progress_bar(f"Loading {sources[0].name}") as advance:
        from workbench.inference.evaluation import BY_LOG_PROBABILITY, judge_of, measure

        judges = [judge_of(source) for source in sources]
        # Accuracies by two kinds of reward would differ even for the same weights.
        if (
            len({judge for judge, source in zip(judges, sources, strict=True) if not source.is_classifier})
            > 1
        ):
            judges = [judge_of(source) if source.is_classifier else BY_LOG_PROBABILITY for source in sources]
        return [
            measure(source, data, task, judge, advance)
            for source, data, judge in zip(sources, sets, judges, strict=True)
        ]


def _compare_all(results: "list[Measurement]") -> dict[str, list[Comparison]]:
    """Set each later model against the first, by each score and by the loss."""
    first, *later = results
    metrics = comparable_scores(*(result.rows for result in results))
    metrics += [LOSS] if LOSS in first.summary else []
    return {metric: [_compare(result, first, metric) for result in later] for metric in metrics}


def _compare(result: "Measurement", first: "Measurement", metric: str) -> Comparison:
    comparison = compare(result.rows, first.rows, metric)
    if result.is_finite and first.is_finite:
        return comparison
    unknown = float("nan")
    return replace(comparison, difference=unknown, low=unknown, high=unknown, verdict="not comparable")


def _short_names(sources: Sequence[StoredModel]) -> list[str]:
    """Name a run's model by the run, and any other by its last part, unless two names would be the same."""
    names = []
    for source in sources:
        last_part = Path(source.name).name
        if source.run:
            names.append(source.run.name if last_part == "model" else f"{source.run.name} {last_part}")
        else:
            names.append(last_part or source.name)
    return names if len(set(names)) == len(names) else [source.name for source in sources]


def _print_lines(*lines: str) -> None:
    for line in lines:
        out.print(literal(line), soft_wrap=True)


def _print_comparison(names: list[str], results: "list[Measurement]") -> None:
    summaries = [result.summary for result in results]
    count = len(results[0].rows)
    dtypes = " and ".join(dict.fromkeys(summary["dtype"] for summary in summaries))
    _print_lines(f"{counted(count, 'example')} in {dtypes}, from {summaries[0]['data']}", "")
    out.print(scores.comparison_table(names, summaries, _compare_all(results)))
    _print_lines("", f"Each change is against {names[0]}, row by row.")
    for name, summary in zip(names, summaries, strict=True):
        if "judged_by" in summary:
            _print_lines(f"{name}: {scores.judged_by_line(summary['judged_by'])}")
        if "cut" in summary:
            _print_lines(f"{name}: {scores.cut_line(summary['cut'], count, summary['max_new_tokens'])}")


def _print_cases(result: "Measurement", name: str | None, metric: str | None, limit: int) -> None:
    """Print the classes and some wrong cases, under the model's `name` if one is needed."""
    report = class_report(result.rows)
    classes = scores.classes_table(report) if report else None
    wrong = scores.wrong_cases(result.rows, metric, limit) if metric else None
    if name and (classes or wrong):
        out.print()
        out.rule(literal(name, "bold"), align="left", style="dim")
    for part in filter(None, (classes, wrong)):
        out.print()
        out.print(part)


def _suggest_blame(source: StoredModel, typed: str, step: StepChoice | None, row: ScoredRow) -> None:
    """Print the command that traces a wrong case to the training rows, if `wb blame` would take it."""
    if can_blame_row(source, row.file, row.line):
        words = ["wb", "blame", typed, "--row", f"{row.file}:{row.line}"]
        words += [] if step is None else ["--step", str(step)]
        _print_lines(
            "", "To find the training rows that taught the first of these:", f"  {shlex.join(words)}"
        )


@app.command("eval")
def evaluate(
    models: Annotated[
        list[str],
        Argument(
            metavar="RUN|MODEL...",
            help="A run, latest, a checkpoint, a folder, a Hugging Face name, or tiny. "
            "Further ones are compared with the first.",
        ),
    ],
    data: Annotated[
        str | None,
        Option("--data", metavar="FILE", help="All its rows are used. Default: the held-out rows."),
    ] = None,
    metrics: Metric = None,
    predictions: Annotated[
        Path | None,
        Option(
            "--predictions", metavar="FILE", help="Write each row's completion and scores, as JSON Lines."
        ),
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    wrong: Annotated[int, Option("--wrong", metavar="N", min=0, help="How many wrong cases to show.")] = 3,
    label: Annotated[
        str | None,
        Option("--label", metavar="CLASS", help="A classifier's preferred class. Default: the last of two."),
    ] = None,
    step: Step = None,
    dtype: Dtype = None,
    batch_size: BatchSize = None,
    nproc: Nproc = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Measure loss and task scores, or compare models. A run brings its own data settings and metrics.

    Example: wb eval HuggingFaceTB/SmolLM2-135M-Instruct latest --metric exact
    """
    data_is_overridden = any(change.key[0] in _KEYS_THAT_CHOOSE_ROWS for change in overrides(assignments))
    sources = _find_models(models, changes_of(assignments, data, dtype, nproc, max_new_tokens), step)
    lead = lead_of(sources)
    if label is not None and not any(source.is_classifier for source in sources):
        raise WorkbenchError(f"{lead.name} is not a classifier", where="--label", fix="Leave it out.")
    if predictions:
        refuse_other_contents(predictions)
    settings = lead.project.settings.eval
    with working(f"Loading {lead.name}") as say:
        scorers = scorers_for(lead, metrics or [])
        task = Task(scorers, bool(scorers.names or predictions), settings.max_new_tokens, batch_size, label)
        sets = same_rows(sources, data is not None, data_is_overridden, tokenizing(say))
        task = fit_to_data(task, sources, sets[0], is_asked=bool(metrics))
    findings: set[Finding] = set()
    _take_findings(sources, findings)  # before the slow part, in case the user wants to interrupt it
    results = _measure_all(sources, sets, task)
    _take_findings(sources, findings)
    if predictions:
        write_rows(predictions, [row for result in results for row in result.rows])

    if as_json and len(results) == 1:
        print_json(results[0].summary)
    elif as_json:
        by_model = zip(*_compare_all(results).values(), strict=True)
        comparisons = [comparison.to_json() for of_model in by_model for comparison in of_model]
        print_json({"models": [result.summary for result in results], "comparisons": comparisons})
    else:
        names = task.scorers.names
        metric = settings.best_by if settings.best_by in names else next(iter(names), None)
        if len(results) == 1:
            _print_lines(*scores.summary_lines(results[0].summary))
            _print_cases(results[0], None, metric, wrong)
        else:
            short_names = _short_names(sources)
            _print_comparison(short_names, results)
            _print_cases(results[-1], short_names[-1], metric, wrong)
        if metric and wrong and (wrong_rows := scores.wrong_rows(results[-1].rows, metric)):
            _suggest_blame(sources[-1], models[-1], step, wrong_rows[0])
    if any(finding.level == "error" for finding in findings):
        raise Exit(1)
