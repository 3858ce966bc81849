"""Compares mathematical answers through math-verify, in one process that is reused from row to row.

A completion such as 9^{9^{9^9}} would keep SymPy busy for ever, so that process is killed at a time limit.
"""

import atexit
import json
import re
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from workbench.errors import WorkbenchError

TIME_LIMIT = 5.0
"""The CPU-seconds that one comparison may take."""
INSTALL_FIX = "Run `pip install math-verify`, which the math extra has, or use the number check."

_DELIMITED = re.compile(r"\\(?:boxed|fbox)|(?<!\\)\\[(\[]|(?<!\\)\$.*(?<!\\)\$", re.DOTALL)
_WORD = re.compile(r"(?<!\S)(?!(?:sin|cos|tan|cot|sec|csc|log|ln|exp)\b)[^\W\d_]{2,}(?![^\s.,:;!?])[.,:;!?]*")
_PROSE = re.compile(r"\w{3}|\w\w \w\w")  # among words: "xy" alone is a product
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0e7f\u3040-\u9fff]+")  # Thai, Japanese and Chinese


def delimited(text: str) -> str:
    """Put a bare formula between `$`, outside which math-verify reads `2\\sqrt{3}` as 2.

    Prose is left for math-verify to search, but for LaTeX at its end. A last line of `#### ANSWER`, as in
    GSM8K, is the answer.
    """
    text = re.sub(r"(?<![\w)])\*\*([^*\n]+)\*\*(?![\w(])", r"\1", text.strip())  # Markdown's bold
    if (last_line := re.search(r"####[ \t]*([^#\s].*)\Z", text)) and "\\boxed" not in text:
        text = last_line[1]
    if not text or _DELIMITED.search(text):
        return text
    if "\\text" not in text and (spaced := _UNSPACED_SCRIPT.sub(r" \g<0> ", text)) != text:
        return spaced
    # The words of \text{...} belong to a formula.
    words = list(_WORD.finditer(re.sub(r"\{[^{}]*\}", lambda group: "0" * len(group[0]), text)))
    prose = ""
    if len(text.split()) > 1 and _PROSE.search(" ".join(word[0] for word in words)):
        prose, text = text[: words[-1].end()], text[words[-1].end() :]
        if not re.search(r"\\[a-zA-Z]", text):
            return prose + text
    formula = re.sub(r"(?<!\\)\$", "", " ".join(text.split()))  # a lone $ is a currency sign
    return f"{prose} ${formula.removesuffix('.')}$".lstrip()


class MathVerifier:
    """The child process that runs math-verify. It starts on first use, and again after it was killed."""

    def __init__(self, time_limit: float = TIME_LIMIT) -> None:
        self._time_limit = time_limit
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def is_equal(self, completion: str, reference: str) -> bool:
        """Return whether the two answers are equal. Raise `TimeoutError` if that takes too long."""
        request = json.dumps([delimited(completion), delimited(reference), self._time_limit]) + "\n"
        with self._lock:
            # A second try, since a scheduler's signal to every process of a job also ends the child.
            for _ in range(2):
                if reply := self._ask(request.encode()):
                    return reply == b"1\n"
                status, last_words = self._reap()
                if status == -signal.SIGPROF:
                    raise TimeoutError(f"math-verify took over {self._time_limit:g} s")
        raise WorkbenchError(f"math-verify ended with status {status}: {last_words}", fix=INSTALL_FIX)

    def close(self) -> None:
        """End the process, if there is one."""
        if self._process:
            self._process.kill()
            self._reap()

    def _ask(self, request: bytes) -> bytes:
        """Return the reply, or nothing if the process has ended."""
        if self._process is None:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("math_process.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            return self._process.stdout.readline()
        except BrokenPipeError:
            return b""
        except BaseException:  # after an interrupt, this row's reply would be read as the next row's
            self.close()
            raise

    def _reap(self) -> tuple[int, str]:
        """Wait for the process to end. Return its status and its last line of errors."""
        process, self._process = self._process, None
        assert process
        with suppress(BrokenPipeError), process:  # closes the pipes
            pass
        status = process.wait()
        with self._errors as errors:
            errors.seek(0)
            return status, errors.read().decode(errors="replace").strip().rpartition("\n")[2][:200]


_VERIFIER = MathVerifier()
atexit.register(_VERIFIER.close)


def same_math(completion: str, reference: str) -> bool:
    """Return whether the completion's final answer equals the reference. It may raise `TimeoutError`."""
    return _VERIFIER.is_equal(completion, reference)
