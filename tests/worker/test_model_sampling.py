"""What a run's model adds to the sampler: its stop tokens, and its reports of progress."""

from itertools import count
from unittest.mock import Mock, patch

import numpy as np

from tests.nn.test_forward import CPU, build
from workbench.nn.generation import Completion
from workbench.runs.self_check import FastPath
from workbench.worker.engine import Engine
from workbench.worker.model import Model


def policy(**generation_config):
    model = Model.__new__(Model)
    model.module = model.network = build("llama")[0]
    model.network.generation_config.update(**generation_config)
    model.path = FastPath()
    model.engine = Mock(Engine, device=CPU, run=lambda compute: compute())
    model.context = Mock(plan=Mock(zero_stage=2, gather_to_sample=False))
    model.context.dataset.stop_token_ids, model.context.tokenizer.eos_token_id = [], None
    return model


def tokens_of(model, limit):
    completion = Completion(np.array([3, 4]), limit, np.random.RandomState(0))
    model.sample([completion])
    return completion.tokens


def test_a_completion_ends_at_any_of_the_models_own_stop_tokens():
    unstopped = tokens_of(policy(eos_token_id=None), 5)
    assert tokens_of(policy(eos_token_id=[unstopped[4], unstopped[1]]), 5) == unstopped[:2]


def test_progress_is_reported_by_the_second_and_not_by_the_token():
    model, clock = policy(eos_token_id=None), count(step=1 / 16)
    with patch("workbench.worker.model.time", Mock(monotonic=lambda: next(clock))):
        assert len(tokens_of(model, 40)) == 40
    assert model.context.progress.call_count == 2
