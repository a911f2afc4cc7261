"""torch.linalg.solve_triangular, against float64 on the CPU."""

from functools import partial

import pytest
import torch

from gpuops._selfcheck.layers import results_and_gradients


@pytest.mark.parametrize("size", [1, 64, 150])
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize(("left", "unitriangular"), [(True, True), (True, False), (False, False)])
def test_batches_broadcast_and_the_other_half_is_not_read(size, upper, left, unitriangular):
    a = torch.randn(2, 1, size, size) / size + 2 * torch.eye(size)
    unread = torch.ones(size, size).bool().triu(1 - unitriangular)
    b = torch.randn(3, size, 5) if left else torch.randn(3, 5, size)
    options = {"upper": upper, "left": left, "unitriangular": unitriangular}
    solve = partial(torch.linalg.solve_triangular, **options)
    spoiled = a.masked_fill(unread.T if upper else unread, torch.nan)
    found = results_and_gradients(solve, [spoiled.to("vulkan"), b.to("vulkan")], 2)
    expected = results_and_gradients(solve, [a.double(), b.double()], 2)
    torch.testing.assert_close(
        found, expected, rtol=1e-5, atol=1e-5, check_device=False, check_dtype=False
    )
