"""`python -m tests.simulation.without FOLDER NAME...` simulates scenarios, each with one thing taken away.

NAME is a function of `patches.PATCHES`, a key of `UNDONE`, or `-` for nothing.
"""

import sys
from pathlib import Path
from pkgutil import resolve_name

from workbench.nn import attention
from workbench.simulation import __main__ as simulator
from workbench.simulation import patches

UNDONE = {
    "workbench.worker.model:_off_the_gpu": lambda weights: weights,
    "workbench.worker.engine:keep_host_ahead": lambda optimizer: None,
    "workbench.worker.engine:gather_without_waiting": lambda module: None,
    "workbench.worker.waiting:_order_sums_on_the_gpu": lambda zero: None,
    "workbench.worker.engine:hold_recomputed_weights": lambda module: None,
    "transformers.integrations.sdpa_attention:use_gqa_in_sdpa": attention._transformers_shares_keys,
}
"""What a function of wb would do without the fix that it holds."""


def main(folder, names):
    run = simulator._run

    def run_without(project, scenario):
        name = names[int(project.root.name)]
        if name in UNDONE:
            module, _, attribute = name.partition(":")
            setattr(resolve_name(module), attribute, UNDONE[name])
        elif name != "-":
            patches.PATCHES.remove(getattr(patches, name))
        return run(project, scenario)

    simulator._run = run_without
    simulator.main(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
