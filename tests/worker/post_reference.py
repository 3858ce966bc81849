"""The post-training objectives in plain PyTorch: one sequence at a time, in float64, with no cache."""

import copy
import runpy

import numpy as np
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.projects import project_at
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model

STOP = 256


def log_probs(model, ids, start, temperature=1.0):
    ids = torch.as_tensor(ids)
    logits = model(ids[None]).logits[0, start - 1 : -1].double() / temperature
    return logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0]


def answer_start(example):
    return int(np.flatnonzero(example.labels != -100)[0])


def load_scorer(name, dtype):
    model, loading = AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=1, dtype=dtype, output_loading_info=True
    )
    if loading["missing_keys"]:
        model.score.weight.data.zero_()
    return model


def direct_advantages(rewards, values, gamma, lam):
    errors = [r + gamma * after - v for r, v, after in zip(rewards, values, [*values[1:], 0], strict=True)]
    return [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(errors))]


class Plain:
    """`losses(step, examples)` yields each update's loss."""

    def __init__(self, project, dtype=torch.float64):
        self.project, self.settings, self.name = project, project.settings, locate_model(project)
        self.dataset, self.tokenizer = prepare(project, self.name), AutoTokenizer.from_pretrained(self.name)
        self.dtype, self.seen = dtype, []
        if self.settings.objective == "reward":
            self.model = load_scorer(self.name, dtype)
        else:
            self.model = AutoModelForCausalLM.from_pretrained(self.name, dtype=dtype)
        self.reference = copy.deepcopy(self.model).requires_grad_(False)
        self.groups = [{"params": list(self.model.parameters())}]

    def train(self):
        optimizer = torch.optim.AdamW(self.groups, lr=self.settings.train.lr, weight_decay=0)
        weights = [weight for group in self.groups for weight in group["params"]]
        for step in range(1, self.dataset.steps + 1):
            self.seen.append({})
            losses, norms = [], []
            for loss in self.losses(step, [self.dataset.train[index] for index in self.dataset.batch(step)]):
                loss.backward()
                losses.append(loss.item())
                norms.append(torch.nn.utils.clip_grad_norm_(weights, 1.0).item())
                optimizer.step()
                optimizer.zero_grad()
            self.seen[-1] |= {"loss": np.mean(losses), "grad_norm": max(norms)}
        return self


class Pairs(Plain):
    def reward(self, side):
        if self.settings.objective == "reward":
            return self.model(torch.tensor(side.input_ids)[None]).logits[0, 0]
        own, other = (log_probs(m, side.input_ids, answer_start(side)) for m in (self.model, self.reference))
        return self.settings.dpo.beta * (own - other).sum()

    def losses(self, step, pairs):
        margins = torch.stack([self.reward(pair) - self.reward(pair.rejected) for pair in pairs])
        self.seen[-1] |= {"accuracy": (margins > 0).double().mean().item(), "margin": margins.mean().item()}
        doubt = self.settings.dpo.label_smoothing
        yield (-(1 - doubt) * logsigmoid(margins) - doubt * logsigmoid(-margins)).mean()


class Drawing(Plain):
    def __init__(self, project, dtype=torch.float64):
        super().__init__(project, dtype)
        self.own = self.settings.rollouts
        self.function = runpy.run_path(str(project.root / "rewards.py"))["vowels"]
        self.judge_name = self.own.reward_model and locate_model(
            project, f"{self.settings.objective}.reward_model"
        )
        self.judge = self.judge_name and AutoModelForSequenceClassification.from_pretrained(self.judge_name)

    def score(self, prompt, text):
        reward = self.function(text, prompt.messages[-1]["content"])
        if not self.judge:
            return reward
        tokenizer = AutoTokenizer.from_pretrained(self.judge_name)
        if tokenizer.chat_template:
            turns = [*prompt.messages, {"role": "assistant", "content": text}]
            inputs = tokenizer.apply_chat_template(turns, return_tensors="pt")
            return reward + self.judge(**inputs).logits.item()
        logits = self.judge(
            **tokenizer(f"{prompt.messages[0]['content']}\n\n{text}", return_tensors="pt")
        ).logits
        return reward + logits.softmax(-1)[0, self.own.reward_label].logit().item()

    def log_probs(self, model, drawn):
        return [log_probs(model, ids, start, self.own.temperature) for ids, start in drawn]

    @torch.no_grad()
    def draw(self, step, prompts):
        drawn, rewards, entropies = [], [], []
        for place, prompt in enumerate(prompts):
            random = np.random.RandomState([self.settings.seed, step, place, prompt.row])
            ids, start = prompt.input_ids.tolist(), len(prompt.input_ids)
            while len(ids) - start < self.own.max_new_tokens and (len(ids) == start or ids[-1] != STOP):
                shares = (
                    self.model(torch.tensor([ids])).logits[0, -1].double() / self.own.temperature
                ).softmax(0)
                entropies.append(torch.distributions.Categorical(shares).entropy().item())
                ids.append(int((shares.cumsum(0) <= random.random_sample()).sum()))
            drawn.append((ids, start))
            rewards.append(self.score(prompt, self.tokenizer.decode(ids[start:], skip_special_tokens=True)))
        old, reference = self.log_probs(self.model, drawn), self.log_probs(self.reference, drawn)
        self.seen[-1] |= {
            "reward": np.mean(rewards),
            "entropy": np.mean(entropies),
            "length": len(entropies) / len(drawn),
            "finished": np.mean([ids[-1] == STOP for ids, _ in drawn]),
            "kl": (torch.cat(old) - torch.cat(reference)).sum().item() / len(drawn),
        }
        if not self.own.kl_coef:
            del self.seen[-1]["kl"]
        return drawn, torch.tensor(rewards, dtype=torch.float64), old, reference

    def policy_terms(self, new, old, advantages):
        ratio, clip = (new - old).exp(), self.own.clip_range
        return -torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


