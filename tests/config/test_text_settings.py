"""A setting that takes text gets it as written, although YAML would read a number or a date."""

import json

import pytest

from workbench.config.edit import set_value
from workbench.config.project import Override, build, read_document
from workbench.errors import WorkbenchError

SPELLINGS = [
    "0123", "007", "1:30:00", "1e3", "1E3", "0x1F", "0o17", "1_000", "1.10", "1.0", "+5", "-0", ".5", ".inf",
    "2026-01-31", "2026-01-31T10:00:00", "2026-13-45",
]  # fmt: skip
# Each key, with the file that sets it to VALUE.
FILES = {
    "launch.slurm.account": "launch:\n  slurm: {account: VALUE}\n",
    "model": "model: VALUE\n",
    "monitor.wandb": "monitor:\n  wandb: VALUE\n",
    "data.train.0.path": "data:\n  train: [VALUE]\n",
    "samples.prompts.0": "samples:\n  prompts:\n    - VALUE\n",
    "lora.targets.0": "lora:\n  targets: VALUE\n",
    "grpo.rewards.0.pattern": "grpo:\n  rewards: {pattern: VALUE}\n",
}


def read(root, text=None, overrides=(), stage=None):
    if text is not None:
        (root / "wb.yaml").write_text(text)
    return build(root, read_document(root), overrides, stage)


def config_set(root, key, text):
    assert set_value(root, Override.parse(key, text, "config set"), lambda project: None) is None


@pytest.mark.parametrize("key", FILES)
def test_text_in_the_file_is_read_as_written(tmp_path, key):
    spellings = [text for text in SPELLINGS if text != "+5" or "pattern" not in key]  # not a valid regex
    assert [read(tmp_path, FILES[key].replace("VALUE", text)).value(key) for text in spellings] == spellings


@pytest.mark.parametrize("text", SPELLINGS)
def test_text_on_the_command_line_is_read_as_typed(tmp_path, text):
    for key, typed in [
        ("launch.slurm.account", text),
        ("launch.slurm", f"{{account: {text}}}"),
        ("stages.a.launch", f"{{slurm: {{account: {text}}}}}"),
    ]:
        project = read(tmp_path, "stages: {a: {}}", [Override.parse(key, typed, "--set")], stage="a")
        assert project.settings.launch.slurm == {"account": text}
    config_set(tmp_path, "launch.slurm.account", text)
    assert read(tmp_path).settings.launch.slurm == {"account": text}


@pytest.mark.parametrize("text", SPELLINGS)
def test_setting_another_key_keeps_the_spelling(tmp_path, text):
    before = f"model: &name {text}  # mine\nmonitor:\n  wandb: *name\ndata:\n  eval: {text}\nseed: 1\n"
    (tmp_path / "wb.yaml").write_text(before)
    config_set(tmp_path, "seed", "2")
    assert (tmp_path / "wb.yaml").read_text() == before.replace("seed: 1", "seed: 2")


def test_numbers_and_flags_stay_what_they_are(tmp_path):
    text = (
        "seed: &number 0123\ntrain: {lr: 1e3, steps: 1_000}\ndata: {columns: {prompt: 1}}\n"
        "launch: {slurm: {gpus-per-node: 8, exclusive: true, account: *number}}\n"
        "deepspeed: {overrides: {steps_per_print: 010}}\n"
    )
    settings = read(tmp_path, text).settings
    assert (settings.seed, settings.train.lr, settings.train.steps) == (123, 1000.0, 1000)
    assert settings.data.columns == {"prompt": 1}
    assert settings.launch.slurm == {"gpus-per-node": 8, "exclusive": True, "account": "0123"}
    assert settings.deepspeed.overrides == {"steps_per_print": 10}


def test_a_column_or_a_class_is_an_index_if_it_is_written_as_an_integer_and_else_a_name(tmp_path):
    columns = "{prompt: 01, response: '02', system: 1.10, input: 2026-01-31}"
    settings = read(tmp_path, f"data: {{columns: {columns}}}\nppo: {{reward_label: 01}}").settings
    assert settings.data.columns == {"prompt": 1, "response": "02", "system": "1.10", "input": "2026-01-31"}
    assert settings.ppo.reward_label == 1


@pytest.mark.parametrize("key", ["data.system", "data.format.prompt"])
@pytest.mark.parametrize("text", ["Review: {{ a }} # b", "{{ ['no', 'yes'][a] }}", '"A" or "B"'])
def test_a_format_or_system_prompt_is_taken_as_typed(tmp_path, key, text):
    assert read(tmp_path, "seed: 1\n", [Override.parse(key, text, "--set")]).value(key) == text
    assert Override.parse(key, json.dumps(text), "--set").value == text
    set_value(tmp_path, Override.parse(key, text, "config set"), lambda project: None)
    assert read(tmp_path).value(key) == text


def test_a_template_without_quotes_is_explained(tmp_path):
    with pytest.raises(WorkbenchError) as caught:
        read(tmp_path, "data:\n  format:\n    prompt: {{ sentence }}\n")
    assert "Put quotes around" in caught.value.fix
