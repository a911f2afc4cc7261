"""Runs a function compiled on the device, and as it is on the CPU."""

from contextlib import contextmanager

import opinfo
import torch
from torch.testing._internal.opinfo.core import SampleInput

import gpuops


@contextmanager
def kernel_names():
    """Holds those that ran, once the block has ended."""
    names = []
    with gpuops.profile() as profile:
        yield names
    names += [kernel.name for kernel in profile.kernels]


def count_generated(names):
    return sum(name.startswith("generated_") for name in names)


def assert_compiles(function, *arguments, dtype=torch.float32, compiled=None, **options):
    """Compares the results and the gradients. Returns the names of the kernels."""
    sample = SampleInput(arguments[0], args=arguments[1:])
    compiled = compiled or torch.compile(function, **{"fullgraph": True} | options)
    with kernel_names() as names:
        actual = opinfo.run(compiled, sample, "vulkan")
    expected = opinfo.run(function, sample, "cpu")
    opinfo.assert_matches(
        actual, expected, lambda: opinfo.run(function, sample, "cpu", True), dtype, "the function"
    )
    return names
