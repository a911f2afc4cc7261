"""Compares a fused layer's results and gradients with float64."""

from functools import partial

import gpuops
from gpuops._selfcheck.comparison import Comparison
from gpuops._selfcheck.layers import PLAIN, results_and_gradients


def assert_rounded(found, expected):
    for result, exact in zip(found, expected, strict=True):
        noise = 2e-6 * (exact.abs() + (exact.abs().max() if exact.numel() else 0)) + 1e-7
        faults = Comparison("a result", result, exact, noise).faults()
        # A bias shows only in many elements.
        assert [f for f in faults if exact.numel() > 500 or "biased" not in f] == []


def layer_reference(name, tensors, **options):
    plain = partial(PLAIN[name], **options)
    return results_and_gradients(plain, [tensor.double() for tensor in tensors], 2)


def layer_results(name, tensors, **options):
    """The results, and then the gradients of the first two tensors."""
    return results_and_gradients(partial(getattr(gpuops, name), **options), list(tensors), 2)


def assert_layer(name, place, tensors, **options):
    found = layer_results(name, map(place, tensors), **options)
    assert_rounded(found, layer_reference(name, tensors, **options))
    return found
