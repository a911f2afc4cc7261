"""Times the matrix product's inner loop alone, beside the whole product."""

import argparse
import importlib
from functools import partial

import torch

from benchmarks.device.timing import Timer
from benchmarks.harness import on_software


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m benchmarks.device.ceiling", description=__doc__
    ).parse_args()
    importlib.import_module("gpuops.device")
    timer, (groups, steps, side) = (
        Timer("vulkan"),
        (2, 2, 64) if on_software() else (4224, 256, 8192),
    )
    a, b = torch.randn(2, 256, 256, device="vulkan").half()
    for title, loads in (
        ("the matrix instruction", False),
        ("with its loads from shared memory", True),
    ):
        probe = partial(torch.ops.gpuops._matrix_probe, a, b, groups, steps, loads)
        sums, depth, step = probe()
        if depth == 0:
            raise SystemExit("This device has no matrix units.")
        exact = a[: sums.size(0), :depth].float() @ b[: sums.size(1), :depth].float().T
        assert (sums * depth / (steps * step) - exact).norm() < 1e-3 * exact.norm()
        timer.warm_up(probe)
        rate = 2 * groups * steps * step * sums.numel() / timer.median_seconds(probe, 9)
        print(f"{title}: {rate / 1e12:.0f} TFLOP/s")
    a, b = torch.randn(2, side, side, device="vulkan").half()
    timer.warm_up(product := partial(torch.mm, a, b.T))
    print(f"the product: {2 * side**3 / timer.median_seconds(product, 9) / 1e12:.0f} TFLOP/s")


if __name__ == "__main__":
    main()
