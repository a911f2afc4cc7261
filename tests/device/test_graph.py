"""torch.vulkan.Graph, and the barriers that the stream leaves out."""

import copy
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from graphs import captured
from placement import Counted, same_bits
from tiny_models import batch, tiny
from torch.utils.checkpoint import checkpoint

import gpuops
import gpuops.hf


def test_a_capture_runs_nothing_and_a_replay_reads_the_new_values():
    x, total = torch.ones(5, 64, device="vulkan"), torch.zeros(5, device="vulkan")
    with Counted() as counted:
        graph, result = captured(lambda: total.add_((x @ x.t()).softmax(1).diag() + x.sum(1)) * 2)
    assert counted["dispatches"] == 0 and not total.any()
    expected = torch.zeros(5)
    for _ in range(3):
        values = torch.randn(5, 64) / 8
        x.copy_(values)
        graph.replay()
        expected += (values @ values.t()).softmax(1).diag() + values.sum(1)
        torch.testing.assert_close(result.cpu(), expected * 2)


def test_a_graphs_memory_is_its_own_until_it_goes():
    x = torch.ones(2**20, device="vulkan")
    gc.collect()
    torch.vulkan.empty_cache()
    before = torch.vulkan.memory_reserved()
    graph, result = captured(lambda: ((x + 1) * 3 - 2).sum())
    torch.vulkan.empty_cache()
    others = [torch.full_like(x, 7) for _ in range(4)]
    graph.replay()
    assert result.item() == 2**22 and all((other == 7).all() for other in others)
    del graph, others
    torch.vulkan.empty_cache()
    assert result.item() == 2**22
    del result
    torch.vulkan.empty_cache()
    assert torch.vulkan.memory_reserved() == before


def test_each_replay_draws_what_the_ops_would_have_drawn():
    x, own = torch.ones(2, 2, 16, 16, device="vulkan"), torch.Generator("vulkan")

    def draw():
        attended = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        chosen = torch.multinomial(x[0, 0], 3, generator=own)
        return [
            F.dropout(x),
            attended,
            chosen,
            torch.randn_like(x),
            torch.randperm(9, device="vulkan"),
        ]

    graph, results = captured(draw)
    runs = []
    for work in draw, lambda: graph.replay() or results:
        torch.manual_seed(1)
        own.manual_seed(2)
        runs.append([[t.cpu() for t in work()] for _ in range(3)])
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert not any(map(torch.equal, runs[0][0], runs[0][1]))


def test_checkpointing_redraws_its_dropout_in_a_replay():
    x = torch.ones(300, device="vulkan", requires_grad=True)

    def work():
        result = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)
        return result.detach(), torch.autograd.grad(result.sum(), x)[0]

    graph, (result, gradient) = captured(work)
    for _ in range(2):
        graph.replay()
        assert torch.equal(gradient, 2 * result) and 0 < result.count_nonzero() < 300


