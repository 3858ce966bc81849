"""Gathers ZeRO-3's weights for many forward passes at once, as sampling needs one pass for every token."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import deepspeed
import torch


@contextmanager
def whole_weights(module: torch.nn.Module, zero: Any) -> Iterator[None]:
    """Within this context, each rank holds all of the module's weights, and can run it without the others.

    `zero` is the ZeRO-3 optimizer of the engine that holds the module. Call the module itself, and not the
    engine, and take no gradient.
    """
    sharder = zero.parameter_offload
    sharder.partition_all_parameters()  # which waits for any that are being prefetched
    # ZeRO's hooks would give up each weight again after its first use.
    own = {hook.id for hook in (sharder.fwd_pre_hook, *sharder.forward_hooks, *sharder.backward_hooks)}
    with ExitStack() as stack:
        for part in module.modules():
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = getattr(part, name)
                stack.callback(setattr, part, name, hooks)
                setattr(part, name, OrderedDict(item for item in hooks.items() if item[0] not in own))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code has the hooks built in
        stack.enter_context(deepspeed.zero.GatheredParameters(list(module.parameters())))
        yield
