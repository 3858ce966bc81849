"""The process in which math-verify compares answers. `math_answers` runs this file as a script.

Each line of input is the JSON of [completion, reference, seconds], and is answered by a line of 1 or 0.
"""

import json
import logging
import signal
import sys


def serve() -> None:
    """Answer until the input ends, which it does when the parent exits or is killed."""
    replies, sys.stdout = sys.stdout, sys.stderr  # so that nothing that a library prints passes for a reply
    logging.disable(logging.WARNING)  # math-verify warns that its own timeouts are off
    from math_verify import parse, verify

    # Those are Python signal handlers, which cannot interrupt a long operation on integers. SIGPROF has no
    # handler, so the kernel ends the process. It counts CPU time, so a busy machine changes no score.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin:
        completion, reference, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        expected, given = (parse(text, parsing_timeout=None) for text in (reference, completion))
        is_equal = verify(expected, given, timeout_seconds=None)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(int(is_equal), file=replies, flush=True)


if __name__ == "__main__":
    serve()
