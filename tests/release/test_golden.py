"""The working tree trains all six objectives to the same bits as the release.

Run one project alone with `pytest -m slow tests/release/test_golden.py -k dpo`. The projects are pretrain,
sft, dpo, grpo and rlhf, which is a pipeline of SFT, a reward model and PPO.
"""

import pytest

from tests.release import golden
from tests.release.projects import PROJECTS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("project", PROJECTS)
def test_metrics_and_weights_are_bit_identical(project, current, golden_results, tmp_path):
    golden.assert_same_results(golden.train(current, tmp_path / project, project), golden_results(project))
