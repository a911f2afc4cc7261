"""Runs the cases named on stdin on the torch device in argv, and prints an `Outcome` for each."""

import importlib
import json
import sys
import warnings
from dataclasses import asdict

import torch

import gpuops
from gpuops._selfcheck import CASES
from gpuops._selfcheck.runner import MARK, OPENING, Outcome


def check(name: str, device: str) -> Outcome:
    outcome = Outcome(name)
    try:
        if name == OPENING:
            gpuops.resident(torch.ones(1, device=device))
            return outcome
        with gpuops.profile() as profile:
            reference = CASES[name].run(device)
        outcome.kernels = list(dict.fromkeys(kernel.name for kernel in profile.kernels))
        outcome.faults = [fault for comparison in reference() for fault in comparison.faults()]
    except RuntimeError as error:
        outcome.faults = [str(error).partition("\n")[0]]
    return outcome


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "vulkan":
        importlib.import_module("gpuops.device")
    for name in sys.stdin.read().splitlines():
        outcome = check(name, sys.argv[1])
        print(f"\n{MARK}{json.dumps(asdict(outcome))}", flush=True)
        if any("device lost" in fault for fault in outcome.faults):
            break
