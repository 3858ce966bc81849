"""The estimate of activations and logits in today's families, against what autograd keeps."""

from dataclasses import replace

import pytest
import torch
import transformers

from tests.families.build import small_model
from tests.projects import project_at
from workbench.memory.networks import workload_of
from workbench.memory.workload import CHUNK_LOGITS
from workbench.nn.attention import PACKED, packed_masks


def planned(root, config, changes=None):
    config.save_pretrained(root / "big")
    (root / "wb.yaml").write_text("model: big\n")
    return workload_of(project_at(root, changes or {})).policy


def kept_bytes(module, compute):
    """The size of the tensors, other than weights, that autograd keeps of `compute`."""
    storages = {}  # holding one keeps its Python object, and so its id

    def note(tensor):
        storage = tensor.untyped_storage()
        storages[id(storage)] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        compute()
    weights = [weight.untyped_storage() for weight in module.parameters()]
    return sum(storage.nbytes() for key, storage in storages.items() if key not in map(id, weights))


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_capped_scores_and_those_beside_a_sink_are_kept(tmp_path, family, dtype):
    length = 768
    model = small_model(family).to(dtype)
    network = replace(planned(tmp_path, model.config), is_packed=True)
    model.set_attn_implementation(PACKED)
    tokens = torch.arange(length)[None] % 200
    with packed_masks([length]):
        kept = kept_bytes(model, lambda: model.model(tokens, packed_lengths=[length], use_cache=False))
    layer = network.layer_bytes(dtype.itemsize, network.scores_per_head(length))
    assert length * network.shape.layers * layer == pytest.approx(kept, rel=0.1)


@pytest.mark.parametrize(
    ("family", "settings", "mixer"),
    [
        ("qwen3_5_text", {"layer_types": ["linear_attention"], "num_hidden_layers": 1}, "linear_attn"),
        ("nemotron_h", {"layers_block_type": ["mamba"]}, "mixer"),
        ("granitemoehybrid", {"layer_types": ["mamba"], "num_hidden_layers": 1}, "mamba"),
    ],
)
def test_layers_that_carry_state_keep_what_is_planned_at_full_width(tmp_path, family, settings, mixer):
    length = 512
    config = transformers.AutoConfig.for_model(family, **settings)
    state = planned(tmp_path, config).shape.state
    with torch.device("meta"):
        layer = getattr(transformers.AutoModel.from_config(config, dtype=torch.bfloat16).layers[0], mixer)
        hidden = torch.zeros(1, length, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        kept = kept_bytes(layer, lambda: layer(hidden))
    assert length * (4 * state.in_fp32 + 2 * state.in_dtype) == pytest.approx(kept, rel=0.1)


def test_whole_logits_are_not_planned_for_on_the_padded_path(tmp_path):
    network = planned(tmp_path, transformers.Gemma3TextConfig(), {"train.packing": False})
    assert not network.is_packed and network.logit_bytes(16384, "cuda") == 12 * CHUNK_LOGITS["cuda"]
