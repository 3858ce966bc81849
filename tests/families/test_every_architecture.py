"""Every causal and multimodal architecture in transformers equals transformers, or is refused.

docs/families.md shows the outcome. To write it anew, run `python -m tests.families.test_every_architecture`.
"""

import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import transformers

from tests.families.build import CLASSES, POPULAR, VOCABULARY, save_small
from tests.families.trial import BLOCK, CPU, assert_equal_to_transformers, examples, gradient, sees_ahead
from workbench.config.schema import Settings
from workbench.errors import WorkbenchError
from workbench.models.packing import why_padded
from workbench.nn import forward
from workbench.nn.adapted import load_for_run
from workbench.nn.batches import collate
from workbench.nn.cheap_activations import remade_in_backward
from workbench.nn.head import without_head
from workbench.nn.self_check import check_model
from workbench.runs.self_check import FastPath

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

PAGE = Path(__file__).parents[2] / "docs/families.md"
TABLE_FOLLOWS = "<!-- The rest is written by `python -m tests.families.test_every_architecture`. -->\n"
SETTINGS = Settings.model_validate({"model": "tiny"})
PATHS = ("packed", "padded", "refused", "not tested")


class Verdict(NamedTuple):
    path: str
    reason: str = ""


def true_reason_to_refuse(plain):
    """What transformers' own model shows to be wrong with it as a causal language model, if anything."""
    try:
        if sees_ahead(plain):
            return "a token sees those after it"
    except (AttributeError, TypeError, ValueError):
        return "it needs more than text"
    try:
        plain(**collate(list(examples()), CPU).inputs, use_cache=False).logits.sum().backward()
    except (AssertionError, RuntimeError):
        return "transformers' own pass fails on a padded batch in evaluation mode"
    is_multimodal = type(plain.config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    if is_multimodal and plain.config.get_text_config() is plain.config:
        return "its config does not keep the text model apart from the towers"
    if not is_multimodal and type(plain.config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return "transformers' Auto classes have no language model for it"
    return None


def assert_remaking_changes_nothing(model, packed):
    """The model still has the gradient of the same pass with all of its activations kept."""
    expected = gradient(model)
    model.zero_grad()
    with remade_in_backward():
        log_probs = forward.predict(model, collate(list(examples()), CPU, packed)).log_probs
    log_probs.mean().backward()
    assert torch.equal(gradient(model), expected)


def try_architecture(model_type, folder):
    try:
        save_small(model_type, folder)
        plain, report = getattr(transformers, CLASSES[model_type]).from_pretrained(
            folder, output_loading_info=True
        )
    except Exception:  # a config may be refused in any way
        return Verdict("not tested", "no small model could be built")
    padded = why_padded(json.loads((folder / "config.json").read_text()), SETTINGS.train, BLOCK)
    try:
        model = load_for_run(str(folder), "fp32", "lm", SETTINGS, not padded, has_adapter=False)
        path = check_model(model, model_type, FastPath(packed=not padded), BLOCK).path
    except WorkbenchError as error:
        reason = (
            "transformers cannot reload what it saved"
            if report["missing_keys"]
            else true_reason_to_refuse(plain)
        )
        assert reason, f"it is refused though it works: {error}"
        return Verdict("refused", reason)
    assert not sees_ahead(plain)
    assert_equal_to_transformers(model, plain, path.packed, path.chunked)
    assert_remaking_changes_nothing(model, path.packed)
    with torch.no_grad():
        assert path.chunked and without_head(model, collate(list(examples()), CPU).inputs)
    return (
        Verdict("packed") if path.packed else Verdict("padded", padded or "the self-check finds a difference")
    )


def verdict(model_type):
    with tempfile.TemporaryDirectory() as folder, patch.dict(forward.CHUNK_LOGITS, cpu=20 * VOCABULARY):
        return try_architecture(model_type, Path(folder))


def table(verdicts):
    families = defaultdict(list)
    for model_type, found in sorted(verdicts.items()):
        families[found].append(f"`{model_type}`")
    rows = [
        f"| {path} | {reason} | {len(families[path, reason])} | {', '.join(families[path, reason])} |\n"
        for path, reason in sorted(families, key=lambda found: (PATHS.index(found.path), found.reason))
    ]
    about = f"\nWith transformers {transformers.__version__}:\n\n"
    return about + "| path | why | count | `model_type` |\n|---|---|---|---|\n" + "".join(rows)


def page(verdicts):
    return PAGE.read_text().partition(TABLE_FOLLOWS)[0] + TABLE_FOLLOWS + table(verdicts)


def test_each_architecture_equals_transformers_or_is_refused_and_the_manual_says_which():
    # One test, so that xdist does not try each architecture again for the page.
    verdicts, failures = {}, {}
    for model_type in CLASSES:
        try:
            verdicts[model_type] = verdict(model_type)
        except Exception as error:
            failures[model_type] = error
    assert failures == {}
    assert {family: verdicts[family].path for family in POPULAR} == dict.fromkeys(POPULAR, "packed")
    assert PAGE.read_text() == page(verdicts)


if __name__ == "__main__":
    PAGE.write_text(page({model_type: verdict(model_type) for model_type in CLASSES}))
