"""`wb predict`: writes a model's completion of each row of a file."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from workbench.commands.common.bar import progress_bar
from workbench.commands.common.generating import BatchSize, MaxNewTokens, Metric, Nproc, changes_of
from workbench.commands.common.group import command_app
from workbench.commands.common.options import AnyModel, Dtype, Json, Set, Step
from workbench.commands.common.output import err, out, print_findings, print_json
from workbench.commands.common.progress import tokenizing, working
from workbench.ds.plan import make_plan
from workbench.errors import WorkbenchError
from workbench.hardware import detect
from workbench.inference.examples import EvaluationSet, every_prompt
from workbench.inference.predictions_file import PredictionsFile, origin_of, refuse_unwritable
from workbench.inference.stored_model import StoredModel, find_stored_model
from workbench.inference.task import Task, check_references, scorers_for
from workbench.scoring.rows import mean_scores
from workbench.scoring.scorers import Scorers
from workbench.views import scores
from workbench.views.text import counted, literal

app = command_app()


def _fill_in(output: PredictionsFile, source: StoredModel, data: EvaluationSet, task: Task) -> None:
    total = len(data.examples)
    if len(output):
        err.print(f"Continuing after {len(output):,} of {counted(total, 'row')}.")
    try:
        with progress_bar(f"Loading {source.name}") as advance:
            from workbench.inference.predicting import fill_in

            fill_in(output, source, data, task, advance)
    except KeyboardInterrupt:
        err.print(
            f"Interrupted, with {len(output):,} of {counted(total, 'row')} kept. The same command continues."
        )
        raise Exit(130) from None


@app.command("predict")
def predict(
    model: AnyModel,
    data: Annotated[str, Option("--data", metavar="FILE", help="The prompts. They need no answers.")],
    out_file: Annotated[
        Path, Option("--out", metavar="FILE", help="The JSON Lines to write, or to continue if unfinished.")
    ],
    metrics: Metric = None,
    max_new_tokens: MaxNewTokens = None,
    step: Step = None,
    dtype: Dtype = None,
    batch_size: BatchSize = None,
    nproc: Nproc = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Complete every prompt of a file, as the model was prompted in training.

    Example: wb predict latest --data new.jsonl --out answers.jsonl
    """
    changes = changes_of(assignments, data, dtype, nproc, max_new_tokens)
    source = find_stored_model(model, changes, step=step, reads_project=True)
    if source.is_classifier:
        message = "a reward model: it scores completions, and writes none"
        raise WorkbenchError(message, where=source.name, fix="Measure it with `wb eval`.")
    refuse_unwritable(out_file)
    dtype = make_plan(source.project, detect())[0].dtype
    with working(f"Loading {source.name}") as say:
        scorers = scorers_for(source, metrics) if metrics else Scorers(source.project, [])
        task = Task(scorers, True, source.project.settings.eval.max_new_tokens, batch_size)
        prompts = every_prompt(source, tokenizing(say))
        source.findings += check_references(scorers, prompts)
    print_findings(source.findings)
    source.findings.clear()
    with PredictionsFile(out_file, origin_of(source, prompts, task, dtype, metrics or [])) as output:
        kept = len(output)
        if kept < len(prompts.examples):
            _fill_in(output, source, prompts, task)
        rows = output.finish()
    print_findings(source.findings)

    means, cut = mean_scores(rows), sum(row.cut for row in rows)
    if as_json:
        names = {"model": source.name, "data": prompts.name, "dtype": dtype, "out": str(out_file)}
        counts = {"examples": len(rows), "kept": kept, "cut": cut, "max_new_tokens": task.max_new_tokens}
        print_json(names | prompts.counts | counts | {"metrics": means})
        return
    written = f"{out_file} has {counted(len(rows), 'completion')} by {source.name} in {dtype}"
    if kept:
        written += f", {kept:,} of them from before"
    if prompts.counts["dropped"]:
        written += f"; {counted(prompts.counts['dropped'], 'row')} of {prompts.name} left out"
    for line in filter(
        None, (written, scores.scores_line(means), scores.cut_line(cut, len(rows), task.max_new_tokens))
    ):
        out.print(literal(line), soft_wrap=True)
