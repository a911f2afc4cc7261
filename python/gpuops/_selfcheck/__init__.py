"""The table of ops, for `python -m gpuops` and for the tests that must hold for every op."""

from gpuops._selfcheck import (  # noqa: F401  # each adds its rows
    arithmetic,
    aten,
    attention,
    compiled,
    decoding,
    delta_rule,
    heads,
    images,
    indexing,
    joined,
    kv_cache,
    layers,
    loss,
    matmul,
    mixers,
    optim,
    packed,
    planes,
)
from gpuops._selfcheck.case import OPS

# Together they reach every kernel variant.
CASES = {case.name: case for op in OPS.values() for case in op.cases}
