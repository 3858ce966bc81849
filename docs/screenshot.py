"""Regenerates dashboard.svg: trains `tiny` for real, and pictures the dashboard part of the way through."""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

from workbench.runs.layout import Run
from workbench.runs.reader import RunReader
from workbench.tui.dashboard import Dashboard

STEPS, SAVE_AT, PICTURE_AT = 400, 150, 260


def wb(folder: str, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "workbench", *arguments], cwd=folder, check=True)


async def picture(reader: RunReader) -> str:
    app = Dashboard([reader])
    async with app.run_test(size=(140, 44)) as pilot:

        async def reach(step: int) -> None:
            while reader.is_live and reader.step < step:
                await pilot.pause(0.2)

        await reach(SAVE_AT)
        await pilot.press("S")
        await reach(PICTURE_AT)
        return app.export_screenshot(title="wb train", simplify=True)


with tempfile.TemporaryDirectory() as project:
    wb(project, "init", "--model", "tiny", "--dtype", "fp16")
    wb(project, "train", "--name", "demo", "--steps", str(STEPS), "--set", "train.eval_every=25", "--detach")
    svg = asyncio.run(picture(RunReader(Run(Path(project, "runs", "demo")))))
    Path(__file__).with_name("dashboard.svg").write_text(svg, encoding="utf-8")
    wb(project, "runs", "stop", "demo")
