"""A driver that runs out of memory, loses the device, lacks a feature or has small limits.

The layer must be there before Vulkan starts, so each test calls a function in a new process.
"""

import itertools
from contextlib import suppress

import pytest
import torch
from every_op import OPS, every_case
from faulty_driver import LOSSES, FaultyDriver, faults
from placement import PLACEMENTS, Counted

import gpuops
from gpuops import _C

MIB = 2**20
PLAIN = PLACEMENTS["plain"]
# With it, lavapipe takes a discrete GPU's routes.
DISCRETE = {"GPUOPS_DISABLE": "unified_memory"}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return FaultyDriver(tmp_path_factory.mktemp("faulty_driver"))


def may_be_left_to_torch(name, place):
    return name == "resident" or (name == "kv_cache_update" and place == PLACEMENTS.get("cuda"))


def fail_each_call_in_turn(case, place, failures):
    """Returns how many of the runs raised."""
    raised = 0
    for successes in itertools.count():
        results = None
        gpuops.empty_cache()
        inputs = case.placed(place)
        allocated = gpuops.stats()["bytes_allocated"]
        switches = faults(successes=successes, failures=failures)
        with suppress(torch.OutOfMemoryError):
            results = case.call(**inputs)
        struck = switches.failures < failures
        faults(failures=0)
        if results is None:
            raised += 1
            assert place.device == "cuda" or gpuops.stats()["bytes_allocated"] == allocated
            assert switches.live_imports == 0
        else:
            case.check(*results)
        if not struck:
            return raised


def fail_every_call(width, device):
    # First of all the device itself cannot be opened.
    faults(failures=1000)
    with pytest.raises(torch.OutOfMemoryError, match="gpuops"):
        gpuops.resident(torch.ones(1))
    faults(failures=0)

    places = [place for place in PLACEMENTS.values() if place.device == device]
    for (name, make), place in itertools.product(OPS.items(), places):
        case = make(9, width)
        raised = fail_each_call_in_turn(case, place, 1000)
        assert raised > 0 or may_be_left_to_torch(name, place), name
        # A single failure is mostly survived, by trying again.
        assert fail_each_call_in_turn(case, place, 1) <= raised // 2, name
    if device == "cpu":
        exhaust_the_memory()
        fail_midway()


def exhaust_the_memory():
    """What one pool has cached is freed for another."""
    gpuops.empty_cache()
    gpuops.resident(torch.empty(64 * MIB, dtype=torch.uint8))
    switches = faults()
    full = switches.memory_bytes = switches.bytes_allocated
    OPS["fused_cross_entropy"]().run(PLAIN)
    assert switches.bytes_allocated < full - 32 * MIB
    with pytest.raises(torch.OutOfMemoryError, match=f"tried to allocate {128 * MIB} bytes"):
        gpuops.resident(torch.empty(128 * MIB, dtype=torch.uint8))
    for case in every_case():
        case.run(PLAIN)
    faults(memory_bytes=0)


