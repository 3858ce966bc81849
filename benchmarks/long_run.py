"""Whether memory stays flat: 2,000 steps on rows of many lengths, with evaluations and checkpoints.

The model is small, but has a real vocabulary: each step allocates logits of another size, around 50 MiB.

Usage: python benchmarks/long_run.py [KEY=VALUE ...]
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import median

from arms import run_wb
from gpu import SMALL, write_model

STEPS, STRETCH = 2000, 400
SETTINGS = f"""
dtype: fp32
data: {{train: rows.json}}
train: {{steps: {STEPS}, batch_size: 4, save_every: 200}}
"""

with tempfile.TemporaryDirectory() as scratch:
    folder, chance = Path(scratch), random.Random(0)
    rows = [{"prompt": f"{number}?", "response": "ab " * chance.randint(1, 60)} for number in range(1000)]
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "wb.yaml").write_text(f"{SETTINGS}model: {write_model(folder / 'model', SMALL)}")
    seen = run_wb(folder, sys.argv[1:])
print("steps          MiB  of the first")
first = None
for start in range(0, STEPS, STRETCH):
    begins, ends = seen.steps[start]["time"], seen.steps[start + STRETCH - 1]["time"]
    size = median(size for moment, size in seen.memory if begins <= moment <= ends)
    first = first or size
    print(f"{start + 1:4}-{start + STRETCH:<4} {size / 2**20:8.1f}  {size / first:.3f}")
