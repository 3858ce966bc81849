from pathlib import Path
from unittest.mock import Mock

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import BertConfig, GPTNeoXConfig, T5Config

from tests.projects import project_at
from workbench.config.schema import Lora
from workbench.data.dataset import Example
from workbench.ds.plan import Plan
from workbench.errors import WorkbenchError
from workbench.models.locate import locate_model
from workbench.nn import lora, statistics
from workbench.nn.batches import split_micro_batches
from workbench.nn.emulation import sums_in_fp32
from workbench.nn.loading import _refuse_unfit, load_model
from workbench.runs.layout import Attempt
from workbench.worker import phases
from workbench.worker.process.failure import describe


@given(
    lengths=st.lists(st.integers(2, 300), min_size=1, max_size=40),
    ranks=st.integers(1, 5),
    micro=st.integers(1, 8),
    tokens=st.none() | st.integers(1, 1000),
    packed=st.booleans(),
)
def test_ranks_share_each_example_once_in_equally_many_passes(lengths, ranks, micro, tokens, packed):
    examples = [Example(np.ones(n), np.ones(n), "rows", line) for line, n in enumerate(lengths)]
    plan = Plan("cpu", "fp32", False, ranks, 2, micro, 1, tokens)
    shares = [split_micro_batches(examples, plan, rank, packed) for rank in range(ranks)]
    groups = [group for share in shares for group in share]
    assert len({len(share) for share in shares}) == 1
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    loads = [sum(lengths[index] for group in share for index in group) for share in shares]
    assert max(loads) - min(loads) <= max(lengths)
    for sizes in ([lengths[index] for index in group] for group in groups if len(group) > 1):
        assert (
            (sum(sizes) if packed else len(sizes) * max(sizes)) <= tokens if tokens else len(sizes) <= micro
        )


def test_packed_passes_are_as_few_as_fit_and_of_even_size():
    lengths = [50, 40, 30, 20, 10, 10]
    examples = [Example(np.ones(n), np.ones(n), "rows", 1) for n in lengths]
    passes = split_micro_batches(examples, Plan("cpu", "fp32", False, 1, 2, 6, 1, 150), 0, packed=True)
    assert [sum(lengths[index] for index in group) for group in passes] == [80, 80]


@given(
    seed=st.integers(0, 999),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    centre=st.sampled_from([0, 1, 1000]),
    cuts=st.lists(st.integers(0, 500), max_size=5),
)
def test_merged_moments_equal_float64_over_the_finite_values(seed, dtype, centre, cuts):
    values = torch.tensor(np.random.default_rng(seed).normal(centre, 0.001, 500)).to(dtype)
    values[[3, 77, 499]] = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=dtype)
    parts = [statistics._moments(part) for part in values.tensor_split(sorted(cuts))]
    count, mean, squares, low, high = map(float, statistics._merge(torch.tensor(parts, dtype=torch.float64)))
    finite = values[values.isfinite()].double().numpy()
    assert (count, low, high) == (497, finite.min(), finite.max())
    assert (mean, (squares / count) ** 0.5) == pytest.approx(
        (finite.mean(), finite.std()), rel=1e-9, abs=1e-15
    )


def test_emulated_fp16_products_round_and_overflow_as_fp16():
    a = torch.tensor([[300.0, 300.0], [1.0, 2**-12]], dtype=torch.float16)
    with sums_in_fp32(Plan("cpu", "fp16", True, 1, 2, 1, 1, None)):
        product = a @ a.T
    assert product.dtype == torch.float16
    assert product.tolist() == [[torch.inf, 300.0], [300.0, 1.0]]


@pytest.mark.parametrize("emulated", [True, False])
def test_a_frequent_tokens_embedding_gradient_is_not_summed_in_bf16(emulated):
    embedding = torch.nn.Embedding(2, 4, dtype=torch.bfloat16)
    with sums_in_fp32(Plan("cpu", "bf16", emulated, 1, 2, 1, 1, None)):
        embedding(torch.zeros(768, dtype=torch.long)).sum().backward()
    assert embedding.weight.grad[0].tolist() == [768] * 4


def test_models_that_see_ahead_are_refused():
    for config in (BertConfig(), T5Config()):
        with pytest.raises(WorkbenchError, match="not a causal"):
            _refuse_unfit(config, "model", "lm")
    _refuse_unfit(GPTNeoXConfig(), "model", "lm")


def test_layers_that_the_config_leaves_out_are_not_dropped_silently(tmp_path):
    (tmp_path / "wb.yaml").write_text("model: tiny")
    config = Path(locate_model(project_at(tmp_path))) / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 1'))
    with pytest.raises(WorkbenchError, match=r"more layers .* model\.layers\.1\."):
        load_model(str(config.parent), "fp32")


def test_a_reward_adapter_that_lost_its_head_does_not_score_everything_zero(tmp_path):
    base = load_model(locate_model(project_at(tmp_path, {"model": "tiny"})), "fp32", "score")
    lora.with_new_adapter(base, Lora(rank=2)).save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items() if ".score." not in name}, file)
    with pytest.raises(WorkbenchError, match=r"missing, such as .*score\.weight"):
        load_model(str(file.parent), "fp32", "classifier")


def test_an_adapter_whose_start_rewrites_the_base_is_its_own_reference(tmp_path):
    name, ids = locate_model(project_at(tmp_path, {"model": "tiny"})), torch.arange(9)[None]
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights="pissa")
    saved = peft.get_peft_model(load_model(name, "fp32"), config)
    saved.save_pretrained(tmp_path / "adapter")
    loaded = lora.with_saved_adapter(load_model(name, "fp32"), str(tmp_path / "adapter"), keep_reference=True)
    torch.testing.assert_close(loaded(ids).logits, saved(ids).logits)
    with lora.as_reference(loaded):
        torch.testing.assert_close(loaded(ids).logits, saved(ids).logits)


def test_running_out_of_memory_names_the_setting(tmp_path):
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert "train.micro_batch_size" in describe(caught.value, 0, Attempt(tmp_path)).fix


@pytest.mark.parametrize("write", [torch.save, lambda value, path: Path(path).write_bytes(bytes(10**5))])
def test_a_full_disk_is_named_however_the_library_words_it(tmp_path, write):
    with pytest.raises((RuntimeError, OSError)) as caught:
        write(torch.zeros(10**5), "/dev/full")
    assert "the disk is full" in describe(caught.value, 0, Attempt(tmp_path)).error


def test_each_second_of_a_step_is_booked_to_one_phase(monkeypatch):
    clock = iter([0, 1, 3, 7, 15, 31])
    monkeypatch.setattr(phases, "time", Mock(perf_counter=lambda: next(clock)))
    stopwatch = phases.Phases(torch.device("cpu"))
    stopwatch.begin("forward")
    stopwatch.begin("optimizer")
    with stopwatch.interrupted_by("statistics"):
        pass
    stopwatch.begin("forward")
    assert stopwatch.end() == {"forward": 1 + 16, "optimizer": 2 + 8, "statistics": 4}
