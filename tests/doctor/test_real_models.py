"""Published models that train well in every dtype raise no alarm."""

import pytest

from tests.doctor.planted import SAFE, alarms, verdicts

pytestmark = pytest.mark.real


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def test_no_alarm(doctor, tmp_path, model):
    report = doctor(model, "--batches", 1, cwd=tmp_path, train__micro_batch_size=1)
    assert (verdicts(report), alarms(report)) == (SAFE, [])
    assert report["dtypes"]["fp16"]["gradient_error"] < report["dtypes"]["bf16"]["gradient_error"]
