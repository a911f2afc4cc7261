"""Long jobs: resources level off, and repeats give the same bits."""

import gc
import os
import random

import pytest
import torch
from every_op import OPS
from placement import PLACEMENTS, bits, call_in_new_process

import gpuops

pytestmark = pytest.mark.filterwarnings("ignore:.*torch's own copy")
MIB = 2**20
ROWS, WIDTH = 8, 4096


def resources():
    gc.collect()
    gpuops.synchronize()
    with open("/proc/self/statm") as statm, open("/proc/self/maps") as maps:
        return gpuops.stats() | {
            "process_bytes": int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE"),
            "mappings": len(maps.readlines()),
            "descriptors": len(os.listdir("/proc/self/fd")),
        }


def call_each_op(place, rows, width):
    """Returns the number of calls."""
    x = place(torch.ones(rows, width)).requires_grad_()
    target = torch.zeros(rows, dtype=torch.long, device=place.device)
    gpuops.fused_cross_entropy(x * 1, target).backward()
    gpuops.linear_cross_entropy(x[:, :16], x[:, 16:32], target).backward()
    x = x.detach()
    packed = gpuops.quantize_pack_int8(x)
    gpuops.dequantize_int8(packed)
    gpuops.int8_linear(x[:1], packed)
    cache = place(torch.zeros(rows, width // 16, 1, 16))
    token = x[:, None, None, :16]
    gpuops.kv_cache_update(cache, token, target)
    gpuops.kv_cache_update(cache.char(), token, 0, scales=cache[..., 0].clone())
    gpuops.cached_attention(token, cache, cache, width // 16 - 1)
    gpuops.fused_cross_entropy_(x, target)
    gpuops.to_host(x)
    return 10


def level_off(calls):
    places = list(PLACEMENTS.values())
    choose = random.Random(0)

    def run(count):
        while count > 0:
            # Widths within one power of two share their kernels, which a short run needs.
            width = choose.randint(32 if calls > 10_000 else WIDTH // 2 + 64, WIDTH)
            count -= call_each_op(choose.choice(places), choose.randint(1, ROWS), width)
        return resources()

    for place in places:
        call_each_op(place, ROWS, WIDTH)
    settled, final = run(calls // 2), run(calls // 2)
    grown = {name: final[name] - settled[name] for name in final}
    print(f"after {calls // 2} calls: {settled}\ngrowth in as many more: {grown}")
    assert grown["submissions"] >= calls // 4
    assert grown["descriptors"] == grown["bytes_allocated"] == 0
    assert grown["pipelines"] <= settled["pipelines"] // 10  # a rare variant may come late
    assert grown["bytes_reserved"] <= 2 * MIB and grown["mappings"] <= 16
    assert grown["process_bytes"] <= 8 * MIB


def test_resources_level_off_under_changing_shapes(request):
    calls = 100_000 if request.config.getoption("--large") else 2000
    # A process of its own, since the validation layer and other tests have memory of theirs.
    print(call_in_new_process(level_off, calls, GPUOPS_VALIDATE=None))


@pytest.mark.parametrize("op", OPS)
def test_repeats_give_the_same_bits(op, place):
    # On a GPU, rows long enough to be shared between workgroups, and enough for them to race.
    software = gpuops.current_device().kind == "software"
    case = OPS[op](9, 2000) if software else OPS[op](96, 20_000)
    first = [bits(result) for result in case.run(place)]
    inputs = case.placed(place)
    for _ in range(3 if software else 200):
        for name in case.written:
            inputs[name].copy_(case.inputs[name])
        assert all(map(torch.equal, map(bits, case.call(**inputs)), first))


@pytest.mark.parametrize("op", ["linear_cross_entropy", "cached_attention", "int8_linear"])
def test_repeats_of_the_matrix_kernels_give_the_same_bits(op, place):
    """These shapes in float16 take cooperative matrices where the device has them."""
    software = gpuops.current_device().kind == "software"
    rows = 40 if software else 512
    x = place(torch.randn(rows, 256).half())
    target, weight = place(torch.arange(rows)), gpuops.quantize_pack_int8(x)
    tokens = x.view(1, rows, 8, 32)

    def head_gradient():
        head = x.detach().requires_grad_()
        return torch.autograd.grad(gpuops.linear_cross_entropy(x / 16, head, target), head)[0]

    call = {
        "linear_cross_entropy": head_gradient,
        "cached_attention": lambda: gpuops.cached_attention(tokens, tokens, tokens, 0),
        "int8_linear": lambda: gpuops.int8_linear(x, weight),
    }[op]
    first = bits(call())
    assert first.view(torch.half).isfinite().all() and first.any()
    assert all(torch.equal(bits(call()), first) for _ in range(3 if software else 200))
