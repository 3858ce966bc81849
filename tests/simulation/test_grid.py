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
    assert list(waits.values()) == [1]  # the step on the host has to wait for the last gradients


@every_scenario
def test_the_estimate_of_what_a_step_sends(results, text):
    option, simulation = results[text]
    tolerance = 0.15 if option.plan.zero_stage == 3 else 0.01
    assert option.estimate.sent_bytes == pytest.approx(simulation.sent_bytes, rel=tolerance)


def test_stage_3_prefetches_nearly_all_that_it_gathers(results):
    shares = {text: simulation.prefetched for text, (_, simulation) in results.items() if "zero=3" in text}
    assert min(shares.values()) > 0.95, shares


def test_the_host_has_room_for_what_is_offloaded_and_pinned(results):
    for text, (option, simulation) in results.items():
        if option.estimate.offloaded_bytes:
            planned = option.estimate.offloaded_bytes + option.estimate.model_bytes
            assert 0.95 <= planned / simulation.host_bytes <= 1.4, text