def fail_midway():
    """Half-written logits must never be taken for whole ones."""
    _C.set_tuning("submission_bytes", 4096)
    leaf, target = torch.randn(64, 100, requires_grad=True), torch.zeros(64).long()
    expected = torch.autograd.grad(torch.nn.functional.cross_entropy(leaf.double(), target), leaf)

    loss = gpuops.fused_cross_entropy(leaf * 1, target)
    faults(successes=8, failures=1000)
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    faults(failures=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    logits = leaf * 1
    square = logits.square().sum()
    faults(successes=8, failures=1000)
    with pytest.raises(torch.OutOfMemoryError):
        gpuops.fused_cross_entropy_(logits, target)
    faults(failures=0)
    assert not torch.equal(logits, leaf)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.backward()

    loss = gpuops.fused_cross_entropy(leaf * 1, target)
    torch.testing.assert_close(torch.autograd.grad(loss, leaf), expected)


@pytest.mark.parametrize(("width", "environment"), [(2000, {}), (50, DISCRETE)], ids=str)
def test_out_of_memory_at_every_call(driver, width, environment, device):
    # The validation layer takes a failed submission for a pending one.
    driver.run(fail_every_call, width, device, validated=False, **environment)


def lose_the_device(loss, device):
    place = PLACEMENTS["plain" if device == "cpu" else "cuda"]
    cases = every_case()
    inputs = [case.placed(place) for case in cases]
    kept = gpuops.resident(torch.ones(5, device=device))
    logits = torch.randn(64, 30_000, device=device)
    target = torch.zeros(64, device=device).long()
    _C.set_tuning("submission_bytes", MIB)

    switches = faults(submissions=3, loss=LOSSES[loss])
    lost = pytest.raises(RuntimeError, match=r"device lost.*restart the process")
    with lost:
        gpuops.fused_cross_entropy_(logits, target)
        assert device == "cuda"
        torch.cuda.synchronize()  # its stream waits for kernels that will never run
        gpuops.synchronize()
    assert switches.live_imports == 0
    for case, placed in zip(cases[:-1], inputs, strict=False):
        with lost:
            case.call(**placed)
    with lost:
        gpuops.synchronize()
    assert gpuops.is_resident(kept)


@pytest.mark.parametrize("loss", LOSSES)
def test_device_loss(driver, loss, device):
    # The validation layer would itself wait for the submissions that were dropped.
    assert "Traceback" not in driver.run(lose_the_device, loss, device, validated=False)


def lack_a_required_feature():
    faults(hide_int64=1, hide_host_pointers=1)
    assert not any("host_import" in device.features for device in gpuops.devices())
    assert not any(device.usable for device in gpuops.devices())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"no usable.*lacks.*shaderInt64.*Install"):
            gpuops.quantize_pack_int8(torch.ones(1, 4))


def test_first_op_names_a_missing_feature(driver):
    driver.run(lack_a_required_feature, GPUOPS_DEVICE=None)


def keep_within_small_limits():
    faults(max_allocation_bytes=8 * MIB, max_allocations=24, max_grid_width=7)
    faults(max_shared_bytes=16 * 1024, max_threads=128)

    # Each op's largest tensor is beyond one allocation.
    for name, make in OPS.items():
        if not name.startswith(("cached_attention", "resident")):
            with Counted() as grown:
                make(768, 3000).run(PLAIN)
            assert grown["submissions"] > 1, name

    _C.set_tuning("submission_bytes", 20_000)
    _C.set_tuning("submission_flops", 500_000)  # which is what cuts a matrix product
    for (name, make), place in itertools.product(OPS.items(), PLACEMENTS.values()):
        case = make(200, 120)
        inputs = case.placed(place)
        with Counted() as grown:
            results = case.call(**inputs)
        is_torchs_product = (name, place.device) == ("int4_linear", "cuda")  # past 16 rows
        if not (is_torchs_product or may_be_left_to_torch(name, place)):
            assert grown["submissions"] > 2, name
        case.check(*results)

    held = []
    with pytest.raises(torch.OutOfMemoryError):
        for _ in range(25):
            held.append(gpuops.resident(torch.ones(5 * MIB, dtype=torch.uint8)))
    assert len(held) > 12
    held.clear()

    faults(refuse_imports=1)
    for case in every_case(9, 3000):
        case.run(PLAIN)
    OPS["kv_cache_update"](768, 3000).run(PLAIN)


def test_the_least_limits_that_vulkan_allows_and_less(driver):
    driver.run(keep_within_small_limits)


def differentiate_rows_beyond_one_allocation():
    faults(max_allocation_bytes=8 * MIB)
    linear = torch.nn.Linear(3000, 20)
    for kind in (gpuops.nn.Int8Linear, gpuops.nn.Int4Linear):
        layer, x = kind.from_float(linear), torch.randn(768, 3000, requires_grad=True)
        upstream = torch.randn(768, 20)
        layer(x).backward(upstream)
        expected = upstream.double() @ gpuops.to_host(layer.dequantize()).double()
        torch.testing.assert_close(x.grad.double(), expected, rtol=1e-5, atol=1e-6)


def test_a_quantized_layer_has_a_gradient_larger_than_one_allocation(driver):
    driver.run(differentiate_rows_beyond_one_allocation)
