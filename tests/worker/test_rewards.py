from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, BartConfig, BartForSequenceClassification

from tests.projects import project_at
from tests.worker.post_reference import direct_advantages
from workbench.data.dataset import Example
from workbench.errors import WorkbenchError
from workbench.models.locate import locate_model
from workbench.nn.batches import collate
from workbench.nn.forward import scores
from workbench.nn.reward_text import CompletionDecoder, as_text, encode
from workbench.scoring.scorers import RuleRewards
from workbench.worker.objectives.policy_gradient import advantage_estimates, group_advantages
from workbench.worker.reward_model import RewardModel

SHARE = st.floats(0, 1)


@given(
    steps=st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=1, max_size=30),
    gamma=SHARE,
    lam=SHARE,
)
def test_gae_equals_the_direct_sum(steps, gamma, lam):
    rewards, values = np.array(steps).T
    expected = direct_advantages(rewards, values, gamma, lam)
    assert advantage_estimates(rewards, values, gamma, lam) == pytest.approx(expected, abs=1e-9)


def test_rounding_does_not_become_an_advantage():
    equal, odd = group_advantages(np.array([[0.35] * 8, [0.35] * 7 + [0.95]], np.float32))
    assert equal.tolist() == [0] * 8
    assert odd == pytest.approx([-(8**-0.5)] * 7 + [7 * 8**-0.5], rel=1e-3)


@given(st.lists(st.lists(st.none() | st.floats(-5, 5), min_size=3, max_size=3), min_size=1, max_size=4))
def test_a_completion_with_no_reward_changes_no_other_advantage(groups):
    rewards = np.array(groups, float)
    is_rewarded = ~np.isnan(rewards)
    found = group_advantages(np.nan_to_num(rewards), "group", is_rewarded)
    assert not found[~is_rewarded].any()
    for group, advantages, kept in zip(rewards, found, is_rewarded, strict=True):
        rest = group[kept]
        expected = (rest - rest.mean()) / (rest.std(ddof=1) + 1e-4) if len(rest) > 1 else 0 * rest
        assert advantages[kept] == pytest.approx(expected, abs=1e-9)


def test_tags_that_are_special_tokens_reach_the_reward_and_control_tokens_do_not(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(locate_model(project_at(tmp_path, {"model": "tiny"})))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(["<answer>", "</answer>", "[INST]", "[/INST]", "<go>"], special_tokens=True)
    ids = tokenizer.encode("<s><go>[INST]a .[/INST]<|user|><answer>7</answer></s>")
    assert CompletionDecoder(tokenizer).text(ids) == "a .<answer>7</answer>"
    assert CompletionDecoder(tokenizer, ["<go>"]).text(ids).startswith("<go>a")


def checks(root, *rewards):
    project = project_at(root, {"grpo.rewards": list(rewards)})
    return RuleRewards(project, project.settings.grpo.rewards)


PROMPT = Example(
    np.ones(1),
    np.ones(1),
    "p.jsonl",
    4,
    reference="#### 1,200",
    messages=[{"role": "user", "content": "Sum?"}],
)


@pytest.mark.parametrize(
    ("completion", "reward"), [(" #### 1,200\n", 3.5), ("1200.0", 2), ("#### 12", 0.5), ("no idea", 0)]
)
def test_checks_add_up_by_weight(tmp_path, completion, reward):
    own = checks(tmp_path, "Exact", {"check": "number", "weight": 2}, {"pattern": "####", "weight": 0.5})
    assert own.reward(PROMPT, completion) == reward


@pytest.mark.parametrize("result", ["1e308", "10**5000", "float('nan')", "'1'", "[1.0]"])
def test_a_function_must_return_a_finite_number(tmp_path, result):
    (tmp_path / "r.py").write_text(f"def f(reference, messages): return {result}")
    with pytest.raises(WorkbenchError, match=r"r\.py:f: returned .* p\.jsonl:4"):
        checks(tmp_path, "r.py:f").reward(PROMPT, "")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(): raise SystemExit", r"r\.py:f: raised SystemExit\(\) on the prompt at p\.jsonl:4"),
        ("raise SystemExit(0)\ndef f(): ...", r"r\.py:f: raised SystemExit\(0\) when its file was run"),
        ("import not_there\ndef f(): ...", r"r\.py:f: raised ModuleNotFoundError.* when its file was run"),
    ],
)
def test_a_function_or_its_file_cannot_end_the_worker_without_a_word(tmp_path, source, message):
    (tmp_path / "r.py").write_text(source)
    with pytest.raises(WorkbenchError, match=message):
        checks(tmp_path, "r.py:f").reward(PROMPT, "")


def test_a_rank_with_nothing_to_score_runs_a_text_that_the_classifier_can_read(tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(locate_model(project_at(tmp_path, {"model": "tiny"})))
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 4, "decoder_ffn_dim": 4}
    config = BartConfig(vocab_size=len(tokenizer), d_model=16, eos_token_id=256, num_labels=1, **sizes)
    bart, reward_model = BartForSequenceClassification(config).eval(), RewardModel.__new__(RewardModel)
    reward_model.context = Mock(**{"job.extras": {"reward_class": 0}})
    reward_model.tokenizer, reward_model.max_tokens = tokenizer, 99
    tokenizer.chat_template = "{{ tools[0].name }}{{ messages[-1].content }}<|end|>"
    reward_model.model = Mock(
        split_micro_batches=lambda _: [[0], []],
        collate=lambda texts, chosen: collate([texts[index] for index in chosen], "cpu"),
        scores=partial(scores, bart),
        engine=Mock(device="cpu"),
    )
    monkeypatch.setattr("torch.distributed.all_reduce", lambda _: None)
    expected = bart(**tokenizer("addab<|end|>", return_tensors="pt")).logits.item()
    assert reward_model.rewards([replace(PROMPT, tools=[{"name": "add"}])], ["ab"], Mock()) == pytest.approx(
        [expected]
    )


@pytest.mark.parametrize(
    "template", ["{{ bos_token }}{{ messages | map(attribute='content') | join }}", None]
)
def test_a_reward_model_reads_one_bos_and_the_end_of_a_long_text(tmp_path, template):
    tokenizer = AutoTokenizer.from_pretrained(locate_model(project_at(tmp_path, {"model": "tiny"})))
    tokenizer.bos_token, tokenizer.chat_template = "<|system|>", template
    tokenizer.add_bos_token = True
    assert tokenizer("a").input_ids == [257, 97]
    turns = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "cd"}]
    text = as_text(tokenizer, turns, separator="")
    ((whole,), whole_is_cut), ((end,), end_is_cut) = (encode(tokenizer, [text], most) for most in (9, 3))
    assert (whole.input_ids.tolist(), whole_is_cut) == ([257, *b"abcd"], [False])
    assert (end.input_ids[-2:].tolist(), end_is_cut) == ([*b"cd"], [True])
