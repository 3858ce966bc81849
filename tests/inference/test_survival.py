"""The export's check: the share of a fine-tune's gain that is kept, and the faults that it has to catch."""

import json
import random
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from tests.inference.fine_tune import MODEL
from tests.inference.gguf.small_models import END_OF_TURN, FAMILIES, TURN, write_family
from tests.inference.support import completion_log_probs, generated, load, read_lines, turns
from tests.projects import create, project_at, write_project
from tests.worker.many import train_all
from workbench.errors import WorkbenchError
from workbench.hardware import Hardware
from workbench.inference import checked_rows, exporting, survival, survival_check
from workbench.inference.gguf import architecture, pre_tokenizers, served, server, vocabulary
from workbench.inference.gguf import exporting as gguf_exporting
from workbench.runs.reader import RunReader
from workbench.scoring.rows import ScoredRow

# No prompt has a digit or a run of spaces, where the pre-tokenizers differ.
ROWS = [{"prompt": f"{a}{b} {a}", "completion": f"{a} is"} for a in "pqrs" for b in "abcdefghijklmnop"]
COMMON = {
    "model": "base",
    "data.eval_fraction": 0.25,
    "train.warmup": 0,
    "train.schedule": "constant",
    "train.stats_every": 0,
    "train.batch_size": 16,
    "eval.max_new_tokens": 6,
}
RUNS = {
    "learnt": {"train.steps": 30, "train.lr": 0.01, "eval.metrics": ["exact"]},
    # Its update is far smaller than the gaps between the base's bf16 values.
    "slight": {"train.steps": 2, "train.lr": 3e-5, "lora.rank": 4},
    "none-held-out": {"train.steps": 1, "data.eval_fraction": 0},
}
WITH_LLAMA_CPP = pytest.param(
    "llama.cpp",
    marks=[
        pytest.mark.real,
        pytest.mark.skipif(not server.is_installed(), reason="llama.cpp's llama-server is not on PATH"),
    ],
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("survival"), ROWS)
    base = write_family(root / "base", "smollm2")
    load(base).to(torch.bfloat16).save_pretrained(root / "rounded")
    shutil.copy(root / "rounded/model.safetensors", base)
    readers = train_all([create(project_at(root, COMMON | own), name) for name, own in RUNS.items()], root)
    assert not [reader.outcome.error for reader in readers.values() if reader.outcome.error]
    return root


@pytest.fixture
def export(run, project, tmp_path):
    return lambda name, *flags, **options: run(project, "export", name, tmp_path / "out", *flags, **options)


@pytest.fixture(params=["dequantized", WITH_LLAMA_CPP])
def engine(request, monkeypatch):
    if request.param == "dequantized":
        monkeypatch.setattr(server, "is_installed", lambda: False)
    return request.param


@pytest.fixture
def models_run(monkeypatch):
    """The names of the models that transformers has run on the held-out rows."""
    names, read = [], checked_rows.CheckedRows.read
    monkeypatch.setattr(
        checked_rows.CheckedRows, "read", lambda rows, *more: names.append(more[0].name) or read(rows, *more)
    )
    return names


def held_out(project):
    return [ROWS[row["line"] - 1] for row in read_lines(project / "runs/learnt/evaluations/step-0.jsonl")]


