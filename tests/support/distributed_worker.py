"""Run by test_distributed.py under torchrun. Every rank checks its own share of each result."""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from linear_reference import assert_gradients, head, linear_reference
from loss_reference import (
    EVERYTHING,
    FORMS,
    Expected,
    assert_gradient,
    assert_loss,
    problem,
    reference,
)
from placement import FLOATS, PLACEMENTS, host
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gpuops
from gpuops import _C

CLASSES = 203
CUTS = {2: [0, 130, CLASSES], 3: [0, 1, 77, CLASSES]}
VARIANTS = [
    ({}, False),
    (EVERYTHING, True),
    ({"reduction": "none"}, True),
    ({"normalizer": 4}, False),
]


def own_classes():
    cuts = CUTS[dist.get_world_size()]
    return slice(cuts[dist.get_rank()], cuts[dist.get_rank() + 1])


def split_logits(place, form, dtype, options, weighted):
    own = own_classes()
    logits, target = problem((2, 7, CLASSES), dtype)
    logits[0, 0, [5, 150]] = 40
    if not options:
        logits[0, 2, :130], target[0, 2] = -torch.inf, 140  # whole slices are masked
    weight = torch.rand(CLASSES) + 0.1 if weighted else None
    expected = reference(logits, target, weight, upstream=2.0, **options)
    leaf = logits[..., own].clone().requires_grad_()
    own_weight = place(weight[own]) if weighted else None
    loss, stats = form(
        place(leaf),
        place(target),
        own_weight,
        process_group=dist.group.WORLD,
        return_stats=True,
        **options,
    )
    (2 * loss.sum()).backward()
    assert_loss(loss, expected)
    share = Expected(None, expected.gradient[..., own], expected.magnitude[..., own], None)
    assert_gradient(leaf.grad, share, roundings=2)
    torch.testing.assert_close(host(stats.lse), expected.lse.float())
    assert torch.equal(host(stats.prediction), logits.argmax(-1).masked_fill(target == -100, -1))


def split_head(place, dtype, options, weighted):
    own, whole = own_classes(), head((2, 7), 24, CLASSES, dtype)
    weight = torch.rand(CLASSES) + 0.1 if weighted else None
    expected, exact, terms = linear_reference(whole, weight, **options)
    x, w, b = leaves = [
        place(t).requires_grad_() for t in (whole.input, whole.weight[own], whole.bias[own])
    ]
    extra = {"linear_bias": b, "weight": place(weight[own]) if weighted else None, "chunk_rows": 4}
    loss = gpuops.linear_cross_entropy(
        x, w, place(whole.target), process_group=dist.group.WORLD, **extra, **options
    )
    assert_loss(loss, expected)
    shares = [(of[0], of[1][own], of[2][own]) for of in (exact, terms)]
    assert_gradients(torch.autograd.grad(loss.sum(), leaves), *shares, dtype)


def module_compiles():
    logits, target = problem((6, CLASSES))
    module = gpuops.nn.CrossEntropyLoss(process_group=dist.group.WORLD)
    scripted = [torch.jit.script(module)] if hasattr(torch.jit, "script") else []
    for wrapped in *scripted, torch.compile(module, backend="aot_eager", fullgraph=True):
        assert_loss(
            wrapped(logits[:, own_classes()].requires_grad_(), target), reference(logits, target)
        )


def every_rank_raises():
    rank, group = dist.get_rank(), dist.group.WORLD
    with pytest.raises(RuntimeError, match="the same rows on every rank"):
        gpuops.fused_cross_entropy(
            torch.ones(1 + rank, 4), torch.zeros(1 + rank).long(), process_group=group
        )
    with pytest.raises(RuntimeError, match="got none on rank 0"):
        gpuops.fused_cross_entropy(torch.ones(1, rank), torch.tensor([0]), process_group=group)
    with pytest.raises(IndexError, match=rf"\[0, {4 * dist.get_world_size()}\)"):
        gpuops.fused_cross_entropy(torch.ones(1, 4), torch.tensor([12]), process_group=group)


class TiedModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(30, 8)
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, tokens):
        hidden = self.layer(self.table(tokens))
        if hidden.dtype == torch.float64:
            return F.cross_entropy(hidden @ self.table.weight.t(), tokens)
        return gpuops.linear_cross_entropy(hidden, self.table.weight, tokens)


def data_parallel():
    model, batches = TiedModel(), torch.randint(30, (dist.get_world_size(), 5))
    exact = copy.deepcopy(model).double()
    exact(batches.flatten()).backward()
    expected = [parameter.grad.float() for parameter in exact.parameters()]

    replicated = DistributedDataParallel(copy.deepcopy(model))
    replicated(batches[dist.get_rank()]).backward()
    torch.testing.assert_close([p.grad for p in replicated.parameters()], expected)

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.layer, mesh=mesh)
    fully_shard(model, mesh=mesh)(batches[dist.get_rank()]).backward()
    torch.testing.assert_close([p.grad.full_tensor() for p in model.parameters()], expected)


def head_that_stays_sharded():
    """FSDP2 gathers a layer only while it runs, and the loss never runs the head."""
    layer = torch.nn.Linear(8, 31)
    hidden = torch.randn(dist.get_world_size(), 5, 8)
    target = torch.randint(31, hidden.shape[:2])
    exact = copy.deepcopy(layer).double()
    losses = [F.cross_entropy(exact(x.double()), t) for x, t in zip(hidden, target, strict=True)]
    torch.stack(losses).mean().backward()

    fully_shard(layer, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    own = hidden[dist.get_rank()], layer.weight, target[dist.get_rank()]
    loss = gpuops.linear_cross_entropy(*own, linear_bias=layer.bias)
    loss.backward()
    torch.testing.assert_close(loss, losses[dist.get_rank()].float())
    for ours, theirs in zip(layer.parameters(), exact.parameters(), strict=True):
        assert ours.grad.placements == ours.placements
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad.float())
    with pytest.raises(ValueError, match="to_local"):
        gpuops.linear_cross_entropy(*own, process_group=dist.group.WORLD)


def main():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    torch.manual_seed(0)
    for place in (PLACEMENTS[name] for name in os.environ["TEST_PLACEMENTS"].split(",")):
        for dtype, (options, weighted) in zip([*FLOATS, torch.float32], VARIANTS, strict=True):
            for form in FORMS.values():
                split_logits(place, form, dtype, options, weighted)
            split_head(place, dtype, options, weighted)
    module_compiles()
    every_rank_raises()
    data_parallel()
    head_that_stays_sharded()

    best = [
        d.index for d in gpuops.devices() if d.usable and d.kind == gpuops.current_device().kind
    ]
    assert gpuops.current_device().index == best[int(os.environ["LOCAL_RANK"]) % len(best)]
    assert _C.take_validation_messages() == []
    print(f"rank {dist.get_rank()} passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
