"""A published model raises no alarm, though its activations reach 20,000."""

import pytest

from tests.doctor.planted import SAFE, alarms, verdicts

pytestmark = pytest.mark.real


def test_no_alarm(doctor, tmp_path):
    report = doctor("HuggingFaceTB/SmolLM2-135M", "--batches", 1, cwd=tmp_path, train__micro_batch_size=1)
    assert (verdicts(report), alarms(report)) == (SAFE, [])
    assert report["dtypes"]["fp16"]["gradient_error"] < report["dtypes"]["bf16"]["gradient_error"]
