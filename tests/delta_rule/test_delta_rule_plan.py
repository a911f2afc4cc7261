"""The gated delta rule's sweeps on described devices."""

import pytest
from described_devices import DEVICES, each_device

FORWARD, READ_GRADIENTS, CHUNK = 0, 3, 64


@each_device
@pytest.mark.parametrize(("stage", "vectors"), [(FORWARD, 2), (READ_GRADIENTS, 3)])
def test_teams_fill_subgroups_and_fit_the_shared_memory(planner, name, stage, vectors):
    device = DEVICES[name]
    for dim in (1, 64, 96, 128, 256, 512):
        plan = planner("delta_rule", name, dim=dim, stage=stage)
        teams, padded = plan.THREADS // plan.LANES, -(-dim // (4 * plan.LANES)) * 4 * plan.LANES
        assert plan.LANES == 1 or plan.THREADS % device["subgroup_size"] == 0
        assert CHUNK % teams == 0
        staged = teams * (4 * vectors * padded + 16 * teams * plan.LINES + 8)
        assert staged <= device["max_shared_bytes"]
