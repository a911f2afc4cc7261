"""torch's own samples for the elementwise ops, reductions, norms and losses that have kernels."""

import opinfo
import pytest
import torch


@pytest.mark.parametrize("name", opinfo.NAMES)
def test_an_op_matches_the_cpu_in_each_dtype(name):
    most = {torch.float32: 12, torch.int64: 8}
    # Its statistics are float32 for any input, as on CUDA and unlike on the CPU.
    dtypes = [torch.float32] if name == "native_layer_norm" else opinfo.DTYPES
    assert sum(opinfo.check(name, dtype, most.get(dtype, 3)) for dtype in dtypes) > 0
