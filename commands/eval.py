"""`wb eval`: measures a model's loss, or its accuracy on preference pairs."""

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
    "log_probability": "the log-probability of the whole completion",
}
"""Explains the values of `judged_by`. One that is not here is printed by its own name."""
_KEYS_THAT_CHOOSE_ROWS = ("data", "seed", "objective")


def _result_lines(result: dict[str, Any]) -> list[str]:
    heading = f"{result['model']} in {result['dtype']}, on {result['data']}"
    if "loss" in result:
        loss = (
            f"loss {result['loss']:.4f}, perplexity {number(result['perplexity'], 5)}, "
            f"over {result['tokens']:,} tokens of {result['examples']:,} examples"
        )
        return [heading, loss]
    accuracy = (
        f"accuracy {result['accuracy']:.1%} over {result['pairs']:,} pairs, "
        f"mean margin {number(result['margin'])}"
    )
    if result["ties"]:
        accuracy += f"; {result['ties']:,} tied, which count as wrong"
    judged_by = result["judged_by"]
    method = f"judged by {_JUDGED_BY.get(judged_by, judged_by.replace('_', ' '))}"
    if "accuracy_per_token" in result:
        method += f"; by its mean per token, {result['accuracy_per_token']:.1%}"
    return [heading, accuracy, method]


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
    data_is_overridden = any(change.key[0] in _KEYS_THAT_CHOOSE_ROWS for change in changes)
    if data is not None:
        # A run's own project may be elsewhere, so a path from the current folder is made absolute.
        file = os.path.abspath(data) if os.path.exists(data) else data
        changes.append(Override(("data", "eval"), file, "--data"))
    source = find_stored_model(model, changes, step=step, reads_project=True)
    if label is not None and not source.is_classifier:
        raise WorkbenchError(f"{source.name} is not a classifier", where="--label", fix="Leave it out.")
    with working(f"Loading {source.name}") as say:
        if data is None:
            evaluation_set = examples.held_out(source, data_is_overridden, tokenizing(say))
        else:
            evaluation_set = examples.every_row(source, tokenizing(say))
        print_findings(source.findings)  # before the slow part, in case the user wants to interrupt it
        source.findings.clear()
        from workbench.inference.evaluation import measure

        result = measure(source, evaluation_set, label, say)
    print_findings(source.findings)
    if as_json:
        print_json(result)
    else:
        for line in _result_lines(result):
            out.print(literal(line), soft_wrap=True)
    if any(finding.level == "error" for finding in source.findings):
        raise Exit(1)
