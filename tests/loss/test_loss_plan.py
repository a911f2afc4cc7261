"""How described devices share out a row of logits."""

from described_devices import BFLOAT16, DEVICES, NVIDIA, each_device


@each_device
def test_the_parts_cover_the_row(planner, name):
    for classes in (1, 50, 32000, 128256, 1 << 24):
        plan = planner("loss", name, type=BFLOAT16, rows=8, classes=classes)
        assert plan.parts * plan.part_vectors >= classes // 8 and plan.parts <= 64


@each_device
def test_workgroups_share_a_row_only_where_they_are_known_to_run_together(planner, name):
    plan = planner("loss", name, type=BFLOAT16, rows=4096, classes=128256)
    assert (plan.parts > 1) == (DEVICES[name]["vendor"] == NVIDIA)
