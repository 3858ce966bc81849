"""The arithmetic under the pictures, against slow and plain references."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.runs.layers import group_of, pooled
from workbench.runs.tensor_history import STORED_STATISTICS, TensorSeries
from workbench.views import ticks
from workbench.views.palette import DARK, LIGHT
from workbench.views.plot import DrawnPlot, Plot, Series
from workbench.views.raster import smooth


def draw(values, width=60, height=12, log=False):
    line = Series(np.arange(1.0, len(values) + 1), np.array(values, float), "red")
    return DrawnPlot(Plot([line], (0, len(values)), DARK, log), width, height)


@given(st.integers(300, 50_000), st.integers(20, 200), st.integers(0, 99), st.booleans())
def test_the_spike_the_dip_and_the_nan_are_drawn_where_they_are(length, width, seed, log):
    rng = np.random.default_rng(seed)
    values = rng.uniform(9, 11, length)
    spike, dip, nan = places = (rng.permutation(3) + rng.uniform(0.3, 0.7, 3)) * length // 3
    values[places.astype(int)] = [30, 1, np.nan]
    drawn = draw(values, width, log=log)
    top, bottom = drawn.glyphs[0], drawn.glyphs[drawn.rows - 1]
    assert top[drawn.column_of(nan + 1)] == "×"
    for row, place in ((top, spike), (bottom, dip)):
        dotted = np.flatnonzero((row != " ") & (row != "×"))
        assert 1 <= len(dotted) <= 2
        assert np.abs(dotted - drawn.column_of(place + 1)).max() <= 1


def test_a_nan_is_not_bridged():
    drawn = draw([1, 2, 3, math.nan, 3, 2, 1], width=75)
    between = drawn.glyphs[: drawn.rows, drawn.column_of(3) + 1 : drawn.column_of(5) - 1]
    assert set(between.ravel()) == {" ", "×"}


@given(st.lists(st.floats(), min_size=1, max_size=30), st.integers(14, 90), st.integers(3, 40), st.booleans())
def test_any_values_fit_any_size(values, width, height, log):
    lines = draw(values, width, height, log).lines(cursor=1)
    assert len(lines) == height
    assert len({sum(segment.cell_length for segment in line) for line in lines}) == 1


@given(
    st.lists(st.floats(-9, 9) | st.sampled_from([math.nan, math.inf, 1e38]), max_size=60), st.integers(0, 9)
)
def test_smoothing_is_the_mean_of_the_finite_neighbours(values, reach):
    def mean(index):
        near = [value for value in values[max(index - reach, 0) : index + reach + 1] if math.isfinite(value)]
        return math.fsum(near) / len(near) if math.isfinite(values[index]) else math.nan

    expected = [mean(index) for index in range(len(values))]
    assert smooth(np.array(values), 2 * reach + 1).tolist() == pytest.approx(
        expected, rel=1e-12, abs=1e-9, nan_ok=True
    )


@given(st.floats(-1e12, 1e12), st.floats(1e-5, 10), st.integers(-12, 0), st.integers(2, 12))
def test_a_label_says_its_ticks_value(low, share, power, max_ticks):
    low *= 10.0**power
    high = low + max(abs(low), 1e-20) * share
    found = ticks.linear(low, high, max_ticks)
    assert len(found) >= 2
    for value, label in found:
        written = float(label.replace("k", "e3").replace("M", "e6").replace("B", "e9"))
        assert written == pytest.approx(value, abs=(high - low) / 100)


@pytest.mark.parametrize("name", ["update_ratio", "grad_norm", "std", "largest"])
def test_a_layer_has_the_statistics_of_its_tensors_concatenated(name):
    rng = np.random.default_rng(0)
    parts = [rng.normal(mean, mean, (3, size)) for mean, size in ((1, 50), (5, 7))]

    def measure(weight, gradient, change):
        return {
            "mean": weight.mean(), "std": weight.std(), "min": weight.min(), "max": weight.max(),
            "nonfinite": 0, "largest": np.abs(weight).max(), "grad_norm": np.linalg.norm(gradient),
            "update_ratio": np.linalg.norm(change) / np.linalg.norm(weight),
        }  # fmt: skip

    values = np.array([[[measure(*part)[key] for part in parts] for key in STORED_STATISTICS]])
    tensors = TensorSeries(
        ["h.0.a", "h.0.b"], [[50], [7]], ["float32"] * 2, np.array([1]), values, values == values
    )
    assert pooled(tensors, name, False) == (["layer 0"], pytest.approx(measure(*np.hstack(parts))[name]))


def test_tensors_are_grouped_by_layer_or_kind():
    lora = "base_model.model.model.layers.3.mlp.up_proj.lora_A.default.weight"
    assert [group_of(lora, by_kind) for by_kind in (False, True)] == ["layer 3", "mlp.up_proj.lora_A"]
    assert [group_of(name, False) for name in ("critic.h.0.ln.bias", "actor.lm_head.weight")] == [
        "critic layer 0",
        "actor lm_head",
    ]


@pytest.mark.parametrize("palette", [DARK, LIGHT])
def test_every_colour_of_text_has_the_contrast_that_wcag_asks_for(palette):
    def luminance(colour):
        channels = np.array(list(bytes.fromhex(colour[1:]))) / 255
        return np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4) @ [
            0.2126,
            0.7152,
            0.0722,
        ]

    for colour in (palette.muted, palette.bad, *map(palette.series, range(6))):
        dark, light = sorted(map(luminance, (colour, palette.background)))
        assert (light + 0.05) / (dark + 0.05) >= 4.5, colour
