"""The matrix product's kernel on described devices."""

import math

import pytest
from described_devices import BFLOAT16, FLOAT16, FLOAT32, each_device


@pytest.mark.parametrize(
    ("name", "type", "kernel"),
    [
        ("hopper", BFLOAT16, "matmul_khr_bfloat16"),
        ("hopper", FLOAT32, "matmul"),
        ("pascal", FLOAT16, "matmul"),
        ("rdna3", FLOAT16, "matmul_khr_float16"),
        ("rdna3", BFLOAT16, "matmul"),
        ("rdna4", BFLOAT16, "matmul_khr_bfloat16"),
        ("m1", FLOAT16, "matmul"),
    ],
)
def test_matrices_serve_the_types_that_the_device_has(planner, name, type, kernel):
    assert planner("matmul", name, type=type, m=4096, n=4096, k=4096).kernel == kernel


@each_device
def test_the_tiles_cover_the_result(planner, name):
    for m, n, k in [(1, 1, 0), (130, 50257, 768), (16, 16, 1 << 20)]:
        plan = planner("matmul", name, type=FLOAT16, m=m, n=n, k=k)
        assert plan.tiles == math.ceil(m / plan.TILE_M) * math.ceil(n / plan.TILE_N)
        assert plan.split_k > 0 and plan.split_k % plan.TILE_K == 0


@each_device
def test_a_long_sum_of_few_tiles_is_split_on_a_gpu(planner, name):
    plan = planner("matmul", name, type=FLOAT16, m=64, n=64, k=65536)
    assert (plan.split_k < 65536) == (name != "lavapipe")