@pytest.mark.parametrize("optimized", [False, True])
def test_a_whole_training_step_follows_new_data_and_a_new_learning_rate(optimized):
    def train(model, replayed):
        rate, tokens = (
            torch.tensor(1e-2, device="vulkan"),
            batch("vulkan", padded=False)["input_ids"],
        )
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)

        def step():
            optimizer.zero_grad()
            with torch.autocast("vulkan", torch.bfloat16):
                # A mask, since transformers builds one of its own only in a capture.
                loss = model(tokens, attention_mask=mask, labels=tokens, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            return loss.detach()

        step()
        graph, loss = captured(step) if replayed else (None, None)
        losses = []
        for _ in range(3):
            tokens.copy_(tokens.roll(1))
            rate.mul_(0.5)
            losses.append((graph.replay() or loss if replayed else step()).item())
        return losses, [parameter.cpu() for parameter in model.parameters()]

    mask, model = batch("vulkan")["attention_mask"], tiny("llama").to("vulkan").train()
    if optimized:
        gpuops.hf.optimize(model)
    torch.testing.assert_close(
        train(copy.deepcopy(model), True), train(model, False), rtol=0, atol=0
    )


def stepped(optimizer_class, warm, **options):
    parameter = torch.ones(4, device="vulkan", requires_grad=True)
    parameter.grad = torch.ones_like(parameter)
    optimizer = optimizer_class([parameter], **options)
    if warm:
        optimizer.step()
    return lambda _: optimizer.step()


def cached(x):
    cache = gpuops.nn.KVCache(1, 8, 1, 4, dtype=torch.float32, device="vulkan")
    cache.update(x.view(1, 1, 1, 4), x.view(1, 1, 1, 4))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lambda x: x.sum().item(), "Reading a value on the host cannot be part of"),
        (lambda: torch.nonzero, "Reading a value on the host"),
        (lambda: lambda x: x.copy_(torch.ones(4)), "A copy from the host"),
        (lambda: torch.lgamma, "aten::lgamma has no Vulkan kernel.*cannot be part of"),
        (lambda: lambda x: torch.vulkan.synchronize(), "Waiting for the device"),
        (lambda: lambda x: torch.vulkan.Event().record(), "Recording an event"),
        (lambda: lambda x: torch.vulkan.manual_seed(0), "Seeding a generator"),
        (lambda: lambda x: captured(x.neg), "Another capture"),
        (lambda: cached, "KVCache: .* position as a constant"),
        (lambda: stepped(torch.optim.AdamW, True), "counts its steps on the host"),
        (lambda: stepped(torch.optim.Adagrad, True, lr_decay=0.1), "counts its steps on the host"),
        (lambda: stepped(torch.optim.SGD, False, momentum=0.9), "take one step before"),
    ],
)
def test_what_a_replay_could_not_do_is_refused_and_the_stream_goes_on(make, message, fallback):
    x, graph, work = torch.ones(4, device="vulkan") + 1, torch.vulkan.Graph(), make()
    with pytest.raises(RuntimeError, match=message), torch.vulkan.graph(graph):
        work(x.add_(1))
    assert not torch.vulkan.is_current_stream_capturing() and (x * 2).tolist() == [4] * 4
    with pytest.raises(RuntimeError, match="nothing has been captured"):
        graph.replay()


def test_another_threads_ops_run_during_a_capture():
    x, seen = torch.ones(4, device="vulkan"), []

    def work():
        thread = threading.Thread(target=lambda: seen.append((x * 3).sum().item()))
        thread.start()
        thread.join()
        x.add_(1)

    graph, _ = captured(work)
    graph.replay()
    assert seen == [12] and x.tolist() == [2] * 4


@pytest.mark.parametrize("seed", range(3))
def test_ops_that_overlap_give_the_bits_of_those_that_wait(seed, tune):
    """Random ops read and write overlapping parts of one tensor."""
    side = 32 if "llvmpipe" in gpuops.current_device().name else 512
    start = torch.randn(6 * side, side) / side**0.5
    places = torch.randint(4, (300, 3), generator=torch.manual_seed(seed)).tolist()

    def run(memory):
        for a, b, kind in places:
            first, second = (memory[i * side * 3 // 2 :][:side] for i in (a, b))
            if kind == 0:
                first.copy_((second @ second.t()).sin())
            elif kind == 1:
                first.copy_(gpuops.rms_norm(second, first[0].clone()))
            elif a != b:
                torch.cos(second, out=first) if kind == 2 else first.add_(second)
        return memory

    replayed = start.to("vulkan")
    captured(lambda: run(replayed))[0].replay()
    overlapped = run(start.to("vulkan"))
    tune({"stream.overlap": 0})
    waited = run(start.to("vulkan"))
    assert same_bits(overlapped, waited) and same_bits(replayed, waited)


def test_a_replay_outlives_evicted_pipelines_and_shows_in_a_profile(tune):
    x = torch.arange(8.0, device="vulkan")
    graph, result = captured(lambda: (x.sin() * 2).sum())
    graph.replay()
    tune({"max_pipelines": 1})
    for other in (torch.erfc, torch.asinh, torch.atan):
        other(x.half()).cpu()
    x.add_(1)
    graph.replay()
    torch.testing.assert_close(result.cpu(), (x.cpu().sin() * 2).sum())
    with gpuops.profile() as profile:
        graph.replay()
    assert [kernel.name for kernel in profile.kernels] == ["map_reals", "map_reals", "reduce"]


def test_a_long_replay_is_submitted_in_pieces_and_outlives_its_graph(tune):
    def submissions():
        x = torch.eye(64, device="vulkan")
        graph, results = captured(lambda: [(x @ x) * i for i in range(20)])
        torch.vulkan.synchronize()
        with Counted() as counted:
            graph.replay()
            del graph
        assert [each.trace().item() for each in results] == [64 * i for i in range(20)]
        return counted["submissions"]

    assert submissions() == 1
    tune({"submission_flops": 2**21})
    assert submissions() >= 10