def reference(project, folder):
    """The loss and the share of exact answers, by plain transformers."""
    model, tokenizer = load(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(project / "base")
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(END_OF_TURN)
    rows = held_out(project)
    # The line break after the end of the turn is not trained.
    log_probs = torch.cat([completion_log_probs(model, tokenizer, *row.values())[:-1] for row in rows])
    right = [generated(model, tokenizer, turns(row["prompt"]), 6)[0] == row["completion"] for row in rows]
    return [-float(log_probs.mean()), sum(right) / len(rows)]


def column(result, key):
    return [measure[key] for measure in result["survival"]["measures"]]


def test_the_figures_are_those_of_plain_transformers_and_only_the_export_is_run(
    export, project, tmp_path, models_run
):
    result = export("learnt", "--json")
    assert column(result, "metric") == ["loss", "exact"]
    assert column(result, "base") == pytest.approx(reference(project, project / "base"), abs=1e-4)
    for key in ("trained", "exported"):
        assert column(result, key) == pytest.approx(reference(project, tmp_path / "out"), abs=1e-4)
    assert column(result, "kept") == pytest.approx([1, 1], abs=1e-4)
    found = result["survival"]
    assert (found["engine"], found["rows"], found["held_out"], found["flipped"]) == (
        "transformers",
        16,
        16,
        [],
    )
    assert models_run == ["the export"]


def test_models_are_run_again_where_the_runs_own_rows_do_not_hold(run, project, tmp_path, models_run):
    copy = shutil.copytree(project, tmp_path / "copy")
    recorded = run(copy, "export", "learnt", tmp_path / "a", "--json")
    shorter = run(copy, "export", "learnt", tmp_path / "b", "--set=eval.max_new_tokens=1", "--json")
    assert models_run == ["the export", "the export", "runs/learnt/model", "its base"]
    assert column(shorter, "base")[0] == pytest.approx(column(recorded, "base")[0], abs=1e-5)
    assert column(shorter, "trained")[1] == 0 < column(recorded, "trained")[1]

    shutil.copy(copy / "base/model.safetensors", copy / "runs/learnt/model")
    replaced = run(copy, "export", "learnt", tmp_path / "c", "--json")
    assert column(replaced, "trained") == pytest.approx(column(recorded, "base"), abs=1e-5)


@pytest.mark.parametrize("name", ["learnt", "slight"])
def test_a_copied_run_keeps_its_own_scores(run, project, tmp_path, models_run, name):
    copy = shutil.copytree(project, tmp_path / "copy")
    for file in (copy / "runs" / name / "model").iterdir():
        file.touch()
    run(copy, "export", name, tmp_path / "out")
    assert models_run == ["the export"]
    assert "the weights after step" in (tmp_path / "out/README.md").read_text()


def test_a_small_update_that_bf16_loses_names_a_dtype_that_keeps_it(run, export, project, tmp_path):
    out, err = export("slight", "--dtype=bf16")
    assert "On 16 held-out rows, in transformers" in out
    assert "of the gain in loss" in " ".join(err.split())
    named = err.split("--dtype")[1].split()[0].strip(",")
    again = run(project, "export", "slight", tmp_path / "again", "--dtype", named, "--json")
    assert column(again, "kept")[0] > 0.75
    assert (column(again, "is_lost"), again["survival"]["kept_by"]) == ([False], None)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "out"]


def test_rows_that_flip_are_listed_and_no_format_is_named_untruly(
    run, export, project, tmp_path, monkeypatch
):
    save = exporting.save_model

    def save_the_base(model, *arguments):
        model.load_state_dict(load(project / "base").state_dict())
        save(model, *arguments)

    monkeypatch.setattr(exporting, "save_model", save_the_base)
    result = export("learnt", "--dtype=fp16", "--json")
    last = read_lines(project / "runs/learnt/evaluations/step-30.jsonl")
    right = [(row["line"], row["completion"]) for row in last if row["scores"]["exact"]]
    assert [(flip["line"], flip["trained_completion"]) for flip in result["survival"]["flipped"]] == right
    assert column(result, "kept") == pytest.approx([0, 0], abs=0.01)
    assert result["survival"]["kept_by"] is None
    out, err = run(project, "export", "learnt", tmp_path / "again")
    assert f"{len(right)} rows flipped" in out
    assert f"train.jsonl:{right[0][0]}: exact 1 → 0" in out
    assert "No format keeps it" in err


def test_the_rows_are_limited_and_a_model_without_any_says_so(run, export, project, tmp_path, monkeypatch):
    monkeypatch.setattr(checked_rows, "MAX_ROWS", 9)
    assert "On 9 of 16 held-out rows" in export("slight")[0]
    monkeypatch.setattr(checked_rows, "MAX_LOSS_TOKENS", 1)
    assert (
        run(project, "export", "slight", tmp_path / "a", "--json")["survival"]["rows"]
        == checked_rows.MIN_ROWS
    )
    assert "no rows are held out" in " ".join(
        run(project, "export", "none-held-out", tmp_path / "b")[1].split()
    )
    assert run(project, "export", "base", tmp_path / "c", "--json")["survival"] is None
    assert run(project, "export", "learnt", tmp_path / "d", "--no-check", "--json")["survival"] is None


@pytest.mark.parametrize(
    ("name", "metrics"),
    [("dpo", ["margin", "accuracy"]), ("reward", ["margin", "accuracy"]), ("ppo", ["reward"])],
)
def test_pairs_and_prompts_have_measures_of_their_own(run, trained, tmp_path, name, metrics):
    result = run(trained, "export", name, tmp_path / "out", "--json")
    assert column(result, "metric") == metrics
    assert None not in column(result, "base")
    assert column(result, "exported") == pytest.approx(column(result, "trained"), abs=1e-3)


