"""Ops that run on the CPU give what they would give there, on the device."""

import copy

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("fallback")


@pytest.mark.parametrize(
    "module", [torch.nn.BatchNorm1d(3), torch.nn.InstanceNorm1d(3, track_running_stats=True)]
)
def test_running_statistics_change(module):
    ours, x = copy.deepcopy(module.double()).to("vulkan"), torch.randn(5, 3, 4).double()
    assert_close(ours(x.to("vulkan")).cpu(), module(x))
    assert_close(ours.state_dict(), module.state_dict(), check_device=False)
    assert module.running_mean.any()


def test_any_write_that_a_schema_hides_arrives():
    with torch.library._scoped_library("hidden_writes", "DEF") as library:
        library.define("count(Tensor x, Tensor calls) -> Tensor")
        library.impl("count", lambda x, calls: x + calls.add_(1), "CPU")
        x, calls = torch.zeros(2, device="vulkan"), torch.zeros(4, device="vulkan")
        assert torch.ops.hidden_writes.count(x, calls[::2]).tolist() == [1, 1]
    assert calls.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (1 - x) * x,
        lambda x: torch.tensor(2.0) / x,
        lambda x: torch.tensor(2.0) ** x,
        lambda x: torch.tensor(0.5) < x,
        lambda x: torch.where(torch.tensor(True), 0.0, x),
        lambda x: torch.atan2(torch.tensor(1.0), x),
    ],
)
def test_a_number_in_the_first_place_leaves_the_result_on_the_device(function):
    x = torch.rand(5, dtype=torch.float64)
    result = function(x.to("vulkan"))
    assert result.device.type == "vulkan"
    assert_close(result.cpu(), function(x))
