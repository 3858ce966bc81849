"""`wb doctor`: tells which dtypes are safe, or why a run failed. The work is done in `workbench.doctor`."""

import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from workbench.commands.common.group import command_app
from workbench.commands.common.options import (
    MODEL_HELP,
    Data,
    Json,
    Set,
    Stage,
    load_stages,
    model_named,
    overrides,
)
from workbench.commands.common.output import out, print_json
from workbench.commands.common.progress import Say, tokenizing, working
from workbench.config.root import find_root, runs_folder
from workbench.doctor.report import DoctorReport
from workbench.errors import WorkbenchError
from workbench.findings import Finding, without_code
from workbench.runs.layout import find_run

Model = Annotated[str | None, Argument(metavar="MODEL", help=MODEL_HELP, callback=model_named)]
ModelFlag = Annotated[str | None, Option("--model", hidden=True, callback=model_named)]  # as in wb train
Batches = Annotated[
    int | None,
    Option("--batches", min=1, max=64, metavar="N", help="How many micro-batches to run. Default: up to 4."),
]

app = command_app()


def _report(
    model: str | None,
    data: str | None,
    stage: str | None,
    assignments: list[str] | None,
    batches: int | None,
    say: Say,
) -> DoctorReport:
    """Examine a run, a project or a model. The imports are late, so that bad input is reported at once."""
    from workbench.doctor import case as cases

    progress = tokenizing(say)
    if model and model.startswith("run:"):
        run = find_run(model.removeprefix("run:"), runs_folder())
        if stage:
            raise WorkbenchError("a run has its own settings", where="--stage", fix="Leave it out.")
        if cases.has_replay(run) and data is None:
            from workbench.doctor.replay import replay

            return replay(run, overrides(assignments), say)
        case = cases.of_run(run, overrides(assignments, data=data), progress)
    else:
        first, *later = load_stages(assignments, required=not model, stage=stage, model=model, data=data)
        has_data = bool(find_root()) or ("data", "train") in first.origins
        case = cases.of_project(first, has_data, progress)
        if later:
            message = f"only {first.stage}, the first of {len(later) + 1}, was examined"
            case.notes.append(Finding("note", "stages", message, f"wb doctor --stage {later[0].stage}"))
    from workbench.doctor.examine import examine

    return examine(case, say, batches)


@app.command()
def doctor(
    model: Model = None,
    model_flag: ModelFlag = None,
    data: Data = None,
    stage: Stage = None,
    assignments: Set = None,
    batches: Batches = None,
    every_module: Annotated[bool, Option("--modules", help="List every layer, not the worst.")] = False,
    as_json: Json = False,
) -> None:
    """Tell which dtypes are safe for this model, data and machine.

    Runs a few micro-batches forward and backward in fp32, bf16 and fp16, and compares them module by module.
    Given run:NAME of a run that failed on steps that were not finite, it replays the last one and names
    the cause. Exits with 1 if a dtype that the project may use is unsafe.

    Example: wb doctor HuggingFaceTB/SmolLM2-135M --data chats.jsonl
    """
    if model and model_flag:
        raise WorkbenchError("MODEL is given twice", where="--model", fix="Leave out one of them.")
    with working("Preparing the data") as say:
        report = _report(model or model_flag, data, stage, assignments, batches, say)
    if as_json:
        print_json(asdict(report, dict_factory=without_code))
    else:
        from workbench.views.doctor import report_parts

        for part in report_parts(report, every_module, out.width):
            out.print(part)
    has_error = any(finding.level == "error" for finding in report.findings)
    sys.exit(1 if has_error else 0)
