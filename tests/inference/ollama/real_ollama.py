"""The real Ollama on loopback, with a home of its own and its cloud features off."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="ollama is not on PATH")
ONE_THREAD = {"num_thread": 1}


class Ollama:
    def __init__(self, home):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "TMPDIR": str(home),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }

    def post(self, path, body):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            answer = json.load(connection.getresponse())
        assert "error" not in answer, answer
        return answer

    def create(self, command):
        """Run the first half of the printed command, and return the model's name."""
        words = shlex.split(command.partition(" && ")[0])
        # Ollama would look for a model on its registry if FROM named no file.
        assert os.path.isfile(os.path.join(os.path.dirname(words[-1]), "model.gguf"))
        done = subprocess.run(words, env=self.environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return words[2]

    def chat(self, model, messages, max_tokens=1, **more):
        options = ONE_THREAD | {"num_predict": max_tokens}
        body = {"model": model, "messages": messages, "stream": False, "options": options}
        return self.post("/api/chat", body | more)

    def prompt(self, model, messages):
        return self.chat(model, messages, _debug_render_only=True)["_debug_info"]["rendered_template"]

    def generate(self, model, text, max_tokens, **more):
        """Its `context` has the ids of the prompt and the answer, without the BOS that Ollama adds."""
        options = ONE_THREAD | {"num_predict": max_tokens}
        body = {"model": model, "prompt": text, "stream": False, "options": options}
        return self.post("/api/generate", body | more)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextmanager
def running(home):
    ollama = Ollama(home)
    with (home / "log").open("wb") as log:
        options = {"env": ollama.environment, "stdout": log, "stderr": log, "start_new_session": True}
        with subprocess.Popen(["ollama", "serve"], **options) as server:
            try:
                deadline = time.monotonic() + 300
                while not ollama.is_listening():
                    assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
                    time.sleep(0.05)
                yield ollama
            finally:
                os.killpg(server.pid, signal.SIGKILL)  # with the processes that run its models
