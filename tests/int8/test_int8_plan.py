"""The int8 kernels on described devices."""

import pytest
from described_devices import BFLOAT16, DEVICES, FLOAT32, each_device


@pytest.mark.parametrize(
    ("name", "rows", "kernel"),
    [
        ("hopper", 1, "int8_linear_rows_dot"),
        ("hopper", 16, "int8_linear_khr"),
        ("rdna3", 512, "int8_linear_khr"),
        ("renoir", 16, "int8_linear_rows_dot"),
        ("renoir", 512, "int8_linear_tiles_dot"),
        ("lavapipe", 512, "int8_linear_tiles_dot"),
        ("minimal", 1, "int8_linear_rows"),
        ("minimal", 512, "int8_linear_tiles"),
    ],
)
def test_the_product_uses_what_the_device_has(planner, name, rows, kernel):
    assert planner("int8_linear", name, m=rows, n=4096, k=4096).kernel == kernel


@each_device
@pytest.mark.parametrize("type", [FLOAT32, BFLOAT16])
def test_quantizing_shuffles_only_within_full_subgroups(planner, name, type):
    for rows, columns in [(1, 3), (70, 4096), (4096, 14336)]:
        plan = planner("quantize", name, type=type, rows=rows, k=columns)
        assert plan.THREADS % (plan.GROUP_ROWS * plan.LANES) == 0
        if plan.SUMS:
            assert DEVICES[name]["full_subgroups"] and DEVICES[name]["subgroup_size"] >= plan.LANES
