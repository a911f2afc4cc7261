"""What is particular to CUDA tensors: streams, imports, pools and deferred errors."""

import gc

import pytest
import torch
from every_op import every_case
from loss_reference import FORMS, assert_gradient, assert_loss, check, problem, reference
from placement import (
    EXPANDABLE,
    PLACEMENTS,
    Counted,
    call_in_new_process,
    host,
    run_python,
    same_bits,
)

import gpuops

MIB = 2**20
pytestmark = pytest.mark.filterwarnings("ignore:.*(torch's own copy|copying large CUDA)")
on_cuda = pytest.mark.parametrize("where", [PLACEMENTS["cuda"], PLACEMENTS["cuda-resident"]])


def keep_stream_busy():
    torch.cuda._sleep(200_000_000)


def test_resident_allocations_nest_and_end():
    with gpuops.resident_allocations():
        with gpuops.resident_allocations():
            inner = torch.ones(10, device="cuda")
        product = torch.randn(64, 64, device="cuda") @ torch.randn(64, 4096, device="cuda")
        packed = gpuops.quantize_pack_int8(product)
    assert all(gpuops.is_resident(t) for t in (inner, product, packed.data))
    assert not gpuops.is_resident(torch.ones(10, device="cuda"))


def test_empty_cache_returns_pool_memory_and_spares_live_tensors():
    kept = gpuops.resident(torch.arange(1000, device="cuda"))
    gc.collect()
    gpuops.empty_cache()
    before = gpuops.stats()["bytes_reserved"]
    with gpuops.resident_allocations():
        torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
    assert gpuops.stats()["bytes_reserved"] >= before + 256 * MIB
    gpuops.empty_cache()
    assert gpuops.stats()["bytes_reserved"] == before
    assert gpuops.is_resident(kept) and same_bits(kept, torch.arange(1000))


def test_reallocation_between_calls_never_uses_a_stale_import():
    for rows in (700, 700, 1500, 300):
        values, target = problem((rows, 8192))
        logits = values.cuda()
        assert_loss(gpuops.fused_cross_entropy_(logits, target.cuda()), reference(values, target))
        assert_gradient(logits, reference(values, target))
        assert (gpuops.stats()["bytes_imported"] >= logits.nbytes) == EXPANDABLE
        del logits
        torch.cuda.empty_cache()


@pytest.mark.parametrize("release", ["next op", "empty_cache"])
def test_a_stale_import_is_released(release):
    gpuops.empty_cache()
    logits = torch.randn(4096, 32768, device="cuda")
    gpuops.fused_cross_entropy(logits, torch.zeros(4096, device="cuda").long())
    del logits
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    if release == "next op":
        gpuops.quantize_pack_int8(torch.ones(1, 4, device="cuda"))
    else:
        gpuops.empty_cache()
    assert gpuops.stats()["bytes_imported"] < 128 * MIB


