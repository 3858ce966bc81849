"""From a draft to an attempt in a run's folder, and from that to running processes."""

import json
import subprocess
import time
from dataclasses import replace

from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.launch.draft import Draft
from workbench.launch.ranks import PYTHON_MODULE
from workbench.runs.create import add_attempt, new_run
from workbench.runs.layout import Attempt, Run, read_json
from workbench.runs.liveness import Heartbeat
from workbench.runs.outcome import exit_outcome

STAGE_FILE = "stage.json"


def stage_of(run: Run) -> str | None:
    """The stage of wb.yaml that the run was made from."""
    return read_json(run.path / STAGE_FILE, str) if (run.path / STAGE_FILE).is_file() else None


def write_attempt(draft: Draft, run: Run, number: int) -> Attempt:
    notes = [": ".join(filter(None, (item.level, str(item.place), item.message))) for item in draft.findings]
    attempt = add_attempt(run, number, replace(draft.job, notes=notes))
    write_text(run.deepspeed_json, json.dumps(draft.deepspeed, indent=2) + "\n")
    if draft.project.stage:
        write_text(run.path / STAGE_FILE, json.dumps(draft.project.stage))
    return attempt


def write_run(draft: Draft, name: str | None) -> Attempt:
    with new_run(draft.project.runs, name, draft.project.settings.objective) as run:
        return write_attempt(draft, run, 1)


def launch(attempt: Attempt, node: int, program: str = "supervisor") -> None:
    """Start the supervisor in a session of its own, so that the run outlives the terminal."""
    log = attempt.node_log(node)
    with log.open("ab") as output:
        supervisor = subprocess.Popen(
            [*PYTHON_MODULE, f"workbench.launch.{program}", str(attempt.path), str(node)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    # Until its first heartbeat it is this process that keeps the run from looking lost.
    while (
        not attempt.heartbeat(node).exists() or Heartbeat.read(attempt, node).supervisor[0] != supervisor.pid
    ):
        if attempt.outcome.exists():
            return
        if (code := supervisor.poll()) is not None:
            outcome = exit_outcome(f"the {program}", code, log)
            raise WorkbenchError(outcome.error or "", fix=outcome.fix or "", exit_code=1)
        time.sleep(0.02)
