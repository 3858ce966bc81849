"""Runs a GGUF file in `llama-server` on loopback, and asks it for ids, log-probabilities and completions."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.inference.gguf.quantization import INSTALL_LLAMA_CPP

PROGRAM = "llama-server"
LOOPBACK = "127.0.0.1"
START_SECONDS = 600
ANSWER_SECONDS = 1800
_GREEDY = {"temperature": 0, "samplers": ["temperature"]}
_CERTAIN = 1e9
"""A bias on a token's logit that makes it the one that is sampled."""


@dataclass(frozen=True)
class ServedCompletion:
    """What llama.cpp wrote after a prompt."""

    ids: list[int]
    """They end with the stop token, if it stopped at one."""
    text: str
    has_stopped: bool
    """Whether a stop token ended it, and not the limit on its length."""
    log_probs: Sequence[float] = ()
    """Of each of `ids`. Empty if the server has not reported them all."""


class _ServerFailed(WorkbenchError):
    """The server answered a request with status 500."""


class LlamaServer:
    """A `llama-server` that `serving` has started."""

    def __init__(self, port: int, key: str) -> None:
        self._port = port
        self._key = key

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body` to a path of the server's API, or GET it, and return the JSON of the answer."""
        # Unlike urllib, this goes through no proxy that the environment may name.
        connection = HTTPConnection(LOOPBACK, self._port, timeout=ANSWER_SECONDS)
        headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
        try:
            if body is None:
                connection.request("GET", path, headers=headers)
            else:
                connection.request("POST", path, json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise WorkbenchError(f"does not answer {path}: {error}", where=PROGRAM, exit_code=1) from None
        finally:
            connection.close()
        if response.status != 200:
            kind = _ServerFailed if response.status == 500 else WorkbenchError
            raise kind(f"refuses {path}: {text[:400]}", where=PROGRAM, exit_code=1)
        return json.loads(text)

    def tokenize(self, text: str, add_special: bool = True) -> list[int]:
        """Return the ids of a prompt. With `add_special` they begin with BOS, if the file asks for that."""
        return self.request("/tokenize", {"content": text, "add_special": add_special})["tokens"]

    def chat_prompt(
        self, messages: Sequence[Any], template_kwargs: dict[str, Any] | None = None
    ) -> list[int]:
        """Return the ids that the server makes of a conversation, with the template in the file."""
        body = {"messages": list(messages), "chat_template_kwargs": template_kwargs or {}}
        return self.tokenize(self.request("/apply-template", body)["prompt"])

    def _generate(self, prompt: list[int], max_tokens: int, **options: Any) -> dict[str, Any] | None:
        """Return the server's greedy answer, or None if it fails, as it does on text that is not UTF-8."""
        body = _GREEDY | {"prompt": prompt, "n_predict": max_tokens} | options
        try:
            return self.request("/completion", body)
        except _ServerFailed:
            return None

    def complete(self, prompt: list[int], max_tokens: int) -> ServedCompletion:
        """Continue a prompt greedily."""
        if answer := self._generate(prompt, max_tokens, return_tokens=True, n_probs=1):
            reported = answer.get("completion_probabilities", [])
            is_whole = [token["id"] for token in reported] == answer["tokens"]
            log_probs = [token["logprob"] for token in reported] if is_whole else []
            return ServedCompletion(
                answer["tokens"], answer["content"], answer["stop_type"] == "eos", log_probs
            )
        # A weak model can write bytes that are no character. Only a token at a time gets past them.
        ids: list[int] = []
        has_stopped = False
        while len(ids) < max_tokens and not has_stopped:
            answer = self._generate(prompt + ids, 1)
            has_stopped = answer is not None and answer["stop_type"] == "eos"
            ids += self.next_log_probs(prompt + ids, top=1)
        text = self.request("/detokenize", {"tokens": ids[:-1] if has_stopped else ids})["content"]
        return ServedCompletion(ids, text, has_stopped)

    def next_log_probs(self, prompt: list[int], top: int) -> dict[int, float]:
        """Return the log-probabilities of the `top` likeliest tokens to follow `prompt`, by id."""
        # The server reports none with a token that is part of a character, so it is made to write a letter.
        # What it reports is from before that bias.
        body = {"prompt": prompt, "n_predict": 1, "n_probs": top, "logit_bias": [[self._letter, _CERTAIN]]}
        (reported,) = self.request("/completion", _GREEDY | body)["completion_probabilities"]
        return {token["id"]: token["logprob"] for token in reported["top_logprobs"]}

    def _log_prob(self, context: list[int], token: int) -> float:
        answer = self._generate(context, 1, n_probs=1, logit_bias=[[token, _CERTAIN]]) or {}
        if reported := answer.get("completion_probabilities"):
            return reported[0]["logprob"]
        likeliest = self.next_log_probs(context, top=100)
        if token not in likeliest:
            likeliest = self.next_log_probs(context, self.request("/v1/models")["data"][0]["meta"]["n_vocab"])
        return likeliest[token]

    def log_probs(self, prompt: list[int], completion: list[int]) -> list[float]:
        """Return the log-probability of each token of `completion`, given those before it.

        The server scores no prompt, so this takes a request for each token. Each reuses the last one's cache.
        """
        return [self._log_prob(prompt + completion[:index], token) for index, token in enumerate(completion)]

    @cached_property
    def _letter(self) -> int:
        return self.tokenize("a", add_special=False)[-1]


def is_installed() -> bool:
    """Whether `llama-server` is on PATH."""
    return shutil.which(PROGRAM) is not None


def last_words(output: str) -> str:
    """Return the end of a program's output, which says why it failed."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines[-12:] if "error" in line.lower() or "failed" in line.lower()]
    return " ".join(errors[-2:] or lines[-1:])[-400:] or "it printed nothing"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


@contextmanager
def _running(command: list[str], environment: dict[str, str], log: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program for the length of the block. It also ends if this process is killed."""
    silent = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=silent, stdout=log, stderr=log, env=environment) as process:
        try:
            # This shell kills it if the pipe from this process closes before a line has come.
            watcher = ["/bin/sh", "-c", 'read -r _ || kill -KILL "$0"', str(process.pid)]
            shell = subprocess.Popen(watcher, stdin=subprocess.PIPE, stderr=silent, start_new_session=True)
            try:
                yield process
            finally:
                shell.communicate(b"\n")
        finally:
            process.kill()


@contextmanager
def serving(model: Path, context_length: int, arguments: Sequence[str] = ()) -> Iterator[LlamaServer]:
    """Serve a GGUF file for the length of the block. `arguments` are more flags for `llama-server`."""
    if not is_installed():
        raise WorkbenchError("is not on PATH", where=PROGRAM, fix=f"{INSTALL_LLAMA_CPP}.")
    port, key = _free_port(), secrets.token_hex(16)
    command = [PROGRAM, "--model", str(model.absolute()), "--host", LOOPBACK, "--port", str(port)]
    command += ["--ctx-size", str(context_length), "--parallel", "1", "--cache-ram", "0"]
    command += ["--jinja", "--no-warmup", "--offline", *arguments]
    # Every flag has a variable, with which the user's own settings would change the answers.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    environment["LLAMA_API_KEY"] = key  # other users of the machine can reach its loopback
    server = LlamaServer(port, key)
    with tempfile.TemporaryFile() as log, _running(command, environment, log) as process:
        deadline = time.monotonic() + START_SECONDS
        while not _is_ready(server):
            if process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                message = f"cannot load {model.name}: {last_words(log.read().decode(errors='replace'))}"
                fix = "Is llama.cpp recent? --no-check writes the export without it."
                raise WorkbenchError(message, where=PROGRAM, fix=fix, exit_code=1)
            time.sleep(0.05)
        yield server


def _is_ready(server: LlamaServer) -> bool:
    with suppress(WorkbenchError):
        server.request("/health")
        return True
    return False
