"""Hypothesis strategies for tensors, and guard bytes round those that an op writes."""

import os
from dataclasses import dataclass

import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from placement import FLOATS, bits, host

# FUZZ_EXAMPLES asks for a longer run, which also draws from all that selects a pipeline.
LONG = "FUZZ_EXAMPLES" in os.environ
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "25"))
GUARD = 0xA5


def fuzzed(test):
    configured = settings(
        max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    return seed(int(os.environ.get("FUZZ_SEED", "0")))(configured(test))


def specializing(quick, long):
    """For what compiles a pipeline for each value: the quick run keeps to a few."""
    return long if LONG else st.sampled_from(quick)


def sizes(most, least=0):
    edges = [n + d for n in (4, 8, 16, 32, 64, 128, 256) for d in (-1, 0, 1)]
    return st.integers(least, most) | st.sampled_from(
        [n for n in edges if least <= n <= most] or [most]
    )


float_types = st.sampled_from(FLOATS)
index_types = st.sampled_from([torch.int64, torch.int32])


def seed_torch(draw):
    torch.manual_seed(draw(st.integers(0, 2**16), label="torch seed"))


def sprinkle(draw, tensor, specials):
    """Puts up to three of the special values into the tensor."""
    spots = st.tuples(st.integers(0, max(tensor.numel() - 1, 0)), st.sampled_from(specials))
    for index, value in draw(st.lists(spots, max_size=3 * (tensor.numel() > 0)), label="specials"):
        tensor.view(-1)[index] = value
    return tensor


@dataclass
class Laid:
    """A tensor somewhere in a larger storage, whose other bytes are guards."""

    tensor: torch.Tensor
    storage: torch.Tensor

    def assert_guards(self):
        rest, view = host(self.storage), self.tensor
        size = view.itemsize
        strides = [stride * size for stride in view.stride()]
        inside = rest.view(torch.uint8).as_strided(
            (*view.shape, size), (*strides, 1), view.storage_offset() * size
        )
        inside.fill_(GUARD)
        assert (bits(rest) == GUARD).all()


def laid_out(draw, place, values):
    """`values` at a drawn offset, with its dimensions in a drawn order and gaps between them."""
    dims = list(range(values.dim()))[::-1]
    strides, extent = [0] * len(dims), 1
    for dim in draw(st.just(dims) | st.permutations(dims), label="innermost first"):
        step, gap = draw(st.sampled_from([(1, 0), (1, 0), (1, 1), (1, 8), (2, 0)]), label="spacing")
        strides[dim] = extent * step
        extent = strides[dim] * max(values.shape[dim], 1) + gap
    offset = 64 + draw(st.integers(0, 9), label="offset")
    storage = torch.full(((offset + extent + 64) * values.itemsize,), GUARD, dtype=torch.uint8)
    storage = storage.view(values.dtype)
    storage.as_strided(values.shape, strides, offset).copy_(values)
    storage = place(storage)
    return Laid(storage.as_strided(values.shape, strides, offset), storage)
