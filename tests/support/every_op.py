"""The public ops of the self-check's table, for the tests that must hold for all of them."""

from dataclasses import dataclass, replace
from functools import partial

import torch

import gpuops
from gpuops import _selfcheck
from gpuops._selfcheck.case import Example

SMOOTHED = {"options": "smoothing", "weighted": True}
OPTIONS = {"fused_cross_entropy": SMOOTHED, "fused_cross_entropy_": SMOOTHED}
# The self-check allows for the worst exp2 that Vulkan permits. The tests' drivers have better.
SHARES_OF_NOISE = {
    "fused_cross_entropy": 0.5,
    "linear_": 0.5,
    "int8_linear": 0.4,
}


@dataclass(frozen=True)
class Case(Example):
    share_of_noise: float = 1

    def placed(self, place):
        return {name: place(tensor) for name, tensor in self.inputs.items()}

    def check(self, *results):
        with torch.inference_mode(False):
            comparisons = self.compare(*results)
        for each in comparisons:
            faults = replace(each, noise=each.noise * self.share_of_noise).faults()
            assert not faults, faults  # a new process has no pytest to show them

    def run(self, place, **replaced):
        results = self.call(**self.placed(place) | replaced)
        self.check(*results)
        return results


def case_of(op, rows=9, width=50):
    # A key has 16 items.
    shape = rows, width // 16 + 1 if op.startswith(("cached_attention", "gated_delta")) else width
    example = _selfcheck.OPS[op].make(shape=shape, **OPTIONS.get(op, {}))
    share = next((share for start, share in SHARES_OF_NOISE.items() if op.startswith(start)), 1)
    return Case(**vars(example), share_of_noise=share)


# Each takes a number of rows and a width, and makes a Case.
OPS = {op: partial(case_of, op) for op in _selfcheck.OPS if op.split()[0] in gpuops.__all__}
OPS["resident"] = OPS.pop("resident")  # last, since it alone may need no kernel


def every_case(*size):
    return [make(*size) for make in OPS.values()]
