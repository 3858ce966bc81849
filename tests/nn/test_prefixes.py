"""A prefix that is computed once gives what transformers gives in float64 for each sequence alone."""

import copy
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import varlen
from transformers import AutoModelForSequenceClassification

from tests.families.build import small_model
from tests.nn.test_forward import CPU, VOCABULARY, NeverReadingTheDevice, build, gradient
from tests.nn.test_self_check import packed
from tests.worker.faults import changed_packed_attention
from workbench.data.dataset import IGNORED, Example
from workbench.ds.plan import Plan
from workbench.errors import WorkbenchError
from workbench.nn import attention, forward
from workbench.nn.batches import collate, count_tokens, sequences_of, split_micro_batches
from workbench.nn.self_check import check_model
from workbench.runs.self_check import FastPath

SHARED = FastPath(shared=True)


def completed(prompt, completion):
    return Example(np.append(prompt, completion), np.append(np.full(len(prompt), IGNORED), completion), "", 0)


def groups(prompt_lengths, completion_lengths, opening=0, seed=0):
    """Each prompt with a completion of each length. All prompts begin with the same `opening` tokens."""
    random = np.random.default_rng(seed)
    system = random.integers(0, VOCABULARY, opening)
    prompts = [np.append(system, random.integers(0, VOCABULARY, length)) for length in prompt_lengths]
    return [completed(x, random.integers(0, VOCABULARY, n)) for x in prompts for n in completion_lengths]


def mixed():
    """Two groups after one system prompt, a repeated sequence, a pair, and a prompt too short to share."""
    nested = groups([9, 14], [1, 12, 5], opening=35)
    chosen, rejected = groups([40], [3, 7], seed=1)
    return [*nested, *groups([4], [6, 2], seed=2), nested[1], replace(chosen, rejected=rejected)]


def row_tokens(examples):
    return collate(examples, CPU, True, True).inputs["input_ids"].numel()


def weighted_sum(log_probs):
    return (log_probs * torch.linspace(-1, 2, len(log_probs))).sum()


def each_alone(plain, examples):
    """Return the log-probabilities and the gradient of their weighted sum, in float64."""
    plain, parts = copy.deepcopy(plain).double(), []
    for sequence in (sequence for example in examples for sequence in sequences_of(example)):
        ids = torch.from_numpy(sequence.input_ids)
        log_probs = plain(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        parts.append(log_probs[sequence.labels[1:] != IGNORED])
    weighted_sum(torch.cat(parts)).backward()
    return torch.cat(parts).detach(), gradient(plain)


def errors(model, expected, examples, shared=True):
    log_probs = forward.predict(model, collate(examples, CPU, True, shared)).log_probs
    model.zero_grad()
    weighted_sum(log_probs).backward()
    pairs = zip((log_probs.detach(), gradient(model)), expected, strict=True)
    return [float((actual - exact).norm() / exact.norm()) for actual, exact in pairs]


FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 9},
    "gemma2": {"sliding_window": 44, "attn_logit_softcapping": 0.1},
    "gpt_oss": {"experts_implementation": "eager"},
    "deepseek_v3": {"experts_implementation": "eager"},
    "llama4_text": {"attention_chunk_size": 16, "attn_temperature_tuning": False},
}


def with_reference(family):
    plain = small_model(family, **FAMILIES[family]).eval()
    plain.set_attn_implementation("eager")
    return packed(copy.deepcopy(plain)).eval(), plain


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_and_gradients_are_those_of_each_sequence_alone(family, monkeypatch):
    monkeypatch.setattr(attention, "MIN_QUERIES", 5)
    model, plain = with_reference(family)
    assert max(errors(model, each_alone(plain, mixed()), mixed())) < 2e-5


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_gradient_checkpointing_changes_no_bit(family):
    model, _ = with_reference(family)
    found = []
    for _ in range(2):
        model.train().zero_grad()
        weighted_sum(forward.predict(model, collate(mixed(), CPU, True, True)).log_probs).backward()
        found.append(gradient(model))
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert torch.equal(*found)


