"""The models that a run holds, and what a token costs in each."""

from dataclasses import dataclass
from typing import Literal

from workbench.models.shape import Linear, Shape

CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
"""On the fast path, the most logits that exist at once."""
_NF4_BYTES = 0.5 + 4 / 64  # an fp32 scale for each 64 weights


@dataclass(frozen=True)
class Network:
    name: str
    shape: Shape
    head: Literal["lm", "score"]
    is_packed: bool
    is_trained: bool
    rank: int = 0
    targets: tuple[str, ...] = ()
    in_4_bits: bool = False

    @property
    def adapted(self) -> list[Linear]:
        ends = tuple(f".{target}" for target in self.targets) or ("",)
        return [layer for layer in self.shape.linears if self.rank and f".{layer.name}".endswith(ends)]

    @property
    def base(self) -> int:
        return self.shape.parameters if self.head == "lm" else self.shape.without_head + self.shape.hidden

    @property
    def trained(self) -> int:
        if not self.rank:
            return self.base * self.is_trained
        adapter = sum(self.rank * (layer.inputs + layer.outputs) for layer in self.adapted)
        return adapter + (self.shape.hidden if self.head == "score" else 0)

    def frozen_bytes(self, width: int) -> float:
        if self.is_trained and not self.rank:
            return 0
        small = sum(layer.inputs * layer.outputs for layer in self.shape.linears) * self.in_4_bits
        return (self.base - small) * width + small * _NF4_BYTES

    def layer_bytes(self, width: int, scores: int) -> float:
        """What one layer keeps of one token for the backward pass.

        `scores` is the length of the rows of attention scores, where those are made.
        """
        shape = self.shape
        # A norm keeps its input (RMSNorm in fp32), its output, and for a trained RMSNorm the unscaled one.
        norm = 4 + width * (1 if self.rank else 2) if shape.gated else 2 * width
        # With a padding mask, shared keys and values are repeated for every head.
        keys = shape.key_width if self.is_packed else shape.query_width
        attention = width * ((3 if self.is_packed else 2) * shape.query_width + 2 * keys)
        mlp = width * shape.inner * (5 if shape.slow_gelu else 4 if shape.gated else 2)
        norms = 2 * norm * shape.hidden + (4 + width) * shape.more_normed
        return norms + attention + mlp + shape.heads * scores * (4 + 2 * (width < 4))

    def logit_bytes(self, tokens: int, device: str) -> float:
        """In fp32: the log-probabilities, their gradient, and that of the logits."""
        logits = tokens * self.shape.vocabulary * (self.head == "lm")
        return 12 * (min(logits, CHUNK_LOGITS[device]) if self.is_packed else logits)


@dataclass(frozen=True)
class Workload:
    networks: tuple[Network, ...]
    """The first is the one that is saved."""
    block_size: int
    """The longest sequence."""

    @property
    def trained(self) -> int:
        return sum(network.trained for network in self.networks)
