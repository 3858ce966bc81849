"""Probes attention with padded rows under each kind of mask, and says which failures matter.

A position that can see only padding takes a softmax over nothing but the mask's fill, the large negative
number that hides a position. In 16 bits the fill, or a score plus the fill, can become -inf, and the softmax
is then NaN. Both the model's own attention and torch.nn.MultiheadAttention are probed.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from workbench.doctor.report import TORCH_ATTENTION, AttentionProbe, ProbeResult
from workbench.doctor.trial import is_constant_overflow
from workbench.doctor.verdict import DtypeProblem
from workbench.doctor.watch import ACTIVATIONS, TensorWatch
from workbench.findings import Finding, Level
from workbench.library_errors import first_line, is_out_of_memory
from workbench.nn.attention import PACKED
from workbench.nn.loading import torch_dtype, without_warnings

TORCH_ATTENTION_CODE = "torch-attention"
"""The code of the note about torch.nn.MultiheadAttention."""

# Rows of four tokens, in which 1 is a real token and 0 is padding.
_UNPADDED = [1, 1, 1, 1]
_PADDED = {"right": [1, 1, 0, 0], "left": [0, 0, 1, 1], "all": [0, 0, 0, 0]}
_CUSTOMARY_FILL = -1e9

_RESULT_PHRASES = {
    "nan": "gives NaN",
    "fill overflows": "overflows the mask's fill",
    "rejected": "rejects the mask",
}
_PADDING_PHRASES = {
    "right": "padded on the right",
    "left": "padded on the left",
    "all": "that is all padding",
}

Attend = Callable[[torch.Tensor], torch.Tensor]
"""Takes a [rows, tokens] mask of the real tokens. Returns whether each row's outputs and gradients are
finite."""


def _causal_mask(is_real: torch.Tensor) -> torch.Tensor:
    """Build the boolean [rows, 1, queries, keys] mask in which a position sees the real tokens up to it."""
    length = is_real.shape[1]
    return (is_real[:, None, None, :] & is_real.new_ones(length, length).tril()).contiguous()


def _additive_mask(visible: torch.Tensor, dtype: torch.dtype, fill: float | None = None) -> torch.Tensor:
    """Turn a boolean mask into one that is added to the scores. The default fill is the dtype's minimum."""
    return torch.where(visible, 0.0, fill or torch.finfo(dtype).min).to(dtype)


