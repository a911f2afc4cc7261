"""The matrix product's kernel on described devices."""

import pytest
from described_devices import BFLOAT16, FLOAT16, FLOAT32, each_device


@pytest.mark.parametrize(
    ("name", "type", "kernel"),
    [
        ("hopper", BFLOAT16, "matmul_khr_bfloat16"),
        ("hopper", FLOAT32, "matmul"),
        ("pascal", FLOAT16, "matmul"),
        ("rdna3", FLOAT16, "matmul_khr_float16"),
        ("rdna3", BFLOAT16, "matmul_khr_float16"),
        ("rdna4", BFLOAT16, "matmul_khr_bfloat16"),
        ("m1", FLOAT16, "matmul"),
    ],
)
def test_matrices_serve_the_types_that_the_device_has(planner, name, type, kernel):
    assert planner("matmul", name, type=type, m=4096, n=4096, k=4096).kernel == kernel


@each_device
def test_the_splits_cover_k_and_none_is_empty(planner, name):
    for m, n, k in [
        (1, 1, 0),
        (1, 1, 10**9),
        (130, 50257, 768),
        (16, 16, 1 << 20),
        (768, 768, 4099),
    ]:
        plan = planner("matmul", name, type=FLOAT16, m=m, n=n, k=k)
        assert plan.split_k % plan.TILE_K == 0
        assert (plan.splits - 1) * plan.split_k < max(k, 1) <= plan.splits * plan.split_k


@each_device
def test_a_long_sum_of_few_tiles_is_split_on_a_gpu(planner, name):
    plan = planner("matmul", name, type=FLOAT16, m=64, n=64, k=65536)
    assert (plan.splits > 1) == (name != "lavapipe")


def test_a_gpu_of_more_cores_splits_more(planner):
    few, many = (
        planner("matmul", "rdna3", type=FLOAT16, m=512, n=512, k=8192, cores=n) for n in (8, 96)
    )
    assert few.splits == 1 < many.splits


@each_device
def test_a_product_of_many_tiles_is_not_split(planner, name):
    assert planner("matmul", name, type=FLOAT32, m=4096, n=8192, k=2048).splits == 1


@each_device
@pytest.mark.parametrize("type", [FLOAT32, FLOAT16])
def test_one_row_and_adapters_get_kernels_of_their_own_size(planner, name, type):
    assert planner("matmul", name, type=type, m=1, n=8192, k=2048).kernel == "matmul_rows"
    assert planner("matmul", name, type=type, m=4096, n=16, k=2048).TILE_N == 16
    assert planner("matmul", name, type=type, m=16, n=2048, k=4096, a_transposed=1).TILE_M == 16


@each_device
@pytest.mark.parametrize(
    ("lengths", "others"),
    [
        ("m", {"n": 576, "k": 768}),
        ("k", {"m": 16, "n": 576, "a_transposed": 1}),
        ("mn", {"k": 64, "batched": 1}),
    ],
    ids=["forward", "weight gradient", "attention"],
)
def test_the_pipeline_does_not_depend_on_the_sequence_length(planner, name, lengths, others):
    plans = [
        planner("matmul", name, type=FLOAT16, **others, **dict.fromkeys(lengths, length))
        for length in (9, 31, 128, 1001, 8192)
    ]
    assert len({(p.kernel, p.THREADS, p.TILE_M, p.TILE_N, p.TILE_K) for p in plans}) == 1
