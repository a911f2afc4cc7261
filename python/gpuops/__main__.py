"""Checks each kernel that this GPU would use against float64, and prints a report."""

import argparse
import os
import platform
import re
import sys
from itertools import groupby

import torch

import gpuops
from gpuops import _C
from gpuops._selfcheck import CASES
from gpuops._selfcheck.runner import OPENING, Outcome, disable_value, find_cure, run_cases

MOST_FAILURES_SHOWN = 5  # of each op


def print_versions() -> None:
    print(f"gpuops {gpuops.__version__}, torch {torch.__version__}", end=", ")
    print(
        f"Python {platform.python_version()}, CUDA interop {'' if _C.cuda_built else 'not '}built"
    )
    print(platform.platform())
    for name, value in sorted(os.environ.items()):
        if name in ("GPUOPS_DEVICE", "GPUOPS_DISABLE", "GPUOPS_TUNE", "PYTORCH_CUDA_ALLOC_CONF"):
            print(f"{name}={value}")


def print_devices() -> None:
    for device in gpuops.devices():
        print(f"device {device.index}: {device.name} ({device.kind})")
        print(f"  {device.driver}, Vulkan {device.api_version}, {device.memory_bytes >> 20} MiB")
        if device.usable:
            print(f"  subgroups of {device.subgroup_size}; {', '.join(device.features)}")
        else:
            print(f"  unusable: it lacks {', '.join(device.missing)}")
    print(f"CPU tensors run on device {gpuops.current_device().index}")


def print_outcomes(title: str, outcomes: list[Outcome]) -> None:
    failed = [outcome for outcome in outcomes if outcome.faults]
    verdict = f"FAILED in {len(failed)} of" if failed else "ok in"
    kernels = dict.fromkeys(kernel for outcome in outcomes for kernel in outcome.kernels)
    named = f" ({', '.join(kernels)})" if kernels else ""
    print(f"  {title}: {verdict} {len(outcomes)} cases{named}")
    for outcome in failed[:MOST_FAILURES_SHOWN]:
        print("   ", " -> ".join([outcome.case, *outcome.kernels]))
        for fault in outcome.faults:
            print("     ", fault)


def print_cure(failed: list[Outcome], device: str) -> None:
    print("Trying the failed cases with features turned off...", flush=True)
    # CUDA tensors cannot do without shared memory.
    optional = [
        name for name in _C.feature_names() if (name, device) != ("external_memory", "cuda")
    ]
    cured, off = find_cure(failed, device, optional)
    if off:
        print(f"GPUOPS_DISABLE={disable_value(off)} avoids {len(cured)} of {len(failed)} failures.")
        print("Set it, and run this check again.")
    if len(cured) < len(failed):
        print(
            f"No value of GPUOPS_DISABLE avoids {len(failed) - len(cured)} of {len(failed)} "
            "failures. Update the driver, or choose another device with GPUOPS_DEVICE."
        )
    print("Please paste all of this output into a bug report.")


def passes(names: list[str], device: str) -> bool:
    # The package's own ops run the same kernels on `vulkan` tensors as on CPU tensors.
    names = [name for name in names if CASES[name].needs_device == (device == "vulkan")]
    if not names:
        return True
    print(f"{device} tensors:", flush=True)
    outcomes = run_cases(names, device)
    for op, own in groupby(outcomes, lambda outcome: CASES[outcome.case].op):
        print_outcomes(op, list(own))
    if failed := [outcome for outcome in outcomes if outcome.faults]:
        print_cure(failed, device)
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser("python -m gpuops", description=__doc__)
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="the cases whose names match"
    )
    pattern = parser.parse_args().only
    names = [name for name, case in CASES.items() if pattern.search(name) and not case.model_size]
    if not names:
        ops = dict.fromkeys(case.op for case in CASES.values())
        parser.error(f"no case matches; their names start with {', '.join(ops)}")

    print_versions()
    [opened] = run_cases([OPENING], "cpu")
    if not opened.crashed:
        try:
            print_devices()
        except RuntimeError as error:
            print(error, file=sys.stderr)
            return 1
    if opened.faults:
        print_outcomes(OPENING, [opened])
        print_cure([opened], "cpu")
        return 1
    devices = ["cpu", "cuda"] if torch.cuda.is_available() and torch.version.cuda else ["cpu"]
    results = [passes(names, device) for device in [*devices, "vulkan"]]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
