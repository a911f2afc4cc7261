"""torch's own samples for the ops that index, sort and scan."""

import pytest
import torch
from opinfo import DTYPES, check

# These depend only on the size of an element.
MOVING = [
    "cat",
    "stack",
    "flip",
    "roll",
    "tril",
    "triu",
    "gather",
    "index_select",
    "__getitem__",
    "take",
    "take_along_dim",
    "masked_select",
    "masked_scatter",
    "index_copy",
    "index_fill",
    "repeat",
    "repeat_interleave",
    "constant_pad_nd",
    "unfold",
]
COMPUTING = [
    "scatter",
    "scatter_add",
    "scatter_reduce.sum",
    "scatter_reduce.prod",
    "scatter_reduce.mean",
    "scatter_reduce.amax",
    "scatter_reduce.amin",
    "index_add",
    "index_reduce.mean",
    "index_reduce.amax",
    "index_put",
    "put",
    "nn.functional.embedding",
    "sort",
    "msort",
    "topk",
    "kthvalue",
    "median",
    "nanmedian",
    "unique",
    "unique_consecutive",
    "isin",
    "searchsorted",
    "bucketize",
    "histc",
    "bincount",
    "cumsum",
    "cumprod",
    "cummax",
    "cummin",
    "logcumsumexp",
    "nonzero",
]
# The samples of narrower types have ties, whose order torch leaves open.
UNSTABLE = {"sort", "msort", "topk", "kthvalue"}
# Along a dimension, or with weights that need float64.
PARTLY_ON_THE_CPU = {"unique", "unique_consecutive", "bincount"}


@pytest.mark.parametrize("name", MOVING + COMPUTING)
def test_an_op_matches_the_cpu_on_torchs_samples(name, request):
    if name in PARTLY_ON_THE_CPU:
        request.getfixturevalue("fallback")
    dtypes = [torch.bfloat16, torch.bool, torch.int64] if name in MOVING else DTYPES[1:]
    compared = check(name, torch.float32, most_samples=30)
    compared += sum(check(name, dtype, 4, values_only=name in UNSTABLE) for dtype in dtypes)
    assert compared > 0
