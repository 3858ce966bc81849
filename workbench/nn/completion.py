"""A prompt with the tokens that the sampler puts after it."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Completion:
    """A prompt and, once `sample` has run, the tokens that follow it."""

    prompt: np.ndarray
    max_tokens: int
    random: np.random.RandomState | None = None
    """Its own generator, so that it does not depend on the batch or the ranks. None: greedy decoding."""
    tokens: list[int] = field(default_factory=list)
    """The sampled tokens, with the stop token if one came."""
    stopped: bool = False
    """Whether it ended with a stop token."""
    is_finite: bool = True
    """False if it ended because the logits were not finite. Its last token is then a placeholder."""
    log_probs: list[float] | None = None
    """If it starts as a list, it gets the log-probability with which each token was drawn."""

    @property
    def is_done(self) -> bool:
        """Whether sampling has ended, for any reason."""
        return self.stopped or not self.is_finite or len(self.tokens) >= self.max_tokens

    @property
    def text_tokens(self) -> list[int]:
        """The tokens to decode: all but a final stop token or placeholder."""
        if self.stopped or not self.is_finite:
            return self.tokens[:-1]
        return self.tokens
