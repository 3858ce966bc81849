"""Holds the conversation of `wb chat`: keeps its turns within the model's context, and streams each reply."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import torch
from transformers import GenerationConfig

from workbench.data.turns import Message
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference import loading
from workbench.inference.checkpoints import prefer_masters
from workbench.inference.export_record import common_system_prompt
from workbench.inference.prompting import PromptFormat
from workbench.inference.stored_model import StoredModel
from workbench.models.config import model_limits
from workbench.nn import four_bit
from workbench.nn.saving import stop_tokens

ShowText = Callable[[str], None]
"""Displays the next piece of a completion."""


@dataclass
class Reply:
    """A prompt and its completion. The field names are the keys of `wb chat --json`."""

    prompt_ids: list[int]
    answer_ids: list[int] = field(default_factory=list)
    """The completion's tokens, with the stop token if one came."""
    answer: str = ""
    """The completion's text."""
    ended_by: Literal["stop", "length", "context", "interrupt"] = "length"
    """A stop token, --max-new-tokens, the end of the model's context, or Ctrl-C."""


class ReplyStreamer:
    """A streamer for transformers' `generate`, which fills in a `Reply` and shows its text as it grows."""

    def __init__(
        self, reply: Reply, prompt_format: PromptFormat, stop_token_ids: list[int], show: ShowText | None
    ) -> None:
        self._reply = reply
        self._tokenizer = prompt_format.tokenizer
        self._stop_token_ids = stop_token_ids
        self._show = show
        # Decoded alone, a continuation of plain text could lose the space that it begins with.
        self._prompt_end = reply.prompt_ids[-8:] if prompt_format.is_text else []

    def put(self, tokens: torch.Tensor) -> None:
        """Take a new token. The first call brings the prompt, which has two dimensions and is ignored."""
        if tokens.ndim == 1:
            self._reply.answer_ids.append(int(tokens))
            # U+FFFD at the end may be part of a character that the next token completes.
            self._show_up_to(self._text().rstrip("\ufffd"))

    def end(self) -> None:
        """Show whatever was held back."""
        self._show_up_to(self._text())

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _text(self) -> str:
        ids = [token for token in self._reply.answer_ids if token not in self._stop_token_ids]
        start = len(self._decode(self._prompt_end))
        return self._decode(self._prompt_end + ids)[start:]

    def _show_up_to(self, text: str) -> None:
        new_text = text[len(self._reply.answer) :]
        self._reply.answer += new_text
        if new_text and self._show:
            self._show(new_text)


