"""The entry point of one rank of a run: `python -m workbench.worker ATTEMPT_FOLDER`."""

import errno
import faulthandler
import gc
import os
import signal
import sys
import traceback
from pathlib import Path

from workbench.runs.layout import Attempt
from workbench.worker.process import lifeline
from workbench.worker.process.failure import describe


def main(attempt: Attempt) -> int:
    """Train with all output going to this rank's log. Record any failure, and return the exit status."""
    rank = int(os.environ["RANK"])
    appending = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    log = os.open(attempt.log(rank), appending, 0o666)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    faulthandler.enable()
    # The supervisor asks for the stack when the run stalls. The handler needs no help from the interpreter.
    faulthandler.register(signal.SIGUSR2, os.open(attempt.stack(rank), appending, 0o666), all_threads=True)
    lifeline.attach(attempt)
    try:
        gc.disable()  # collecting takes a fifth of the time of these imports
        from workbench.worker import loop
        from workbench.worker.process import setup

        setup.join_ranks()
        gc.enable()
        loop.train(attempt)
    except Exception as error:
        try:
            describe(error, rank, attempt).write(attempt.failure(rank))
            traceback.print_exc()
        except OSError as cause:
            return cause.errno or errno.EIO  # on a full disk the exit status is the only channel left
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main(Attempt(Path(sys.argv[1]))))  # tearing down a process group can hang once a peer has gone
