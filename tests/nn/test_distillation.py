"""The comparison of a student's logits with a teacher's, and the teachers that are refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2Config, LlamaConfig

from tests.data.projects import refusal
from tests.projects import project_at
from tests.worker.distill_reference import divergence
from workbench.config.schema import Settings
from workbench.data.dataset import Example
from workbench.data.teacher import check_teacher
from workbench.memory.workload import CHUNK_LOGITS
from workbench.models.locate import locate_model
from workbench.nn import distillation
from workbench.nn.batches import collate
from workbench.nn.losses import DistillationLoss

VOCABULARY = 50
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 8}


@pytest.mark.parametrize(("beta", "chunked"), [(0, True), (0.3, True), (1, True), (0.3, False)])
def test_chunks_give_the_loss_and_gradient_of_whole_logits(monkeypatch, beta, chunked):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 12 * VOCABULARY)
    torch.manual_seed(0)
    student = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=VOCABULARY, hidden_size=8, **SIZES))
    # It caps its logits after the head, and pads the head with rows that stand for no token.
    sizes = SIZES | {"hidden_size": 16, "head_dim": 8, "initializer_range": 0.5}
    teacher = AutoModelForCausalLM.from_config(
        Gemma2Config(vocab_size=64, final_logit_softcapping=2.0, **sizes)
    )
    ids = np.random.RandomState(0).randint(1, VOCABULARY, 23)
    batch = collate([Example(ids, ids, "", 0)], torch.device("cpu"))
    loss, rows = DistillationLoss(Settings(distill={"beta": beta, "temperature": 2})), []

    def compare(logits, teacher_logits):
        rows.append(len(logits))
        return loss.compare(logits, teacher_logits)

    lesson = distillation.teach(teacher, batch, chunked)
    found = distillation.compare_with(lesson, student, batch, compare, chunked)
    whole = [
        model(torch.tensor(ids)[None]).logits[0, :-1, :VOCABULARY].double() / 2
        for model in (student, teacher)
    ]
    expected = divergence(whole[0], whole[1].detach(), beta)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-6)
    gradients = [torch.autograd.grad(each.sum(), student.parameters()) for each in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    assert (max(rows), lesson.states.shape) == ((4, (22, 16)) if chunked else (22, (22, 64)))


def swap_two_tokens(stored):
    vocabulary = stored["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("name", "edit", "changes", "message"),
    [
        ("tokenizer.json", swap_two_tokens, {}, "261 tokens against 261, and 'a' has id 98 against id 97"),
        ("config.json", dict, {"data.add_tokens": ["<new>"]}, "with the same data.add_tokens"),
        ("config.json", lambda config: config.update(vocab_size=260), {}, "260 logits against 261"),
        ("config.json", lambda config: config.update(max_position_embeddings=64), {}, "block_size: 64"),
    ],
)
def test_a_teacher_that_cannot_be_compared_with_is_refused(tmp_path, name, edit, changes, message):
    project = project_at(
        tmp_path, {"model": "tiny", "objective": "distill", "distill.teacher": "other"} | changes
    )
    student = locate_model(project)
    teacher = shutil.copytree(student, tmp_path / "other")
    stored = json.loads((teacher / name).read_text())
    edit(stored)
    (teacher / name).write_text(json.dumps(stored))
    assert message in refusal(check_teacher, project, "distill.teacher", str(teacher), student)
