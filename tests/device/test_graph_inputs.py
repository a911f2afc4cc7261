"""A graph follows its inputs, or refuses. What a capture makes always has values."""

import copy

import pytest
import torch
import torch.nn.functional as F
from graphs import captured
from torch.testing import assert_close

from gpuops.nn import Int4Linear, Int8Linear


def ones():
    return torch.ones(4, device="vulkan")


def warm_optimizer(rate):
    parameter = ones().requires_grad_()
    parameter.grad = ones()
    optimizer = torch.optim.AdamW([parameter], rate, fused=True)
    optimizer.step()
    return parameter, optimizer


@pytest.mark.parametrize(
    "change",
    [
        lambda group: group["lr"].zero_(),
        lambda group: group["lr"].numpy().fill(0),
        lambda group: group.update(lr=torch.tensor(0.0)),
        lambda group: group.update(weight_decay=0.5),
        lambda group: group.update(betas=(0.5, 0.5)),
    ],
)
def test_a_setting_on_the_host_that_has_changed_is_refused(change):
    parameter, optimizer = warm_optimizer(torch.tensor(0.1))
    graph, _ = captured(optimizer.step)
    graph.replay()
    before = parameter.tolist()
    change(optimizer.param_groups[0])
    with pytest.raises(RuntimeError, match="on the vulkan device"):
        graph.replay()
    assert parameter.tolist() == before


@pytest.mark.parametrize(
    "use",
    [
        lambda x, number: x * number,
        lambda x, number: number - x,
        lambda x, number: x * number.item(),
        lambda x, number: x * (number + 1).sqrt(),
        lambda x, number: x.masked_fill(x > 0, number),
        lambda x, number: torch._foreach_mul([x], number)[0],
        lambda x, number: x.clone().fill_(number),
        lambda x, number: x * number.to(x.device),
    ],
)
def test_a_cpu_tensor_that_has_changed_is_refused_until_it_is_as_before(use):
    x, number = ones(), torch.tensor(3.0)
    graph, result = captured(lambda: use(x, number))
    number += 1
    with pytest.raises(RuntimeError, match=r"a CPU tensor that aten::\w+ read .* has changed"):
        graph.replay()
    number -= 1
    graph.replay()
    assert_close(result.cpu(), use(x.cpu(), number))


def test_a_count_on_the_host_is_refused_and_a_number_made_in_the_capture_is_not():
    x, count, kept = ones(), torch.tensor(0.0), []
    with pytest.raises(RuntimeError, match="CPU tensor"):
        captured(lambda: x * count.add_(1))[0].replay()
    graph, result = captured(lambda: kept.append(torch.empty(()).fill_(2)) or x * kept[0])
    graph.replay()
    assert result.tolist() == [2] * 4


@pytest.mark.parametrize(
    "change", [lambda m: m.half(), lambda m: m.cpu(), lambda m: m.to_empty(device="vulkan")]
)
def test_memory_that_has_been_freed_is_refused(change):
    layer, x = torch.nn.Linear(4, 4, device="vulkan").requires_grad_(False), ones()
    graph, _ = captured(lambda: layer(x))
    change(layer)
    with pytest.raises(RuntimeError, match="has been freed, moved or resized"):
        graph.replay()


def test_a_result_of_another_graph_lasts_as_long_as_that():
    x = ones()
    first, middle = captured(lambda: [x * 2])
    second, result = captured(lambda: middle.pop() + 1)
    x.fill_(5)
    first.replay()
    second.replay()
    assert result.tolist() == [11] * 4
    first.reset()
    with pytest.raises(RuntimeError, match="has been freed"):
        second.replay()


@pytest.mark.parametrize("kind", [Int8Linear, Int4Linear])
def test_a_quantized_layer_loads_in_place(kind):
    layer, other = (kind.from_float(torch.nn.Linear(64, 8, device="vulkan")) for _ in "ab")
    x = torch.randn(3, 64, device="vulkan")
    with torch.no_grad():
        graph, result = captured(lambda: layer(x))
        layer.load_state_dict(other.state_dict())
        graph.replay()
        assert torch.equal(result, other(x))


def test_a_layer_that_loads_another_rotation_is_refused():
    linear, x = torch.nn.Linear(64, 8, device="vulkan"), torch.randn(3, 64, device="vulkan")
    layer = Int8Linear.from_float(linear)
    graph, _ = captured(lambda: layer(x))
    layer.load_state_dict(Int8Linear.from_float(linear, rotate=True).state_dict())
    with pytest.raises(RuntimeError, match="capture again"):
        graph.replay()


@pytest.mark.parametrize(
    ("kind", "options", "is_scaler_warm"),
    [
        (torch.optim.AdamW, {"fused": True}, False),
        (torch.optim.AdamW, {"fused": True}, True),
        (torch.optim.SGD, {"fused": True}, False),
        (torch.optim.SGD, {"fused": True, "momentum": 0.9}, True),
        (torch.optim.SGD, {}, True),
    ],
)
def test_a_step_that_is_refused_leaves_no_trace(kind, options, is_scaler_warm):
    def train(model, tries_to_capture):
        optimizer, scaler = kind(model.parameters(), 0.1, **options), torch.amp.GradScaler("vulkan")
        if is_scaler_warm:
            scaler.scale(x)

        def step():
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        if tries_to_capture:
            with pytest.raises(RuntimeError, match=r"take one step before|cannot be part of"):
                captured(step)
        step()
        step()
        return scaler.get_scale(), model.state_dict()

    model, x = torch.nn.Linear(4, 4, device="vulkan"), ones()
    assert_close(train(copy.deepcopy(model), True), train(model, False), rtol=0, atol=0)


@pytest.mark.parametrize("end", ["error", "no replay", "reset", "deletion"])
def test_state_that_is_first_made_in_a_capture_has_its_values(end):
    x, total, cache = ones(), ones(), {}

    def work():
        total.add_(1)
        cache["table"] = torch.arange(4.0, device="vulkan").add_(x).cumsum(0)
        return x.sum().item() if end == "error" else None

    if end == "error":
        with pytest.raises(RuntimeError, match="cannot be part of"):
            captured(work)
    else:
        graphs = [captured(work)[0]]
        if end == "reset":
            graphs[0].reset()
        elif end == "deletion":
            graphs.clear()
    assert (cache["table"] * 2).tolist() == [2, 6, 12, 20] and total.tolist() == [1] * 4


def test_indices_that_have_no_values_yet_are_no_error_before_the_replay():
    table, index = torch.eye(4, device="vulkan"), torch.full((2,), 99, device="vulkan")
    graph, rows = captured(lambda: F.embedding(index, table))
    rows.cpu()
    graph.replay()
    with pytest.raises(IndexError, match="99"):
        rows.cpu()
    index.fill_(1)
    graph.replay()
    assert rows.tolist() == [[0, 1, 0, 0]] * 2
