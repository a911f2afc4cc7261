"""`mode="reduce-overhead"`, which must change no result."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from tiny_models import batch, tiny

pytestmark = pytest.mark.usefixtures("compiler")


@pytest.fixture
def replays(monkeypatch):
    """An entry for each."""
    made, replay = [], torch.vulkan.Graph.replay
    monkeypatch.setattr(torch.vulkan.Graph, "replay", lambda graph: made.append(replay(graph)))
    return made


def replayed(function):
    return torch.compile(function, mode="reduce-overhead")


def test_results_outlast_later_calls_and_inputs_may_move(replays):
    def function(x, weight):
        y = (x @ weight).relu()
        return y, y[1], x.t(), y.sum()

    weight, compiled = torch.randn(8, 8, device="vulkan"), replayed(function)
    inputs = [torch.randn(5, 16, device="vulkan")[:, ::2] for _ in range(8)]
    found = [compiled(x, weight) for x in inputs]
    torch.testing.assert_close(found, [function(x, weight) for x in inputs])
    assert len(replays) == 6
    weight = torch.randn(8, 8, device="vulkan")
    torch.testing.assert_close(compiled(inputs[0], weight), function(inputs[0], weight))


@pytest.mark.parametrize("pattern", ["plain", "accumulated", "two forwards"])
def test_training_gives_the_same_losses_and_weights(pattern, replays):
    def train(wrap):
        model = tiny("llama").to("vulkan")
        call, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1)
        losses = []
        for step in range(12):
            inputs = {name: t.roll(step, 1) for name, t in batch("vulkan", padded=False).items()}
            loss = call(**inputs, use_cache=False).loss
            if pattern == "two forwards":
                loss = loss + call(**batch("vulkan", padded=False), use_cache=False).loss
            before = len(replays)
            loss.backward()
            losses.append(loss.detach())
            if pattern != "accumulated" or step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return losses, list(model.parameters()), len(replays) - before

    *found, in_the_last_backward = train(replayed)
    torch.testing.assert_close(found, train(lambda model: model)[:2], rtol=1e-4, atol=1e-5)
    assert in_the_last_backward > 0


def test_an_input_that_is_changed_in_place(replays):
    compiled = replayed(lambda total, x: total.add_(x * 2).sum())
    total, one = torch.zeros(4, device="vulkan"), torch.ones(4, device="vulkan")
    assert [compiled(total, one).item() for _ in range(5)] == [8, 16, 24, 32, 40]
    assert len(replays) == 3
    for _ in range(3):
        other = torch.zeros_like(total)
        compiled(other, one)
        assert other.tolist() == [2] * 4
    assert total.tolist() == [10] * 4


def test_each_replay_draws_anew(replays):
    compiled, x = replayed(lambda x: F.dropout(x, 0.5)), torch.ones(64, device="vulkan")
    assert len({tuple(compiled(x).tolist()) for _ in range(6)}) == 6
    assert len(replays) == 4


@pytest.mark.parametrize(
    "function",
    [lambda x: x.lgamma() + 1, lambda x: x.cpu().sin().to(x.device) + 1],
    ids=["fallback", "CPU"],
)
def test_what_cannot_be_captured_runs_as_it_is(function, fallback, replays):
    compiled = replayed(function)
    for _ in range(5):
        x = torch.rand(8, device="vulkan")
        torch.testing.assert_close(compiled(x), function(x))
    assert not replays


def test_many_sizes_keep_bounded_memory_and_no_weight_alive(replays):
    compiled = torch.compile(lambda x, w: (x * w, w.t()), mode="reduce-overhead", dynamic=True)
    weight = torch.randn(1, 64, device="vulkan")
    for rows in [*range(2, 22)] * 4:
        x = torch.randn(rows, 64, device="vulkan")
        torch.testing.assert_close(compiled(x, weight)[0], x * weight)
    assert len(replays) == 8 * 2
    storage = weakref.ref(weight.untyped_storage())
    del weight
    gc.collect()
    assert storage() is None