@on_cuda
@pytest.mark.parametrize("form", FORMS)
def test_forward_is_one_round_trip_and_never_waits(where, form):
    values, target = problem((64, 5000))
    logits, placed_target = where(values.requires_grad_()), where(target)
    FORMS[form](where(values), placed_target, normalizer=9)
    keep_stream_busy()
    with Counted() as grown:
        loss = FORMS[form](logits, placed_target, normalizer=9)
    assert not torch.cuda.current_stream().query()
    assert grown["submissions"] == 1
    assert_loss(loss, reference(values, target, normalizer=9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("form", [*FORMS, "linear"])
def test_a_pinned_normalizer_is_read_during_the_call(form, dtype):
    values, target = problem((6, 50))
    logits, identity = values.cuda(), torch.eye(50, device="cuda")
    loss_of = FORMS.get(
        form, lambda x, t, **rest: gpuops.linear_cross_entropy(x, identity, t, **rest)
    )
    placed, count = target.cuda(), torch.tensor(3, dtype=dtype).pin_memory()
    loss_of(logits.clone(), placed, normalizer=count)
    keep_stream_busy()
    loss = loss_of(logits, placed, normalizer=count)
    count.fill_(1000)
    assert_loss(loss, reference(values, target, normalizer=3))


def run_every_op_on_cuda():
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    for case in every_case():
        for where in ("cuda", "cuda-resident"):
            case.run(PLACEMENTS[where])
    with gpuops.resident_allocations():
        x = torch.randn(2, 5, 2, 16, device="cuda")
    cache = gpuops.nn.KVCache(2, 8, 2, 16, dtype=torch.int8, device="cuda")
    q = x.transpose(1, 2)
    exact = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    torch.testing.assert_close(cache.attend(x, x, x), exact.transpose(1, 2), rtol=0, atol=0.05)
    linear = torch.nn.Linear(16, 8, device="cuda")
    result = gpuops.nn.Int8Linear.from_float(linear)(x.requires_grad_())
    torch.testing.assert_close(result, linear(x), rtol=0, atol=0.05)
    gradients = [torch.autograd.grad(y.sum(), x) for y in (result, linear(x))]
    torch.testing.assert_close(*gradients, rtol=0, atol=0.05)


def test_every_op_works_with_an_allocator_that_has_no_pools():
    output = call_in_new_process(
        run_every_op_on_cuda, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync"
    )
    assert output.count("cannot make resident CUDA tensors with torch's cudaMallocAsync") == 1


@on_cuda
def test_side_streams_with_tensors_freed_at_once(where):
    problems = [problem((128, 4000)) for _ in range(6)]
    streams = [torch.cuda.Stream() for _ in range(3)]
    inputs = [(values.cuda().requires_grad_(), target.cuda()) for values, target in problems]
    torch.cuda.synchronize()
    losses = []
    for i, (leaf, target) in enumerate(inputs):
        with torch.cuda.stream(streams[i % 3]):
            if i % 3 == 0:
                keep_stream_busy()
            losses.append(gpuops.fused_cross_entropy(where(leaf), where(target)))
            losses[-1].backward()
            where(torch.full_like(leaf, torch.nan))  # takes over the memory just freed
    torch.cuda.synchronize()
    for (values, target), (leaf, _), loss in zip(problems, inputs, losses, strict=True):
        assert_loss(loss, reference(values, target))
        assert_gradient(leaf.grad, reference(values, target))


@on_cuda
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bad", [50, -4, 2**32])
def test_bad_target_gives_nan_and_a_later_error(where, form, bad):
    loss = FORMS[form](
        where(torch.randn(3, 50)), where(torch.tensor([1, bad, 2])), reduction="none"
    )
    assert host(loss).isnan().tolist() == [False, True, False]
    with pytest.raises(IndexError, match=f"target {bad} is outside the 50 classes"):
        gpuops.synchronize()
    check(form, where, *problem((3, 50)))


@on_cuda
@pytest.mark.parametrize("positions", [[0, 3], [[0, 1], [-2, 2**40]]])
def test_bad_position_is_skipped_and_a_later_op_raises(where, positions):
    guarded, value = where(torch.zeros(4, 4, 1, 8)), where(torch.ones(2, 2, 1, 8))
    gpuops.kv_cache_update(guarded[1:3], value, where(torch.tensor(positions)))
    assert host(guarded).sum((2, 3)).tolist() == [[0] * 4, [8, 8, 0, 0], [0] * 4, [0] * 4]
    with pytest.raises(IndexError, match="does not fit a cache of 4 positions"):
        gpuops.kv_cache_update(guarded[1:3], value, 0)
    gpuops.kv_cache_update(guarded[1:3], value, 2)
    assert host(guarded).sum() == 48


@on_cuda
@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize("name", ["input_pos", "first_pos"])
def test_bad_attention_position_gives_nan_and_a_later_error(where, length, name):
    query, cache = (where(torch.ones(2, n, 2, 32).half()) for n in (length, 64))
    positions = {"input_pos": 0, name: where(torch.tensor([0, -7]))}
    result = host(gpuops.cached_attention(query, cache, cache, **positions))
    assert (result[0] == 1).all() and result[1].isnan().all()
    with pytest.raises(IndexError, match=f"cached_attention: {name} -7"):
        gpuops.synchronize()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_graph_capture_is_refused():
    logits, target = (t.cuda() for t in problem((4, 50)))
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        gpuops.fused_cross_entropy(logits, target)
    check("safe", PLACEMENTS["cuda"], *problem((4, 50)))


def test_cpu_and_cuda_tensors_do_not_mix():
    with pytest.raises(RuntimeError, match="expected target on cuda:0 like logits, got cpu"):
        gpuops.fused_cross_entropy(torch.randn(3, 5, device="cuda"), torch.arange(3))


def test_advice_comes_once_and_exit_is_clean_with_work_in_flight():
    result = run_python("""
        import torch, gpuops
        logits, cache = torch.randn(1024, 32768, device="cuda"), torch.zeros(1, 4, 1, 4).cuda()
        kept = gpuops.resident(logits)
        for _ in range(2):
            gpuops.kv_cache_update(cache, torch.ones(1, 1, 1, 4).cuda(), 0)
            gpuops.fused_cross_entropy(logits, torch.zeros(1024).long().cuda())
        gpuops.quantize_pack_int8(kept)
    """)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("copying large CUDA tensors") == (not EXPANDABLE)
    assert result.stderr.count("torch's own copy") == (not EXPANDABLE)
