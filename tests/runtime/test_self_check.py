"""The cases of `python -m gpuops`, and how tightly it compares."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import gpuops
from gpuops._selfcheck import CASES
from gpuops._selfcheck.comparison import Comparison


@pytest.mark.parametrize("broken", [False, True])
def test_command_line_self_check(broken):
    environment = os.environ | ({"GPUOPS_DEVICE": "no such card"} if broken else {})
    command = [sys.executable, "-m", "gpuops", "--only", "kv_cache_update"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == broken, result.stdout + result.stderr
    assert gpuops.current_device().name in result.stdout
    assert ("GPUOPS_DEVICE" if broken else "kv_cache_update: ok") in result.stdout + result.stderr


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if not (case.model_size or case.needs_device)]
)
def test_each_case_passes(name, device):
    assert [fault for each in CASES[name].run(device)() for fault in each.faults()] == []


def test_every_public_op_has_a_case():
    """`make test-vendors` compiles what the cases choose, so this also keeps that complete."""
    registered = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    ops = {name.partition(".")[0] for space, _, name in registered if space == "gpuops"}
    public = {name for name in ops if not name.startswith("_")}
    without_kernels_of_their_own = {"to_host", "is_resident"}
    assert public - {case.op for case in CASES.values()} == without_kernels_of_their_own


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("op", ["fused_cross_entropy", "fused_cross_entropy_"])
def test_a_truncated_gradient_is_caught(op, dtype):
    _, gradient = CASES[f"{op} upstream=1.0 dtype={dtype} shape=(40,50)"].run("cpu")()
    rounded = gradient.exact.to(gradient.result.dtype)
    toward_zero = torch.nextafter(rounded, torch.zeros_like(rounded))
    truncated = torch.where(rounded.abs() > gradient.exact.abs(), toward_zero, rounded)
    assert replace(gradient, result=rounded).faults() == []
    assert "biased" in replace(gradient, result=truncated).faults()[-1]


@pytest.mark.parametrize("wrong", [1 + 2**-22, torch.nan, torch.inf])
def test_one_wrong_element_is_caught(wrong):
    result = torch.tensor([1, wrong, 1])
    [fault] = Comparison("x", result, torch.ones(3, dtype=torch.float64)).faults()
    assert "1 of 3 places" in fault and "at [1]" in fault
