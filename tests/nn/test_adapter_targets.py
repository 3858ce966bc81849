"""Which layers a new adapter is put on, in every popular family, and that peft loads it again."""

import peft
import pytest
import torch
import transformers

from tests.families.build import CLASSES, POPULAR, VOCABULARY, small_config, small_model
from workbench.config.schema import Lora
from workbench.data.dataset import Example
from workbench.errors import WorkbenchError
from workbench.memory.workload import CHUNK_LOGITS
from workbench.models.experts import PEFT_ADAPTS_EXPERTS
from workbench.nn import lora
from workbench.nn.batches import collate
from workbench.nn.forward import predict
from workbench.nn.loading import towers

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
WITH_EXPERTS = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "qwen3_5_moe", "granitemoehybrid", "llama4"]
IDS = torch.arange(3, 20)[None]


def trained(wrapped):
    return {name: weight for name, weight in wrapped.named_parameters() if weight.requires_grad}


def without_weights(family, **settings):
    with torch.device("meta"):
        model = getattr(transformers, CLASSES[family])(small_config(family))
        return lora.with_new_adapter(model, Lora(rank=2, **settings))


def adapts_experts(wrapped):
    return any("experts" in name for name in wrapped.base_model.targeted_parameter_names)


def assert_reloads_and_merges(family, folder, **settings):
    base = small_model(family)
    base.name_or_path = "owner/base"
    wrapped = lora.with_new_adapter(base, Lora(rank=2, **settings)).eval()
    with torch.no_grad():
        for weight in trained(wrapped).values():
            weight += 0.05 * torch.randn_like(weight)
        expected = wrapped(input_ids=IDS).logits
        assert not torch.allclose(expected, small_model(family)(input_ids=IDS).logits, atol=1e-2)
        lora.save_adapter(wrapped, folder, None)
        plain = peft.PeftModel.from_pretrained(small_model(family), folder, is_trainable=True).eval()
        assert trained(plain).keys() == trained(wrapped).keys()
        torch.testing.assert_close(plain(input_ids=IDS).logits, expected)
        merged = lora.merged(lora.with_saved_adapter(small_model(family), str(folder)), str(folder)).eval()
        torch.testing.assert_close(merged(input_ids=IDS).logits, expected, atol=2e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", POPULAR)
def test_the_default_adapter_of_every_family_reloads_and_merges(family, tmp_path):
    assert_reloads_and_merges(family, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", WITH_EXPERTS)
@pytest.mark.parametrize("experts", [True, False])
def test_the_experts_are_a_choice_that_peft_keeps(family, experts, tmp_path):
    assert adapts_experts(without_weights(family, experts=experts)) == experts
    assert_reloads_and_merges(family, tmp_path, experts=experts)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_the_usual_seven_names_reach_fused_experts(family, tmp_path):
    names = without_weights(family, targets=SEVEN).base_model.targeted_parameter_names
    assert {name.split(".", 4)[-1] for name in names} == {"experts.gate_up_proj", "experts.down_proj"}
    assert_reloads_and_merges(family, tmp_path, targets=SEVEN)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", []), ("qwen3_moe", []), ("gpt_oss", []), ("glm4_moe", []), ("glm4_moe", SEVEN)],
)
def test_left_to_itself_an_adapter_is_the_one_that_peft_makes(family, targets):
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=targets or "all-linear")
    expected = trained(peft.get_peft_model(small_model(family), config))
    wrapped = lora.with_new_adapter(small_model(family), Lora(rank=2, targets=targets))
    torch.testing.assert_close(trained(wrapped), expected, rtol=0, atol=0)
    assert adapts_experts(wrapped) == (family in PEFT_ADAPTS_EXPERTS)


def test_the_families_whose_experts_peft_adapts_are_known():
    from peft.utils.transformers_weight_conversion import _MODEL_TO_CONVERSION_PATTERN as patterns

    families = {
        name for name, kind in patterns.items() if kind in ("mixtral", "qwen2_moe") and name.islower()
    }
    assert families == PEFT_ADAPTS_EXPERTS


@pytest.mark.parametrize("settings", [{}, {"targets": ["q_proj", "v_proj"], "modules_to_save": ["norm"]}])
def test_the_towers_get_no_adapter(settings):
    wrapped = without_weights("gemma3", **settings)
    names = [name.removeprefix("base_model.model.") for name in trained(wrapped)]
    assert towers(wrapped.get_base_model()) and names
    assert all(name.startswith("model.language_model.") for name in names)


def test_a_run_that_began_with_adapters_on_the_towers_resumes_with_them(tmp_path):
    began = peft.get_peft_model(small_model("gemma3"), peft.LoraConfig(r=2, target_modules="all-linear"))
    began.active_peft_config.save_pretrained(tmp_path)
    resumed = lora.with_new_adapter(small_model("gemma3"), Lora(rank=2), checkpoint=tmp_path)
    assert list(trained(resumed)) == list(trained(began))
    assert len(trained(without_weights("gemma3"))) < len(trained(began))


@pytest.mark.parametrize("settings", [{"dora": True}, {"dropout": 0.1}])
def test_dora_and_dropout_leave_the_experts_out(settings):
    assert not adapts_experts(without_weights("qwen3_moe", targets=SEVEN, **settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": ["q_prj"]}, "matches no layer"),
        ({"modules_to_save": ["lm_haed"]}, "matches no module"),
        ({"targets": ["up_proj"], "experts": False}, "only experts"),
    ],
)
def test_a_name_that_adapts_nothing_is_refused(settings, message):
    with pytest.raises(WorkbenchError, match=message):
        without_weights("qwen3_moe", **settings)


def test_a_chunked_head_with_dropout_has_the_gradient_of_its_loss(monkeypatch):
    """The backward pass recomputes each chunk, and must draw the same masks again."""
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 4 * VOCABULARY)
    wrapped = lora.with_new_adapter(
        small_model("llama"), Lora(rank=2, targets=["lm_head"], dropout=0.5)
    ).train()
    weight = wrapped.get_base_model().lm_head.lora_B[lora.TRAINED_ADAPTER].weight
    ids = IDS[0].numpy()
    batch = collate([Example(ids, ids, "", 1, 0)], torch.device("cpu"), False)

    def loss():
        torch.manual_seed(0)
        return -predict(wrapped.get_base_model(), batch).log_probs.double().sum()

    loss().backward()
    step = 0.01 * weight.grad / weight.grad.norm()
    with torch.no_grad():
        weight += step
        above = loss()
        weight -= 2 * step
        slope = (above - loss()) / 0.02
    assert slope.item() == pytest.approx(weight.grad.norm().item(), rel=2e-3)


def test_a_fused_mamba_kernel_cannot_go_past_the_adapter_of_out_proj(monkeypatch):
    def kernel(states, *_, outproj_weight, **__):
        return states[..., : outproj_weight.shape[1]] @ outproj_weight.T

    model = small_model("granitemoehybrid")
    monkeypatch.setattr(f"{type(model).__module__}.mamba2_split_conv1d_scan_combined", kernel)
    wrapped = lora.with_new_adapter(model, Lora(rank=2)).train()
    wrapped(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
    gradients = [weight.grad for name, weight in trained(wrapped).items() if "out_proj.lora_B" in name]
    assert gradients and all(gradient is not None and gradient.any() for gradient in gradients)
