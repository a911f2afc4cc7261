"""Cases that together reach every kernel variant, for `python -m gpuops` and the vendors' test."""

from gpuops._selfcheck import (
    aten,
    attention,
    indexing,
    int8,
    kv_cache,
    layers,
    loss,
    matmul,
    optim,
    sdpa,
)

FAMILIES = (
    loss,
    kv_cache,
    attention,
    int8,
    matmul,
    aten,
    sdpa,
    optim,
    indexing,
    layers,
)
CASES = {case.name: case for family in FAMILIES for case in family.CASES}
