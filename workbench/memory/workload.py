"""The models that a run holds in memory, and what a parameter or a token costs in each.

Throughout, `dtype_bytes` is the size of one number in the training dtype.
"""

import math
from dataclasses import dataclass

from workbench.config.schema import Settings
from workbench.memory.counts import Counts, vocabulary_layers
from workbench.models.quantization import stays_quantized
from workbench.models.shape import Shape
from workbench.objectives import Head

STAGE_0_BUCKET_ELEMENTS = 5e8
"""The size of the bucket in which DeepSpeed all-reduces gradients without ZeRO."""
FP32_BYTES = 4
CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
"""By device, the most logits that exist at once, since the head is applied in chunks."""
REUSE_DISTANCE = 1_000_000_000
"""DeepSpeed's default for `stage3_max_reuse_distance`, in parameters."""
COMPARED_CHUNK_DIVISOR = 3
"""A chunk is smaller by this factor if it is compared with a teacher's, which takes more memory."""
PREFILL_TOKENS = {"cpu": 1024, "cuda": 8192}
"""By device, the most tokens that the sampler computes in one pass over several prompts."""
MAX_SHARED_PREFILL = 2
"""Those prompts may have this many times as many tokens, since a start that they share is computed once."""
_MIN_QUERIES = 256
"""The fewest queries that packed attention takes at a time under a sliding window."""
NF4_BYTES = 0.5 + FP32_BYTES / 64
"""One QLoRA weight: four bits, and its part of the fp32 scale that 64 weights share."""


def compared_logit_bytes(settings: Settings, dtype_bytes: int) -> int:
    """Return the peak memory for each logit of a chunk that is compared with a teacher's."""
    # Both logits, both log-probabilities and three terms or gradients. A mixture of the two takes four more.
    is_mixture = 0 < (settings.of_objective("beta") or 0) < 1
    return 2 * dtype_bytes + FP32_BYTES * (9 if is_mixture else 5)


def pinned_bytes(size: float) -> int:
    """Return the host memory that a pinned buffer takes: torch rounds each up to a power of two."""
    return 1 << (math.ceil(size) - 1).bit_length() if size else 0


