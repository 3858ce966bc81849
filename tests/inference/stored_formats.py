"""Writes small models in the quantised formats that are published, each with a twin in plain floats.

The twin holds the numbers that the codes and scales stand for, worked out here and not by transformers.
"""

import json
import shutil

import torch
from bitsandbytes.functional import quantize_4bit
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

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


def _in_nf4(plain, skipped):
    """bitsandbytes' layout: two codes a byte, with a scale for every 64. `plain` gets what they stand for."""
    stored = dict(plain)
    for name in [name for name in plain if name.endswith("proj.weight") and not name.startswith(skipped)]:
        packed, state = quantize_4bit(plain[name].contiguous(), blocksize=64, quant_type="nf4")
        stored |= {name: packed} | {f"{name}.{key}": it for key, it in state.as_dict(packed=True).items()}
        codes = torch.cat([packed // 16, packed % 16], 1).long()
        plain[name] = (state.code[codes].view(-1, 64) * state.absmax[:, None]).view(plain[name].shape)
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=[*skipped]
    )
    return stored, settings.to_dict()


def write_nf4(folder):
    plain = load_file(save_small("llama", folder) / "model.safetensors")
    stored, settings = _in_nf4(plain, ("lm_head",))
    _write_both(folder, stored, plain, settings)


def write_split_nf4(folder):
    """Llama 4 in bitsandbytes: each expert has layers of its own, where the twin has a tensor for all."""
    plain = load_file(save_small("llama4", folder) / "model.safetensors")
    blocks = [name.removesuffix("gate_up_proj") for name in plain if name.endswith("experts.gate_up_proj")]
    experts = range(len(plain[blocks[0] + "down_proj"]))
    for block in blocks:
        gate, up = plain.pop(block + "gate_up_proj").chunk(2, -1)
        for layer, matrices in {"gate": gate, "up": up, "down": plain.pop(block + "down_proj")}.items():
            plain |= {f"{block}{n}.{layer}_proj.weight": matrices[n].T for n in experts}
    stored, settings = _in_nf4(plain, ("lm_head", "router", "vision_model", "multi_modal_projector"))
    for block in blocks:
        gate, up, down = (
            torch.stack([plain.pop(f"{block}{n}.{layer}_proj.weight").T for n in experts])
            for layer in ("gate", "up", "down")
        )
        plain |= {block + "gate_up_proj": torch.cat([gate, up], -1), block + "down_proj": down}
    _write_both(folder, stored, plain, settings)


def write_int8(folder):
    """bitsandbytes' layout: a code from -127 to 127 for each weight, and each row's largest magnitude."""
    plain = load_file(save_small("llama", folder) / "model.safetensors")
    stored = dict(plain)
    for layer in [name.removesuffix("weight") for name in plain if name.endswith("proj.weight")]:
        largest = plain[layer + "weight"].abs().amax(1, keepdim=True)
        codes = (plain[layer + "weight"] / largest * 127).round()
        stored |= {layer + "weight": codes.to(torch.int8), layer + "SCB": largest[:, 0]}
        stored[layer + "weight_format"] = torch.tensor(0, dtype=torch.uint8)
        plain[layer + "weight"] = codes * largest / 127
    _write_both(folder, stored, plain, BitsAndBytesConfig(load_in_8bit=True).to_dict())


def _eight_to_a_word(codes, order=range(8)):
    """Pack each row's 4-bit codes into int32s, the first of `order` in the lowest bits."""
    return (codes.reshape(len(codes), -1, 8)[..., list(order)] << 4 * torch.arange(8)).sum(-1).int()


def write_for_gptqmodel(folder, method):
    """GPTQ's or AWQ's layout: 4-bit codes around a zero point of 8, with a scale for every 32 inputs."""
    plain = load_file(save_small("llama", folder, intermediate_size=128) / "model.safetensors")
    stored = dict(plain)
    for layer in [name.removesuffix("weight") for name in plain if name.endswith("proj.weight")]:
        matrix = stored.pop(layer + "weight").T
        groups = matrix.reshape(-1, 32, matrix.shape[1])
        scales = 2 ** (groups.abs().amax(1, keepdim=True) / 7).log2().ceil()  # so that fp16 rounds nothing
        steps = (groups / scales).round()
        plain[layer + "weight"] = (steps * scales).reshape(matrix.shape).T
        codes, zeros = steps.long().reshape(matrix.shape) + 8, torch.full(scales[:, 0].shape, 8)
        if method == "gptq":
            parts = {"qweight": _eight_to_a_word(codes.T).T, "qzeros": _eight_to_a_word(zeros - 1)}
            parts["g_idx"] = torch.arange(len(matrix), dtype=torch.int32) // 32
        else:
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {"qweight": _eight_to_a_word(codes, order), "qzeros": _eight_to_a_word(zeros, order)}
        stored |= {layer + name: part for name, part in (parts | {"scales": scales[:, 0].half()}).items()}
    _write_both(folder, stored, plain, {"quant_method": method, "bits": 4, "group_size": 32})


WRITERS = {"fp8": write_fp8, "mxfp4": write_mxfp4, "nf4": write_nf4}