class Grpo(Drawing):
    def losses(self, step, prompts):
        size = self.own.group_size
        drawn, rewards, old, reference = self.draw(step, [prompt for prompt in prompts for _ in range(size)])
        groups = rewards.view(-1, size)
        scales = {"group": groups.std(1, keepdim=True) + 1e-4, "batch": groups.std() + 1e-4, "none": 1}
        advantages = ((groups - groups.mean(1, keepdim=True)) / scales[self.own.scale_rewards]).flatten()
        if self.own.mask_truncated:  # both are measured on the completions that are trained
            trained = [n for n, (ids, _) in enumerate(drawn) if ids[-1] == STOP]
            self.seen[-1]["kl"] = np.mean([(old[n] - reference[n]).sum().item() for n in trained])
            del self.seen[-1]["entropy"]
        for _ in range(self.own.epochs):
            yield self.loss(drawn, advantages, old, reference)

    def loss(self, drawn, advantages, old, reference):
        own, terms = self.own, []
        for (ids, _), new, advantage, was, ref in zip(
            drawn, self.log_probs(self.model, drawn), advantages, old, reference, strict=True
        ):
            if own.mask_truncated and ids[-1] != STOP:
                continue
            ratio = (new - was).exp()
            penalty = ((ref - new).exp() - (ref - new) - 1) * ratio
            if own.loss == "gspo":
                ratio = ratio.prod() ** (1 / len(ratio))
            clipped = ratio.clamp(1 - own.clip_range, 1 + (own.clip_range_high or own.clip_range))
            terms.append(own.kl_coef * penalty - torch.min(ratio * advantage, clipped * advantage))
        if own.loss == "dapo":
            return torch.cat(terms).mean()
        if own.loss == "dr_grpo":
            return torch.cat(terms).sum() / (len(drawn) * own.max_new_tokens)
        return sum(each.mean() for each in terms) / len(drawn)


class Ppo(Drawing):
    def __init__(self, project, dtype=torch.float64):
        super().__init__(project, dtype)
        shares_tokens = self.judge and self.judge.config.model_type == "llama"
        self.critic = load_scorer(self.judge_name if shares_tokens else self.name, self.dtype)
        self.groups.append({"params": list(self.critic.parameters()), "lr": self.own.critic_lr})
        self.average = copy.deepcopy(self.reference)

    def values(self, drawn):
        hidden = [self.critic.model(torch.tensor([ids])).last_hidden_state[0, n - 1 : -1] for ids, n in drawn]
        return [self.critic.score(states)[:, 0] for states in hidden]

    def pretraining_loss(self, step):
        if not self.own.pretrain_data:
            return 0
        changes = {"objective": "pretrain", "data.train": self.own.pretrain_data, "data.eval_fraction": 0}
        changes |= {"data.block_size": self.dataset.block_size, "train.steps": self.dataset.steps}
        changes["train.batch_size"] = self.settings.train.batch_size
        text = prepare(project_at(self.project.root, changes), self.name)
        return -torch.cat(
            [log_probs(self.model, text.train[n].input_ids, 1) for n in text.batch(step)]
        ).mean()

    def losses(self, step, prompts):
        own = self.own
        drawn, scores, old, reference = self.draw(step, prompts)
        values, advantages = [value.detach() for value in self.values(drawn)], []
        for score, was, ref, value in zip(scores, old, reference, values, strict=True):
            rewards = -own.kl_coef * (was - ref)
            rewards[-1] += score.clamp(-own.reward_clip, own.reward_clip)
            advantages += direct_advantages(rewards.tolist(), value.tolist(), own.gamma, own.lam)
        advantages, values = torch.tensor(advantages, dtype=torch.float64), torch.cat(values)
        returns = advantages + values
        if own.whiten:
            advantages = (advantages - advantages.mean()) / (advantages.var().nan_to_num() + 1e-8).sqrt()
        for _ in range(own.epochs):
            policy = self.policy_terms(
                torch.cat(self.log_probs(self.model, drawn)), torch.cat(old), advantages
            )
            new = torch.cat(self.values(drawn))
            held = values + (new - values).clamp(-own.value_clip, own.value_clip)
            critic = 0.5 * torch.max((new - returns) ** 2, (held - returns) ** 2)
            yield (policy + own.value_coef * critic).mean() + own.pretrain_coef * self.pretraining_loss(step)
        for average, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
            average.data = own.ema_decay * average.data + (1 - own.ema_decay) * weight.data


def train_plainly(project):
    return {"reward": Pairs, "dpo": Pairs, "ppo": Ppo, "grpo": Grpo}[project.settings.objective](
        project
    ).train()
