"""What only a new process shows: the import, a faulty driver, several devices, forks and exits."""

import os
import signal
import threading

import pytest
import torch
from faulty_driver import LOSSES, FaultyDriver, faults
from placement import call_in_new_process, run_python
from two_devices import environment_with_two_devices

import gpuops.device  # noqa: F401  # for the functions that run in a new process

MIB = 2**20


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return FaultyDriver(tmp_path_factory.mktemp("faulty_driver"))


def test_gpuops_alone_registers_nothing_and_the_device_may_come_after_a_backward():
    result = run_python(
        """
        import torch, gpuops
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
        assert not hasattr(torch, "vulkan")
        assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::add.Tensor", "PrivateUse1")
        torch.ones(1, requires_grad=True).sum().backward()
        import gpuops.device
        x = torch.ones(2, device="vulkan", requires_grad=True)
        (x * 3).sum().backward()
        assert x.grad.tolist() == [3, 3]
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor(1).submit((x * 3).sum().backward).result()
        assert x.grad.tolist() == [6, 6]
        """
    )
    assert result.returncode == 0, result.stderr


def test_the_hosts_cache_can_be_emptied_before_anything_is_pinned():
    result = run_python(
        """
        import torch, gpuops.device
        empty = getattr(torch.accelerator, "empty_host_cache", torch.accelerator.empty_cache)
        torch.ones(1, device="vulkan")
        empty()
        pinned = torch.ones(3).pin_memory()
        empty()
        assert pinned.is_pinned() and pinned.to("vulkan").tolist() == [1, 1, 1]
        """
    )
    assert result.returncode == 0, result.stderr


def test_the_device_without_its_import_says_what_to_import():
    result = run_python(
        """
        import torch, gpuops.hf
        torch.ones(1, requires_grad=True).sum().backward()
        try:
            torch.nn.Linear(1, 1).to("vulkan")
        except RuntimeError as error:
            print(error)
        import gpuops.device
        assert torch.ones(2).to("vulkan").sum().item() == 2
        """
    )
    assert "`import gpuops.device`" in result.stdout and result.returncode == 0, result.stderr


@pytest.mark.parametrize("backend", ["xpu", "backends.mps"])
def test_the_import_warns_beside_another_accelerator(backend):
    result = run_python(
        f"import torch; torch.{backend}.is_available = lambda: True; import gpuops.device"
    )
    assert f"backward on {backend[-3:].upper()} tensors fails" in result.stderr


def test_without_a_driver_the_device_is_unavailable_and_says_why():
    result = run_python(
        """
        import torch, gpuops.device
        assert not torch.vulkan.is_available()
        torch.manual_seed(0)
        torch.ones(1, requires_grad=True).sum().backward()
        print("the CPU works")
        torch.ones(1, device="vulkan")
        """,
        VK_DRIVER_FILES="/no/such/driver.json",
        VK_ADD_DRIVER_FILES=None,
    )
    assert "the CPU works" in result.stdout and "software driver lavapipe" in result.stderr


def lose_the_device(loss):
    x = torch.ones(3, device="vulkan")
    assert x.sum().item() == 3
    faults(loss=loss)
    for use in (lambda: (x + 1).cpu(), lambda: x + 1, torch.vulkan.synchronize):
        with pytest.raises(RuntimeError, match="device lost"):
            use()


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_device_raises_from_then_on(driver, loss):
    driver.run(lose_the_device, LOSSES[loss], validated=False)


def fail_one_call_after_another():
    """A failure either leaves the earlier results whole, or is raised at every later read."""
    x = torch.zeros(3, device="vulkan")
    done = 0
    for successes in range(30):
        faults(successes=successes, failures=2)
        try:
            for _ in range(3):
                x += 1
                done += 1
                torch.zeros(9 * MIB, dtype=torch.uint8, device="vulkan")
                torch.vulkan.empty_cache()
        except RuntimeError as error:
            assert "memory" in str(error)
        faults(failures=0)
        try:
            assert x.tolist() == [done] * 3
        except RuntimeError as error:
            assert "never ran" in str(error)
            return


def test_a_driver_out_of_memory_loses_no_result_without_a_word(driver):
    driver.run(fail_one_call_after_another, validated=False)


def load_a_model_larger_than_an_allocation(folder):
    faults(max_allocation_bytes=16 * MIB)
    import transformers

    config = transformers.GPT2Config(n_embd=256, n_layer=8, n_head=4, vocab_size=999)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(folder)
    tokens = torch.arange(8)[None]
    for device_map in ("vulkan", "auto"):
        loaded = transformers.GPT2LMHeadModel.from_pretrained(folder, device_map=device_map)
        assert {parameter.device.type for parameter in loaded.parameters()} == {"vulkan"}
        torch.testing.assert_close(loaded(tokens.to("vulkan")).logits.cpu(), model(tokens).logits)


def test_from_pretrained_loads_a_model_larger_than_one_allocation(driver, tmp_path):
    driver.run(load_a_model_larger_than_an_allocation, str(tmp_path))


def use_two_devices():
    assert torch.vulkan.device_count() >= 2
    first = torch.arange(4.0, device="vulkan:0", requires_grad=True)
    second = first.to("vulkan:1") * 2
    second.square().sum().backward()
    assert second.device.index == 1 and first.grad.tolist() == [0, 8, 16, 24]
    with pytest.raises(RuntimeError, match="vulkan:0 and vulkan:1"):
        first + second
    with torch.vulkan.device(1):
        before = torch.vulkan.memory_allocated(0)
        drawn = torch.rand(3, device="vulkan")
        assert drawn.device.index == 1 and torch.vulkan.memory_allocated(0) == before
    assert torch.vulkan.current_device() == 0
    with pytest.raises(RuntimeError, match="use DistributedDataParallel"):
        torch.nn.DataParallel(torch.nn.Identity())(first)


def test_two_devices_keep_their_own_tensors(tmp_path):
    environment = environment_with_two_devices(tmp_path)
    call_in_new_process(use_two_devices, GPUOPS_DEVICE=None, CUDA_VISIBLE_DEVICES="", **environment)


def interrupt_work_in_flight():
    x = torch.zeros(4 * MIB, device="vulkan")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    issued = 0
    with pytest.raises(KeyboardInterrupt):
        while True:
            x += 1
            issued += 1
            if issued % 100 == 0:
                torch.vulkan.synchronize()
    assert x.min().item() == x.max().item() in (issued, issued + 1)


def test_ctrl_c_loses_no_op_that_was_issued():
    call_in_new_process(interrupt_work_in_flight)


def test_exiting_with_work_in_flight_is_clean():
    result = run_python(
        """
        import threading, torch, gpuops.device
        def work():
            x = torch.zeros(2**20, device="vulkan", requires_grad=True)
            while True:
                x.sin().sum()
        threading.Thread(target=work, daemon=True).start()
        kept = torch.zeros(2**22, device="vulkan", requires_grad=True)
        for _ in range(100):
            kept.exp().sum().backward()
        """
    )
    assert result.returncode == 0, result.stderr


def test_a_loader_forks_workers_and_pins_while_the_device_is_in_use():
    total = torch.zeros(3, device="vulkan", requires_grad=True)
    total.sum().backward()
    data = torch.utils.data.TensorDataset(torch.arange(60.0).view(20, 3))
    loader = torch.utils.data.DataLoader(data, 4, shuffle=True, num_workers=2, pin_memory=True)
    for (batch,) in loader:
        assert batch.is_pinned()
        total = total + batch.to("vulkan", non_blocking=True).sum(0)
    assert total.tolist() == [570, 590, 610]
