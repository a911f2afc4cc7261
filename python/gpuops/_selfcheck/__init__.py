"""Cases that together reach every kernel variant, for `python -m gpuops` and the vendors' test."""

from gpuops._selfcheck import (
    aten,
    attention,
    indexing,
    int4,
    int8,
    kv_cache,
    layers,
    loss,
    matmul,
    optim,
    scores,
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
    int4,
    scores,
)
CASES = {case.name: case for family in FAMILIES for case in family.CASES}
