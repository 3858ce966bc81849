"""Checks a Hugging Face export by loading it again, and comparing its logits with the source's.

Only one model is in memory at a time.
"""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from workbench.data.tokenizer import own_tokenizer
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference import loading
from workbench.inference.stored_model import StoredModel
from workbench.models.config import model_limits

CHECK_TEXT = (
    "The river rose by 3.5 metres overnight, so the ferry stayed in port. Why did nobody warn the village? "
    "First measure the depth, then divide by 12:\n\ndef mean(values):\n    return sum(values) / len(values)\n"
)
"""The text on which the export's logits are compared with the source's."""
MAX_CHECK_TOKENS = 64
EXPORT_TOLERANCE = {"fp32": 1e-3, "bf16": 0.2, "fp16": 0.05}
"""By dtype: the relative difference in logits that draws a warning. It is several times rounding's."""


@dataclass(frozen=True)
class LogitsCheck:
    """How the export's logits, in its own dtype, differ from the source's in fp32.

    A classifier has only `max_difference`.
    """

    max_difference: float
    relative_difference: float | None = None
    """‖export - source‖₂ / ‖source‖₂, after each position's mean logit is subtracted."""
    same_top_token: float | None = None
    """The share of positions at which both find the same token likeliest."""
    tokens: int | None = None
    """How many positions were compared."""

    def is_within(self, tolerance: float) -> bool:
        """Whether the relative difference is at most `tolerance`. NaN is not."""
        return self.relative_difference is not None and self.relative_difference <= tolerance


def check_ids(source: StoredModel, tokenizer: Any) -> list[int]:
    """Return the tokens of `CHECK_TEXT` on which logits are compared."""
    context_size, _ = model_limits(source.project, source.model)
    max_tokens = min(context_size or MAX_CHECK_TOKENS, MAX_CHECK_TOKENS)
    return tokenizer(CHECK_TEXT, truncation=True, max_length=max_tokens).input_ids


def logits_of(source: StoredModel, tokenizer: Any, dtype: str, widen: bool = False) -> torch.Tensor:
    """Load the model as `loading.load` does, and return its logits after each of `check_ids`."""
    gc.collect()  # free the previous model before this one is loaded
    ids = check_ids(source, tokenizer)
    # Unmerged, so that the merging of an adapter is checked too.
    model = loading.load(source, dtype, merged=False, unpack=True, widen=widen)
    with loading.explaining("run it", source.name):
        return model(input_ids=torch.tensor([ids])).logits[0].float()


def difference_of(actual: torch.Tensor, expected: torch.Tensor) -> LogitsCheck:
    """Compare a language model's logits with those `expected`."""
    max_difference = float((actual - expected).abs().max())
    # A constant added to a position's logits changes no probability, but would inflate the norm.
    actual = actual - actual.mean(-1, keepdim=True)
    expected = expected - expected.mean(-1, keepdim=True)
    relative_difference = float((actual - expected).norm() / expected.norm())
    same_top_token = float((actual.argmax(-1) == expected.argmax(-1)).float().mean())
    return LogitsCheck(max_difference, relative_difference, same_top_token, len(actual))


def compare_logits(source: StoredModel, tokenizer: Any, folder: Path, dtype: str) -> LogitsCheck:
    """Run the export in its `dtype`, and `source` in fp32. A warning goes to `source.findings`."""
    written = StoredModel("the export", source.project, str(folder))
    actual = logits_of(written, own_tokenizer(source.project, written.model), dtype)
    if not actual.isfinite().all():
        fix = "Use a --dtype with more range. `wb doctor` finds the layer that overflows."
        raise WorkbenchError(f"its logits are not finite in {dtype}", where=source.name, fix=fix, exit_code=1)
    expected = logits_of(source, tokenizer, "fp32", widen=dtype != "fp32")
    if source.is_classifier:
        return LogitsCheck(float((actual - expected).abs().max()))
    check = difference_of(actual, expected)
    if not check.is_within(EXPORT_TOLERANCE[dtype]):
        message = f"the export's logits are further from the source's than rounding to {dtype} usually leaves"
        source.findings.append(Finding("warning", source.name, message, "Compare the two with `wb eval`."))
    return check