def _refuse_not_finite(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """A logits processor for `generate`, which would otherwise pick an arbitrary token."""
    if not logits.max().isfinite():
        fix = "Try --dtype fp32. `wb doctor MODEL` finds the layer that overflows."
        raise WorkbenchError("the model's logits are not finite", fix=fix, exit_code=1)
    return logits


def _usual_system_prompt(source: StoredModel) -> str | None:
    """Return the system prompt that the first training rows share. Reading them all would delay the chat."""
    return common_system_prompt(islice(source.dataset.train, 100)) if source.dataset else None


class ChatSession:
    """A loaded model, and the turns of the conversation with it so far."""

    def __init__(
        self,
        source: StoredModel,
        system: str | None,
        plain: bool,
        seed: int | None,
        warn: Callable[[Finding], None],
    ) -> None:
        """Load the model. `system` replaces `data.system`, and `plain` leaves out the chat template."""
        if source.is_classifier:
            message = "a reward model: it scores completions, and writes none"
            fix = "Measure it with `wb eval`, or talk to a model that was trained against it."
            raise WorkbenchError(message, where=source.name, fix=fix)
        self.prompt_format = PromptFormat(source, plain)
        if system is not None and self.prompt_format.is_text:
            message = "this model continues plain text, and has no roles"
            raise WorkbenchError(message, where="--system", fix="Put the text in the prompt.")
        if system is None and not self.prompt_format.is_text:
            system = source.project.settings.data.system or None
            if system is None and (usual := _usual_system_prompt(source)):
                fix = f"To be prompted as in training, add --system {shlex.quote(usual)}"
                warn(Finding("note", source.name, "its training rows begin with a system prompt", fix))
        elif not system and source.project.settings.data.system:
            system = None  # an empty --system takes the run's away
        self._warn = warn
        self._context_size, self._vocabulary_size = model_limits(source.project, source.model)
        self._system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []
        plan = loading.plan_for(source)
        with loading.explaining("load it", source.name):
            self._model = loading.load(prefer_masters(source, plan.dtype), plan.dtype).to(plan.device)
        four_bit.keep_layout(self._model)
        self._stop_token_ids = stop_tokens(self._model, self.prompt_format.stop_token_ids())
        # `generate` takes its defaults from here: top-k, penalties, forced and banned tokens. None is wanted.
        self._model.generation_config = GenerationConfig()
        torch.manual_seed(torch.seed() if seed is None else seed)

    def forget(self) -> None:
        """Start a new conversation, with the same system prompt."""
        self._turns = []

    def _prompt_ids(self, user_turn: Message, max_new_tokens: int) -> list[int]:
        """Tokenize the conversation with the new turn, forgetting the oldest exchanges to make room.

        Room is made for `max_new_tokens`, but for no more than a quarter of the context.
        """
        limit = self._context_size
        turns = self._turns
        ids = self.prompt_format.encode([*self._system, *turns, user_turn])
        while limit and turns and len(ids) + min(max_new_tokens, limit // 4) > limit:
            turns = turns[2:]  # the user's turn and the assistant's
            ids = self.prompt_format.encode([*self._system, *turns, user_turn])
        if limit and len(ids) >= limit:
            message = (
                f"the prompt has {len(ids):,} tokens, and the model has room for {limit:,} with its reply"
            )
            raise WorkbenchError(message, fix="Shorten it.")
        if self._vocabulary_size and max(ids) >= self._vocabulary_size:
            token = self.prompt_format.tokenizer.convert_ids_to_tokens(max(ids))
            raise WorkbenchError(f"the model has no embedding for the token {token!r}", fix="Leave it out.")
        dropped = (len(self._turns) - len(turns)) // 2
        if dropped:
            message = f"the context of {limit:,} tokens is full: forgot the oldest {dropped} of the exchanges"
            self._warn(Finding("warning", "", message))
        self._turns = turns
        return ids

    def _generate(self, reply: Reply, max_new_tokens: int, temperature: float, show: ShowText | None) -> None:
        sampling: dict[str, Any] = {}
        if temperature:
            sampling = {"do_sample": True, "temperature": temperature, "top_k": 0}
        ids = torch.tensor([reply.prompt_ids], device=self._model.device)
        with loading.explaining("generate", ""):
            self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_new_tokens,
                eos_token_id=self._stop_token_ids or None,
                use_cache=True,
                logits_processor=[_refuse_not_finite],
                streamer=ReplyStreamer(reply, self.prompt_format, self._stop_token_ids, show),
                **sampling,
            )

    def reply(self, text: str, max_new_tokens: int, temperature: float, show: ShowText | None) -> Reply:
        """Generate the reply to the user's `text`, and add both to the conversation.

        A `temperature` of 0 is greedy. Ctrl-C ends the reply, and what there is of it is kept.
        """
        user_turn: Message = {"role": "user", "content": text}
        reply = Reply(self._prompt_ids(user_turn, max_new_tokens))
        room = max_new_tokens
        if self._context_size:
            room = min(max_new_tokens, self._context_size - len(reply.prompt_ids))
        try:
            self._generate(reply, room, temperature, show)
            if reply.answer_ids[-1] in self._stop_token_ids:
                reply.ended_by = "stop"
            elif room < max_new_tokens:
                reply.ended_by = "context"
        except KeyboardInterrupt:
            reply.ended_by = "interrupt"
        if not self.prompt_format.is_text:
            self._turns += [user_turn, {"role": "assistant", "content": reply.answer}]
        return reply
