"""Which models packing is tried for, from their config.json alone."""

import pytest

from workbench.config.schema import Train
from workbench.models.packing import why_first_release_padded, why_padded


@pytest.mark.parametrize(
    ("config", "why"),
    [
        ({"model_type": "unheard_of", "architectures": ["UnheardOfForCausalLM"]}, None),
        ({"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"]}, None),
        (
            {
                "model_type": "olmo3",
                "architectures": ["Olmo3ForSequenceClassification"],
                "num_key_value_heads": 8,
            },
            None,
        ),
        (
            {"model_type": "bert", "architectures": ["BertForSequenceClassification"]},
            "not known to be a decoder",
        ),
        ({"model_type": "unheard_of", "index_topk": 2048}, "indexer"),
        ({"model_type": "llava", "text_config": {"model_type": "stablelm"}}, "where an example ends"),
    ],
)
def test_packing_is_tried_for_any_decoder_that_is_not_known_to_be_unfit(config, why):
    reason = why_padded(config, Train(), 512)
    assert why in reason if why else reason is None


@pytest.mark.parametrize(
    "config", [{"model_type": "gemma2"}, {"model_type": "mistral", "sliding_window": 511}]
)
def test_the_first_releases_rule_still_pads_what_it_padded(config):
    assert why_first_release_padded(config, Train(), 512)
    assert not why_padded(config, Train(), 512)
