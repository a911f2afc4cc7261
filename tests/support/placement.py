"""The places where a tensor can live, and helpers that hide the difference."""

import inspect
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import torch

import gpuops
from gpuops import _C

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
EXPANDABLE = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")


@dataclass(frozen=True)
class Placement:
    device: str
    resident: bool

    def __call__(self, tensor):
        """A differentiable copy that nothing else refers to."""
        moved = tensor.to(self.device, copy=True)
        return gpuops.resident(moved) if self.resident else moved

    @property
    def in_place(self):
        """Whether kernels address even small tensors here without a copy."""
        return self.resident or (self.device == "cuda" and EXPANDABLE)


PLACEMENTS = {"plain": Placement("cpu", False), "resident": Placement("cpu", True)}
if torch.cuda.is_available():
    PLACEMENTS |= {"cuda": Placement("cuda", False), "cuda-resident": Placement("cuda", True)}
# Only when asked for, and alone, since registering the device changes all of torch.
ON_DEVICE = {"vulkan": Placement("vulkan", True)}


def host(tensor):
    return gpuops.to_host(tensor.detach())


def bits(tensor):
    return host(tensor).clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))


class Counted:
    """How much gpuops.stats() grew inside a `with` block.

    Under `--placements vulkan` each op is then submitted by itself, as on other placements.
    """

    def __enter__(self):
        if "vulkan" in PLACEMENTS:
            gpuops.synchronize()
            _C.set_tuning("stream.commands", 1)
        self.before = gpuops.stats()
        return self

    def __exit__(self, *_):
        self.after = gpuops.stats()
        if "vulkan" in PLACEMENTS:
            _C.set_tuning("stream.commands", None)

    def __getitem__(self, name):
        return self.after[name] - self.before[name]


def run_python(code, **environment):
    """Runs `code` in a new process, for what depends on the environment or on first use."""
    merged = {
        name: value for name, value in (os.environ | environment).items() if value is not None
    }
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=merged, capture_output=True, text=True, timeout=300)


def call_in_new_process(function, *arguments, **environment):
    """Calls a test module's function in a new process, which must end well. Returns its output."""
    result = run_python(
        f"""
        import sys
        sys.path[:0] = {[os.path.dirname(__file__), os.path.dirname(inspect.getfile(function))]!r}
        from {function.__module__} import {function.__name__} as function
        import torch
        from gpuops import _C
        torch.manual_seed(0)
        function(*{arguments!r})
        assert _C.take_validation_messages() == []
        """,
        **environment,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr
