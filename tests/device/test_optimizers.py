"""Fused optimizers, `_foreach_` ops and GradScaler's ops on the device, against the CPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from placement import FLOATS
from strategies import fuzzed

import gpuops

# One element, none, less than a vector, and several workgroups with a tail.
SHAPES = [(), (0, 3), (3,), (16, 24), (131, 67)]
VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.t(),
    "offset": lambda x: x.view(-1)[1:],
    "gaps": lambda x: x.view(-1)[::2],
}
OPTIMIZERS = {
    "adamw": (torch.optim.AdamW, {"weight_decay": 0.3}),
    "adam": (torch.optim.Adam, {"weight_decay": 0.3, "betas": (0.0, 0.5)}),
    "amsgrad": (torch.optim.AdamW, {"amsgrad": True, "maximize": True, "betas": (0.9, 0.6)}),
    "sgd": (torch.optim.SGD, {"weight_decay": 0.3, "maximize": True}),
    "momentum": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2}),
    "nesterov": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
}


def draw(dtype=torch.float32, shapes=SHAPES):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def moved(value, device):
    if isinstance(value, list | tuple):
        return [moved(item, device) for item in value]
    return value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value


def assert_same(on_device, on_cpu, **tolerances):
    torch.testing.assert_close(moved(on_device, "cpu"), on_cpu, equal_nan=True, **tolerances)


def train(name, device, blocks, view=VIEWS["contiguous"], steps=4, **options):
    """The blocks after some steps on a view of each, whose gradients are contiguous."""
    kind, usual = OPTIMIZERS[name]
    blocks = moved(blocks, device)
    parameters = [view(block) for block in blocks]
    optimizer = kind(parameters, **{"lr": 0.05} | usual | options)
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        for p in parameters:
            p.grad = torch.randn(p.shape, generator=generator).to(p.dtype).to(device)
        optimizer.step()
    return blocks


@pytest.mark.kernel
@pytest.mark.parametrize("way", ["fused", "foreach"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_follow_the_cpu(name, way):
    blocks = draw()
    assert_same(train(name, "vulkan", blocks, **{way: True}), train(name, "cpu", blocks))


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("name", ["adamw", "nesterov"])
def test_a_fused_step_on_16_bit_parameters_rounds_once(name, dtype):
    blocks = draw(dtype)
    gradients = draw(dtype)
    found = []
    for device, wide in ("cpu", torch.float32), ("vulkan", dtype):
        parameters = moved([block.to(wide) for block in blocks], device)
        for p, gradient in zip(parameters, gradients, strict=True):
            p.grad = gradient.to(wide).to(device)
        kind, options = OPTIMIZERS[name]
        kind(parameters, lr=0.05, fused=True, **options).step()
        found.append([p.cpu().float() for p in parameters])
    assert_same(found[1], found[0], rtol=torch.finfo(dtype).eps / 2, atol=1e-6)


@pytest.mark.parametrize("way", ["fused", "foreach"])
@pytest.mark.parametrize("view", list(VIEWS)[1:])
@pytest.mark.parametrize("name", ["amsgrad", "momentum"])
def test_transposed_and_sliced_parameters_follow_the_cpu(name, view, way):
    blocks = draw(shapes=SHAPES[3:])
    assert_same(
        train(name, "vulkan", blocks, VIEWS[view], **{way: True}),
        train(name, "cpu", blocks, VIEWS[view]),
    )


@pytest.mark.parametrize("where", ["cpu", "vulkan"])
@pytest.mark.parametrize("name", ["adamw", "adam", "momentum"])
def test_the_learning_rate_may_be_a_tensor(name, where):
    blocks = draw()
    result = train(name, "vulkan", blocks, fused=True, lr=torch.tensor(0.125).to(where))
    assert_same(result, train(name, "cpu", blocks, lr=0.125))


def test_a_fused_step_is_one_dispatch_for_each_page_of_parameters():
    blocks = draw(shapes=[(i % 7 + 1,) for i in range(300)])
    with gpuops.profile() as profile:
        result = train("adamw", "vulkan", blocks, steps=1, fused=True)
    assert [kernel.name for kernel in profile.kernels].count("fused_step") == 2
    assert_same(result, train("adamw", "cpu", blocks, steps=1))


def test_lists_cut_into_submissions_give_the_same_bits(tune):
    def results():
        blocks = train("adamw", "vulkan", start, steps=1, fused=True)
        return moved([*blocks, *torch._foreach_norm(blocks)], "cpu")

    start = draw(shapes=[(30_000,), (5,), (9_000,)])
    whole = results()
    tune({"submission_flops": 500_000})
    assert_same(results(), whole, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_takes_two_steps():
    p = torch.zeros(5000).to("vulkan")
    p.grad = torch.ones(5000).to("vulkan")
    torch.optim.SGD([p, p], lr=1, fused=True).step()
    assert (p.cpu() == -2).all()


@pytest.mark.parametrize("way", ["fused", "foreach"])
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_grad_scaler_skips_overflows_and_adapts_as_on_the_cpu(name, way):
    start, gradients = draw(), [draw() for _ in range(6)]
    gradients[1][-1][-1, -1] = torch.inf
    gradients[2][2][0] = torch.nan
    found = []
    for device in "cpu", "vulkan":
        parameters = moved(start, device)
        kind, options = OPTIMIZERS[name]
        optimizer = kind(parameters, lr=0.05, **options, **{way: True})
        scaler = torch.amp.GradScaler(device, init_scale=64, growth_interval=2)
        scales = []
        for own in gradients:
            for p, gradient in zip(parameters, moved(own, device), strict=True):
                p.grad = scaler.scale(gradient)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [64, 32, 16, 16, 32, 32]
        found.append(moved(parameters + [p.grad for p in parameters], "cpu"))
    assert_same(found[1], found[0])


def test_the_loss_scale_stops_growing_before_it_is_infinite():
    scale, good_steps = moved([torch.tensor(3e38), torch.tensor(0, dtype=torch.int32)], "vulkan")
    torch._amp_update_scale_(scale, good_steps, torch.tensor(0.0).to("vulkan"), 2.0, 0.5, 1)
    assert_same([scale, good_steps], [torch.tensor(3e38), torch.tensor(0, dtype=torch.int32)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("view", ["offset", "gaps"])
def test_unscaling_sees_only_a_views_own_elements(view, dtype):
    block = torch.full((41,), torch.inf, dtype=dtype)
    VIEWS[view](block).fill_(8)
    own, found, inverse = moved([block, torch.zeros(1), torch.tensor([0.25])], "vulkan")
    torch._amp_foreach_non_finite_check_and_unscale_([VIEWS[view](own)], found, inverse)
    assert_same([own, found], [block / 4, torch.zeros(1)])


SCALARS = [0.25, -2, 3.5, 0.75, -0.5]
BINARY = ["add", "sub", "mul", "div", "maximum", "minimum", "clamp_min", "clamp_max"]
# The op, its number of lists, and its other arguments.
CALLS = [
    *((name, 1, []) for name in ["sqrt", "neg", "abs", "reciprocal"]),
    *((name, *rest) for name in BINARY for rest in [(1, [-1.5]), (1, [SCALARS]), (2, [])]),
    *((name, 1, [torch.tensor(1.5)]) for name in ["mul", "div"]),
    *(("lerp", *rest) for rest in [(2, [0.25]), (2, [SCALARS]), (3, [])]),
    *((name, 3, [value]) for name in ["addcmul", "addcdiv"] for value in [-0.5, SCALARS]),
]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("name", "lists", "others"), CALLS, ids=lambda value: str(value)[:9])
def test_foreach_ops_round_the_exact_result_in_one_dispatch(name, lists, others, dtype):
    inputs = [draw(dtype) for _ in range(lists)]
    inputs[0][3][0, 0] = inputs[-1][3][1, 1] = torch.nan
    # Another dtype would promote the list's tensor that has no dimensions.
    others = [x.to(dtype) if isinstance(x, torch.Tensor) else x for x in others]
    exact = getattr(torch, f"_foreach_{name}")(
        *([x.double() for x in own] for own in inputs), *others
    )
    arguments = moved(inputs + others, "vulkan")
    with gpuops.profile() as profile:
        results = getattr(torch, f"_foreach_{name}")(*arguments)
        getattr(torch, f"_foreach_{name}_")(*arguments)
    assert [kernel.name for kernel in profile.kernels] == ["foreach"] * 2
    assert_same(results, [x.to(dtype) for x in exact])
    assert_same(arguments[0], moved(results, "cpu"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: torch._foreach_add_(x, y, alpha=-3),
        lambda x, y: torch._foreach_sub_(x, y, alpha=0.5),
        lambda x, y: torch._foreach_add_(x, torch.tensor(2.0), alpha=4),
        lambda x, y: torch._foreach_addcdiv_(x, y, y, torch.tensor(SCALARS)),
        lambda x, y: torch._foreach_mul_(x, x),
        lambda x, y: torch._foreach_zero_(x),
        lambda x, y: torch._foreach_copy_(x, y),
        # In these the order matters.
        lambda x, y: torch._foreach_mul_([x[4], x[4]], 3),
        lambda x, y: torch._foreach_add_([x[4], y[4]], [y[4], x[4]]),
        lambda x, y: torch._foreach_add_([x[4][:100], x[4][50:]], 1),
        # These the table cannot take.
        lambda x, y: torch._foreach_add_([x[3], x[4]], [y[3][0], y[4][0]]),
        lambda x, y: torch._foreach_mul_([x[4][:, ::2]], 2),
        lambda x, y: torch._foreach_copy_(x, [t.half() for t in y]),
    ],
)
def test_in_place_calls_leave_the_cpus_values_and_versions(call):
    on_cpu = [draw(), draw()]
    on_device = moved(on_cpu, "vulkan")
    versions = []
    for lists in on_cpu, on_device:
        before = [t._version for t in lists[0] + lists[1]]
        call(*lists)
        versions.append([t._version - v for t, v in zip(lists[0] + lists[1], before, strict=True)])
    assert_same(on_device, on_cpu)
    assert versions[0] == versions[1]


def test_lists_of_several_dtypes_promote_as_on_the_cpu():
    tensors = [torch.arange(6).to(dtype) for dtype in [*FLOATS, torch.int64]]
    for own in tensors, tensors[:3]:
        assert_same(torch._foreach_div(moved(own, "vulkan"), 4), torch._foreach_div(own, 4))


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("order", [1, 2, torch.inf])
def test_norms_of_a_list_are_summed_in_float32(order, dtype):
    tensors = draw(dtype, [(), (7,), (16, 24), (300_001,), (9,)])
    tensors[3] /= 16
    tensors[4][5] = torch.nan
    exact = torch._foreach_norm([x.double() for x in tensors], order)
    on_device = moved(tensors, "vulkan")
    assert_same(torch._foreach_norm(on_device, order), [x.to(dtype) for x in exact])
    wide = torch._foreach_norm(on_device, order, dtype=torch.float32)
    assert_same(wide, [x.float() for x in exact])


def test_gradient_clipping_follows_the_cpu():
    gradients = draw(shapes=SHAPES[2:])
    found = []
    for device in "cpu", "vulkan":
        parameters = moved(gradients, device)
        for p, gradient in zip(parameters, moved(gradients, device), strict=True):
            p.grad = gradient
        total = torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        found.append([total, *(p.grad for p in parameters)])
    assert_same(found[1], found[0])


@fuzzed
@given(
    pieces=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9000)), min_size=1, max_size=9),
    dtype=st.sampled_from(FLOATS),
)
def test_drawn_pieces_of_one_buffer_change_and_nothing_between_them(pieces, dtype):
    sizes = [size for piece in pieces for size in piece]
    buffer = torch.randn(sum(sizes)).to(dtype)
    on_device = moved(buffer, "vulkan")
    for own in buffer, on_device:
        torch._foreach_mul_(own.split(sizes)[1::2], [i + 2 for i in range(len(pieces))])
    assert_same(on_device, buffer, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lists: lists[1].pop(), "same number of tensors"),
        (lambda lists: lists[2].reverse(), "same shape"),
        (lambda lists: lists[5].pop(), "a step for each"),
        (lambda lists: lists[5].__setitem__(1, lists[1][1]), "a step must be one element"),
        (lambda lists: lists[3].__setitem__(1, torch.ones(4)), "same device"),
    ],
)
def test_bad_lists_raise_before_any_parameter_changes(change, message):
    ones = [torch.ones(3), torch.ones(4)]
    lists = moved([ones, ones, ones, ones, [], [torch.tensor(1.0)] * 2], "vulkan")
    change(lists)
    options = {"lr": 1.0, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 0.0}
    with pytest.raises(RuntimeError, match=message):
        torch._fused_adamw_(*lists, **options, amsgrad=False, maximize=False)
    assert_same(lists[0], ones)
