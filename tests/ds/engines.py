"""Builds a real engine from each of many configs, in one process, and takes a step with it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from workbench.launch.process.ranks import local_environment


def try_all(configs, folder):
    """For each config: `refusal`, or the `update` that it made to a weight whose gradient is 1."""
    path = folder / "configs.json"
    path.write_text(json.dumps(configs))
    env = local_environment(0, 1, "cpu", folder / "store") | {"OMP_NUM_THREADS": "1"}
    command, root = [sys.executable, "-m", __name__, path], Path(__file__).parents[2]
    result = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(path.read_text())


def _step(config):
    import deepspeed
    import torch

    model = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    own = None if "optimizer" in config else torch.optim.AdamW(model.parameters())
    if own:
        config = config | {"zero_force_ds_cpu_optimizer": False}
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), optimizer=own, config=config
    )
    engine.set_gradient_accumulation_boundary(True)
    engine.backward(engine(torch.ones(1, 4, dtype=model.weight.dtype)).float().sum())
    engine.step()
    saved = engine.save_16bit_model("saved")
    with deepspeed.zero.GatheredParameters(model.weight):
        update = -model.weight[0, 0].item()
    engine.destroy()
    return {"update": update, "saved": saved}


def main(path):
    from workbench.worker.process.setup import join_ranks

    join_ranks()
    os.chdir(path.parent)
    results = []
    for config in json.loads(path.read_text()):
        try:
            results.append(_step(config))
        except Exception as error:
            results.append({"refusal": f"{type(error).__name__}: {error}"})
    path.write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)
