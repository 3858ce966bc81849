"""Gives a scoring head to a causal model for which transformers has no classifier that scores any position.

The result is laid out as transformers' own are: the model's tensors under their usual names, without the
next-token head, and one matrix `score.weight`.
"""

from contextlib import nullcontext, suppress
from functools import cache
from itertools import product
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.modeling_outputs import SequenceClassifierOutput

_WITHOUT_SCORE_LAYER = ("bigbird_pegasus", "ctrl", "modernbert-decoder", "plbart")
"""The causal families, besides masked language models, whose classifier in transformers has no `score`."""


class ScoreHead(torch.nn.Module):
    """Mixed in before a language model's class, it puts `score` in place of the next-token head."""

    config: Any
    score: torch.nn.Module

    def post_init(self) -> None:
        """Swap the heads. Every transformers model calls this once it has built its modules."""
        language_model: Any = super()
        head = language_model.get_output_embeddings() or language_model.get_decoder().get_output_embeddings()
        path = next(name for name, module in self.named_modules() if module is head)
        holder_name, _, head_name = path.rpartition(".")
        holder = self.get_submodule(holder_name)
        delattr(holder, head_name)
        # transformers would otherwise try to tie the head that is gone to the embeddings.
        for module, ties in product({self, holder}, ("_tied_weights_keys", "all_tied_weights_keys")):
            if pairs := getattr(module, ties, None):
                kept = {
                    target: source
                    for target, source in pairs.items()
                    if head_name not in target and head_name not in source
                }
                setattr(module, ties, kept)
        self.score = torch.nn.Linear(head.in_features, self.config.num_labels, bias=False)
        language_model.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        language_model: Any = super()
        # For the model as a whole, a family may initialise its next-token head, which is gone.
        with suppress(AttributeError) if module is self else nullcontext():
            language_model._init_weights(module)

    @classmethod
    def from_config(cls: Any, config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
        """Build the model without weights, as an Auto class does."""
        return cls._from_config(config, **options)

    @classmethod
    def can_generate(cls) -> bool:
        """Say that it writes no text."""
        return False

    def get_output_embeddings(self) -> None:
        """Say that it has no next-token head."""

    @property
    def base_model(self) -> Any:
        """The module that turns tokens into the hidden states which are scored."""
        if body := self._modules.get(str(self.base_model_prefix)):
            return body
        # Llama 4 and a few others name a module that they do not have, and may nest a whole language model.
        nested = self._modules.get("language_model") or self._modules.get("text_model")
        return (nested or self).get_submodule("model")

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **options: Any
    ) -> SequenceClassifierOutput:
        """Score each row at its last token that is not padding."""
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        inputs = options | {"input_ids": input_ids, "attention_mask": mask, "use_cache": False}
        scores = self.score(self.base_model(**inputs).last_hidden_state)  # a hook may read any position's
        last = (mask * torch.arange(mask.shape[1], device=mask.device)).argmax(1)
        return SequenceClassifierOutput(logits=scores[range(len(scores)), last])


def lacks_classifier(config: Any) -> bool:
    """Whether transformers has no `ForSequenceClassification` class for this family."""
    return type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def lacks_score_class(config: Any) -> bool:
    """Whether a causal model with this config needs `score_class`, in place of transformers' classifier."""
    if lacks_classifier(config):
        return True
    # BERT, BART and their kin can be decoders, but their classifiers are made for encoders.
    is_masked_lm = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if not is_masked_lm and config.model_type not in _WITHOUT_SCORE_LAYER:
        return False
    kind = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    return kind.__name__ not in (config.architectures or [])  # one that was trained in that class keeps it


@cache
def score_class(language_model: Any) -> Any:
    """Return the classifier that is made from this class of language model."""
    family = language_model.config_class.__name__.removesuffix("Config")
    is_taken = language_model.config_class in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    name = f"{family}ScoreForSequenceClassification" if is_taken else f"{family}ForSequenceClassification"
    # transformers finds by a class's name how its stored tensors are renamed.
    if renamings := get_checkpoint_conversion_mapping(language_model.__name__):
        register_checkpoint_conversion_mapping(name, renamings, overwrite=True)
    # The class claims the language model's module. transformers reads that module to learn which attention
    # is supported, and applies renamings only to classes from its own modules.
    return type(name, (ScoreHead, language_model), {"__module__": language_model.__module__})
