"""Runs a model on a few examples, and reads off what the self-check compares: its outputs and gradients.

A reading leaves the model as it was. Gradients are returned by autograd, and never reach a `.grad`.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from workbench.data.dataset import Example
from workbench.nn import forward
from workbench.nn.attention import plain_transformers
from workbench.nn.batches import MicroBatch, collate, count_labels
from workbench.nn.loading import has_dropout
from workbench.nn.shards import shape_of
from workbench.runs.self_check import FastPath

MAX_WEIGHTS = 1 << 22
"""Gradients are taken of the head, and of the smallest other trained tensors up to this many elements."""
COLUMNS = 8
"""How many columns of a matrix's gradient are kept."""

OUTPUTS = "outputs"
INPUT_GRADIENT = "input_gradient"
WEIGHT_GRADIENT = "weight_gradient"
LEAK = "leak"

Reading = dict[str, torch.Tensor]
"""By quantity, a flat float64 tensor on the CPU.

`OUTPUTS` are log-probabilities, or a score head's values. The gradients are those of their sum.
`INPUT_GRADIENT` is taken at the token embeddings, so it has passed through every layer, also one that is
frozen or whose adapter is still zero. `LEAK` is the same for the examples that have no loss mask. It is
exactly zero, in any dtype, unless something passes from one example to another.
"""


@dataclass(frozen=True)
class Host:
    """Where a model runs. The defaults are for a plain model, and a worker passes its engine's methods."""

    device: torch.device
    run: Callable[[Callable[[], Any]], Any] = lambda compute: compute()
    """Carries out a forward pass."""
    aside: Callable[[], AbstractContextManager[None]] = nullcontext
    """A context for one forward and backward pass that is no part of training, and that may fail."""
    share: Callable[[str], str] = lambda text: text
    """Given this rank's text, returns the first of all ranks' that is not empty."""


@contextmanager
def recomputing(model: Any) -> Iterator[None]:
    """Let a model in evaluation mode use its gradient checkpointing, unless its config has dropout.

    A layer is recomputed only in training mode, in which it may also apply that dropout.
    """
    with ExitStack() as stack:
        if not has_dropout(model.config):
            for layer in model.modules():
                if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
                    layer.training = True
                    stack.callback(setattr, layer, "training", False)
        yield


def _flat(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors] or [torch.empty(0)])


def _positions_of(batch: MicroBatch, has_loss: bool) -> torch.Tensor:
    """Return the position of each token in the sequences that have a loss mask, or in those with none."""
    pairs = zip(batch.token_positions, batch.label_counts, strict=True)
    chosen = [positions for positions, count in pairs if bool(count) == has_loss]
    return torch.from_numpy(np.concatenate([np.empty(0, np.int64), *chosen]))


