"""Names, the table, and parameter_overview."""

import io
import re

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from tests.tensors.support import assert_describes
from workbench import parameter_overview
from workbench.views.tensors.columns import statistic_text
from workbench.views.tensors.names import shorten

WORDS = [
    "model",
    "encoder",
    "decoder",
    "layers",
    "0",
    "1",
    "11",
    "self_attn",
    "weight",
    "x" * 30,
    "层" * 9,
    "…",
    " ",
    "\x1b",
    "\\x1b",
    "\n",
    "~1",
    "",
]


@settings(max_examples=300)
@given(
    st.lists(
        st.lists(st.sampled_from(WORDS) | st.text(max_size=3), min_size=1, max_size=7).map(".".join),
        unique=True,
    ),
    st.integers(6, 50),
)
def test_shortened_names_fit_and_differ(names, width):
    fitted = shorten(names, width)
    assert len({name.strip() for name in fitted}) == len(names)
    assert all(cell_len(name) <= width and name.isprintable() for name in fitted)


def test_shortened_names_keep_what_tells_them_apart():
    names = [
        f"{side}.block.{layer}.layer.0.SelfAttention.{part}.weight"
        for side in ("encoder", "decoder")
        for layer in (1, 11)
        for part in "qk"
    ]
    for name, fitted in zip(names, shorten(names, 24), strict=True):
        side, _, layer, _, _, _, part, _ = name.split(".")
        assert {side, layer, part} <= set(re.split("[.…]", fitted))
    assert shorten(names, 60) == names


@given(st.floats(allow_nan=False, min_value=-1e300, max_value=1e300), st.integers(2, 7))
def test_a_statistic_reads_back_to_its_digits(value, digits):
    assert float(statistic_text(value, digits)) == pytest.approx(
        value, rel=0.51 * 10 ** (1 - digits), abs=5e-324
    )


@pytest.mark.parametrize("width", [50, 80, 110, 160])
def test_the_table_fits_its_width(width):
    parts = ("self_attn.q_proj.lora_A.default", "self_attn.q_proj.lora_B.default", "post_attention_layernorm")
    names = [f"base_model.model.model.layers.{layer}.{part}.weight" for layer in (1, 11) for part in parts]
    console = Console(file=io.StringIO(), width=width)
    console.print(parameter_overview({name: torch.randn(100, 1000) * 1e-3 for name in names}))
    _, heading, _, *rows, rule, _, _ = console.file.getvalue().splitlines()
    assert len(rule) <= width and all(cell_len(row) <= len(rule) for row in rows)
    assert len({row.split()[0] for row in rows}) == len(names)
    assert width < 80 or {"shape", "dtype", "count", "mean", "std", "min", "max"} <= set(heading.split())
    assert width < 160 or all("▇" in row for row in rows)


def test_overview_of_a_module_and_its_state_dict():
    model = torch.nn.Sequential(
        torch.nn.Embedding(5, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 5)
    ).bfloat16()
    model[2].weight = model[0].weight
    overview = parameter_overview(model)
    document = overview.as_dict()
    assert document == parameter_overview(model.state_dict()).as_dict()
    assert document["total"]["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    for row in document["tensors"]:
        assert_describes(row, model.get_parameter(row["name"]))
    assert re.search(r"1\.weight +4 +bfloat16 +4 +1 +0 +1 +1 ", str(overview))


def test_overview_of_nested_arrays():
    values = np.arange(12.0).reshape(3, 4)
    tree = {
        "a": [values.astype(">f4"), values.T[::2], np.float32(2)],
        "b": {
            "c": values.astype(ml_dtypes.bfloat16),
            "meta": torch.ones(1, device="meta"),
            "text": np.array(["x"]),
        },
    }
    document = parameter_overview(tree).as_dict()
    tensor = torch.from_numpy(values)
    expected = [tensor.float(), tensor.T[::2], torch.tensor(2.0), tensor.bfloat16()]
    for row, wanted in zip(document["tensors"], expected, strict=True):
        assert_describes(row, wanted)
    assert [finding["where"] for finding in document["findings"]] == ["b.meta", "b.text"]
