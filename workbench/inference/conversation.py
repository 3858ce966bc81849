"""A conversation with a model: its turns, what of them fits, and each answer as it is made."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig

from workbench.data.turns import Message
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference import loading
from workbench.inference.checkpoints import most_exact
from workbench.inference.prompting import Prompting
from workbench.inference.stored_model import StoredModel
from workbench.inference.streaming import Reply, Streamer
from workbench.models.config import model_limits
from workbench.nn.saving import stop_tokens


def _refuse_nan(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    if not scores.max().isfinite():
        fix = "Try --dtype fp32. `wb doctor MODEL` finds the layer that overflows."
        raise WorkbenchError("the model's logits are not finite", fix=fix, exit_code=1)
    return scores


class ChatSession:
    def __init__(
        self,
        source: StoredModel,
        system: str | None,
        plain: bool,
        seed: int | None,
        warn: Callable[[Finding], None],
    ) -> None:
        if source.is_classifier:
            fix = "Measure it with `wb eval`, or talk to a model that was trained against it."
            raise WorkbenchError(
                "a reward model: it scores answers, and writes none", where=source.name, fix=fix
            )
        self.prompting, self._warn = Prompting(source, plain), warn
        if system is not None and self.prompting.is_text:
            fix = "Put the text in the prompt."
            raise WorkbenchError(
                "this model continues plain text, and has no roles", where="--system", fix=fix
            )
        self._positions, self._vocabulary = model_limits(source.project, source.model)
        self._system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[Message] = []
        plan = loading.plan_for(source)
        with loading.explaining("load it", source.name):
            self._model = loading.load(most_exact(source, plan.dtype), plan.dtype).to(plan.device)
        self._stops = stop_tokens(self._model, self.prompting.stops())
        # `generate` takes whatever it is not told from here: top-k, penalties, forced and banned tokens.
        self._model.generation_config = GenerationConfig()
        torch.manual_seed(torch.seed() if seed is None else seed)

    def _fit(self, said: Message, room: int) -> list[int]:
        """The prompt, less the oldest exchanges if the answer would have too little room."""
        turns, limit = self.turns, self._positions
        ids = self.prompting.ids([*self._system, *turns, said])
        while limit and turns and len(ids) + min(room, limit // 4) > limit:
            turns = turns[2:]
            ids = self.prompting.ids([*self._system, *turns, said])
        if limit and len(ids) >= limit:
            message = (
                f"the prompt has {len(ids):,} tokens, and the model has room for {limit:,} with its answer"
            )
            raise WorkbenchError(message, fix="Shorten it.")
        if self._vocabulary and max(ids) >= self._vocabulary:
            token = self.prompting.tokenizer.convert_ids_to_tokens(max(ids))
            raise WorkbenchError(f"the model has no embedding for the token {token!r}", fix="Leave it out.")
        if dropped := (len(self.turns) - len(turns)) // 2:
            message = f"the context of {limit:,} tokens is full: forgot the oldest {dropped} of the exchanges"
            self._warn(Finding("warning", "", message))
        self.turns = turns
        return ids

    def reply(self, text: str, most: int, temperature: float, show: Callable[[str], None] | None) -> Reply:
        said: Message = {"role": "user", "content": text}
        answer = Reply(self._fit(said, most))
        room = min(most, self._positions - len(answer.prompt_ids)) if self._positions else most
        sampling: dict[str, Any] = {"do_sample": True, "temperature": temperature, "top_k": 0}
        ids = torch.tensor([answer.prompt_ids], device=self._model.device)
        try:
            with loading.explaining("answer", ""):
                self._model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=room,
                    eos_token_id=self._stops or None,
                    use_cache=True,
                    logits_processor=[_refuse_nan],
                    streamer=Streamer(answer, self.prompting, self._stops, show or (lambda _: None)),
                    **(sampling if temperature else {}),
                )
            is_whole = answer.answer_ids[-1] in self._stops
            answer.ended_by = "stop" if is_whole else "length" if room == most else "context"
        except KeyboardInterrupt:
            answer.ended_by = "interrupt"
        if not self.prompting.is_text:
            self.turns += [said, {"role": "assistant", "content": answer.answer}]
        return answer
