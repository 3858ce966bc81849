"""Record how an attempt ended, and word the cause and the advice for the common failures."""

import errno
import json
import signal
from dataclasses import asdict, dataclass
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.files import write_text
from workbench.runs.job import Job
from workbench.runs.layout import Attempt, Run, read_json_if_intact
from workbench.runs.lines import last_lines
from workbench.runs.removal import further_training_advice, was_pruned


def resume_advice(run: Run) -> str:
    """Return the sentence that tells the user how to resume this run, or that it cannot be."""
    if was_pruned(run):
        return f"It was pruned, so it cannot be resumed. {further_training_advice(run)}"
    return f"`wb train --resume {run.name}` continues it."


@dataclass(frozen=True)
class Outcome:
    """A run's status with its cause. The fields are the keys of `outcome.json`, and of a rank's report."""

    status: str
    """`finished`, `stopped`, `failed` or `lost`. `RunReader` also uses the class for a live run's status."""
    error: str | None = None
    """What went wrong, without a full stop."""
    fix: str | None = None

    @property
    def explanation(self) -> str | None:
        """The error followed by its fix, or None if nothing went wrong."""
        return f"{self.error}. {self.fix}" if self.fix else self.error

    def write(self, path: Path) -> None:
        """Write the outcome atomically."""
        write_text(path, json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Outcome | None":
        """Read an outcome, or return None if none is written yet.

        A damaged file shows that the attempt ended but not how, so it is read as `lost`.
        """
        if not path.exists():
            return None
        outcome = read_json_if_intact(path, lambda content: cls(**content))
        return outcome or cls("lost", f"its {path.name} is damaged, as after a power cut")


DISK_ADVICE = (
    "Free some space or lower train.keep_checkpoints, then resume. Earlier checkpoints are unharmed."
)


def _either(choices: list[str]) -> str:
    """Join choices as in "a, b or c"."""
    if len(choices) == 1:
        return choices[0]
    return f"{', '.join(choices[:-1])} or {choices[-1]}"


def memory_advice(attempt: Attempt) -> str:
    """List the settings that would save memory, leaving out those that the attempt already uses."""
    try:
        job = Job.read(attempt)
    except (WorkbenchError, OSError):  # the advice must never hide the failure that it is about
        return "resume with a lower train.micro_batch_size"
    zero_stage = job.plan["zero_stage"]
    offload = job.settings["deepspeed"]["offload"]

    on_resume = ["deepspeed.reduce_once: false"] if job.plan.get("reduce_once") else []
    if job.plan["micro_batch_size"] > 1:
        on_resume.append("a lower train.micro_batch_size")
    if not job.settings["train"]["gradient_checkpointing"]:
        on_resume.append("train.gradient_checkpointing")
    elif not job.plan.get("tiled_mlp"):
        on_resume.append("train.tiled_mlp: true")
    elif not job.plan.get("offload_activations") and job.plan["device"] == "cuda":
        on_resume.append("train.offload_activations: true")
    on_resume.append("more ranks")

    in_new_run = ["a lower data.block_size"]
    if zero_stage < 3:
        in_new_run.append("deepspeed.zero_stage: 3")
    if offload == "none":
        in_new_run.append("deepspeed.offload")
    elif offload == "optimizer":
        in_new_run.append("deepspeed.offload: all")
    return (
        f"resume with {_either(on_resume)}; {_either(in_new_run)} needs a new run once there is a checkpoint"
    )


def exit_outcome(who: str, code: int, log: Path, if_killed: str | None = None) -> Outcome:
    """Describe the end of a process that left no report, from its exit code and its log.

    `log` lies in the folder of the process's attempt. A process that belongs to no attempt passes the advice
    to give after SIGKILL as `if_killed`.
    """
    if code == -signal.SIGKILL:  # which is also how the kernel ends a process when memory runs out
        if if_killed is None:
            attempt = Attempt(log.parent)
            advice = memory_advice(attempt)
            if_killed = f"{resume_advice(attempt.run)} If no one killed it, memory ran out: {advice}."
        return Outcome("failed", f"{who} was killed by SIGKILL", if_killed)
    if code < 0:
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return Outcome("failed", f"{who} was killed by {name}", f"Its log is {log}")
    if code in (errno.ENOSPC, errno.EDQUOT):  # a worker that cannot write its report exits with the errno
        return Outcome("failed", f"{who} could not write: the disk is full", DISK_ADVICE)
    end_of_log = b"\n".join(last_lines(log, 3)).decode(errors="replace")[-600:]
    return Outcome("failed", f"{who} exited with {code}: {end_of_log}", f"Its log is {log}")
