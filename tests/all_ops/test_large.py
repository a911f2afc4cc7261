"""Tensors past 2^31 and 2^32 elements. Run with --large; needs about 30 GB of memory."""

import pytest
import torch
from int8_reference import check_packed
from loss_reference import FORMS, assert_gradient, assert_loss, problem, reference
from placement import host, same_bits

import gpuops

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch's own copy|copying large CUDA)")
PERIOD = 100


@pytest.fixture(autouse=True)
def release_memory():
    yield
    gpuops.empty_cache()
    torch.cuda.empty_cache()


def repeated(place, block, times):
    tensor = block.to(place.device).expand(times, *block.shape)
    return place(tensor).flatten(0, 1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [43_000, 86_000])
def test_loss(place, form, rows):
    values, target = problem((PERIOD, 50257), torch.bfloat16)
    logits, targets = (repeated(place, t, rows // PERIOD) for t in (values, target))
    loss = FORMS[form](logits.requires_grad_(form == "safe"), targets, reduction="none")
    expected = reference(values, target, reduction="none")
    gradient = torch.autograd.grad(loss.sum(), logits)[0] if form == "safe" else logits
    for first in (0, 42_700, rows - 600, rows - PERIOD):
        assert_loss(loss[first : first + PERIOD], expected)
        assert_gradient(gradient[first : first + PERIOD], expected)


@pytest.mark.parametrize("input_pos", [1_099_998, torch.tensor([5, 1_099_998])])
def test_cache(place, input_pos):
    cache = repeated(place, torch.zeros(1, 1, 16, 128, dtype=torch.int8), 2_200_000)
    cache = cache.view(2, 1_100_000, 16, 128)
    value = torch.randint(1, 128, (2, 2, 16, 128), dtype=torch.int8)
    position = place(input_pos) if isinstance(input_pos, torch.Tensor) else input_pos
    gpuops.kv_cache_update(cache, place(value), position)
    assert same_bits(cache[1, -2:], value[1]) and not host(cache[1, -9:-2]).any()


def test_quantize(place):
    block = torch.randn(64, 65536).bfloat16()
    packed = gpuops.quantize_pack_int8(repeated(place, block, 1025))
    assert packed.data.numel() > 2**32
    last = (packed.data[-1:], packed.partial_sums[:, -64:], packed.scale[-64:], packed.offset[-64:])
    check_packed(gpuops.PackedInt8(*last, packed.columns), block)
