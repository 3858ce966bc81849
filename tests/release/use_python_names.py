"""A user's script: it uses each public Python name, and prints their signatures and results as JSON.

test_python_names.py runs it with each version of `wb`, in an empty folder.
"""

import inspect
import io
import json

import rich.console
import torch
from transformers import TrainerCallback

import workbench


def parameters_of(function):
    """Describe a function's parameters. One that is required has no `default`."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        entry = {"name": parameter.name, "kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            entry["default"] = repr(parameter.default)
        described.append(entry)
    return described


def members_of(name, instance):
    """Map an object's public attributes to their parameters, or to None if they cannot be called."""
    members = {}
    for attribute in dir(instance):
        if not attribute.startswith("_"):
            value = getattr(instance, attribute)
            members[f"{name}.{attribute}"] = parameters_of(value) if callable(value) else None
    return members


def main():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    signatures = {name: parameters_of(getattr(workbench, name)) for name in workbench.__all__}

    overview = workbench.parameter_overview(model)
    signatures |= members_of("parameter_overview()", overview)
    through_rich = io.StringIO()
    rich.console.Console(file=through_rich, width=120).print(overview)

    callback = workbench.WorkbenchCallback("runs/trainer", stats_every=5)
    signatures |= members_of("WorkbenchCallback()", callback)

    with workbench.Recorder("runs/loop", model, optimizer, steps=2, settings={"lr": 0.1}) as recorder:
        signatures |= members_of("Recorder()", recorder)
        for _ in range(2):
            loss = model(torch.ones(3)).square().sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            recorder.step(loss, grad_norm=1.0, tokens=3)
        recorder.eval(0.5, accuracy=0.9)

    report = {
        "signatures": signatures,
        "overview": overview.as_dict(),
        "tables": [str(overview), through_rich.getvalue()],
        "is_trainer_callback": isinstance(callback, TrainerCallback),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
