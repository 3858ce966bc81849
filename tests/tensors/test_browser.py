import asyncio
import re

import numpy as np
import pytest

from workbench.tensors.arrays import read_objects
from workbench.tensors.survey import survey
from workbench.tui.browser.app import TYPING_PAUSE_SECONDS, Browser
from workbench.tui.browser.tree import tree

MODEL = {
    "head": np.float32([1e5, 1e-9, 1e-6, 1, 2, np.nan]),
    "layers": [{"k": np.full(4, index, "f4"), "q": np.float32([0, index])} for index in range(12)],
    "[red]odd\x1b[2J": np.ones(0),
}


def browse(tensors, size, *steps):
    """The screen's text after each step's keys."""

    async def drive():
        found, screens = survey(read_objects(tensors), histograms=True), []
        async with Browser(found, found.rows).run_test(size=size) as pilot:
            for keys in steps:
                await pilot.press(*keys.split())
                await pilot.pause(2 * TYPING_PAUSE_SECONDS)
                while any(not worker.is_finished for worker in pilot.app.workers):
                    await pilot.pause(0.02)
                await pilot.pause()
                screens.append(
                    "\n".join(strip.text for strip in pilot.app.screen._compositor.render_strips())
                )
        return screens

    return asyncio.run(drive())


@pytest.mark.parametrize("size", [(80, 24), (160, 50)])
def test_tree_search_sort_histogram_and_verdict(size):
    first, head, opened, found, by_count, nothing, verdict = browse(
        MODEL,
        size,
        "",
        "down",
        "down right down right",
        "slash . q enter",
        "s s s s",
        "slash z enter",
        "escape v",
    )
    assert r"[red]odd\x1b[2J" in first and "1 error" in first
    assert "1 vanish  ■ 1 subnormal  ■ 2 normal  ■ 1 overflow" in head and "65504" in head
    assert re.search(r"▾ 0 .*\n +k +4 .*\n +q +2 ", opened)
    assert "layers.0.q" in found and "layers.0.k" not in found
    assert "↓mean" in by_count and re.findall(r"layers\.(\d+)\.q", by_count)[:3] == ["11", "10", "9"]
    assert "No name matches" in nothing
    assert "holds NaN: head" in verdict


def test_the_end_of_a_long_list_is_reached():
    (screen,) = browse({f"t{index}": np.float32([index]) for index in range(3000)}, (80, 24), "end")
    assert re.search(r"t2999 +1 +fp32 +1 +2999 ", screen)


def test_a_node_does_not_spell_out_its_tree_for_textuals_log():
    root = tree(survey(read_objects(MODEL)).rows, 100)
    assert len(repr(root.children[-1])) < 100


@pytest.mark.parametrize("tensors", [{}, {"x": np.float64([5e-324, 1.7e308])}])
def test_odd_checkpoints_in_a_tiny_terminal(tensors):
    (screen,) = browse(tensors, (30, 14), "down enter left s r f")
    assert "in memory" in screen
