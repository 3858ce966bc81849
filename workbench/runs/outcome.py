"""How an attempt ended."""

import errno
import json
import signal
from dataclasses import asdict, dataclass
from pathlib import Path

from workbench.files import write_text
from workbench.runs.layout import Run, read_json_if_intact
from workbench.runs.lines import last_lines


def resume_advice(run: Run) -> str:
    return f"`wb train --resume {run.name}` continues it."


@dataclass(frozen=True)
class Outcome:
    status: str
    error: str | None = None
    fix: str | None = None

    @property
    def explanation(self) -> str | None:
        return f"{self.error}. {self.fix}" if self.fix else self.error

    def write(self, path: Path) -> None:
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


MEMORY_ADVICE = (
    "resume with a lower train.micro_batch_size, train.gradient_checkpointing or more ranks; a lower "
    "data.block_size, deepspeed.zero_stage: 3 or deepspeed.offload need a new run once there is a checkpoint"
)
DISK_ADVICE = (
    "Free some space or lower train.keep_checkpoints, then resume. Earlier checkpoints are unharmed."
)


def exit_outcome(who: str, code: int, log: Path) -> Outcome:
    """For a process that ended without saying why."""
    if code == -signal.SIGKILL:
        fix = f"`wb train --resume NAME` continues it. If no one killed it, memory ran out: {MEMORY_ADVICE}."
        return Outcome("failed", f"{who} was killed by SIGKILL", fix)
    if code < 0:
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return Outcome("failed", f"{who} was killed by {name}", f"Its log is {log}")
    if code in (errno.ENOSPC, errno.EDQUOT):
        return Outcome("failed", f"{who} could not write: the disk is full", DISK_ADVICE)
    last_words = b"\n".join(last_lines(log, 3)).decode(errors="replace")[-600:]
    return Outcome("failed", f"{who} exited with {code}: {last_words}", f"Its log is {log}")
