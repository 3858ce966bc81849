"""Compares the fast path with transformers' plain forward pass, and gives up each shortcut that differs.

It runs on the very model, dtype and device that will be used, with a few short examples of random tokens.
A difference is relative. It counts as rounding if it is near the dtype's precision, or near what the model's
own results move by when its inputs move by their last bit. Rounding can also send a token to another expert,
which changes much but rarely. A fault does not depend on the tokens, so it has to show in each of several
draws.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.config.schema import Settings
from workbench.data.dataset import IGNORED, Example
from workbench.errors import WorkbenchError
from workbench.library_errors import first_line, is_out_of_memory
from workbench.memory.groups import MIN_PREFIX_TOKENS
from workbench.nn.attention import stop_packing
from workbench.nn.generation import Completion, sample
from workbench.nn.loading import has_dropout
from workbench.nn.readings import INPUT_GRADIENT, LEAK, OUTPUTS, WEIGHT_GRADIENT, Host, Reader, Reading
from workbench.nn.stateful import separate_sequences
from workbench.runs.self_check import FastPath, ModelCheck

DRAWS = 4
JITTERS = 2
"""How often in each draw the rounding is measured."""
ROUNDING_FACTOR = 3
"""A difference may be this many times the largest rounding that was measured."""
MIN_TOLERANCE = 1e-4
MAX_LEAK = 1e-6
MIN_SPREAD = 0.1
"""A difference in outputs is relative to their standard deviation, but to no less than this."""

SCORED_TOKENS = 20
MAX_WINDOW = {"cpu": 128, "cuda": 1024}
"""By device: the longest attention window that an example is made to outgrow. Longer ones take too long."""
TOKEN_IDS = 4096
"""Tokens are drawn from this many at the start of the vocabulary, where the common ones are."""


class _Trial(NamedTuple):
    """One draw of examples, read in two ways."""

    expected: Reading
    actual: Reading
    jittered: Callable[[torch.Generator], Reading]
    """Reads `expected` again, with the inputs moved by their last bit."""


class _Result(NamedTuple):
    problem: str
    """What differs, or "" if nothing does. It is the same on every rank."""
    differences: dict[str, float]
    is_judged: bool = True
    """False if there was nothing finite to compare with."""


def _differences(actual: Reading, expected: Reading) -> dict[str, float]:
    """Return ‖actual - expected‖ / ‖expected‖ for each quantity of which a finite value is expected."""
    differences = {}
    for name, values in expected.items():
        if len(values) and values.isfinite().all():
            scale = float(values.norm())
            if name == OUTPUTS:
                scale = max(float(values.std(correction=0)), MIN_SPREAD) * math.sqrt(len(values))
            differences[name] = float((actual[name] - values).norm()) / (scale or 1)
    if INPUT_GRADIENT in differences and LEAK in actual:
        differences[LEAK] = float(actual[LEAK].norm()) / (float(expected[INPUT_GRADIENT].norm()) or 1)
    return differences


def _window(config: Any) -> int:
    """Return the number of tokens beyond which some layer does not attend, or 0 if there is no limit."""
    limits = [getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size")]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=0)


class _Comparison:
    """Judges the paths of one model."""

    def __init__(self, model: Any, longest: int, host: Host) -> None:
        self.model = model
        self.longest = max(longest, 2)
        self.host = host
        self.reader = Reader(model, host)
        self.config = model.config.get_text_config()
        special = {
            value
            for config in (model.config, self.config)
            for key, value in vars(config).items()
            if key.endswith(("_token_id", "_token_index")) and isinstance(value, int)
        }
        self.token_ids = sorted(set(range(min(self.config.vocab_size, TOKEN_IDS))) - special)
        self._plain = cache(self._read_plain)

    def _examples(self, draw: int, window: int) -> list[Example]:
        """Draw two examples, between two others that have no loss mask and must have no effect."""
        random = np.random.RandomState(draw)
        examples = []
        for length, scored in ((7, 0), (window + SCORED_TOKENS + 1, SCORED_TOKENS), (11, 10), (3, 0)):
            ids = random.choice(self.token_ids, min(length, self.longest))
            labels = np.where(np.arange(len(ids)) < max(len(ids) - scored, 1), IGNORED, ids)
            examples.append(Example(ids, labels, "", 0))
        return examples

    def _examples_of_one_prompt(self, draw: int, window: int) -> list[Example]:
        """Draw four completions of a prompt. The first, which lends it, and the third have no loss mask."""
        random = np.random.RandomState(draw)
        prompt = random.choice(self.token_ids, min(max(window, MIN_PREFIX_TOKENS) + 1, self.longest - 1))
        examples = []
        for length, has_loss in ((3, False), (SCORED_TOKENS // 2, True), (2, False), (5, True)):
            ids = np.append(prompt, random.choice(self.token_ids, length))[: self.longest]
            labels = np.where((np.arange(len(ids)) >= len(prompt)) & has_loss, ids, IGNORED)
            examples.append(Example(ids, labels, "", 0))
        return examples

    def _read_plain(self, draw: int, window: int) -> Reading:
        try:
            return self.reader.plain(self._examples(draw, window))
        except RuntimeError as error:
            is_trained = any(weight.requires_grad for weight in self.model.parameters())
            if is_trained or not self.reader.has_gradient or is_out_of_memory(error):
                raise
        self.reader.has_gradient = False  # some quantized layers have none
        return self.reader.plain(self._examples(draw, window))

    def _describe(self, name: str, difference: float, tolerance: float, against: str) -> str:
        if name == LEAK:
            return "one example has an effect on another"
        outputs = "log-probabilities" if self.reader.is_language_model else "scores"
        subject = {OUTPUTS: outputs, INPUT_GRADIENT: "gradients", WEIGHT_GRADIENT: "weights' gradients"}[name]
        if not math.isfinite(difference):
            return f"the {subject} are not finite, unlike {against}"
        sizes = f"{100 * difference:.3g}% (rounding explains {100 * tolerance:.3g}%)"
        return f"the {subject} differ from {against} by {sizes}"

    def _judge(self, trial_of: Callable[[int], _Trial | str], against: str) -> _Result:
        """Try draws until one agrees. `trial_of` returns a text if the fast way fails outright.

        Every branch goes by `share`, since under ZeRO-3 all ranks must run the same passes.
        """
        share = self.host.share
        floor = max(2 * self.reader.epsilon, MIN_TOLERANCE)
        tolerances = dict.fromkeys((OUTPUTS, INPUT_GRADIENT, WEIGHT_GRADIENT), floor) | {LEAK: MAX_LEAK}

        def problem_in(differences: dict[str, float]) -> str:
            names = [name for name, difference in differences.items() if not difference <= tolerances[name]]
            name = LEAK if LEAK in names and math.isfinite(differences[LEAK]) else next(iter(names), "")
            return share(name and self._describe(name, differences[name], tolerances[name], against))

        result = _Result("transformers' own outputs are not finite", {}, False)
        for draw in range(DRAWS):
            trial = trial_of(draw)
            if failure := share(trial if isinstance(trial, str) else ""):
                return _Result(failure, {})
            assert isinstance(trial, _Trial)
            differences = _differences(trial.actual, trial.expected)
            if share("" if OUTPUTS in differences else "not finite"):
                continue
            problem = problem_in(differences)
            jitter = torch.Generator().manual_seed(draw)
            for _ in range(JITTERS):
                if problem:
                    for name, rounding in _differences(trial.jittered(jitter), trial.expected).items():
                        if math.isfinite(rounding):
                            tolerances[name] = max(tolerances[name], ROUNDING_FACTOR * rounding)
                    problem = problem_in(differences)
            result = _Result(problem, differences)
            if not problem:
                break
        return result

    def _window_to_span(self, path: FastPath) -> int:
        """Return the attention window that an example is to outgrow, or 0."""
        window = _window(self.config)
        if not path.packed or window > min(MAX_WINDOW.get(self.host.device.type, 0), self.longest - 1):
            window = 0
        # The example that spans a window is long, so its activations may be kept only where the run itself
        # would keep them. With dropout, the check cannot use gradient checkpointing.
        is_frozen = not any(weight.requires_grad for weight in self.model.parameters())
        recomputes = any(getattr(layer, "gradient_checkpointing", False) for layer in self.model.modules())
        if window and is_frozen:
            self.reader.has_gradient = False
        elif recomputes and has_dropout(self.model.config):
            window = 0
        return window

    def of_training(self, path: FastPath) -> _Result:
        """Compare the training pass on `path` with transformers' forward pass."""
        if not path.packed:
            stop_packing(self.model)
        window = self._window_to_span(path)

        def trial_of(draw: int) -> _Trial | str:
            examples = self._examples(draw, window)
            try:
                expected = self._plain(draw, window)
                actual = self.reader.fast(examples, path)
            except Exception as error:  # a family may refuse packing, or text alone, in any way
                return _as_problem(error)
            return _Trial(expected, actual, partial(self.reader.plain, examples))

        return self._judge(trial_of, "transformers' own")

    def of_sharing(self, path: FastPath) -> _Result:
        """Make the same comparison on completions of one prompt, which `path` computes only once."""
        if not path.shared:
            return _Result("", {})
        if separate_sequences(self.model):
            return _Result("some of the model's layers depend on more of it than its keys and values", {})
        window = self._window_to_span(path)

        def trial_of(draw: int) -> _Trial | str:
            examples = self._examples_of_one_prompt(draw, window)
            read_plain = partial(self.reader.plain, examples, shared=True)
            try:
                return _Trial(read_plain(), self.reader.fast(examples, path), read_plain)
            except Exception as error:  # as for the training pass
                return _as_problem(error)

        result = self._judge(trial_of, "transformers' own")
        return result._replace(differences={f"shared_{key}": x for key, x in result.differences.items()})

    def of_sampling(self, path: FastPath) -> _Result:
        """Compare the log-probabilities that the sampler draws from with the training pass's."""

        def on_any_rank(has_work: bool) -> bool:
            return bool(self.host.share("has work" if has_work else ""))

        def trial_of(draw: int) -> _Trial | str:
            random = np.random.RandomState(draw)
            room = self.longest // 2
            long, short = (random.choice(self.token_ids, min(length, room)) for length in (12, 3))
            # The prompts need padding, one is shared, and the completions leave the batch one by one.
            completions = [
                Completion(prompt, min(count, room), np.random.RandomState([draw, count]), log_probs=[])
                for prompt, count in ((long, 2), (short, 5), (long, 4))
            ]
            host = self.host
            try:
                with host.aside():
                    sample(self.model, completions, (), host.device, 1.0, host.run, on_any_rank, path.cached)
            except Exception as error:  # as for the training pass
                return _as_problem(error)
            examples = []
            for completion in completions:
                labels = np.append(np.full(len(completion.prompt), IGNORED), completion.tokens)
                examples.append(Example(np.append(completion.prompt, completion.tokens), labels, "", 0))
            sampled = [value for completion in completions for value in completion.log_probs or ()]
            read = partial(self.reader.fast, examples, path, gradient=False)
            return _Trial(read(), {OUTPUTS: torch.tensor(sampled, dtype=torch.float64)}, read)

        result = self._judge(trial_of, "the training pass's")
        is_measured = OUTPUTS in result.differences
        return result._replace(differences={"sampler": result.differences[OUTPUTS]} if is_measured else {})


