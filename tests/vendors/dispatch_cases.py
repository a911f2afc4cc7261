"""Runs the cases that match a pattern, without their checks, and names the kernels of each.

The stand-in loader's lines about the device and the dispatches go to the same output.
"""

import re
import sys
from contextlib import suppress

import gpuops
import gpuops.device
from gpuops._selfcheck import CASES

# They size their result by what a kernel has counted, and here no kernel runs.
NEED_A_COUNT = {"aten.bincount", "aten.nonzero"}

device = gpuops.current_device()
print(f"device {device.name} ({device.kind}), {device.driver}")
print("device", *device.features, flush=True)
for name, case in CASES.items():
    if re.search(sys.argv[1], name):
        print("case", name, flush=True)
        expected = [RuntimeError] if case.op in NEED_A_COUNT else []
        try:
            with gpuops.profile() as profile, suppress(*expected):
                case.run("cpu")
        except RuntimeError as error:
            print("error", str(error).splitlines()[0], flush=True)
        else:
            print("kernels", *(kernel.name for kernel in profile.kernels), flush=True)