def _finite_rows(output: torch.Tensor, inputs: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
    # The loss is kept small, so that its gradients do not overflow fp16 by their size alone.
    (gradient,) = torch.autograd.grad(output[is_real].float().mean() / 64, inputs)
    # Padding is checked too: it has no loss, but its NaN would still reach the weights' gradients.
    return output.isfinite().flatten(1).all(1) & gradient.isfinite().flatten(1).all(1)


def _attend_in_model(body: Any, tokens: torch.Tensor, mask_kind: str, is_real: torch.Tensor) -> torch.Tensor:
    """The `Attend` of a transformers model without its head."""
    embedded: list[torch.Tensor] = []

    def make_differentiable(module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[0].clone()  # some models change their embeddings in place

    embedding = body.get_input_embeddings()
    mask = is_real
    if mask_kind == "additive":
        mask = _additive_mask(_causal_mask(is_real), embedding.weight.dtype)
    with embedding.register_forward_hook(make_differentiable):
        output = body(input_ids=tokens.expand(len(is_real), -1), attention_mask=mask, use_cache=False)[0]
    return _finite_rows(output, embedded[0], is_real)


def _locate_failure(
    attend: Attend, model: torch.nn.Module, rows: torch.Tensor, probe: AttentionProbe
) -> AttentionProbe | None:
    """Run an unpadded and a padded row, and return `probe` with the result for the padded one.

    Return None if neither row is finite, since the padding is then not the cause.
    """
    with TensorWatch(model, sample_size=0) as watch:
        try:
            unpadded_is_finite, padded_is_finite = attend(rows).tolist()
        except Exception as error:  # models refuse a mask with errors of every kind
            if is_out_of_memory(error):
                raise
            result: ProbeResult = "fill overflows" if is_constant_overflow(error) else "rejected"
            return replace(probe, result=result, module=watch.running_module, detail=first_line(error))
    if padded_is_finite:
        return probe
    if not unpadded_is_finite:
        return None
    first = watch.first_not_finite(*ACTIVATIONS) or watch.first_not_finite("input_gradient")
    return replace(probe, result="nan", module=first.module if first else None)


def _probe_paddings(
    attend: Attend, model: torch.nn.Module, implementation: str, dtype: str, mask_kind: str
) -> list[AttentionProbe]:
    device = next(model.parameters()).device
    rows = torch.tensor([_UNPADDED, *_PADDED.values()], dtype=torch.bool, device=device)
    probes = [AttentionProbe(implementation, dtype, mask_kind, padding, "ok") for padding in _PADDED]
    with suppress(Exception):  # one batch of all rows is enough, unless there is a failure to locate
        if attend(rows).all():
            return probes
    located = [_locate_failure(attend, model, rows[[0, row]], probe) for row, probe in enumerate(probes, 1)]
    return [probe for probe in located if probe]


def implementation_of(model: Any) -> str:
    """Return the attention implementation that a model uses. transformers has no public way to ask."""
    return model.config._attn_implementation


def _try_to_switch(model: Any, implementation: str) -> None:
    """transformers warns or raises if the implementation is not installed, or does not suit the model."""
    with without_warnings(), suppress(ImportError, ValueError):
        model.set_attn_implementation(implementation)


def installed_flash_attention(model: Any) -> list[str]:
    """List the versions of flash attention that are installed, and that the model would really use.

    Asked for any other, transformers would download a kernel from the Hub in its place, and run it.
    """
    is_installed = {
        "flash_attention_2": transformers.utils.is_flash_attn_2_available(),
        "flash_attention_3": transformers.utils.is_flash_attn_3_available(),
        "flash_attention_4": transformers.utils.is_flash_attn_4_available(),
    }
    accepted = getattr(model, "_compatible_flash_implementations", None) or is_installed
    return [name for name in is_installed if is_installed[name] and name in accepted]


def probe_model(model: Any, dtype: str, ids: np.ndarray) -> Iterator[AttentionProbe]:
    """Probe each implementation that the model can switch to, on the first few of `ids`.

    The implementation in use comes first. The model is left switched to the last.
    """
    in_use = implementation_of(model).replace(PACKED, "sdpa")  # which is what PACKED gives padded rows
    tokens = torch.tensor(np.resize(ids, (1, len(_UNPADDED))), device=model.device)
    implementations = [in_use, "sdpa", "eager"]
    if tokens.is_cuda:
        implementations += ["flex_attention", *installed_flash_attention(model)]
    for name in dict.fromkeys(implementations):
        _try_to_switch(model, name)
        if implementation_of(model) != name:
            continue
        # Flash attention reads any mask as a list of real tokens. With an additive one it would index out of
        # bounds, after which a GPU refuses all further work.
        mask_kinds = ["boolean"] if "flash" in name else ["boolean", "additive"]
        for mask_kind in mask_kinds:
            attend = partial(_attend_in_model, model.base_model, tokens, mask_kind)
            yield from _probe_paddings(attend, model, name, dtype, mask_kind)


def probe_torch(dtype: str, device: torch.device) -> Iterator[AttentionProbe]:
    """Probe a small torch.nn.MultiheadAttention, under the masks that hand-written code tends to use."""
    element_type = torch_dtype(dtype)
    width = 16
    torch.manual_seed(0)
    layer = torch.nn.MultiheadAttention(width, 1, batch_first=True).to(device, element_type)
    converters: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "boolean": torch.logical_not,  # for this layer, True hides a position
        "additive": partial(_additive_mask, dtype=element_type),
        "additive -1e9": partial(_additive_mask, dtype=element_type, fill=_CUSTOMARY_FILL),
        "additive fp32": partial(_additive_mask, dtype=torch.float32),
    }

    def attend(mask_kind: str, is_real: torch.Tensor) -> torch.Tensor:
        states = torch.randn(*is_real.shape, width, device=device).to(element_type).requires_grad_()
        mask = converters[mask_kind](_causal_mask(is_real)[:, 0])
        output, _ = layer(states, states, states, attn_mask=mask)
        return _finite_rows(output, states, is_real)

    for mask_kind in converters:
        yield from _probe_paddings(partial(attend, mask_kind), layer, TORCH_ATTENTION, dtype, mask_kind)


def mark_fill_overflows(probes: list[AttentionProbe], in_fp32: list[AttentionProbe]) -> list[AttentionProbe]:
    """Relabel as `fill overflows` each NaN that the fill explains.

    It does where some position sees only padding, and the same probe passes in fp32. With padding on the
    right, every position sees the real tokens before it.
    """
    passed = {(probe.implementation, probe.mask, probe.padding) for probe in in_fp32 if probe.result == "ok"}
    marked = []
    for probe in probes:
        passes_in_fp32 = (probe.implementation, probe.mask, probe.padding) in passed
        if probe.result == "nan" and probe.padding != "right" and passes_in_fp32:
            marked.append(replace(probe, result="fill overflows"))
        else:
            marked.append(probe)
    return marked


def _consequence(probe: AttentionProbe, in_use: str, objective_samples: bool) -> tuple[Level, str]:
    """wb's own masks are boolean. It pads on the right to train, and on the left to sample."""
    if probe.implementation != in_use or probe.mask != "boolean" or probe.padding == "all":
        return "note", "wb does not run it that way"
    if probe.padding == "right" or objective_samples:
        return "error", "Training pads that way"
    return "warning", "Training does not pad that way, but sampling does"


def attention_problems(probes: list[AttentionProbe], objective_samples: bool) -> list[DtypeProblem]:
    """Return the worst failure of each of the model's implementations, given the probes of one dtype."""
    of_model = [probe for probe in probes if probe.implementation != TORCH_ATTENTION]
    failed = [probe for probe in of_model if probe.result != "ok"]
    unusable = {probe.implementation for probe in failed if probe.mask == "boolean"}
    usable = {probe.implementation for probe in of_model} - unusable
    alternative = next((name for name in ("sdpa", "eager") if name in usable), None)
    problems: dict[str, DtypeProblem] = {}
    for probe in failed:
        if probe.implementation in problems:  # the probes come in order of importance
            continue
        level, consequence = _consequence(probe, of_model[0].implementation, objective_samples)
        summary = f"attention {_RESULT_PHRASES[probe.result]}"
        detail = f" ({probe.detail})" if probe.detail else ""
        message = (
            f"{probe.implementation} {summary} in {probe.dtype}, for a row {_PADDING_PHRASES[probe.padding]} "
            f"when the mask is {probe.mask}{detail}. {consequence}"
        )
        fix = f"wb config set train.attention {alternative}" if alternative and level != "note" else ""
        module = probe.module or probe.implementation
        problems[probe.implementation] = DtypeProblem(level, module, summary, message, fix)
    return list(problems.values())


def torch_attention_notes(probes: list[AttentionProbe]) -> Iterator[Finding]:
    """Yield one note that sums up the failures of torch.nn.MultiheadAttention, if it has any."""
    dtypes_by_failure: dict[str, list[str]] = {}
    for probe in probes:
        if probe.implementation == TORCH_ATTENTION and probe.result != "ok":
            dtypes = dtypes_by_failure.setdefault(f"{_RESULT_PHRASES[probe.result]} ({probe.mask})", [])
            if probe.dtype not in dtypes:
                dtypes.append(probe.dtype)
    if dtypes_by_failure:
        clauses = [f"{failure} in {', '.join(dtypes)}" for failure, dtypes in dtypes_by_failure.items()]
        message = f"{'; '.join(clauses)}. This is for your own code, and changes no verdict"
        yield Finding("note", TORCH_ATTENTION, message, code=TORCH_ATTENTION_CODE)