def _as_problem(error: Exception) -> str:
    if is_out_of_memory(error):
        raise error
    return f"the model raises {type(error).__name__} ({first_line(error)})"


@contextmanager
def _undisturbed(model: Any, device: torch.device) -> Iterator[None]:
    """Within this context the model is in evaluation mode, and random numbers that it draws are put back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


class _Shortcut(NamedTuple):
    name: str
    """Its field of `FastPath`."""
    in_use: str
    instead: str


_PACKED = _Shortcut("packed", "when examples are packed", "they are padded, which is slower")
_CHUNKED = _Shortcut("chunked", "when logits are chunked", "they are computed whole, which takes more memory")
_SHARED = _Shortcut(
    "shared", "when a prompt is shared", "it is computed for each of its completions, which is slower"
)
_CACHED = _Shortcut("cached", "when sampling uses the KV cache", "it goes without, which is slower")


def _fall_back(
    start: ModelCheck,
    shortcuts: list[_Shortcut],
    compare: Callable[[FastPath], _Result],
    name: str,
    is_kept: bool,
) -> ModelCheck:
    """Give up one of `shortcuts` after another, until `compare` finds no problem."""
    path, warnings = start.path, list(start.warnings)
    left = [shortcut for shortcut in shortcuts if getattr(path, shortcut.name)]
    while (result := compare(path)).problem:
        if not result.is_judged:  # the guard against skipped steps, and the doctor, tell more of this
            if left and not is_kept:
                path = replace(path, **{shortcut.name: False for shortcut in left})
                warnings.append(f"{result.problem}, so no shortcut can be checked, and none is taken")
            break
        if not left:
            fix = "Try --dtype fp32 or --set train.attention=eager, or use another model."
            message = f"failed the self-check: even with no shortcut, {result.problem}"
            raise WorkbenchError(message, where=name, fix=fix)
        shortcut = left.pop(0)
        if is_kept:
            message = f"failed the self-check on the path that the run began on: {shortcut.in_use}, "
            fix = (
                "Resume it on the machine where it began, or choose anew with --set train.packing=false. "
                "If that is false already, change train.attention."
            )
            raise WorkbenchError(message + result.problem, where=name, fix=fix)
        path = replace(path, **{shortcut.name: False})
        warnings.append(f"{shortcut.in_use}, {result.problem}, so {shortcut.instead}")
    return ModelCheck(path, warnings, start.differences | result.differences)


def fastest_path(settings: Settings, packed: bool = True) -> FastPath:
    """Return the path that a new run tries first. It shares prompts if each has several completions."""
    return FastPath(packed=packed, shared=packed and settings.spec.sequences_per_example(settings) > 1)


def check_model(
    model: Any,
    name: str,
    path: FastPath,
    longest: int,
    *,
    samples: bool = False,
    is_kept: bool = False,
    host: Host | None = None,
) -> ModelCheck:
    """Return the fastest path, from `path` down, on which a transformers model computes what it should.

    The model is left ready for that path. If there is none, raise an error. Call it on every rank.

    `name` is what errors call the model, and `longest` the most tokens that it will be given. With `samples`
    the sampler is checked too. `is_kept` says that a run has begun on `path`, and may not leave it.
    """
    host = host or Host(model.device)
    result = ModelCheck(replace(path, shared=False))
    is_language_model = model.get_output_embeddings() is not None
    with _undisturbed(model, host.device):
        if is_language_model or path.packed:  # a padded classifier takes no shortcut
            comparison = _Comparison(model, longest, host)
            shortcuts = [_PACKED, _CHUNKED] if is_language_model else [_PACKED]
            result = _fall_back(result, shortcuts, comparison.of_training, name, is_kept)
            if samples and is_language_model:
                result = _fall_back(result, [_CACHED], comparison.of_sampling, name, is_kept)
            # A prefix ends before the token that predicts the first label.
            if path.shared and result.path.packed and longest >= MIN_PREFIX_TOKENS + 2:
                result = replace(result, path=replace(result.path, shared=True))
                result = _fall_back(result, [_SHARED], comparison.of_sharing, name, is_kept)
    if not result.path.packed:
        stop_packing(model)
    return result
