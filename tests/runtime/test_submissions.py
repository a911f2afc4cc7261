"""Work is cut into submissions that a slow GPU finishes before its watchdog fires."""

import pytest
import torch
from placement import Counted, call_in_new_process, same_bits

import gpuops
from gpuops import _C


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_wide_product_is_cut_by_columns_and_keeps_its_bits(dtype, tune):
    a, b = torch.randn(5, 64).to(dtype), torch.randn(1000, 64).to(dtype).t()
    whole = torch.ops.gpuops._matmul(a, b)
    tune({"submission_flops": 2 * 16 * 64 * 200})
    with Counted() as grown:
        pieces = torch.ops.gpuops._matmul(a, b)
    assert grown["dispatches"] >= 4 and grown["submissions"] >= 4
    assert same_bits(pieces, whole)


@pytest.mark.kernel
def test_a_wide_int8_product_is_cut_by_columns_and_keeps_its_bits(tune):
    x, bias = torch.randn(20, 64), torch.randn(1000)
    weight = gpuops.quantize_pack_int8(gpuops.resident(torch.randn(1000, 64)))
    whole = gpuops.int8_linear(x, weight, bias)
    tune({"submission_flops": 2 * 20 * 64 * 200})
    with Counted() as grown:
        pieces = gpuops.int8_linear(x, weight, bias)
    assert grown["submissions"] >= 4
    assert same_bits(pieces, whole)


def measure_once():
    _C.set_tuning("measure_speed", 1)
    weight = gpuops.quantize_pack_int8(gpuops.resident(torch.ones(2048, 4096)))

    def probes(rows):
        with gpuops.profile() as profile:
            result = gpuops.int8_linear(torch.ones(rows, 4096), weight)
        torch.testing.assert_close(gpuops.to_host(result), torch.full((rows, 2048), 4096.0))
        return sum(kernel.name == "speed_probe" for kernel in profile.kernels)

    assert probes(8) == 0
    assert probes(260) >= 2
    assert probes(260) == 0


def test_the_speed_is_measured_once_and_only_for_large_work():
    call_in_new_process(measure_once)
