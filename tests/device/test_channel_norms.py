"""Batch norm and group norm, against float64 on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from placement import FLOATS, same_bits
from same_as_cpu import LAYOUTS, assert_near_float64, laid_out
from strategies import fuzzed, seed_torch, sizes

import gpuops


def with_running_statistics(x, *parameters):
    means = torch.arange(x.size(1), device=x.device).to(x.dtype) / 8
    return F.batch_norm(x, means, means + 1, *parameters)


NORMS = {
    "batch": lambda x, *parameters: F.batch_norm(x, None, None, *parameters, training=True),
    "running": with_running_statistics,
    "group": lambda x, *parameters: F.group_norm(x, 2, *parameters),
}


def problem(shape, dtype=torch.float32):
    return [torch.randn(each).to(dtype) for each in (shape, shape[1:2], shape[1:2])]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_rounds_once_and_keeps_the_layout(name, layout, dtype):
    for shape in [(3, 16, 7, 7), (2, 6, 67, 69), (2, 8, 3, 4, 5), (300, 24)]:
        x, *parameters = problem(shape, dtype)
        found = assert_near_float64(NORMS[name], [LAYOUTS[layout](x), *parameters])
        assert all(LAYOUTS[layout](each) is each for each in found[:2])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["batch", "group"])
def test_a_far_mean_and_a_first_outlier_do_not_cancel(name, layout):
    x = torch.randn(2, 8, 70, 70) + 100
    x[:, :4, 0, 0] = -3000
    assert_near_float64(NORMS[name], [LAYOUTS[layout](x)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nan_stays_in_its_channel(layout):
    x = torch.randn(2, 8, 3, 3)
    x[0, 3, 0, 0] = x[1, 5, -1, -1] = torch.nan
    found = NORMS["batch"](LAYOUTS[layout](x).to("vulkan"))
    torch.testing.assert_close(found.cpu(), NORMS["batch"](x), equal_nan=True)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    ("dtype", "of_input"),
    [(torch.float32,) * 2, (torch.float32, torch.bfloat16), (torch.bfloat16,) * 2],
    ids=str,
)
def test_the_running_statistics_move_as_on_the_cpu(dtype, of_input, momentum):
    theirs = torch.nn.BatchNorm2d(8, momentum=momentum, dtype=dtype)
    ours = copy.deepcopy(theirs).to("vulkan")
    for _ in range(3):
        x = (torch.randn(4, 8, 5, 5) * 3 + 2).to(of_input)
        theirs(x)
        assert ours(x.to("vulkan")).dtype == of_input
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), check_device=False)


@pytest.mark.parametrize("name", NORMS)
def test_cut_work_keeps_the_bits(name, tune):
    tensors = problem((4, 16, 30, 30))
    whole = assert_near_float64(NORMS[name], tensors)
    tune({"submission_flops": 10_000})
    assert all(map(same_bits, assert_near_float64(NORMS[name], tensors), whole))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_input_is_read_twice_and_never_copied(layout):
    x, *parameters = (each.to("vulkan") for each in problem((2, 16, 9, 9), torch.bfloat16))
    x = LAYOUTS[layout](x)
    with gpuops.profile() as profile:
        NORMS["batch"](x, *parameters)
    names = [each.name for each in profile.kernels]
    assert names == ["channel_sums", "channel_merge", "channel_apply"]


def test_a_group_norm_with_the_channels_last_has_a_second_derivative():
    def penalty(x, *parameters):
        y = NORMS["group"](x, *parameters)
        return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]

    x, *parameters = problem((2, 4, 3, 5))
    assert_near_float64(penalty, [LAYOUTS["channels last"](x), *parameters])


@fuzzed
@given(data=st.data(), name=st.sampled_from(list(NORMS)), half=st.integers(1, 9))
def test_drawn_shapes_and_layouts(data, name, half):
    seed_torch(data.draw)
    shape = data.draw(st.integers(3, 5)), 2 * half, 3, data.draw(sizes(300, 1))
    tensors = problem(shape)[: data.draw(st.integers(1, 3))]
    assert_near_float64(NORMS[name], [laid_out(data.draw, each) for each in tensors])
