"""Each model family, by the path that training takes for it, against transformers' own loss and gradients."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from workbench.config.schema import Train
from workbench.data.dataset import Example
from workbench.models.packing import FAMILIES, why_padded
from workbench.nn import forward, fusing
from workbench.nn.attention import PACKED, plain_transformers, stop_packing
from workbench.nn.batches import collate
from workbench.nn.generation import Completion, sample

CPU, BLOCK, VOCABULARY = torch.device("cpu"), 32, 64
SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "intermediate_size": 48, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0,
    "pad_token_id": None,
}  # fmt: skip
GROUPED = {"num_key_value_heads": 2}
FAST = {family: (family, {} if family.startswith("gpt") else GROUPED) for family in sorted(FAMILIES)}
OTHERS = {
    "mistral with a window": ("mistral", GROUPED | {"sliding_window": 4}),
    "qwen with a window": (
        "qwen2",
        GROUPED | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ),
    "capped logits": (
        "gemma2",
        GROUPED | {"head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    ),
    "scaled logits": ("granite", GROUPED | {"logits_scaling": 3.0}),
    "recurrent layers": ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]}),
    "experts": (
        "mixtral",
        GROUPED | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    ),
}


def build(name, kind=AutoModelForCausalLM, dtype=torch.float32, **more):
    family, own = (FAST | OTHERS)[name]
    stated = AutoConfig.for_model(family, **SIZES, **own, **more).to_dict()
    packed = not why_padded(stated, Train(), BLOCK)
    assert packed
    models = []
    for attention in (PACKED if packed else None, "eager"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **SIZES, **own, **more)
        models.append(kind.from_config(config, attn_implementation=attention, dtype=dtype).eval())
    return *models, packed


def examples():
    rng = np.random.default_rng(0)
    for length, prompt in ((2, 1), (9, 4), (24, 7)):
        ids = np.append(rng.integers(0, VOCABULARY, length - 1), 0)  # ends on the id that also pads
        yield Example(ids, np.where(np.arange(length) < prompt, -100, ids), "rows", length)


def gradient(model):
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])


@pytest.mark.parametrize("name", FAST | OTHERS)
def test_loss_and_gradients_equal_transformers_own(name, monkeypatch):
    monkeypatch.setitem(forward.CHUNK_LOGITS, "cpu", 5 * VOCABULARY)
    model, plain, packed = build(name)
    padded = collate(list(examples()), CPU).inputs
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(x.labels) for x in examples()], True, -100)
    expected = plain(**padded, labels=labels).loss
    expected.backward()

    predictions = forward.predict(model, collate(list(examples()), CPU, packed))
    assert (predictions.router_loss is not None) == (name == "experts")
    loss = -predictions.log_probs.mean() + (predictions.router_loss or 0)
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    assert (gradient(model) - gradient(plain)).norm() < 1e-5 * gradient(plain).norm()


class NeverReadingTheDevice(TorchDispatchMode):
    """Fails on the operators for which a host must wait: it needs a value, or the size of their result."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, func
        by_place = func is torch.ops.aten.index.Tensor and all(x.dtype != torch.bool for x in args[1])
        assert by_place or torch.Tag.dynamic_output_shape not in func.tags, func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", FAST)
def test_a_packed_micro_batch_never_waits_for_the_device(name):
    model, *_ = build(name)
    with NeverReadingTheDevice():
        batch = collate(list(examples()), CPU, packed=True)
        batch.sequence_sums(forward.predict(model.train(), batch).log_probs).sum().backward()
        with pytest.raises(AssertionError):
            batch.targets[0].item()


@pytest.mark.parametrize("name", FAST)
def test_fused_norms_give_the_gradients_of_transformers_own(name):
    model, plain, _ = build(name)
    fusing.fuse_norms(model)
    is_fused = any("forward" in vars(module) for module in model.modules())
    assert is_fused == (name not in ("gemma", "gpt2", "gpt_neox", "phi"))
    for own in (model, plain):
        torch.manual_seed(1)
        for weight in own.parameters():  # a norm's weights start as ones, which would hide their misuse
            weight.data += 0.2 * torch.randn_like(weight)
        forward.predict(own, collate(list(examples()), CPU)).log_probs.sum().backward()
    assert (gradient(model) - gradient(plain)).norm() < 1e-5 * gradient(plain).norm()


