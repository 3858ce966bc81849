"""`wb blame`: ranks a run's training rows by what they taught, and proves it by training without them."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from workbench.commands.common.bar import progress_bar
from workbench.commands.common.follow import Interrupts, print_lines, print_report
from workbench.commands.common.generating import Nproc, changes_of
from workbench.commands.common.group import command_app
from workbench.commands.common.options import Dtype, Json, Run, Step, require_utf8
from workbench.commands.common.output import err, out, print_findings, print_json
from workbench.commands.common.progress import preparing_data
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference.blame.rows import BlamedRow, TrainedRows, random_rows, require_traceable
from workbench.inference.export_record import common_system_prompt
from workbench.inference.stored_model import StoredModel, find_stored_model
from workbench.launch import rerun
from workbench.launch.create import create_attempt
from workbench.launch.process.spawn import start_supervisor
from workbench.runs.reader import RunReader
from workbench.views import blame as view
from workbench.views.row_texts import RowTexts
from workbench.views.text import literal

if TYPE_CHECKING:
    from workbench.inference.blame.scores import Response

app = command_app()


def _check_flags(
    prompt: str | None, row: str | None, response: str | None, system: str | None, verify: bool
) -> None:
    if system is not None and prompt is None:
        raise WorkbenchError("goes with --prompt", where="--system", fix="Leave it out, or give --prompt.")
    if prompt is not None and row is not None:
        raise WorkbenchError("names a prompt, and so does --prompt", where="--row", fix="Give one of them.")
    for flag, is_given in {"--response": response is not None, "--verify": verify}.items():
        if is_given and prompt is None and row is None:
            raise WorkbenchError("needs a prompt", where=flag, fix="Give --prompt too.")
    for flag, text in {"--prompt": prompt, "--response": response}.items():
        if text is not None and not require_utf8(text, flag).strip():
            raise WorkbenchError("is empty", where=flag, fix="Give its text.")


def _system_prompt(source: StoredModel, rows: TrainedRows, given: str | None) -> str | None:
    """Return the system prompt for --prompt: the given one, or else the one that an export would record."""
    if given is None:
        return common_system_prompt(rows.examples) or source.project.settings.data.system
    if all(store.kind == "text" for store in rows.dataset.stores):
        message = "this model continues plain text, and has no roles"
        raise WorkbenchError(message, where="--system", fix="Put the text in the prompt.")
    return require_utf8(given, "--system")


def _train_without(rows: TrainedRows, masked: Sequence[int]) -> RunReader:
    """Train the rerun up to the blamed step, unless an earlier call has. Exit if it does not get there."""
    run = rerun.run_without(rows.reader, masked, rows.step)
    if run.attempts() and (earlier := RunReader(run)).is_live:
        print_lines(earlier, err)
    if not (run.attempts() and rerun.has_weights_at(RunReader(run), rows.step)):
        with preparing_data() as progress:
            prepared = rerun.prepare_rerun(rows.reader, masked, rows.step, progress)
        print_findings(prepared.findings)
        attempt = create_attempt(prepared)
        interrupts = Interrupts(attempt)
        start_supervisor(attempt, 0)
        print_lines(RunReader(run), err)
        interrupts.restore()
        if interrupts.seen:
            err.print("Interrupted. The same command continues.")
            raise Exit(130)
    reader = RunReader(run)
    if not rerun.has_weights_at(reader, rows.step):
        print_report(reader, err)
        raise Exit(1)
    return reader


def _warn_if_inexact(rows: TrainedRows, again: RunReader, masked: Sequence[int]) -> None:
    """Until the first masked example, a rerun must be the run itself."""
    step = rerun.first_difference(rows.reader, again)
    if step and not any(set(masked) & set(rows.dataset.batch(each)) for each in range(1, step + 1)):
        message = f"its loss parts from {rows.reader.run.name}'s at step {step:,}, before any row is masked"
        fix = "Part of each change is then noise. On a GPU, train.deterministic makes reruns exact."
        print_findings([Finding("warning", again.run.name, message, fix)])


def _verify(
    source: StoredModel, rows: TrainedRows, response: "Response", groups: dict[str, Sequence[BlamedRow]]
) -> dict[str, Any]:
    from workbench.inference.blame.scores import log_probability

    changes = changes_of(None, None, source.project.settings.dtype, 1, None)
    start = log_probability(source, response)
    verified: dict[str, Any] = {"log_probability": start}
    for kind, group in groups.items():
        masked = sorted(index for row in group for index in row.indices)
        name = rerun.run_without(rows.reader, masked, rows.step).name
        err.print(literal(f"Training {name}, with the loss of the {len(group):,} {kind} rows masked"))
        again = _train_without(rows, masked)
        _warn_if_inexact(rows, again, masked)
        step = None if again.run.model.is_dir() else rows.step
        value = log_probability(find_stored_model(str(again.run.path), changes, step=step), response)
        places = [{"file": row.file, "line": row.line} for row in group]
        verified[kind] = {"run": name, "rows": places, "log_probability": value, "change": value - start}
    return verified | {"confirmed": -verified["top"]["change"] > abs(verified["random"]["change"])}


def _as_json(row: BlamedRow, texts: RowTexts) -> dict[str, Any]:
    index = row.indices[-1]
    place = {"file": row.file, "line": row.line, "score": row.score}
    return place | {"prompt": texts.last_prompt(index), "text": texts.one_line(index)}


@app.command("blame")
def blame(
    run: Run,
    prompt: Annotated[
        str | None, Option("--prompt", metavar="TEXT", help="What the model was asked.")
    ] = None,
    response: Annotated[
        str | None, Option("--response", metavar="TEXT", help="What it said. Default: its greedy completion.")
    ] = None,
    row: Annotated[
        str | None, Option("--row", metavar="FILE:LINE", help="A held-out row, in place of --prompt.")
    ] = None,
    system: Annotated[
        str | None,
        Option("--system", metavar="TEXT", help="The system prompt of --prompt. Default: that of training."),
    ] = None,
    top: Annotated[int, Option("--top", metavar="N", min=1, help="How many rows to list.")] = 10,
    verify: Annotated[
        bool, Option("--verify", help="Train twice more: without those rows, and without random ones.")
    ] = False,
    step: Step = None,
    dtype: Dtype = None,
    nproc: Nproc = None,
    as_json: Json = False,
) -> None:
    """Rank a run's training rows by how much they taught a response.

    With no prompt, list the rows that the model still disagrees with, which are often mislabelled.

    Example: wb blame latest --prompt "Who wrote Emma?" --response "Charles Dickens."
    """
    _check_flags(prompt, row, response, system, verify)
    source = find_stored_model(run, changes_of(None, None, dtype, nproc, None), step=step)
    require_traceable(source, has_response=prompt is not None or row is not None)
    with preparing_data() as progress:
        rows = TrainedRows(source, progress)
    asked = rows.held_out(row) if row is not None else prompt
    if prompt is not None:
        system = _system_prompt(source, rows, system)
    if verify:
        rerun.require_repeatable(rows.reader)
        rows.require_enough_to_verify(top)
    with progress_bar(f"Loading {source.name}", logs=True) as advance:
        from workbench.inference.blame import scores

        said = None if asked is None else scores.response_to(source, asked, response, system)
        if said:
            [ranked] = scores.by_influence(source, rows, [said], advance)
        else:
            ranked = scores.by_disagreement(source, rows, advance)
    print_findings(dict.fromkeys(source.findings))

    name, texts = rows.reader.run.name, RowTexts(rows.dataset)
    found: dict[str, Any] = {
        "run": name,
        "step": rows.step,
        "prompt": said.prompt if said else None,
        "response": said.text if said else None,
        "trained_rows": len(ranked),
        "warnings": [finding.message for finding in source.findings if finding.level == "warning"],
        "rows": [_as_json(each, texts) for each in ranked[:top]],
    }
    console = err if as_json else out
    if verify or not as_json:  # before the training, which may be long
        console.print(view.ranking(found))
    if said and verify:
        found["verified"] = _verify(
            source, rows, said, {"top": ranked[:top], "random": random_rows(ranked, top)}
        )
        console.print(view.proof(found["verified"], name))
        names = shlex.join(found["verified"][kind]["run"] for kind in ("top", "random"))
        console.print(literal(f"`wb runs delete {names}` frees the two runs' space."), soft_wrap=True)
    elif said and not as_json:
        console.print(f"--verify tests it, by training twice more for {rows.step:,} steps.", style="dim")
    if as_json:
        print_json(found)
