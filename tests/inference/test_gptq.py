"""LoRA on bases stored in GPTQ and AWQ, against twins in plain floats. It needs gptqmodel and optimum."""

from importlib.util import find_spec

import peft
import pytest
import torch

from tests.inference.stored_formats import write_for_gptqmodel
from tests.inference.support import CHATS, IDS, load
from tests.inference.test_model_kinds import COMMON, LORA, assert_first_token, finished, last_evaluation
from tests.projects import create, project_at, write_project
from workbench.nn.loading import load_base

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not find_spec("gptqmodel"), reason="gptqmodel is not installed"),
]
METHODS = ["gptq", "awq"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = write_project(tmp_path_factory.mktemp("gptq"), CHATS)
    for method in METHODS:
        write_for_gptqmodel(root / method, method)
    runs = {f"lora-{method}": method for method in METHODS}
    # A new adapter on GPTQ gets other random matrices than on its twin, so these start from a saved one.
    adapted = peft.get_peft_model(
        load(root / "gptq-plain"), peft.LoraConfig(r=LORA["lora.rank"], target_modules="all-linear")
    )
    for base in [*METHODS, "gptq-plain"]:
        adapted.active_peft_config.base_model_name_or_path = str(root / base)
        adapted.save_pretrained(root / f"start-{base}")
        runs[f"further-{base}"] = f"start-{base}"
    finished(
        [create(project_at(root, COMMON | LORA | {"model": it}), name) for name, it in runs.items()], root
    )
    return root


@pytest.mark.parametrize("method", METHODS)
def test_the_adapter_learns_as_on_the_twin_and_takes_chat_and_eval(root, run, method):
    name = f"lora-{method}"
    on_twin = last_evaluation(root, "further-gptq-plain")
    assert last_evaluation(root, f"further-{method}") == pytest.approx(on_twin, rel=1e-4)
    assert run(root, "eval", name, "--json")["loss"] == pytest.approx(last_evaluation(root, name), rel=1e-4)
    adapted = peft.PeftModel.from_pretrained(load(root / f"{method}-plain"), root / "runs" / name / "model")
    assert_first_token(run, root, name, adapted)


@pytest.mark.parametrize("method", METHODS)
def test_export_is_refused_and_its_fix_works(root, run, tmp_path, method):
    name, out = f"lora-{method}", tmp_path / "out"
    assert "--model BASE" in run(root, "export", name, out, expect=2)[1]
    run(root, "export", name, out, "--model", f"{method}-plain")
    adapted = peft.PeftModel.from_pretrained(load(root / f"{method}-plain"), root / "runs" / name / "model")
    torch.testing.assert_close(load(out)(IDS).logits, adapted(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_gradient_passes_through_the_base_after_an_evaluation(root, method):
    gradients = []
    for name in (method, f"{method}-plain"):
        model = load_base(str(root / name), "bf16")
        with torch.no_grad():
            model(IDS)
        model.train()(IDS, labels=IDS).loss.backward()
        gradients.append(model.get_input_embeddings().weight.grad.float())
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[1].norm()
