"""Runs torchrun so that it ends with the supervisor. Arguments: the attempt's folder, then torchrun's own."""

import sys
from pathlib import Path

from workbench.runs.layout import Attempt
from workbench.runs.outcome import exit_outcome
from workbench.worker.process import lifeline


def main(attempt: Attempt, arguments: list[str]) -> int:
    """Run torchrun in this process. If a rank dies without a word, record how it ended."""
    lifeline.attach(attempt)
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    try:
        run.main(arguments)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if not attempt.failure(rank).exists():
            exit_outcome(f"rank {rank}", failure.exitcode, attempt.log(rank)).write(attempt.death(rank))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Attempt(Path(sys.argv[1])), sys.argv[2:]))