@pytest.mark.parametrize("name", ["llama", "mistral with a window"])
def test_bf16_is_as_near_to_float64_as_without_sharing(name):
    model, plain, _ = build(name)
    examples = groups([40], [4] * 32)
    expected = each_alone(plain, examples)
    shared, unshared = (errors(packed(model, torch.bfloat16), expected, examples, x) for x in (True, False))
    assert shared[0] < 1.5 * unshared[0] and shared[1] < 1.5 * unshared[1]


def test_a_reward_model_scores_each_sequence_as_if_alone():
    model, plain, _ = build("llama", AutoModelForSequenceClassification, num_labels=1)
    texts = [replace(x, labels=np.full(len(x.labels), IGNORED), rejected=None) for x in mixed()]
    alone = torch.cat([plain.double()(torch.tensor(x.input_ids)[None]).logits for x in texts])
    together = forward.scores(model, collate(texts, CPU, True, True))
    torch.testing.assert_close(together.double(), alone, rtol=0, atol=1e-5)
    for each in (alone, together):
        weighted_sum(each[:, 0]).backward()
    assert (gradient(model) - gradient(plain)).norm() < 1e-5 * gradient(plain).norm()


def flash_as_documented(query, key, value, of_queries, of_keys, max_queries, max_keys, scale, window_size):
    """FlashAttention's rule: query i sees key j if i + shift - left <= j <= i + shift + right."""
    assert of_queries.dtype == of_keys.dtype == torch.int32
    assert [of_queries[0], of_keys[0], of_queries[-1], of_keys[-1]] == [0, 0, len(query), len(key)]
    assert [max_queries, max_keys] == [of_queries.diff().max(), of_keys.diff().max()]
    (left, right), outputs = window_size, []
    for (a, b), (c, d) in zip(pairwise(of_queries.tolist()), pairwise(of_keys.tolist()), strict=True):
        ahead = torch.arange(d - c) - torch.arange(b - a)[:, None] - ((d - c) - (b - a))
        is_seen = (ahead <= right) & ((ahead >= -left) | (left < 0))
        scores = scale * torch.einsum("qhd,khd->hqk", query[a:b], key[c:d])
        outputs.append(
            torch.einsum("hqk,khd->qhd", scores.where(is_seen, -torch.inf).softmax(-1), value[c:d])
        )
    return torch.cat(outputs)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_variable_length_kernel_is_given_the_right_keys_and_no_more_than_the_row_has(family, monkeypatch):
    key_counts = []

    def kernel(query, key, *arguments, **options):
        key_counts.append(len(key))
        return flash_as_documented(query, key, *arguments, **options)

    monkeypatch.setattr(attention, "_has_flash", lambda _: True)
    monkeypatch.setattr(attention, "_can_use_two_parts", lambda *_: False)
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    model, plain = with_reference(family)
    assert max(errors(model, each_alone(plain, mixed()), mixed())) < 2e-5
    assert max(key_counts) <= row_tokens(mixed())


def test_the_row_holds_a_prompt_once_and_the_host_never_waits():
    # Each completion has its own copy of the prompt's last token, which predicts its first.
    assert row_tokens(groups([530, 530], [48] * 8)) == 2 * (529 + 8 * 49)
    assert row_tokens(groups([32], [5, 5])) == 2 * 37
    assert row_tokens(groups([40], [400, 400])) == 2 * 440
    model, *_ = build("llama")
    with NeverReadingTheDevice():
        forward.predict(model.train(), collate(mixed(), CPU, True, True)).log_probs.sum().backward()


