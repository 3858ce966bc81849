"""`wb eval`."""

import os
from typing import Annotated, Any

from typer import Exit, Option

from workbench.commands.common.group import command_app
from workbench.commands.common.options import AnyModel, Dtype, Json, Set, Step, overrides
from workbench.commands.common.output import out, print_findings, print_json
from workbench.commands.common.progress import tokenizing, working
from workbench.config.project import Override
from workbench.errors import WorkbenchError
from workbench.inference import examples
from workbench.inference.stored_model import find_stored_model
from workbench.views.text import literal, number

app = command_app()

_JUDGED_BY = {
    "score": "its score",
    "implicit_reward": "its implicit reward, against the model that the run began from",
    "log_probability": "the log-probability of the whole answer",
}


def _lines(result: dict[str, Any]) -> list[str]:
    if "loss" in result:
        return [
            f"loss {result['loss']:.4f}, perplexity {number(result['perplexity'], 5)}, "
            f"over {result['tokens']:,} tokens of {result['examples']:,} examples"
        ]
    ties = f"; {result['ties']:,} tied, which count as wrong" * bool(result["ties"])
    judged_by = result["judged_by"]
    lines = [
        f"accuracy {result['accuracy']:.1%} over {result['pairs']:,} pairs, "
        f"mean margin {number(result['margin'])}{ties}",
        f"judged by {_JUDGED_BY.get(judged_by, judged_by.replace('_', ' '))}",
    ]
    if "accuracy_per_token" in result:
        lines[-1] += f"; by its mean per token, {result['accuracy_per_token']:.1%}"
    return lines


@app.command("eval")
def evaluate(
    model: AnyModel,
    data: Annotated[
        str | None,
        Option("--data", metavar="FILE", help="All its rows are used. Default: the held-out rows."),
    ] = None,
    label: Annotated[
        str | None,
        Option("--label", metavar="CLASS", help="A classifier's preferred class. Default: the last of two."),
    ] = None,
    step: Step = None,
    dtype: Dtype = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Measure loss and perplexity; on preference pairs, accuracy. A run brings its own data settings.

    Example: wb eval latest --data test.jsonl
    """
    changes = overrides(assignments, dtype=dtype)
    is_changed = any(change.key[0] in ("data", "seed", "objective") for change in changes)
    if data is not None:
        changes.append(
            Override(("data", "eval"), os.path.abspath(data) if os.path.exists(data) else data, "--data")
        )
    source = find_stored_model(model, changes, step=step, reads_project=True)
    if label is not None and not source.is_classifier:
        raise WorkbenchError(f"{source.name} is not a classifier", where="--label", fix="Leave it out.")
    with working(f"Loading {source.name}") as say:
        if data is None:
            chosen = examples.held_out(source, is_changed, tokenizing(say))
        else:
            chosen = examples.every_row(source, tokenizing(say))
        print_findings(source.findings)
        source.findings.clear()
        from workbench.inference.evaluation import measure

        result = measure(source, chosen, label, say)
    print_findings(source.findings)
    if as_json:
        print_json(result)
    else:
        heading = f"{result['model']} in {result['dtype']}, on {result['data']}"
        out.print(*map(literal, [heading, *_lines(result)]), sep="\n", soft_wrap=True)
    if any(finding.level == "error" for finding in source.findings):
        raise Exit(1)
