"""Cases that together reach every kernel variant, for `python -m gpuops` and the vendors' test."""

from gpuops._selfcheck import attention, int8, kv_cache, loss, matmul

CASES = {
    case.name: case for family in (loss, kv_cache, attention, int8, matmul) for case in family.CASES
}
