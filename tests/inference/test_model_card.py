"""An export's README.md, and what no file of an export may give away."""

import json
import re
from dataclasses import replace

import peft
import pytest
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

from tests.inference.gguf.small_models import write_family
from tests.inference.support import CHATS, load, write_llama
from workbench.inference.export_record import export_record
from workbench.inference.model_card import write_card
from workbench.inference.stored_model import find_stored_model
from workbench.runs.layout import Run
from workbench.runs.reader import RunReader


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    return export_record(find_stored_model(str(write_llama(tmp_path_factory.mktemp("card") / "base"))))


@pytest.fixture
def card_of(record, tmp_path):
    def card_of(**recorded):
        write_card(tmp_path, replace(record, **recorded), "fp32", 10, None)
        return ModelCard.load(tmp_path / "README.md")

    return card_of


def cells(text, name):
    rows = re.findall(rf"^\| `{re.escape(name)}` \| (.*) \|$", text, re.MULTILINE)
    return [row.split(" | ") for row in rows]


def found_in(folder, private):
    files = {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return [(name, text) for name in files for text in private if text.encode() in files[name]]


@pytest.mark.parametrize("name", ["sft", "lora", "text", "lora-reward", "dpo", "ppo"])
def test_no_file_has_a_local_path_or_a_row(trained, run, tmp_path, name):
    run(trained, "export", name, tmp_path / "out", "--no-check")
    paths = [str(trained.parent.parent), "runs/", ".jsonl", "text.txt", "llama3.jinja"]
    rows = ["the user and the", *(row["prompt"] for row in CHATS)]
    assert found_in(tmp_path / "out", paths + rows) == []
    assert cells((tmp_path / "out/README.md").read_text("utf-8"), "train.lr") == [["0.01"]]


@pytest.mark.parametrize("file_format", ["hf", "gguf"])
def test_an_adapters_export_has_its_bases_licence_but_not_its_path(run, tmp_path, file_format):
    base = write_family(tmp_path / "secret-base", "qwen2")
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    peft.get_peft_model(load(str(base)), peft.LoraConfig(r=2)).save_pretrained(tmp_path / "secret-adapter")
    assert found_in(tmp_path / "secret-adapter", [str(base)])
    run(tmp_path, "export", tmp_path / "secret-adapter", "out", "--format", file_format, "--no-check")
    assert found_in(tmp_path / "out", [str(tmp_path), "secret"]) == []
    assert ModelCard.load(tmp_path / "out/README.md").data.license == "mit"


def test_it_has_the_settings_the_datas_size_and_the_scores(trained, run, tmp_path):
    (measure,) = run(trained, "export", "lora", tmp_path / "out", "--json")["survival"]["measures"]
    text = (tmp_path / "out/README.md").read_text("utf-8")
    evaluations = RunReader(Run(trained / "runs/lora")).evaluations
    during, checked = cells(text, "loss")
    assert during == [f"{evaluations[step]['eval_loss']:.4f}" for step in (0, 2)]
    assert checked[:3] == [f"{measure[model]:.4f}" for model in ("base", "trained", "exported")]
    assert [cells(text, key) for key in ("objective", "lora.rank", "train.schedule")] == [
        [["sft"]],
        [["2"]],
        [["constant"]],
    ]
    examples = find_stored_model(str(trained / "runs/lora")).dataset.train
    tokens = sum(len(example.input_ids) for example in examples)
    assert f"Training examples: 12, with {tokens} tokens. Held out: 4." in text


def test_an_earlier_step_does_not_get_the_last_ones_scores(trained, run, tmp_path):
    run(trained, "export", "sft", tmp_path / "out", "--step", 1, "--no-check")
    text = (tmp_path / "out/README.md").read_text("utf-8")
    at_step = RunReader(Run(trained / "runs/sft")).evaluations.get(1)
    assert "after step 1." in text
    assert cells(text, "loss")[0][1] == (f"{at_step['eval_loss']:.4f}" if at_step else "-")


@pytest.mark.parametrize("by_name", [True, False])
def test_a_published_base_is_named_with_its_licence(card_of, monkeypatch, tmp_path, by_name):
    cached = tmp_path / "cache/models--lab--small-1"
    snapshot = cached / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(snapshot.name)
    licence = {"license": "other", "license_name": "lab-1.0", "license_link": "https://example.org/terms"}
    (snapshot / "README.md").write_text(f"---\n{json.dumps(licence)}\n---\nText")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    card = card_of(base="lab/small-1" if by_name else str(snapshot))
    assert card.data.to_dict().items() >= (licence | {"base_model": "lab/small-1"}).items()
    assert "licence: lab-1.0 (<https://example.org/terms>)" in card.text


@pytest.mark.parametrize(
    "stated", [b"", b"---\nlicense: [\n---\n", b"\xff", b"---\nlicense: /home/me/terms\n---\n"]
)
def test_a_licence_that_cannot_be_read_is_not_guessed(card_of, tmp_path, stated):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/README.md").write_bytes(stated)
    card = card_of(base=str(tmp_path / "base"))
    assert (card.data.license, card.data.base_model) == (None, None)
    assert "licence: not found" in card.text


def test_the_base_is_followed_through_an_earlier_run(card_of, trained):
    assert (
        "a model in a local folder, through 1 earlier run."
        in card_of(base=str(trained / "runs/lora/model")).text
    )


def test_the_system_prompt_stays_text(card_of):
    system_prompt = "Answer in\n```json\n{{ a }} | <b>\n````\n---\n# Title"
    blocks = MarkdownIt().parse(card_of(system_prompt=system_prompt).text)
    assert [block.content for block in blocks if block.info == "text"] == [system_prompt + "\n"]