def test_a_hugging_face_folder_with_another_template_or_no_stop_token_fails(export, tmp_path, monkeypatch):
    save = exporting.save_model
    for file, text, message in (
        ("chat_template.jinja", "{{ messages[0].content }}", "gives other ids"),
        ("generation_config.json", json.dumps({"eos_token_id": 5}), "the model's answers"),
    ):

        def save_wrongly(model, folder, *arguments, file=file, text=text):
            save(model, folder, *arguments)
            (folder / file).write_text(text)

        monkeypatch.setattr(exporting, "save_model", save_wrongly)
        assert message in " ".join(export("learnt", expect=1)[1].split())
        assert not list(tmp_path.iterdir())


def test_a_project_whose_cache_cannot_be_written_is_still_exported(run, project, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy")
    shutil.rmtree(copy / ".wb")
    (copy / ".wb").touch()
    for attempt in copy.glob("runs/learnt/attempts/*/job.json"):
        attempt.write_text(attempt.read_text().replace(str(project), str(copy)))
    assert "is not measured" in " ".join(run(copy, "export", "learnt", tmp_path / "out")[1].split())


def test_a_reward_function_that_is_gone_costs_only_the_measurement(run, trained, tmp_path):
    _, err = run(trained, "export", "ppo", tmp_path / "out", "--set=ppo.rewards=[{function: gone.py:f}]")
    assert "gone.py" in err
    assert "Traceback" not in err


def test_an_error_in_the_measurement_does_not_cost_the_export(export, tmp_path, monkeypatch):
    monkeypatch.setattr(checked_rows.CheckedRows, "scored", Mock(side_effect=OverflowError("too large")))
    assert "too large" in " ".join(export("learnt")[1].split())
    assert (tmp_path / "out/model.safetensors").is_file()


def test_the_gpus_are_left_to_a_live_run(export, monkeypatch, models_run):
    monkeypatch.setattr(survival_check, "detect", lambda: Hardware(gpus=("H100",)))
    monkeypatch.setattr(RunReader, "is_live", property(lambda reader: reader.run.name == "slight"))
    assert "the run slight may need the GPUs' memory" in " ".join(export("learnt")[1].split())
    assert not models_run


def test_logits_that_llama_cpp_reports_as_null_are_refused():
    llama = Mock(next_log_probs=lambda prompt, top: {0: None, 1: None})
    with pytest.raises(WorkbenchError, match="not finite in llama"):
        served.compare_served_logits(llama, [0], torch.zeros(1, 2))


def rows_with(losses):
    return [ScoredRow(file="f", line=line, loss=loss, tokens=3) for line, loss in enumerate(losses)]


@pytest.mark.parametrize("share", [-0.5, 0, 0.5, 0.89, 0.91, 1, 1.2])
def test_the_share_is_that_of_the_gain(share):
    rng = random.Random(share)
    base, gains = ([rng.uniform(1, 2) for _ in range(20)] for _ in range(2))
    trained, exported = ([b - part * g for b, g in zip(base, gains, strict=True)] for part in (1, share))
    (measure,) = survival.measures_of(*map(rows_with, (base, trained, exported)))
    assert (measure.kept, measure.is_lost) == (pytest.approx(share), share < 0.9)


def test_a_gain_within_noise_or_a_fall_has_no_share():
    base = rows_with([2.0] * 10)
    for losses, verdict in (([1.9, 2.09] * 5, "within noise"), ([2.1, 2.2] * 5, "worse")):
        (measure,) = survival.measures_of(base, rows_with(losses), base)
        assert (measure.gain, measure.kept, measure.is_lost) == (verdict, None, False)
    (measure,) = survival.measures_of(
        base, rows_with([1.0] * 10), [replace(row, loss=torch.nan) for row in base]
    )
    assert (measure.exported, measure.kept, measure.is_lost) == (None, None, True)


def test_gguf_keeps_the_gain_and_says_what_checked_it(run, export, project, tmp_path, engine):
    result = export("learnt", "--format=gguf", "--json")
    assert result["survival"]["engine"] == result["gguf_check"]["engine"] == engine
    assert column(result, "exported") == pytest.approx(
        reference(project, project / "runs/learnt/model"), abs=2e-3
    )
    assert result["check"]["relative_difference"] < 0.01
    assert bool(result["gguf_check"]["unchecked"]) == (engine != "llama.cpp")
    out, _ = run(project, "export", "base", tmp_path / "base", "--format=gguf")
    assert ("Checked in llama.cpp" if engine == "llama.cpp" else "Not checked: how llama.cpp") in out


@pytest.mark.parametrize("engine", [WITH_LLAMA_CPP])
def test_llama_cpp_is_not_asked_again_for_the_tokens_that_it_wrote(export, project, monkeypatch, engine):
    asked, log_probs = [], server.LlamaServer.log_probs
    monkeypatch.setattr(server.LlamaServer, "log_probs", lambda *given: asked.append(1) or log_probs(*given))
    export("learnt", "--format=gguf")
    rows = read_lines(project / "runs/learnt/evaluations/step-30.jsonl")
    assert len(asked) <= sum(row["tokens"] for row in rows if not row["scores"]["exact"])


def test_a_quantization_that_loses_the_gain_names_one_that_keeps_it(run, export, project, tmp_path, engine):
    result = export("slight", "--format=gguf", "--quantize=bf16", "--json")
    assert column(result, "is_lost") == [True]
    flags = ["--format=gguf", "--quantize", result["survival"]["kept_by"], "--json"]
    assert column(run(project, "export", "slight", tmp_path / "again", *flags), "kept")[0] > 0.75
    assert [path.name for path in (tmp_path / "out").rglob("*.gguf")] == ["model.gguf"]


def without_learnt_stop(tokenizer, stops, stop_tokens=vocabulary._stop_tokens):
    return stop_tokens(tokenizer, [])


def with_another_stop(tokenizer, stops, stop_tokens=vocabulary._stop_tokens):
    return stop_tokens(tokenizer, [*stops, tokenizer.convert_tokens_to_ids(TURN)])


PLANTED = {
    "pre-tokenizer": (
        vocabulary,
        "identify",
        lambda _: "gpt-2",
        "gives other ids for a test of the pre-tokenizer",
    ),
    "unknown pre-tokenizer": (vocabulary, "identify", lambda _: "falcon", "pre-tokenizer"),
    "permutation": (architecture, "interleave_halves", lambda rows, head_size: rows, "attn_q.weight is not"),
    "missing stop": (vocabulary, "_stop_tokens", without_learnt_stop, f"does not stop at '{END_OF_TURN}'"),
    "extra stop": (vocabulary, "_stop_tokens", with_another_stop, f"stops at '{TURN}'"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_fails_the_export(export, tmp_path, monkeypatch, engine, fault):
    *planted, message = PLANTED[fault]
    monkeypatch.setattr(*planted)
    _, err = export("learnt", "--format=gguf", "--quantize=q4_0", expect=1)
    assert message in " ".join(err.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("engine", [WITH_LLAMA_CPP])
def test_llama_cpp_shows_a_wrong_template_and_a_wrong_rope(export, monkeypatch, engine):
    metadata, add_rope = gguf_exporting.prompting_metadata, architecture._add_rope
    with monkeypatch.context() as patch:
        template = {"tokenizer.chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
        patch.setattr(gguf_exporting, "prompting_metadata", lambda *given: metadata(*given) | template)
        assert "gives other ids for a test prompt" in " ".join(
            export("base", "--format=gguf", expect=1)[1].split()
        )
    monkeypatch.setattr(architecture, "_add_rope", lambda model, rope: add_rope(model, {"rope_theta": 100}))
    assert "further from the source's" in " ".join(export("base", "--format=gguf")[1].split())


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_passes(run, tmp_path, engine, family):
    write_family(tmp_path / "model", family)
    result = run(tmp_path, "export", "model", "out", "--format=gguf", "--json")
    assert result["check"]["relative_difference"] < 0.01
    is_sentencepiece = FAMILIES[family][1] in ("llama2", "mistral", "gemma")
    is_unseen = "the ids of this kind of tokenizer" in result["gguf_check"]["unchecked"]
    assert is_unseen == (is_sentencepiece and engine == "dequantized")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smollm2", "llama3"])
def test_every_other_pre_tokenizer_is_caught_without_any_rows(run, tmp_path, monkeypatch, engine, family):
    folder = write_family(tmp_path / "model", family)
    right = pre_tokenizers.identify(json.loads((folder / "tokenizer.json").read_bytes()))
    for wrong in {known.name for known in pre_tokenizers.PRE_TOKENIZERS} - {right}:
        monkeypatch.setattr(vocabulary, "identify", lambda _, wrong=wrong: wrong)
        assert "gives other ids" in run(tmp_path, "export", "model", "out", "--format=gguf", expect=1)[1]


@pytest.mark.real
def test_smollm2s_own_tokenizer_passes_and_the_nearest_pre_tokenizer_does_not(
    run, tmp_path, monkeypatch, engine
):
    """Its vocabulary has no token of several digits, so GPT-2's differs only at spaces before a digit."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2}
    folder = write_family(tmp_path / "model", "smollm2", **ids)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(MODEL, name), folder)
    assert run(tmp_path, "export", "model", "right", "--format=gguf", "--json")["gguf_check"]["texts"] > 50
    monkeypatch.setattr(vocabulary, "identify", lambda _: "gpt-2")
    assert "gives other ids" in run(tmp_path, "export", "model", "wrong", "--format=gguf", expect=1)[1]
