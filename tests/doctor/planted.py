"""Small models with a fault at a known place."""

import shutil

from safetensors.numpy import load_file, save_file

from tests.projects import project_at
from workbench.models.locate import locate_model

POISON = "~"


def changed(root, name, factors, source=None):
    """A copy of `tiny` in which some weights are multiplied by a number, or changed by a function."""
    shutil.copytree(source or locate_model(project_at(root)), root / name)
    weights = load_file(root / name / "model.safetensors")
    for key, change in factors.items():
        weights[key] = change(weights[key].copy()) if callable(change) else weights[key] * change
    save_file(weights, root / name / "model.safetensors", {"format": "pt"})
    return name


def overflowing(root, name="overflowing", layer=1):
    """Both factors of the MLP's product fit in fp16, and the product does not."""
    return changed(root, name, {f"model.layers.{layer}.mlp.{x}_proj.weight": 3e3 for x in ("gate", "up")})


def poisoned(root, name="poisoned"):
    """One MLP unit overflows fp16 on one token alone, which has a direction of the embedding to itself."""

    def embedding(weight):
        weight[:, 0] = 0
        weight[ord(POISON), 0] = 1
        return weight

    def listening(weight):
        weight[0, 0] = 60
        return weight

    def silent(weight):
        weight[0] = 0
        return weight

    changes = {f"model.layers.0.mlp.{part}_proj.weight": listening for part in ("gate", "up")}
    changes |= {"model.embed_tokens.weight": embedding, "model.layers.0.self_attn.o_proj.weight": silent}
    return changed(root, name, changes)


def alarms(report):
    return [(f["level"], f["where"]) for f in report["findings"] if f["level"] != "note"]


def verdicts(report):
    return {name: (dtype["safe"], dtype["first_bad_module"]) for name, dtype in report["dtypes"].items()}


SAFE = {"fp32": (True, None), "bf16": (True, None), "fp16": (True, None)}
