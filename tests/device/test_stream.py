"""torch.vulkan: the stream, events, memory statistics, deferred errors and the fallback."""

import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from placement import Counted

import gpuops

MIB = 2**20


def test_it_is_torchs_accelerator():
    assert torch.accelerator.current_accelerator() == torch.device("vulkan")
    assert torch.vulkan.is_available() and torch.vulkan.is_bf16_supported()
    assert torch.vulkan.get_device_name() == gpuops.current_device().name
    assert torch.vulkan.get_device_properties(0).total_memory == torch.vulkan.mem_get_info()[1]
    with torch.vulkan.stream(torch.vulkan.Stream()), torch.vulkan.device("vulkan:0"):
        assert gpuops.is_resident(torch.ones(1, device="vulkan"))
    assert torch.vulkan.is_initialized()


def test_a_device_that_does_not_exist_is_refused_by_name():
    missing = f"vulkan:{torch.vulkan.device_count()}"
    with pytest.raises(RuntimeError, match=f"{missing} does not exist"):
        torch.ones(1, device=missing)
    with pytest.raises(ValueError, match=f"{missing} does not exist"):
        torch.vulkan.set_device(missing)


def test_ops_share_submissions_and_run_in_order():
    x = torch.zeros(5, device="vulkan")
    torch.vulkan.synchronize()
    with Counted() as counted:
        for _ in range(640):
            x = x + 1
    assert counted["dispatches"] == 640 and 2 <= counted["submissions"] <= 10
    assert x.tolist() == [640] * 5


def test_a_refused_or_empty_op_loses_no_earlier_one():
    x = torch.zeros(4, 3, device="vulkan").add_(1)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="target"):
        gpuops.fused_cross_entropy(x, torch.zeros(5, dtype=torch.long, device="vulkan"))
    x[:0].sum(1)
    x.add_(1)
    with pytest.raises(IndexError):
        gpuops.fused_cross_entropy(torch.zeros(1, 2), torch.tensor([2]))
    gpuops.quantize_pack_int8(torch.zeros(0, 8))
    assert x.sum().item() == 24


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (IndexError, "7", lambda x, i: F.cross_entropy(x, i)),
        (IndexError, "7", lambda x, i: F.embedding(i, x)),
        (RuntimeError, "ZeroDivisionError", lambda x, i: i // (i - 7)),
    ],
)
def test_a_bad_value_raises_once_at_the_next_read(error, message, call):
    x = torch.ones(2, 3, device="vulkan")
    call(x, torch.tensor([0, 7], device="vulkan"))
    for _ in range(200):
        x = x + 1
    with pytest.raises(error, match=message):
        x.cpu()
    assert x.cpu().eq(201).all()


def test_events_order_and_time_work():
    start, end = torch.vulkan.Event(enable_timing=True), torch.vulkan.Event(enable_timing=True)
    x = torch.ones(MIB, device="vulkan")
    start.record()
    x.exp_()
    end.record()
    torch.vulkan.current_stream().wait_event(end)
    end.synchronize()
    assert start.query() and end.query() and torch.vulkan.current_stream().query()
    assert start.elapsed_time(end) > 0


def test_memory_statistics_follow_tensors_and_the_cache():
    torch.vulkan.empty_cache()
    torch.vulkan.reset_peak_memory_stats()
    allocated, reserved = torch.vulkan.memory_allocated(), torch.vulkan.memory_reserved()
    x = torch.zeros(40 * MIB, dtype=torch.uint8, device="vulkan")
    assert torch.vulkan.memory_allocated() == allocated + 40 * MIB
    address = x.data_ptr()
    del x
    assert torch.vulkan.max_memory_allocated() == allocated + 40 * MIB
    assert torch.empty(40 * MIB, dtype=torch.uint8, device="vulkan").data_ptr() == address
    torch.vulkan.empty_cache()
    assert (torch.vulkan.memory_allocated(), torch.vulkan.memory_reserved()) == (
        allocated,
        reserved,
    )


def test_exhausted_memory_frees_the_cache_and_then_raises(tune):
    torch.vulkan.empty_cache()
    tune({"memory_bytes": torch.vulkan.memory_reserved() + 100 * MIB})
    kept = torch.zeros(4, device="vulkan").add_(3)
    for size in (50, 60, 70):
        torch.zeros(size * MIB, dtype=torch.uint8, device="vulkan")
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 200\.00 MiB on vulkan:0"):
        torch.empty(200 * MIB, dtype=torch.uint8, device="vulkan")
    assert kept.tolist() == [3] * 4


def test_threads_share_the_stream_with_ops_on_cpu_tensors():
    totals = {}

    def count(name):
        x = torch.zeros(3, device="vulkan")
        for step in range(200):
            x += 1
            if step % 20 == 0:
                torch.vulkan.Event().record()
                gpuops.quantize_pack_int8(torch.ones(4, 8))
        totals[name] = x.sum().item()

    threads = [threading.Thread(target=count, args=[name]) for name in range(3)]
    for thread in threads:
        thread.start()
    count("main")
    for thread in threads:
        thread.join()
    assert list(totals.values()) == [600] * 4


def test_an_op_without_a_kernel_runs_on_the_cpu_is_counted_and_warns_once(fallback):
    x = torch.rand(3, 4) + 1
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [x.to("vulkan").digamma() for _ in range(3)]
    assert torch.equal(results[0].cpu(), x.digamma()) and results[0].device.type == "vulkan"
    assert torch.vulkan.fallbacks()["aten::digamma"] == 3
    assert ["aten::digamma" in str(warning.message) for warning in caught] == [True]


def test_the_fallback_writes_through_views_and_takes_other_dtypes(fallback):
    x = torch.rand(4, 6, dtype=torch.float64)
    moved = x.to("vulkan")
    for tensor in (x, moved):
        tensor.t()[1::2].mul_(1 + 2**-40)
    assert torch.equal(moved.cpu(), x)


def test_the_fallback_can_be_forbidden():
    with pytest.raises(NotImplementedError, match=r"aten::add .*float64.*GPUOPS_FALLBACK=error"):
        torch.ones(1, dtype=torch.float64, device="vulkan") + 1


@pytest.mark.parametrize("reduce", [torch.sum, torch.argmax, lambda x: x.view(64, -1).var(1)])
def test_a_long_reduction_is_cut_into_submissions(tune, reduce):
    x = torch.randn(2**20)
    on_device = x.to("vulkan")
    whole = reduce(on_device).cpu()
    tune({"submission_flops": 2**22})
    before = gpuops.stats()["submissions"]
    assert torch.equal(reduce(on_device).cpu(), whole)
    assert gpuops.stats()["submissions"] - before > 4
    torch.testing.assert_close(whole, reduce(x), rtol=1e-4, atol=1e-3)


def test_more_elements_than_any_op_could_finish_are_refused():
    with pytest.raises(RuntimeError, match=r"at most 2\^40 elements"):
        torch.ones(1, device="vulkan").expand(2**41).sum()
