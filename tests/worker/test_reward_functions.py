"""Users' functions in real runs on two ranks: their curves, None as a reward, and a hang."""

import pytest

from tests.worker.many import train_all
from tests.worker.post import case, column, create_all, write_post_training_project

pytestmark = pytest.mark.slow

FUNCTIONS = """
import time

async def tokens(completion_ids, trainer_state, log_metric, **columns):
    log_metric("done", trainer_state.global_step)
    return [len(ids) for ids in completion_ids]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 2}

def never(completions):
    return [None] * len(completions)

def first_only(completions):
    return [5] + [None] * (len(completions) - 1)

def stuck(completions, trainer_state):
    time.sleep(99 * trainer_state.global_step)
    return [1] * len(completions)
"""


def grpo(*rewards, **more):
    return case("grpo", ranks=2, grpo__rewards=list(rewards), train__steps=2, grpo__kl_coef=0, **more)


CASES = {
    "three": grpo("f.py:tokens", {"function": "f.py:compute_score", "weight": 0.5}, "f.py:never"),
    "sparse": grpo("f.py:first_only"),
    "never": grpo("f.py:never"),
    "stuck": grpo("f.py:stuck", grpo__reward_timeout=1),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = write_post_training_project(tmp_path_factory.mktemp("functions"))
    (root / "f.py").write_text(FUNCTIONS)
    return train_all(create_all(root, CASES), root)


def test_each_reward_has_its_own_curve_before_its_weight(runs):
    run = runs["three"]
    lengths = column(run, "length")
    assert column(run, "rewards/tokens") == pytest.approx(lengths)
    assert column(run, "rewards/compute_score") == [2, 2]
    assert column(run, "rewards/logged/done") == [0, 1]
    assert column(run, "reward") == pytest.approx([length + 1 for length in lengths])
    assert "rewards/never" not in run.metrics[0]


def test_none_is_not_a_reward_of_zero(runs):
    assert column(runs["sparse"], "reward") == [5, 5]
    for name in ("sparse", "never"):
        assert runs[name].outcome.status == "finished"
        assert (column(runs[name], "grad_norm"), column(runs[name], "no_signal")) == ([0, 0], [1, 1])


def test_a_hang_names_its_row_and_the_run_keeps_its_last_step(runs):
    assert "f.py:stuck: did not return within 1 s on the prompt at " in runs["stuck"].outcome.error
    assert list(runs["stuck"].run.checkpoints()) == [1]