class Reader:
    """Takes readings of a transformers model, which must be in evaluation mode."""

    def __init__(self, model: Any, host: Host) -> None:
        self.model = model
        self.host = host
        self.is_language_model = model.get_output_embeddings() is not None
        self.has_score_head = not self.is_language_model and hasattr(model, "score")
        dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
        self.epsilon = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1)
        """The relative step from one number to the next, in the coarsest dtype that the model computes in."""
        self.has_gradient = True
        """False for a frozen model whose backward pass is missing, or would take too much memory."""
        self._weights = self._sampled_weights()
        self._embeddings: list[torch.Tensor] = []
        self._scores = torch.empty(0)

    def _sampled_weights(self) -> list[torch.Tensor]:
        """Pick the trained tensors whose gradients are compared, as `MAX_WEIGHTS` describes."""
        head = self.model.get_output_embeddings()
        chosen = {id(weight): weight for weight in (head.parameters() if head else ())}
        total = 0
        for weight in sorted(self.model.parameters(), key=lambda weight: shape_of(weight).numel()):
            if weight.requires_grad:
                total += shape_of(weight).numel()
            if total <= MAX_WEIGHTS:
                chosen[id(weight)] = weight
        return [weight for weight in chosen.values() if weight.requires_grad]

    def _tap_embeddings(self, jitter: torch.Generator | None, _module: Any, _inputs: Any, output: Any) -> Any:
        """Make the embeddings a leaf of the graph. With `jitter`, move each by about its last bit."""
        self._embeddings.append(output.detach().requires_grad_())
        factor = torch.ones(output.shape)
        if jitter:
            factor += self.epsilon * (2 * torch.randint(2, output.shape, generator=jitter) - 1)
        return self._embeddings[-1] * factor.to(output)

    def _tap_score(self, _module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        """Add a fixed projection of the head's input to its output. A new head's zeros would hide all."""
        size = inputs[0].shape[-1]
        direction = torch.randn(size, 1, generator=torch.Generator().manual_seed(0)) / math.sqrt(size)
        self._scores = output + inputs[0] @ direction.to(inputs[0])
        return self._scores

    @contextmanager
    def _one_pass(self, jitter: torch.Generator | None, gradient: bool) -> Iterator[None]:
        model = self.model
        with ExitStack() as stack:
            stack.enter_context(self.host.aside())
            stack.enter_context(torch.set_grad_enabled(gradient and self.has_gradient))
            tap = partial(self._tap_embeddings, jitter)
            stack.enter_context(model.get_input_embeddings().register_forward_hook(tap))
            if self.has_score_head:
                stack.enter_context(model.score.register_forward_hook(self._tap_score))
            if gradient:
                stack.enter_context(recomputing(model))
            try:
                yield
            finally:
                self._embeddings, self._scores = [], torch.empty(0)

    def _run(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        # The result goes around the engine, which would take a backward pass from it for one of training.
        results = []
        self.host.run(lambda: results.append(compute()))
        return results[0]

    def _gradients(self, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the gradient of the outputs' sum at each input position, and part of the weights'."""
        embeddings = self._embeddings[0]
        inputs, *weights = torch.autograd.grad(outputs.sum(), [embeddings, *self._weights], allow_unused=True)
        parts = []
        for weight, gradient in zip(self._weights, weights, strict=True):
            whole = torch.zeros(()).expand(shape_of(weight)) if gradient is None else gradient
            parts.append(whole[..., :COLUMNS] if whole.ndim > 1 else whole)
        return (torch.zeros_like(embeddings) if inputs is None else inputs).flatten(0, 1), _flat(parts)

    def _plain_outputs(self, example: Example) -> torch.Tensor:
        ids = torch.from_numpy(example.input_ids).to(self.host.device)[None]
        count = count_labels([example])
        options: dict[str, Any] = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self.is_language_model or self.has_score_head:
            options["use_cache"] = False
        if self.is_language_model and "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            options["logits_to_keep"] = count + 1
        logits = self.model.forward(**options).logits
        if self.is_language_model:
            log_probs = logits[0, -count - 1 : -1].float().log_softmax(-1)
            return log_probs.gather(-1, ids[0, -count:, None])[:, 0]
        if self.has_score_head:
            return self._scores[0, -count - 1 : -1, 0].float()
        return logits[0].float()

    def plain(
        self, examples: Sequence[Example], jitter: torch.Generator | None = None, shared: bool = False
    ) -> Reading:
        """Read transformers' own forward pass, on one example at a time. A loss mask must end its example.

        With `shared`, the gradients at a prefix that `fast` would share are added up over its examples.
        """
        outputs, inputs, weights = [], [], []
        for example in examples:
            if not count_labels([example]):
                continue
            with plain_transformers(self.model), self._one_pass(jitter, gradient=True):
                outputs.append(self._run(partial(self._plain_outputs, example)))
                if self.has_gradient:
                    of_inputs, of_weights = self._gradients(outputs[-1])
                    inputs.append(of_inputs)
                    weights.append(of_weights)
        reading = {OUTPUTS: _flat(outputs)}
        if self.has_gradient and shared:
            batch = collate(examples, torch.device("cpu"), packed=True, shared=True)
            used, places = _positions_of(batch, has_loss=True).unique(return_inverse=True)
            rows = torch.cat(inputs).cpu().double()
            inputs = [rows.new_zeros(len(used), *rows.shape[1:]).index_add_(0, places, rows)]
        if self.has_gradient:
            reading |= {INPUT_GRADIENT: _flat(inputs), WEIGHT_GRADIENT: torch.stack(weights).sum(0)}
        return reading

    def _fast_outputs(self, batch: MicroBatch, path: FastPath) -> torch.Tensor:
        if self.is_language_model:
            return forward.predict(self.model, batch, chunked=path.chunked).log_probs
        if self.has_score_head:
            return forward.values(self.model, batch)
        has_mask = [count > 0 for count in batch.label_counts]
        return forward.scores(self.model, batch)[has_mask].flatten()

    def fast(
        self,
        examples: Sequence[Example],
        path: FastPath,
        jitter: torch.Generator | None = None,
        gradient: bool = True,
    ) -> Reading:
        """Read the forward pass that training uses on `path`, with all the examples in one micro-batch."""
        batch = collate(examples, self.host.device, path.packed, path.shared)
        with self._one_pass(jitter, gradient):
            outputs = self._run(partial(self._fast_outputs, batch, path))
            if not (gradient and self.has_gradient):
                return {OUTPUTS: _flat([outputs])}
            inputs, weights = self._gradients(outputs)
        inputs = inputs.cpu()
        used, others = _positions_of(batch, has_loss=True).unique(), _positions_of(batch, has_loss=False)
        return {
            OUTPUTS: _flat([outputs]),
            INPUT_GRADIENT: _flat([inputs[used]]),
            WEIGHT_GRADIENT: weights,
            LEAK: _flat([inputs[others[~torch.isin(others, used)]]]),
        }
