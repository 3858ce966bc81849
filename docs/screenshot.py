"""Regenerate dashboard.svg: train the model `tiny`, and picture the dashboard part of the way through."""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

from workbench.runs.layout import Run
from workbench.runs.reader import RunReader
from workbench.tui.dashboard import Dashboard

STEPS = 400
SAVE_AT_STEP = 150  # so that the picture has the mark of a request
PICTURE_AT_STEP = 260


def wb(folder: str, *arguments: str) -> None:
    """Run a wb command in `folder`."""
    subprocess.run([sys.executable, "-m", "workbench", *arguments], cwd=folder, check=True)


async def picture(reader: RunReader) -> str:
    """Watch a live run in a dashboard that has no terminal, and return its screen as SVG."""
    app = Dashboard([reader])
    async with app.run_test(size=(140, 44)) as pilot:

        async def reach(step: int) -> None:
            while reader.is_live and reader.step < step:
                await pilot.pause(0.2)

        await reach(SAVE_AT_STEP)
        await pilot.press("S")
        await reach(PICTURE_AT_STEP)
        return app.export_screenshot(title="wb train", simplify=True)


with tempfile.TemporaryDirectory() as project:
    wb(project, "init", "--model", "tiny", "--dtype", "fp16")
    wb(project, "train", "--name", "demo", "--steps", str(STEPS), "--set", "train.eval_every=25", "--detach")
    svg = asyncio.run(picture(RunReader(Run(Path(project, "runs", "demo")))))
    Path(__file__).with_name("dashboard.svg").write_text(svg, encoding="utf-8")
    wb(project, "runs", "stop", "demo")
