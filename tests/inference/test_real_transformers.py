"""An export answers as `wb chat` does, in transformers 4 and in `transformers serve`."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.cli import wb_json
from tests.inference.fine_tune import MAX_NEW_TOKENS, PROMPTS, SYSTEM, conversation

pytestmark = pytest.mark.real


def installed_beside(folder, *arguments):
    """Install packages into `folder`, and return an environment in which they come before this one's."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder]
    subprocess.run([*pip, *arguments], check=True)
    return os.environ | {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def exported(fine_tune, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "my model"
    return wb_json("export", "latest", folder, cwd=fine_tune.project)


def test_the_fine_tune_has_learnt_and_its_export_says_how_to_prompt_it(fine_tune, exported):
    assert (fine_tune.replies[1]["answer"], fine_tune.replies[1]["ended_by"]) == ("Ask the ferryman.", "stop")
    assert len({reply["answer"] for reply in fine_tune.replies}) >= 5  # or any model would pass
    assert exported["check"]["max_difference"] < 1e-3
    assert exported["system_prompt"] == SYSTEM


def test_in_transformers_4(fine_tune, exported, tmp_path):
    packages = ["--no-deps", "transformers==4.57.*", "huggingface-hub<1", "tokenizers==0.22.*"]
    environment = installed_beside(tmp_path / "packages", *packages)
    asked = {"conversations": list(map(conversation, PROMPTS)), "max_new_tokens": MAX_NEW_TOKENS}
    script = [sys.executable, "-P", Path(__file__).with_name("in_transformers_4.py"), exported["path"]]
    found = json.loads(subprocess.check_output(script, input=json.dumps(asked), env=environment, text=True))
    assert found["version"].startswith("4.57.")
    assert found["rope_theta"] == 100_000
    wanted = [{key: reply[key] for key in ("prompt_ids", "answer_ids")} for reply in fine_tune.replies]
    assert found["replies"] == wanted


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_listening(server, port):
    deadline = time.monotonic() + 600
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    pytest.fail("the server did not start")


def complete(port, request):
    address = f"http://127.0.0.1:{port}/v1/chat/completions"
    post = urllib.request.Request(address, json.dumps(request).encode(), {"Content-Type": "application/json"})
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(post, timeout=600) as response:
        return json.load(response)


def test_in_transformers_serve_started_with_the_printed_command(fine_tune, exported, tmp_path, request):
    environment = installed_beside(tmp_path / "packages", "fastapi", "uvicorn", "openai")
    program, *arguments = shlex.split(exported["serve"])
    port = free_port()
    command = [Path(sys.executable).with_name(program), *arguments, "--host=127.0.0.1", f"--port={port}"]
    server = subprocess.Popen(command, env=environment)
    request.addfinalizer(server.wait)
    request.addfinalizer(server.kill)
    wait_until_listening(server, port)

    tokenizer = AutoTokenizer.from_pretrained(exported["path"])
    for prompt, reply in zip(PROMPTS, fine_tune.replies, strict=True):
        messages = conversation(prompt)
        greedy = {"temperature": 0, "max_tokens": MAX_NEW_TOKENS}
        found = complete(port, {"model": exported["path"], "messages": messages} | greedy)
        assert found["choices"][0]["message"]["content"] == reply["answer"]
        assert found["choices"][0]["finish_reason"] == reply["ended_by"]
        # The server tells only how many ids the prompt has. They come from this call of the same library.
        assert found["usage"]["prompt_tokens"] == len(reply["prompt_ids"])
        assert (
            tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
            == reply["prompt_ids"]
        )
