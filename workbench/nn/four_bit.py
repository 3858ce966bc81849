"""Keeps weights that bitsandbytes holds in 4 bits in the layout that training needs."""

import torch


def keep_layout(model: torch.nn.Module) -> None:
    """Stop bitsandbytes from repacking the model's 4-bit weights when it is run in evaluation mode.

    On a CPU with avx512_bf16 it would do so for good, for a kernel that computes in bf16 and has no backward
    pass. After one evaluation, no gradient would pass through the base any more.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
