"""Writes small models in the quantised formats that are published, each with a twin in plain floats.

The twin holds the numbers that the codes and scales stand for, worked out here and not by transformers.
"""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.families.build import save_small

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK = 16


def _write_both(folder, stored, plain, quantization):
    twin = shutil.copytree(folder, folder.with_name(folder.name + "-plain"))
    for target, tensors in ((folder, stored), (twin, plain)):
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def write_fp8(folder):
    """Qwen3's layout: e4m3 codes, with a scale for each square block."""
    plain = load_file(save_small("qwen3", folder) / "model.safetensors")
    stored = dict(plain)
    for name, weight in stored.copy().items():
        if name.endswith("proj.weight"):
            blocks = weight.view(len(weight) // BLOCK, BLOCK, -1, BLOCK)
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            codes = (blocks / scales).to(torch.float8_e4m3fn)
            stored |= {name: codes.view(weight.shape), name + "_scale_inv": scales[:, 0, :, 0]}
            plain[name] = (codes.float() * scales).view(weight.shape)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    _write_both(folder, stored, plain, settings)


def write_mxfp4(folder):
    """gpt-oss's layout: the experts as two e2m1 codes a byte, with a power of two for every 32."""
    plain = load_file(save_small("gpt_oss", folder) / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(256, (experts, outputs, inputs // 32, 16))
        exponents = torch.randint(-6, -3, codes.shape[:-1])
        stored |= {name + "_blocks": codes.byte(), name + "_scales": (exponents + 127).byte()}
        values = torch.stack([E2M1[codes % 16], E2M1[codes // 16]], -1).flatten(-2)
        plain[name] = (values * 2.0 ** exponents[..., None]).flatten(-2).transpose(1, 2)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _write_both(folder, stored, plain, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})


def write_nf4(folder):
    """bitsandbytes' layout: two codes a byte, with a scale for every 64."""
    plain = load_file(save_small("llama", folder) / "model.safetensors")
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["lm_head"]
    )
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu")
    stored = model.state_dict()
    for name in [name for name in plain if name + ".absmax" in stored]:
        codes = torch.cat([stored[name] // 16, stored[name] % 16], 1).long()
        values = stored[name + ".quant_map"][codes].view(-1, 64) * stored[name + ".absmax"][:, None]
        plain[name] = values.view(plain[name].shape)
    _write_both(folder, stored, plain, settings.to_dict())


WRITERS = {"fp8": write_fp8, "mxfp4": write_mxfp4, "nf4": write_nf4}
