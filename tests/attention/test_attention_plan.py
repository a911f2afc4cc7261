"""Attention's kernels on described devices."""

import pytest
from described_devices import BFLOAT16, DEVICES, FLOAT16, FLOAT32, INT8, each_device

STEP = {"tokens": 1, "group": 4, "dim": 128, "keys": 8192}


@pytest.mark.parametrize(
    ("name", "type", "cache_type", "changes", "kernel"),
    [
        ("hopper", BFLOAT16, BFLOAT16, {"tokens": 512}, "attention_tiles_khr_nv2_bfloat16"),
        ("hopper", BFLOAT16, BFLOAT16, {}, "attention_decode_khr_bfloat16"),
        ("hopper", BFLOAT16, INT8, {}, "attention_decode_khr_float16"),
        ("hopper", BFLOAT16, BFLOAT16, {"dim": 256}, "attention_decode"),
        ("hopper", FLOAT16, FLOAT32, {}, "attention_decode"),
        ("rdna3", FLOAT16, FLOAT16, {"tokens": 512}, "attention_tiles_khr_float16"),
        ("rdna3", BFLOAT16, BFLOAT16, {"tokens": 512}, "attention_tiles_khr_scaled"),
        ("iris-xe", FLOAT16, FLOAT16, {"tokens": 512}, "attention_tiles"),
        ("lavapipe", FLOAT16, FLOAT16, {}, "attention_decode"),
    ],
)
def test_the_kernel_suits_the_device_and_the_call(planner, name, type, cache_type, changes, kernel):
    plan = planner("attention", name, type=type, cache_type=cache_type, **STEP | changes)
    assert plan.kernel == kernel


@each_device
def test_a_team_lies_within_a_full_subgroup(planner, name):
    device = DEVICES[name]
    for dim in (1, 64, 256, 512):
        plan = planner("attention", name, type=FLOAT32, cache_type=FLOAT32, **STEP | {"dim": dim})
        assert (device["subgroup_size"] if device["full_subgroups"] else 1) >= plan.LANES
        assert plan.THREADS % plan.LANES == 0


@each_device
def test_a_long_cache_is_split_to_fill_a_gpu(planner, name):
    plan = planner("attention", name, type=FLOAT32, cache_type=FLOAT32, **STEP)
    assert plan.splits > 1 or name == "lavapipe"
