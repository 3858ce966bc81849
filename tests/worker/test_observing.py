"""Looking at a run never changes what it learns."""

from tests.worker.faults import Faults
from tests.worker.many import train_all
from tests.worker.post import case, column, create_all, write_post_training_project


def test_evaluating_leaves_qloras_gradients_whole_on_a_cpu_with_avx512_bf16(tmp_path):
    root = write_post_training_project(tmp_path)
    qlora = case("sft", lora__rank=2, lora__base_4bit=True)
    attempts = create_all(root, {"left-alone": qlora, "evaluated": qlora | {"train.eval_every": 1}})
    runs = train_all(attempts, tmp_path, faults={"evaluated": Faults(avx512_bf16=True)})
    assert [run.status for run in runs.values()] == ["finished", "finished"]
    assert column(runs["evaluated"], "grad_norm") == column(runs["left-alone"], "grad_norm")
    assert runs["evaluated"].last("eval_loss") == runs["left-alone"].last("eval_loss")
