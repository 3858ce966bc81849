"""Attention under each kind of mask and padding: the model's own, and torch.nn.MultiheadAttention."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from workbench.doctor.report import TORCH, AttentionProbe
from workbench.doctor.trial import first_line, is_out_of_memory
from workbench.doctor.watch import FORWARD, Watch
from workbench.nn.attention import PACKED
from workbench.nn.loading import torch_dtype

PADDINGS = {"none": [1, 1, 1, 1], "right": [1, 1, 0, 0], "left": [0, 0, 1, 1], "all": [0, 0, 0, 0]}
_ON_GPUS = ("flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")
_CUSTOMARY_FILL = -1e9

Attend = Callable[[torch.Tensor], torch.Tensor]
"""Which tokens are real -> whether each row's values and gradients are finite."""


def _visible(real: torch.Tensor) -> torch.Tensor:
    return (real[:, None, None, :] & real.new_ones(real.shape[1], real.shape[1]).tril()).contiguous()


def _filled(visible: torch.Tensor, dtype: torch.dtype, fill: float | None = None) -> torch.Tensor:
    return torch.where(visible, 0.0, fill or torch.finfo(dtype).min).to(dtype)


def _finite_rows(output: torch.Tensor, inputs: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    # Padding counts: its NaN reaches the weights' gradients, though it has no loss.
    (gradient,) = torch.autograd.grad(output[real].float().mean() / 64, inputs)
    return output.isfinite().flatten(1).all(1) & gradient.isfinite().flatten(1).all(1)


def _own(body: Any, tokens: torch.Tensor, mask: str, real: torch.Tensor) -> torch.Tensor:
    embedded: list[torch.Tensor] = []

    def tap(module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[0].clone()

    embedding = body.get_input_embeddings()
    given = real if mask == "boolean" else _filled(_visible(real), embedding.weight.dtype)
    with embedding.register_forward_hook(tap):
        output = body(input_ids=tokens.expand(len(real), -1), attention_mask=given, use_cache=False)[0]
    return _finite_rows(output, embedded[0], real)


def _watched(attend: Attend, model: torch.nn.Module, rows: torch.Tensor) -> tuple[Any, ...] | None:
    """The result, module and detail for a padded row beside a whole one. None if neither is finite."""
    with Watch(model, sample_size=0) as watch:
        try:
            whole, padded = attend(rows).tolist()
        except Exception as error:  # models refuse a mask with errors of every kind
            if is_out_of_memory(error):
                raise
            result = "fill overflows" if "without overflow" in str(error) else "rejected"
            return result, watch.running, first_line(error)
    first = watch.first_not_finite(*FORWARD) or watch.first_not_finite("input_gradient")
    return ("ok",) if padded else ("nan", first and first.module) if whole else None


def _probe(attend: Attend, model: torch.nn.Module, *labels: str) -> list[AttentionProbe]:
    rows = torch.tensor(list(PADDINGS.values()), dtype=torch.bool, device=next(model.parameters()).device)
    implementation, dtype, mask = labels
    found = partial(AttentionProbe, implementation, dtype, mask)
    sides = list(PADDINGS)[1:]
    with suppress(Exception):  # one pass will do, unless there is a fault to find
        if attend(rows).all():
            return [found(side, "ok") for side in sides]
    outcomes = {side: _watched(attend, model, rows[[0, row]]) for row, side in enumerate(sides, 1)}
    return [found(side, *outcome) for side, outcome in outcomes.items() if outcome]


def _switch(model: Any, implementation: str) -> None:
    """transformers warns or raises if it is not installed, or not for this model."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    with suppress(ImportError, ValueError):
        model.set_attn_implementation(implementation)
    transformers.logging.set_verbosity(verbosity)


def probe_model(model: Any, dtype: str, ids: np.ndarray) -> Iterator[AttentionProbe]:
    """The implementation in use comes first. The model is left with the last."""
    own = model.config._attn_implementation.replace(PACKED, "sdpa")
    tokens = torch.tensor(np.resize(ids, (1, len(PADDINGS["none"]))), device=model.device)
    for name in dict.fromkeys([own, "sdpa", "eager", *(_ON_GPUS if tokens.is_cuda else ())]):
        _switch(model, name)
        if model.config._attn_implementation == name:
            # Flash attention takes any mask for a list of real tokens. An additive one would index out of
            # bounds, after which a GPU refuses all further work.
            for mask in ("boolean",) if "flash" in name else ("boolean", "additive"):
                yield from _probe(partial(_own, model.base_model, tokens, mask), model, name, dtype, mask)


def probe_torch(dtype: str, device: torch.device) -> Iterator[AttentionProbe]:
    kind = torch_dtype(dtype)
    torch.manual_seed(0)
    layer = torch.nn.MultiheadAttention(16, 1, batch_first=True).to(device, kind)
    masks: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "boolean": torch.logical_not,
        "additive": partial(_filled, dtype=kind),
        "additive -1e9": partial(_filled, dtype=kind, fill=_CUSTOMARY_FILL),
        "additive fp32": partial(_filled, dtype=torch.float32),
    }

    def attend(mask: str, real: torch.Tensor) -> torch.Tensor:
        x = torch.randn(*real.shape, 16, device=device).to(kind).requires_grad_()
        return _finite_rows(layer(x, x, x, attn_mask=masks[mask](_visible(real)[:, 0]))[0], x, real)

    for mask in masks:
        yield from _probe(partial(attend, mask), layer, TORCH, dtype, mask)


def blame_fills(probes: list[AttentionProbe], in_fp32: list[AttentionProbe]) -> list[AttentionProbe]:
    """NaN where a position sees only padding, and none in fp32: the fill, or a score plus it, became -inf."""
    passed = {(p.implementation, p.mask, p.padding) for p in in_fp32 if p.result == "ok"}
    return [
        replace(p, result="fill overflows")
        if p.result == "nan" and p.padding != "right" and (p.implementation, p.mask, p.padding) in passed
        else p
        for p in probes
    ]
