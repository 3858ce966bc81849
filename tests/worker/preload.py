"""What the fork server in many.py imports once, so that each worker need not."""

import os

os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import transformers.models.llama.modeling_llama  # noqa: F401

import workbench.worker.loop
import workbench.worker.objectives.offline
import workbench.worker.process.setup  # noqa: F401
