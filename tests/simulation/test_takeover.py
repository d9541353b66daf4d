"""The simulation with apps, whose servers act at the same moment and share nothing but the store."""

from tests.support.simulation.app import AppWorld
from tests.support.simulation.scenario import Simulation


def test_servers_that_race_keep_the_promises_and_pay_for_no_second_run(tmp_path):
    simulation = Simulation(tmp_path)
    worlds = [simulation.run(seed, AppWorld) for seed in range(5)]

    for seed, world in enumerate(worlds):
        trace = "\n".join([f"Seed {seed}:", *world.trace])
        assert not world.promises.broken, trace
        if not world.faults.count:
            for app in world.customers:
                timeouts = sum(run.reply["status"] == "TIMED_OUT" for run in app.runs)
                assert len(app.runs) <= 2 + timeouts, trace  # Both of the first two submits may reach RunPod.
    assert sum(app.deliveries for world in worlds for app in world.customers) > 30
    assert sum(len(world.promises.fetched_finished) for world in worlds) > 5
    assert not all(world.faults.count for world in worlds)
