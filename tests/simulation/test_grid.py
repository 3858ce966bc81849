"""The simulator stands in for CI's GPU."""

import pytest

from tests.simulation.grid import FITTED, HELD_OUT
from tests.simulation.scenarios import describe, simulated
from workbench.memory.simulate import Simulation
from workbench.objectives import OBJECTIVES

pytestmark = pytest.mark.slow
every_scenario = pytest.mark.parametrize("text", FITTED + HELD_OUT)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    results = simulated(tmp_path_factory.mktemp("grid"), FITTED + HELD_OUT)
    for text, (option, simulation) in results.items():
        assert isinstance(simulation, Simulation), describe(text, option, simulation)
    return results


def test_the_grid_has_every_objective_stage_and_offload(results):
    settings = [option.project.settings for option, _ in results.values()]
    assert {each.objective for each in settings} == set(OBJECTIVES)
    assert {each.deepspeed.zero_stage for each in settings} == {0, 1, 2, 3}
    assert {each.deepspeed.offload for each in settings} == {"none", "optimizer", "all"}


@every_scenario
def test_the_estimate_is_never_below_the_simulation_nor_far_above(results, text):
    option, simulation = results[text]
    ratio = option.estimate.device_bytes / simulation.peak_bytes
    print(f"{ratio - 1:+.1%} {text}")
    assert 1 <= ratio <= 1.15, describe(text, option, simulation)


@every_scenario
def test_no_operation_mixes_devices(results, text):
    assert results[text][1].mixed_devices == []


@every_scenario
def test_no_micro_batch_waits_for_the_host(results, text):
    option, simulation = results[text]
    waits, offload = simulation.micro_batch_waits, option.project.settings.deepspeed.offload
    if option.plan.zero_stage < 3 or offload == "none":
        assert waits == {}
        return
    # The step on the host has to wait for the last gradients, and DeepSpeed waits for offloaded weights.
    others = [count for place, count in waits.items() if "partition_parameters.py" not in place]
    assert others == [1] and (offload == "all" or len(waits) == 1)


def test_the_host_has_room_for_what_is_offloaded_and_pinned(results):
    for text, (option, simulation) in results.items():
        if option.estimate.offloaded_bytes:
            planned = option.estimate.offloaded_bytes + option.estimate.model_bytes
            assert 0.95 <= planned / simulation.host_bytes <= 1.4, text