def test_plain_transformers_gives_transformers_own_bits_and_then_puts_everything_back():
    model, plain, _ = build("llama")
    plain.set_attn_implementation("sdpa")
    fusing.fuse_norms(model)
    fused, inputs = model.model.norm.forward, collate(list(examples()), CPU).inputs
    with plain_transformers(model):
        assert (model.config._attn_implementation, model.model.norm.forward == fused) == ("sdpa", False)
        assert torch.equal(model(**inputs).logits, plain(**inputs).logits)
    assert (model.config._attn_implementation, model.model.norm.forward) == (PACKED, fused)
    stop_packing(model)
    assert model.config._attn_implementation == "sdpa"


def test_the_head_sees_only_labels_and_never_more_than_a_chunk(monkeypatch):
    monkeypatch.setitem(forward.CHUNK_LOGITS, "cpu", 5 * VOCABULARY)
    model, *_ = build("llama")
    seen, real = [], forward._log_probs_and_entropy
    monkeypatch.setattr(
        forward,
        "_log_probs_and_entropy",
        lambda logits, *rest, **options: seen.append(len(logits)) or real(logits, *rest, **options),
    )
    batch = collate(list(examples()), CPU, packed=True)
    forward.predict(model, batch)
    assert (batch.inputs["input_ids"].shape, seen) == ((1, 35), [3, 5, 5, 5, 5])


@pytest.mark.parametrize("packed", [True, False])
def test_log_probs_and_entropy_are_at_the_temperature(packed):
    model, plain, _ = build("llama")
    *_, example = examples()
    logits = plain(torch.tensor(example.input_ids)[None]).logits[0, 6:-1] / 0.5
    expected = torch.distributions.Categorical(logits=logits)
    log_probs, entropy, _ = forward.predict(model, collate([example], CPU, packed), 0.5, entropy=True)
    torch.testing.assert_close(log_probs, expected.log_prob(torch.tensor(example.input_ids[7:])))
    torch.testing.assert_close(entropy, expected.entropy())


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_score_is_that_of_the_last_real_token_whatever_is_beside_it(name, packed):
    model, plain, _ = build(name, AutoModelForSequenceClassification, num_labels=1)
    model.config.pad_token_id = 0  # as where the pad token is the stop token
    alone = torch.cat([plain(torch.tensor(x.input_ids)[None]).logits for x in examples()])
    together = forward.scores(model, collate(list(examples()), CPU, packed))
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-5)
    assert forward.scores(model, collate([], CPU, packed)).shape == (0, 1)


@pytest.mark.parametrize("name", ["gpt2", "llama", *OTHERS])
def test_batched_cached_completions_are_those_sampled_alone_with_no_cache(name):
    model, plain, _ = build(name)
    prompts, stops = [x.input_ids for x in examples()] * 2, range(10)
    answers = [Completion(prompt, 8, np.random.RandomState(seed)) for seed, prompt in enumerate(prompts)]
    sample(model, answers, stops, CPU, temperature=0.7)
    for seed, answer in enumerate(answers):
        random, tokens = np.random.RandomState(seed), []
        while len(tokens) < 8 and not (tokens and tokens[-1] in stops):
            logits = plain(torch.tensor([[*answer.prompt, *tokens]])).logits[0, -1]
            tokens.append(int(((logits / 0.7).softmax(0).cumsum(0) <= random.random_sample()).sum()))
        assert (answer.tokens, answer.stopped) == (tokens, tokens[-1] in stops)
    assert len({len(answer.tokens) for answer in answers}) > 1


def test_completions_follow_the_models_distribution_and_not_its_generation_config():
    model, plain, _ = build("llama")
    model.generation_config.update(do_sample=True, top_k=5, repetition_penalty=1.3)
    prompt, count = np.array([3, 4]), 4000
    random = np.random.RandomState(0)
    answers = [Completion(prompt, 1, random) for _ in range(count)]
    sample(model, answers, [], CPU, temperature=2)
    expected = count * (plain(torch.tensor(prompt)[None]).logits[0, -1] / 2).softmax(0).detach().numpy()
    seen = np.bincount([answer.tokens[0] for answer in answers], minlength=VOCABULARY)
    assert ((seen - expected) ** 2 / expected).sum() < 104  # chi-squared of 63 degrees, at 0.999


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_left_padding_beside_very_negative_scores_is_finite_or_said_not_to_be(dtype):
    for model, is_eager in zip(build("gpt2", dtype=dtype)[:2], (False, True), strict=True):
        with torch.no_grad():
            query_bias, key_bias, _ = model.transformer.h[0].attn.c_attn.bias.chunk(3)
            query_bias += 5
            key_bias -= 5
        answers = [Completion(x.input_ids, 2) for x in examples()]
        sample(model, answers, [], CPU)
        # The one combination that breaks is refused before a run starts.
        assert all(answer.is_finite for answer in answers) != (is_eager and dtype == torch.float16)
