"""Regenerates dashboard.svg: trains `tiny` for real, and pictures the dashboard part of the way through."""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

from workbench.runs.layout import Run
from workbench.runs.reader import RunReader
from workbench.tui.dashboard import Dashboard

STEPS, PICTURE_AT = 400, 260


def wb(folder: str, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "workbench", *arguments], cwd=folder, check=True)


async def picture(reader: RunReader) -> str:
    app = Dashboard([reader])
    async with app.run_test(size=(140, 40)) as pilot:
        while reader.is_live and reader.step < PICTURE_AT:
            await pilot.pause(0.5)
        await pilot.pause(0.2)
        return app.export_screenshot(title="wb train", simplify=True)


with tempfile.TemporaryDirectory() as project:
    wb(project, "init", "--model", "tiny", "--dtype", "fp16")
    wb(project, "train", "--name", "demo", "--steps", str(STEPS), "--set", "train.eval_every=25", "--detach")
    svg = asyncio.run(picture(RunReader(Run(Path(project, "runs", "demo")))))
    Path(__file__).with_name("dashboard.svg").write_text(svg, encoding="utf-8")
    wb(project, "runs", "stop", "demo")