@pytest.mark.parametrize("name", ["llama", "mistral with a window"])
def test_a_borrowed_prefix_adds_nothing_to_what_the_backward_pass_keeps(name):
    model, *_ = build(name)

    def kept_bytes(examples):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            _alive = model.model(**collate(examples, CPU, True, True).inputs, use_cache=False)
        return sum(storages.values())

    group = groups([100], [3] * 16)
    assert kept_bytes(group) <= kept_bytes(groups([row_tokens(group) - 1], [1]))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    prompts=st.lists(st.integers(1, 90), min_size=1, max_size=5),
    completions=st.lists(st.integers(1, 40), min_size=1, max_size=6),
    opening=st.sampled_from([0, 40]),
    ranks=st.integers(1, 4),
    micro=st.integers(1, 8),
    tokens=st.none() | st.integers(1, 400),
)
def test_micro_batches_keep_their_limit_and_every_token(prompts, completions, opening, ranks, micro, tokens):
    examples = groups(prompts, completions, opening)
    plan = Plan("cpu", "fp32", False, ranks, 2, micro, 1, tokens)
    shares = [split_micro_batches(examples, plan, rank, True, True) for rank in range(ranks)]
    assert len({len(share) for share in shares}) == 1
    micro_batches = [indices for share in shares for indices in share if indices]
    assert sorted(index for indices in micro_batches for index in indices) == list(range(len(examples)))
    for indices in micro_batches:
        members = [examples[index] for index in indices]
        batch = collate(members, CPU, True, True)
        ids, position_ids = (batch.inputs[name][0] for name in ("input_ids", "position_ids"))
        assert len(members) == 1 or (len(ids) <= tokens if tokens else len(members) <= micro)
        assert len(batch.loss_positions.unique()) == len(batch.loss_positions)
        for example, positions in zip(members, batch.token_positions, strict=True):
            assert ids[positions].tolist() == example.input_ids.tolist()
            assert position_ids[positions].tolist() == list(range(len(positions)))
    if all(row_tokens(list(two)) == count_tokens(two) for two in pairwise(examples)):
        assert shares == [split_micro_batches(examples, plan, rank, True) for rank in range(ranks)]


@pytest.mark.parametrize(
    ("prompts", "ranks", "limits", "expected"),
    [
        (2, 1, (1024, 0), [[8, 8]]),
        (4, 2, (1024, 0), [[8, 8], [8, 8]]),
        (2, 4, (1024, 0), [[4]] * 4),  # no rank is left idle
        (1, 1, (800, 0), [[5, 3]]),
        (2, 1, (256, 921), [[8, 8]]),
    ],
)
def test_a_group_is_parted_only_to_fit_or_to_balance(prompts, ranks, limits, expected):
    examples = groups([530] * prompts, [48] * 8)
    plan = Plan("cpu", "fp32", False, ranks, 2, 1, 1, limits[0], shared_tokens=limits[1])
    shares = [split_micro_batches(examples, plan, rank, True, True) for rank in range(ranks)]
    assert [[len(indices) for indices in share] for share in shares] == expected
    assert all(len({index // 8 for index in indices}) == 1 for share in shares for indices in share)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_self_check_passes_a_sound_model(dtype):
    model = packed(small_model("mistral", sliding_window=40), dtype)
    result = check_model(model, "model", SHARED, 64)
    assert (result.path, result.warnings, result.differences["shared_leak"]) == (SHARED, [], 0)


def with_changed_sharing(change):
    def changed(attend, module, query, key, value, mask, packed_whole=None, **options):
        if packed_whole:
            key, mask, packed_whole = change(key, mask, packed_whole)
        return attend(module, query, key, value, mask, packed_whole=packed_whole, **options)

    return changed_packed_attention(changed)


SHARING_FAULTS = {
    "log-probabilities differ": lambda key, _, whole: (key, None, whole),  # the window is lost
    "gradients differ": lambda key, mask, whole: (key.detach(), mask, whole),
    "has an effect on another": lambda key, mask, whole: (key + 1e-3 * key.roll(1, 2), mask, whole),
}


@pytest.mark.parametrize("message", SHARING_FAULTS)
def test_a_fault_in_sharing_alone_leaves_the_model_packed(message):
    model = packed(small_model("mistral", sliding_window=40))
    with with_changed_sharing(SHARING_FAULTS[message]):
        result = check_model(model, "model", SHARED, 64)
        with pytest.raises(WorkbenchError, match="the path that the run began on: when a prompt is shared"):
            check_model(model, "model", SHARED, 64, is_kept=True)
    assert result.path == FastPath() and message in result.warnings[0]


def test_a_model_with_convolutions_falls_back_and_a_padded_one_says_nothing():
    result = check_model(build("recurrent layers")[0], "model", SHARED, 64)
    assert result.path == FastPath() and "computed for each of its completions" in result.warnings[0]
    result = check_model(small_model("llama"), "model", replace(SHARED, packed=False), 64)
    assert (result.path, result.warnings) == (FastPath(packed=False), [])
