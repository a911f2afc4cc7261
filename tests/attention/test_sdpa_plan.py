"""scaled_dot_product_attention's kernels on described devices."""

import pytest
from described_devices import BFLOAT16, DEVICES, FLOAT16, FLOAT32, each_device

FORWARD, QUERY_GRADIENT, KEY_GRADIENTS = PASSES = 0, 1, 2
CALL = {"sequences": 4, "queries": 1024, "keys": 1024, "dim": 64, "stage": FORWARD}


@pytest.mark.parametrize(
    ("name", "type", "changes", "kernel"),
    [
        ("hopper", BFLOAT16, {}, "attention_tiles_khr_nv2_bfloat16"),
        (
            "hopper",
            FLOAT16,
            {"dim": 256, "stage": KEY_GRADIENTS},
            "attention_tiles_khr_nv2_float16",
        ),
        ("hopper", BFLOAT16, {"dim": 512}, "attention_tiles_khr_nv2_bfloat16"),
        ("hopper", FLOAT32, {}, "attention_tiles"),
        ("rdna3", FLOAT16, {}, "attention_tiles_khr_float16"),
        ("rdna3", FLOAT16, {"dim": 256, "stage": QUERY_GRADIENT}, "attention_tiles"),
        ("rdna3", BFLOAT16, {}, "attention_tiles_khr_scaled"),
        ("rdna3", BFLOAT16, {"dim": 512}, "attention_tiles"),
        ("lunar-lake", FLOAT16, {}, "attention_tiles"),
        ("lavapipe", FLOAT16, {}, "attention_tiles"),
    ],
)
def test_the_kernel_suits_the_device_and_the_call(planner, name, type, changes, kernel):
    assert planner("sdpa", name, type=type, **CALL | changes).kernel == kernel


@each_device
@pytest.mark.parametrize("type", [FLOAT32, FLOAT16])
def test_tiles_cover_any_head_within_the_shared_memory(planner, name, type):
    for dim in (1, 64, 80, 128, 160, 200, 256, 320, 512):
        for stage in PASSES:
            plan = planner("sdpa", name, type=type, **CALL | {"dim": dim, "stage": stage})
            assert dim <= plan.DIM and plan.DIM % plan.SLICE == 0
            assert plan.TILE % 32 == plan.STEP % 32 == plan.SLICE % 32 == 0
            assert max(plan.TILE, plan.STEP) <= plan.THREADS
            if plan.kernel == "attention_tiles":
                assert plan.SLICE % plan.STEP == 0
                staged = (plan.TILE + plan.STEP) * (4 * plan.STEP + 16)
            else:
                staged = max(plan.TILE, 2 * plan.STEP) * (2 * plan.PART + 16) + 112 * plan.TILE
            assert staged + 24 * max(plan.TILE, plan.STEP) <= DEVICES[name]["max_shared_bytes"]


@each_device
def test_one_query_is_split_only_over_a_long_cache(planner, name):
    step = {"type": BFLOAT16, "sequences": 1, "queries": 1, "dim": 64}
    short, long = (planner("sdpa", name, keys=keys, **step) for keys in (128, 32768))
    assert short.splits == 1 and long.splits > 1
    assert short.THREADS == long.THREADS and short.THREADS % short.LANES == 0