@dataclass(frozen=True)
class Network:
    """One model of a run: its sizes, and how it is held and trained."""

    name: str
    """`model` for the policy, and otherwise the name of its role."""
    source: str
    """The folder or Hugging Face name that it is loaded from."""
    shape: Shape
    counts: Counts
    head: Head
    is_packed: bool
    """Whether a micro-batch's sequences are laid end to end, instead of being padded."""
    is_trained: bool
    lora_rank: int = 0
    """0 if the model has no LoRA adapter."""
    base_4bit: bool = False
    """Whether the linear layers under the adapter are held in 4 bits (QLoRA)."""

    stored_dtype: str | None = None
    """The dtype of its files, such as `bf16`, if its config.json states one."""
    stored_format: str | None = None
    """How its files are quantised, such as `fp8`, if they are."""
    stored_bytes: float | None = None
    """The size of one stored weight of a linear layer, if a run can compute with it as it is."""
    is_classifier: bool = False
    """Whether it keeps the scoring head that it was trained with, which may have several classes."""
    is_eager: bool = False
    """Whether attention stores its scores, which a fused kernel does not."""
    why_inexact: str | None = None
    """Why the counts are still not exact after an attempt to build the model."""

    @property
    def base_parameters(self) -> int:
        """The number of parameters with the model's head, and without any adapter."""
        return self.counts.base

    @property
    def trained_parameters(self) -> int:
        """The number of parameters that get gradients and optimizer state."""
        return self.counts.trained

    def trained_in_layers(self, settings: Settings) -> int:
        """Count the trained parameters other than the embeddings and the head."""
        if not self.is_trained:
            return 0
        if self.lora_rank:
            outside = vocabulary_layers(settings.lora.modules_to_save)
        else:
            outside = 1 if self.shape.tied or self.head != "lm" else 2
        return max(self.counts.trained - outside * self.shape.embedding, 0)

    def quantized_bytes(self, settings: Settings) -> float | None:
        """Return the size in memory of one weight of a linear layer, or None if it is an ordinary number."""
        if not self.stored_format:
            return NF4_BYTES if self.base_4bit else None
        # Not `self.is_trained`: a frozen reference model is loaded in the same format as the policy.
        return self.stored_bytes if stays_quantized(settings, is_trained=not self.is_classifier) else None

    def frozen_bytes(self, dtype_bytes: int, settings: Settings) -> float:
        """Return the size of the weights that are not trained."""
        frozen = self.counts.held - self.counts.trained
        size = self.quantized_bytes(settings)
        if size is None:
            return frozen * dtype_bytes
        return (frozen - self.counts.linear) * dtype_bytes + self.counts.linear * size

    def scores_per_head(self, length: int) -> float:
        """Return how many scores attention stores for a token of such a sequence, on average over the layers.

        A fused kernel stores none. On the packed path a sliding window has scores only for keys in its reach.
        """
        if not self.is_eager:
            return 0
        shape = self.shape
        reach = min(length, shape.window + max(shape.window, _MIN_QUERIES)) if self.is_packed else length
        return length - (length - reach) * shape.windowed_layers / shape.layers

    @property
    def has_own_cache(self) -> bool:
        """Whether it is known to be sampled with `nn/kv_cache.py`. Other families may be padded instead."""
        return self.is_packed and self.shape.exact

    def cache_bytes(self, dtype_bytes: int, length: int) -> float:
        """Return the KV cache of a sequence: a key and a value for each layer and each token in its reach.

        One layer more is counted for the copies that fill the cache, or by which it grows.
        """
        shape = self.shape
        beyond_window = max(length - shape.window, 0) if self.has_own_cache else 0
        tokens = (shape.layers + 1) * length - shape.windowed_layers * beyond_window
        return 2 * shape.key_width * dtype_bytes * tokens

    def prefill_tokens(self, prompts: int, length: int, device: str) -> int:
        """Return the most tokens that the sampler reads in one pass, of so many prompts of this length."""
        limit = max(PREFILL_TOKENS[device], length) if self.has_own_cache else math.inf
        return int(min(prompts * length, limit))

    def layer_bytes(self, dtype_bytes: int, scores_per_head: float) -> float:
        """Return what autograd keeps of one token in one layer for the backward pass."""
        return (
            self._norm_bytes(dtype_bytes)
            + self._attention_bytes(dtype_bytes, scores_per_head)
            + self.mlp_bytes(dtype_bytes)
            + FP32_BYTES * self.shape.state.in_fp32
            + dtype_bytes * self.shape.state.in_dtype
        )

    def _norm_bytes(self, dtype_bytes: int) -> int:
        # The families with a gated MLP use RMSNorm, and the others LayerNorm.
        if not self.shape.gated:
            per_feature = 2 * dtype_bytes  # the input and the output
        elif self.lora_rank:
            per_feature = FP32_BYTES + dtype_bytes  # the input in fp32, and the output
        else:
            per_feature = FP32_BYTES + 2 * dtype_bytes  # also the unscaled output, for the weight's gradient
        extra_norms = (FP32_BYTES + dtype_bytes) * self.shape.extra_norm_width
        return 2 * per_feature * self.shape.hidden + extra_norms

    def _attention_bytes(self, dtype_bytes: int, scores_per_head: float) -> float:
        shape = self.shape
        features = 2 * shape.query_width  # the queries and the output
        if self.is_packed and not self.is_eager:
            features += 2 * shape.key_width  # the keys and values
            features += shape.query_width  # the outputs of the sequences, joined
        else:  # with a mask, shared keys and values are repeated for every query head
            features += 2 * shape.query_width
        score_bytes = FP32_BYTES  # the softmax is taken in fp32, and then cast to the training dtype
        if dtype_bytes < FP32_BYTES:
            score_bytes += dtype_bytes
        if shape.caps_scores:
            score_bytes += dtype_bytes  # the tanh of each score
        if shape.has_sinks:
            score_bytes = dtype_bytes  # their softmax is taken in the training dtype
        return dtype_bytes * features + shape.heads * scores_per_head * score_bytes

    def mlp_bytes(self, dtype_bytes: int) -> int:
        """Return the MLP's part of `layer_bytes`."""
        if self.shape.slow_gelu:
            tensors = 5  # the steps of GELU's tanh approximation, and its output
        elif self.shape.clamps_gate:
            tensors = 8  # SwiGLU's four, and the steps between them
        elif self.shape.gated:
            tensors = 4  # the gate before and after its activation, the up projection, and their product
        else:
            tensors = 2  # the activation's input and output
        routed = (
            2 * self.shape.experts_per_token * self.shape.hidden
        )  # each visited expert's input and output
        return dtype_bytes * (self.shape.mlp_width * tensors + routed)

    def logit_bytes(self, tokens: int, device: str) -> float:
        """Return the peak memory of the next-token loss over a micro-batch of `tokens` tokens."""
        if self.head != "lm":
            return 0
        logits = min(tokens * self.shape.vocabulary, CHUNK_LOGITS[device])
        # Three fp32 tensors: the log-probabilities, their gradient, and the gradient of the logits.
        return 3 * FP32_BYTES * logits


@dataclass(frozen=True)
class Workload:
    """All the models of a run, and the length of the sequences that they read."""

    networks: tuple[Network, ...]
    """The policy comes first."""
    block_size: int
    """The length of the longest sequence, in tokens."""
    longest_held_out: int | None = None
    """The length of the longest held-out example, if the data is known."""

    @property
    def eval_prompt_tokens(self) -> int:
        """A bound on the length of a prompt that an evaluation completes."""
        return self.longest_held_out or self.block_size

    @property
    def policy(self) -> Network:
        """The model that the run trains and saves."""
        return self.networks[0]

    @property
    def trained_parameters(self) -> int:
        """The number of trained parameters in all the models together."""
        return sum(network.trained_parameters for network in self.networks)
