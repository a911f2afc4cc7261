"""`set_per_process_memory_fraction` and `memory_summary`."""

import re

import pytest
import torch
from placement import call_in_new_process

import gpuops.device  # noqa: F401

MIB = 2**20


def of_size(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="vulkan")


def allow(mib):
    """Limits the process to so many MiB more than it holds. Returns the limit in bytes."""
    total = torch.vulkan.mem_get_info()[1]
    most = torch.vulkan.memory_reserved() + mib * MIB
    torch.vulkan.set_per_process_memory_fraction((most + 0.5) / total)
    return most


def the_limit_frees_the_cache_and_then_raises():
    kept = torch.zeros(4, device="vulkan").add_(3)
    most = allow(100)
    torch.vulkan.reset_peak_memory_stats()
    for size in (70, 80, 100):
        of_size(size).zero_()
    with pytest.raises(torch.OutOfMemoryError) as raised:
        of_size(102)
    assert torch.vulkan.max_memory_reserved() == most
    assert re.search(
        r"set_per_process_memory_fraction\(0\.\d+\) limits this process to [\d.]+ [MG]iB, which "
        r"leaves 100\.00 MiB where 102\.00 MiB are needed\. Raise the fraction",
        str(raised.value),
    )
    assert kept.add_(1).tolist() == [4] * 4
    torch.vulkan.set_per_process_memory_fraction(1.0)
    assert of_size(102).fill_(2)[-1].item() == 2


def the_free_bytes_are_what_the_limit_leaves():
    total = torch.vulkan.mem_get_info()[1]
    allow(200)
    assert torch.vulkan.mem_get_info() == (200 * MIB, total)
    held = [of_size(80)]
    assert torch.vulkan.mem_get_info() == (120 * MIB, total)
    held.append(of_size(120))
    assert torch.vulkan.mem_get_info() == (0, total)


def tensors_outlive_a_limit_below_them():
    kept = of_size(80).fill_(7)
    of_size(80)  # stays in the cache
    torch.vulkan.set_per_process_memory_fraction(0.0, "vulkan:0")
    assert torch.vulkan.get_per_process_memory_fraction() == torch.vulkan.mem_get_info()[0] == 0
    with pytest.raises(torch.OutOfMemoryError, match="limits this process to 0 bytes"):
        of_size(80)
    assert kept.add_(1)[-1].item() == 8


@pytest.mark.parametrize(
    "check",
    [
        the_limit_frees_the_cache_and_then_raises,
        the_free_bytes_are_what_the_limit_leaves,
        tensors_outlive_a_limit_below_them,
    ],
)
def test_the_limit_in_a_new_process(check):
    """Gaps in the buffers that other tests still hold would serve tensors, whatever the limit."""
    call_in_new_process(check)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1.5,), ValueError, "from 0 to 1, got 1.5"),
        ((-0.1,), ValueError, "from 0 to 1"),
        ((float("nan"),), ValueError, "from 0 to 1"),
        (("0.5",), TypeError, "expected a float, got str"),
        ((0.5, "cpu"), ValueError, "expected a vulkan device"),
        ((0.5, 99), ValueError, "vulkan:99 does not exist"),
    ],
)
def test_a_bad_fraction_or_device_changes_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        torch.vulkan.set_per_process_memory_fraction(*arguments)
    assert torch.vulkan.get_per_process_memory_fraction() == 1


def cells(summary):
    lines = [line.strip("|").split("|") for line in summary.splitlines()]
    return [[cell.strip() for cell in line] for line in lines if len(line) == 5]


def summarize_a_new_process():
    assert cells(torch.vulkan.memory_summary())[1] == ["Allocated memory", *["0 B"] * 4]
    held = [of_size(0.5), of_size(20)]
    of_size(30)
    torch.vulkan.empty_cache()
    torch.vulkan.set_per_process_memory_fraction(64 * MIB / torch.vulkan.mem_get_info()[1])
    with pytest.raises(torch.OutOfMemoryError):
        of_size(50)

    summary = torch.vulkan.memory_summary(held[0].device)
    assert f"vulkan:0 ({torch.vulkan.get_device_name()})" in summary
    assert "Limit: 64.00 MiB | OOMs: 1" in summary
    assert len({len(line) for line in summary.splitlines()}) == 1
    table = [
        ["Metric", "Cur Usage", "Peak Usage", "Tot Alloc", "Tot Freed"],
        ["Allocated memory", "20.50 MiB", "50.50 MiB", "50.50 MiB", "30.00 MiB"],
        ["from large pool", "20.00 MiB", "50.00 MiB", "50.00 MiB", "30.00 MiB"],
        ["from small pool", "512.00 KiB", "512.00 KiB", "512.00 KiB", "0 B"],
        ["GPU reserved memory", "22.00 MiB", "52.00 MiB", "52.00 MiB", "30.00 MiB"],
        ["from large pool", "20.00 MiB", "50.00 MiB", "50.00 MiB", "30.00 MiB"],
        ["from small pool", "2.00 MiB", "2.00 MiB", "2.00 MiB", "0 B"],
        ["Allocations", "2", "3", "3", "1"],
        ["from large pool", "1", "2", "2", "1"],
        ["from small pool", "1", "1", "1", "0"],
        ["GPU reserved segments", "2", "3", "3", "1"],
        ["from large pool", "1", "2", "2", "1"],
        ["from small pool", "1", "1", "1", "0"],
    ]
    assert cells(summary) == table
    assert cells(torch.vulkan.memory_summary(abbreviated=True)) == [table[0], *table[1::3]]

    torch.vulkan.reset_peak_memory_stats()
    torch.accelerator.reset_accumulated_memory_stats()
    allocated = cells(torch.vulkan.memory_summary())[1]
    assert allocated == ["Allocated memory", "20.50 MiB", "20.50 MiB", "0 B", "0 B"]


def test_the_summary_counts_blocks_and_buffers():
    call_in_new_process(summarize_a_new_process, GPUOPS_VALIDATE=None, GPUOPS_TUNE=None)
