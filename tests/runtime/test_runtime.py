"""Devices, profiles, first use and the command line."""

import os
import re

import pytest
import torch
from int8_reference import check_packed
from loss_reference import problem
from placement import Counted, run_python

import gpuops
from gpuops import _C, _native

FIRST_OP = "import torch, gpuops; gpuops.quantize_pack_int8(torch.ones(1, 4))"


@pytest.mark.kernel
def test_validation_layer_listens_exactly_when_asked_for():
    asked = os.environ.get("GPUOPS_VALIDATE")
    _C.provoke_validation()
    heard = " ".join(_C.take_validation_messages())
    assert ("VkBufferCreateInfo" in heard) == (asked == "1")
    assert bool(re.search("WRITE.AFTER.WRITE", heard)) == (asked == "1")
    assert ("out of bounds" in heard.lower()) == (asked == "gpu")


def test_import_touches_neither_vulkan_nor_cuda():
    result = run_python("""
        import torch, gpuops
        gpuops.stats(), gpuops.synchronize(), gpuops.empty_cache()
        assert not gpuops.is_resident(torch.ones(1)) and not torch.cuda.is_initialized()
        assert "libvulkan" not in open("/proc/self/maps").read()
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("environment", "advice"),
    [
        ({"VK_DRIVER_FILES": "none.json", "VK_ADD_DRIVER_FILES": None}, "mesa-vulkan-drivers"),
        ({"GPUOPS_DEVICE": "no such card"}, "matches no usable device. Vulkan lists 0: "),
        ({"GPUOPS_DISABLE": "typo"}, "the features are: unified_memory host_import"),
    ],
)
def test_first_op_explains_a_bad_environment(environment, advice):
    result = run_python(FIRST_OP, **environment)
    assert result.returncode == 1 and advice in result.stderr


def test_software_driver_is_announced_once():
    result = run_python(f"{FIRST_OP}; {FIRST_OP}", GPUOPS_DEVICE=None)
    software_only = all(device.kind == "software" for device in gpuops.devices())
    assert result.stderr.count("found no GPU") == software_only


def test_device_by_part_of_its_name():
    device = gpuops.current_device()
    code = "import gpuops; print(gpuops.current_device().name)"
    assert run_python(code, GPUOPS_DEVICE=device.name[1:].upper()).stdout.strip() == device.name


def test_forked_child_gets_an_error_that_names_spawn():
    result = run_python(f"""
        {FIRST_OP}
        import os
        kept = gpuops.resident(torch.ones(4))
        if os.fork() == 0:
            del kept
            try:
                {FIRST_OP}
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """)
    assert result.returncode == 0 and "spawn" in result.stdout


def test_another_torch_version_is_refused():
    _native.check_torch_version("2.13.0+cpu", "2.13.1+cu130")
    with pytest.raises(ImportError, match=r"built for torch 2\.13\.0, but torch 2\.14\.0.*Rebuild"):
        _native.check_torch_version("2.13.0", "2.14.0")


def test_set_device():
    result = run_python("""
        import gpuops, pytest, torch
        index = gpuops.current_device().index
        tensor = gpuops.resident(torch.ones(3))
        with pytest.raises(RuntimeError, match="1 resident tensors are alive"):
            gpuops.set_device(index)
        with pytest.raises(IndexError, match="got 99"):
            gpuops.set_device(99)
        del tensor
        for device in gpuops.devices():
            if device.usable:
                gpuops.set_device(device.index)
                assert gpuops.current_device() == device
                assert gpuops.to_host(gpuops.resident(torch.ones(999))).sum() == 999
    """)
    assert result.returncode == 0, result.stderr


def test_profile_and_stats_see_every_dispatch(place):
    logits, target = (place(t) for t in problem((32, 500)))
    with Counted() as grown, gpuops.profile() as outer:
        gpuops.fused_cross_entropy_(logits, target)
        with gpuops.profile() as inner:
            gpuops.quantize_pack_int8(logits)
    names = [kernel.name for kernel in outer.kernels]
    assert names[:4] == ["cross_entropy_targets", "cross_entropy", "sum", "quantize_pack_int8"]
    assert inner.kernels == outer.kernels[3:]
    assert all(kernel.gpu_us > 0 for kernel in outer.kernels)
    assert grown["dispatches"] == len(names) and grown["submissions"] == 2


def test_pipelines_are_bounded(tune):
    x = torch.randn(3, 40)
    tune({"max_pipelines": 1})
    with Counted() as grown:
        for coop_k in (20, 28, 20):
            check_packed(gpuops.quantize_pack_int8(x, coop_k=coop_k), x, coop_k=coop_k)
    assert grown["pipelines"] == grown["dispatches"]
