"""One rank of a run: `python -m workbench.worker ATTEMPT_FOLDER`."""

import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from workbench.runs.layout import Attempt
from workbench.worker.failure import describe


def _die_with_supervisor() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def main(attempt: Attempt) -> int:
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    # Schedulers signal every process of a job, not only the supervisor.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: attempt.request("stop").touch())
    rank = int(os.environ["RANK"])
    try:
        from workbench.worker import engine, loop

        engine.join_ranks()
        loop.train(attempt)
    except Exception as error:
        describe(error, rank, attempt.log(rank)).write(attempt.failure(rank))
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    code = main(Attempt(Path(sys.argv[1])))
    sys.stdout.flush()
    os._exit(code)  # tearing down a process group can hang once a peer has gone
