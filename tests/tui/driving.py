"""Driving the dashboard as a user does, and reading its screen."""

import asyncio
import os
from pathlib import Path

import pytest

from workbench.runs.reader import RunReader
from workbench.tui.dashboard import Dashboard

PATIENCE = 60
SNAPSHOTS = Path(__file__).with_name("snapshots")


class User:
    def __init__(self, pilot):
        self.pilot, self.app, self.press = pilot, pilot.app, pilot.press

    @property
    def screen(self):
        return "\n".join(strip.text.rstrip() for strip in self.app.screen._compositor.render_strips())

    @property
    def words(self):
        """The screen and the notifications, with spaces run together."""
        notes = [note.message for note in self.app._notifications]
        return " ".join(" ".join([self.screen, *notes]).split())

    def line(self, text):
        return next(line for line in self.screen.splitlines() if text in line)

    async def until(self, condition, seconds=PATIENCE):
        for _ in range(seconds * 20):
            if condition():
                return
            await asyncio.sleep(0.05)
        pytest.fail(f"{self.screen}\n{list(self.app._notifications)}")

    async def sees(self, *texts, but=None, seconds=PATIENCE):
        def is_there():
            words = self.words
            return all(text in words for text in texts) and not (but and but in words)

        await self.until(is_there, seconds)

    async def after(self, keys, *texts, but=None):
        await self.press(*keys.split())
        await self.sees(*texts, but=but)

    async def types(self, text):
        await self.press(*text)

    async def clicks(self, text, right=0, down=0):
        await self.sees(text)
        y = self.screen.splitlines().index(self.line(text))
        await self.pilot.click(offset=(self.line(text).index(text) + right, y + down))

    async def has_left(self):
        await self.until(lambda: self.app.return_code == 0)

    async def matches(self, name):
        """Run with WB_UPDATE_SNAPSHOTS=1 to accept a change."""
        path = SNAPSHOTS / f"{name}.txt"
        if os.environ.get("WB_UPDATE_SNAPSHOTS"):
            await self.pilot.pause(2)
            path.write_text(self.screen + "\n", encoding="utf-8")
        await self.until(lambda: self.screen + "\n" == path.read_text(encoding="utf-8"))


def drive(script, *attempts, size=(80, 24), **options):
    async def run():
        app = Dashboard([RunReader(attempt.run) for attempt in attempts], **options)
        async with app.run_test(size=size) as pilot:
            await script(User(pilot))

    asyncio.run(run())
