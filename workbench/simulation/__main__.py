"""The simulator's entry point: `python -m workbench.simulation FOLDER`, with the scenarios on stdin."""

import gc
import os
import signal
import sys
import textwrap
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

gc.disable()  # collecting takes a fifth of the time of these imports

from workbench.config.project import Project
from workbench.config.schema import Settings
from workbench.ds.plan import ranks_per_node
from workbench.files import write_text
from workbench.launch.cluster import Cluster
from workbench.launch.create import create_attempt
from workbench.launch.decide import LaunchSpec
from workbench.launch.prepare import prepare_launch
from workbench.memory.simulate import RESULT, SCENARIOS, NotSimulated, Scenario, Simulation, result_file
from workbench.nn import loading
from workbench.simulation import patches
from workbench.simulation.device import ImaginaryDevice
from workbench.simulation.ledger import Ledger
from workbench.simulation.stand_ins import stand_in_project
from workbench.worker import loop


def _run(project: Project, scenario: Scenario) -> Simulation:
    """Launch and train the stand-in project. It leaves this process patched."""
    with patches.machine(scenario.machine):
        launch = prepare_launch(LaunchSpec(project, "simulated"), Cluster(scenario.nodes))
    attempt = create_attempt(launch)
    ledger = Ledger(measured_step=launch.job.steps, is_gpu=bool(scenario.machine.gpus))
    device = ImaginaryDevice(ledger)
    patches.install(device, scenario.machine, launch.inputs.plan.world_size)
    with device:
        loop.train(attempt)
    if not attempt.run.model.is_dir():
        raise RuntimeError("the run stopped before its end")
    return ledger.result()


def _give_up(*_: object) -> None:
    raise TimeoutError("it takes too long")


def _write(file: Path, result: Simulation | NotSimulated) -> None:
    write_text(file, RESULT.dump_json(result).decode())


def _failure(error: Exception) -> NotSimulated:
    cause = textwrap.shorten(str(error) or type(error).__name__, 200, placeholder=" ...")
    return NotSimulated(cause, traceback.format_exc())


def _import_for(project: Project) -> None:
    """Import what the run will, so that it is done once for all scenarios."""
    with suppress(Exception):  # the run meets the same error, and reports it
        import_module(project.settings.spec.trainer.partition(":")[0])
        if project.settings.lora.rank:
            import_module("peft")
        config = loading.read_config(project.settings.model)
        loading.auto_class("lm", config)._model_mapping[type(config)]


def main(folder: Path) -> None:
    """Simulate each scenario in a child process, since DeepSpeed cannot change its number of ranks."""
    for number, scenario in enumerate(SCENARIOS.validate_json(sys.stdin.buffer.read())):
        file = result_file(folder, number)
        try:
            real = Project(scenario.root, Settings.model_validate(scenario.settings))
            ranks = scenario.nodes * ranks_per_node(real, scenario.machine)
            project = stand_in_project(real, folder / str(number), ranks)
        except Exception as error:
            _write(file, _failure(error))
            continue
        _import_for(project)
        gc.freeze()
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        try:
            gc.enable()
            signal.signal(signal.SIGPROF, _give_up)
            signal.setitimer(signal.ITIMER_PROF, scenario.cpu_seconds, 10)  # again, should the run catch it
            _write(file, _run(project, scenario))
        except Exception as error:  # a family may need values, or an operation that `meta` lacks
            _write(file, _failure(error))
        finally:
            os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)
