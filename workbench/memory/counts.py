"""Count a model's parameters as a run holds and trains them, by formula from its shape.

`nn/parameter_count.py` gives the same counts by building the model, where these are not exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.models.experts import EXPERT_TARGETS, PEFT_ADAPTS_EXPERTS
from workbench.models.shape import Linear, Shape

_VOCABULARY_LAYERS = ("embed_tokens", "lm_head", "wte", "embed_in", "embed_out")


@dataclass(frozen=True)
class Counts:
    """One model's numbers of parameters. A tensor that is shared counts once."""

    base: int
    """The model with its head, towers and added tokens, and without any adapter."""
    trained: int
    """Those that get gradients and optimizer state."""
    held: int
    """All that are in memory: `base`, and whatever an adapter adds."""
    exact: bool
    """Whether `base` and `trained` are what transformers and peft build."""
    largest_gradient: int = 0
    """The largest embedding, head or stack of experts that is trained."""
    linear: int = 0
    """The weights of the linear layers, which are those that can be held in 4 bits."""
    adapted_outputs: int = 0
    """The total width of the outputs of the linear layers that have an adapter."""
    adapted_experts: int = 0
    """The weights of the fused experts that have an adapter."""


def vocabulary_layers(names: Sequence[str]) -> int:
    """Count the names of embeddings and heads, which have a row for each token."""
    return sum(name.endswith(_VOCABULARY_LAYERS) for name in names)


def _matching(layers: Sequence[Linear], targets: Sequence[str]) -> list[Linear]:
    endings = tuple(f".{target}" for target in targets)
    return [layer for layer in layers if not targets or f".{layer.name}".endswith(endings)]


def _adapter_size(layers: Sequence[Linear], rank: int) -> int:
    """LoRA adds to a layer the two matrices A (rank x inputs) and B (outputs x rank)."""
    return sum(rank * (layer.inputs + layer.outputs) for layer in layers)


def _weights(layers: Sequence[Linear]) -> int:
    return sum(layer.inputs * layer.outputs for layer in layers)


def _adapted_experts(shape: Shape, targets: Sequence[str], choice: bool | None) -> list[Linear]:
    fused = [name for target in targets for name in EXPERT_TARGETS.get(target.rpartition(".")[2], ())]
    if choice is None and shape.family in PEFT_ADAPTS_EXPERTS:
        choice = bool(fused) or not targets
    elif choice is None:  # they are adapted if a target names nothing else
        choice = bool(fused) and not all(_matching(shape.linears, [target]) for target in targets)
    names = [*fused, *targets] if fused else []
    return _matching(shape.expert_linears, names) if choice else []


def by_formula(
    shape: Shape,
    classes: int,
    is_trained: bool,
    rank: int = 0,
    targets: Sequence[str] = (),
    adapts_experts: bool | None = None,
    in_full: Sequence[str] = (),
) -> Counts:
    """Count a model that has a head for `classes` scores, or a language model's head if that is 0.

    With a `rank`, it has a plain LoRA adapter on `targets`, or on every linear layer if there are none.
    `adapts_experts` is None if the targets and the family decide. Of the modules that are trained `in_full`,
    only the embeddings and the head are counted.
    """
    scores = classes * shape.hidden
    base = shape.without_head + scores if classes else shape.parameters
    if not is_trained:
        return Counts(base, 0, base, shape.exact, linear=_weights(shape.linears))
    if not rank:
        return Counts(base, base, base, shape.exact, shape.embedding, _weights(shape.linears))
    layers = _matching(shape.linears, targets)
    experts = _adapted_experts(shape, targets, adapts_experts)
    # Each expert has an A and a B of its own. A score head is trained as a copy, beside the original.
    # Gate and up are one matrix there, whose rank peft doubles.
    per_expert = _adapter_size([*experts, *_matching(experts, ["gate_up_proj"])], rank)
    trained = _adapter_size(layers, rank) + shape.experts * per_expert + scores
    whole_matrices = vocabulary_layers(in_full)
    trained += whole_matrices * shape.embedding
    are_all_known = all(_matching(shape.linears, [target]) for target in targets)
    return Counts(
        base=base,
        trained=trained,
        held=base + trained,
        exact=shape.exact and are_all_known and not shape.experts and not in_full,
        largest_gradient=shape.embedding if whole_matrices else 0,
        linear=_weights(shape.linears),
        adapted_outputs=sum(layer.outputs for layer in layers),
        adapted_experts=shape.experts * _weights(experts),
    )
