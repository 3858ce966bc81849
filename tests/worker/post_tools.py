"""A model that calls tools, and a float64 loop that reads its calls and writes their results by hand."""

import json

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tests.projects import project_at
from tests.worker.post import case, save_biased
from tests.worker.post_reference import STOP, Grpo, log_probs

ASSISTANT, TOOL = 259, 260
TOOLS = '''
def divide(a: int, b: int):
    """Divide.

    Args:
        a: A.
        b: B.
    """
    return a / b

def secret():
    open("secret-was-called", "w")

def count_results(completions, **_):
    return [sum(turn["content"] == "2.0" for turn in turns) for turns in completions]
'''
ANSWERS = {
    '[{"name": "divide", "arguments": {"a": 6, "b": 3}}]': "2.0",
    '[{"name": "divide", "arguments": {"a": 6, "b": 0}}]': (
        "Error: divide raised ZeroDivisionError('division by zero')"
    ),
    '[{"name": "secret", "arguments": {}}]': "Error: there is no tool 'secret'. The tools are divide.",
    '[{"name": }]': "Error: the call cannot be read: Expecting value: line 1 column 11 (char 10)",
}


def write_caller(root):
    """Write tools.py, and a model for which each of `ANSWERS` is one likely token."""
    (root / "tools.py").write_text(TOOLS)
    folder = save_biased(root, "caller", {STOP: 0.82})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(ANSWERS))
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = np.concatenate([weights[name], weights[name][: len(ANSWERS)]])
    weights["lm_head.weight"][-len(ANSWERS) :, 0] = [0.85, 0.73, 0.73, 0.73]
    weights["model.embed_tokens.weight"][:, 1] = 0
    weights["model.embed_tokens.weight"][-len(ANSWERS) :, 1] = 0.3  # after a call, the turn ends
    weights["lm_head.weight"][STOP, 1] = 1.0
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": tokenizer.get_vocab_size()}))


def with_tools(zero=2, ranks=1, **more):
    changes = {
        "model": "caller",
        "train__lr": 3e-5,
        "train__steps": 2,
        "train__batch_size": 3,
        "data__eval_fraction": 0,
        "grpo__tools": ["tools.py:divide"],
        "grpo__max_turns": 3,
        "grpo__max_new_tokens": 100,
        "grpo__epochs": 1,
        "grpo__rewards": ["rewards.py:vowels", "tools.py:count_results"],
    }
    return case("grpo", "fp32", zero, ranks, **changes | more)


class Calling(Grpo):
    """A completion is (ids, is_sampled)."""

    def __init__(self, root, changes):
        super().__init__(project_at(root, changes))
        self.answers, self.endings = [], set()

    def log_probs(self, model, drawn):
        return [log_probs(model, ids, 1, self.own.temperature)[torch.tensor(mask[1:])] for ids, mask in drawn]

    def turn(self, ids, room, random):
        turn = []
        while len(turn) < room and turn[-1:] != [STOP]:
            logits = self.model(torch.tensor([ids + turn])).logits[0, -1] / self.own.temperature
            turn.append(int((logits.softmax(0).cumsum(0) <= random.random_sample()).sum()))
        return turn

    def answer(self, text):
        calls = text[text.index('[{"name"') :]
        try:
            json.loads(calls)
        except ValueError as error:
            return f"Error: the call cannot be read: {error}"
        return ANSWERS[calls]

    def converse(self, prompt, random):
        """Return the completion, the text of its last turn, and the answers that it read."""
        ids, answers = prompt.input_ids.tolist(), []
        mask, limit = [False] * len(ids), len(ids) + self.own.max_new_tokens
        while True:
            turn = self.turn(ids, limit - len(ids), random)
            ids, mask = ids + turn, mask + [True] * len(turn)
            if turn[-1] != STOP or max(turn) <= TOOL:
                self.endings.add("answer")
                return (ids, mask), self.tokenizer.decode(turn, skip_special_tokens=True), answers
            if len(answers) == self.own.max_turns - 1:
                self.endings.add("turns")
                return (ids, mask), "", answers
            answer = self.answer(self.tokenizer.decode(turn[:-1]))
            context = [TOOL, *answer.encode(), STOP, ASSISTANT]
            if len(ids + context) >= limit:
                self.endings.add("tokens")
                return (ids, mask), "", answers
            ids, mask, answers = ids + context, mask + [False] * len(context), [*answers, answer]

    @torch.no_grad()
    def draw(self, step, prompts):
        drawn, rewards = [], []
        for place, prompt in enumerate(prompts):
            random = np.random.RandomState([self.settings.seed, step, place, prompt.row])
            completion, text, answers = self.converse(prompt, random)
            drawn.append(completion)
            rewards.append(self.score(prompt, text) + answers.count("2.0"))
            self.answers += answers
        self.seen[-1] |= {"reward": np.mean(rewards), "length": np.mean([sum(mask) for _, mask in drawn])}
        old, reference = self.log_probs(self.model, drawn), self.log_probs(self.reference, drawn)
        return drawn, torch.tensor(rewards, dtype=torch.float64), old, reference
