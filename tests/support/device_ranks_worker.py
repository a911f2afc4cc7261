"""Run by test_ranks.py under torchrun, on two ranks."""

import copy
import datetime

import distributed_worker as losses
import torch
import torch.distributed as dist
from hf_models import tiny_model
from loss_reference import FORMS
from placement import ON_DEVICE
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gpuops.device  # noqa: F401
from gpuops import _C, hf


def collectives(device, group=None):
    """What each leaves on this rank."""
    rank, other = dist.get_rank(), 1 - dist.get_rank()

    def own(count=4):
        return torch.arange(count, dtype=torch.float32, device=device) + 10 * rank

    def blank(count=4):
        return torch.zeros(count, device=device)

    found = {name: own() for name in ("sum", "max", "broadcast", "reduce")}
    found |= {name: blank() for name in ("reduce_scatter", "all_to_all", "scatter", "received")}
    found |= {"gathered": blank(8), "list": [blank(), blank()], "gather": [blank(), blank()]}
    future = dist.all_reduce(found["sum"], group=group, async_op=True).get_future()
    found["future"] = future.wait()[0]
    dist.all_reduce(found["max"], dist.ReduceOp.MAX, group)
    dist.broadcast(found["broadcast"], 1, group)
    dist.reduce(found["reduce"], 0, group=group)
    dist.all_gather(found["list"], own(), group)
    dist.all_gather_into_tensor(found["gathered"], own(), group)
    dist.reduce_scatter_tensor(found["reduce_scatter"], own(8), group=group)
    dist.all_to_all_single(found["all_to_all"], own(), group=group)
    dist.gather(own(), found["gather"] if rank == 0 else None, 0, group)
    dist.scatter(found["scatter"], [own(), -own()] if rank == 0 else None, 0, group)
    waiting = [dist.irecv(found["received"], other, group), dist.isend(own(), other, group)]
    for work in waiting:
        work.wait()
    found["longer"] = own(8)
    for work in dist.irecv(found["longer"], other, group), dist.isend(own(), other, group):
        work.wait()
    dist.barrier(group)
    return found if rank == 0 else found | {"reduce": None}


def strided_tensors_and_objects():
    matrix = torch.ones(3, 4, device="vulkan", dtype=torch.bfloat16)
    dist.all_reduce(matrix[:, 1])
    assert matrix[0].tolist() == [1, 2, 1, 1]
    names = [None, None]
    dist.all_gather_object(names, f"rank {dist.get_rank()}")
    assert names == ["rank 0", "rank 1"]


def train(model, batches):
    optimizer = torch.optim.SGD(
        [each for each in model.parameters() if each.requires_grad], 0.1, 0.9
    )
    for tokens in batches:
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def sharded(model, **options):
    for part in (*model.model.layers, model):
        fully_shard(part, **options)
    return model


def whole(model):
    return [
        (each.full_tensor() if hasattr(each, "full_tensor") else each).cpu()
        for each in model.parameters()
    ]


def two_ranks_end_like_one(wrap, change=lambda model: model, tolerance=1e-5):
    torch.manual_seed(0)
    alone, batches = change(tiny_model(num_hidden_layers=2)), torch.randint(3, 60, (3, 4, 7))
    model = wrap(hf.optimize(copy.deepcopy(alone)).to("vulkan"))
    train(alone, batches)
    train(model, batches.chunk(2, 1)[dist.get_rank()].to("vulkan"))
    assert_close(whole(model), whole(alone), rtol=10 * tolerance, atol=tolerance)
    both = [None, None]
    dist.all_gather_object(both, whole(model))
    assert_close(*both, rtol=0, atol=0)
    return model


def main():
    dist.init_process_group(timeout=datetime.timedelta(seconds=120))
    for group in (None, dist.new_group(backend="gloo")):
        found = collectives("vulkan", group)
        assert found["future"].device.type == "vulkan"
        assert_close(found, collectives("cpu", group), check_device=False)
    strided_tensors_and_objects()

    torch.manual_seed(0)
    for options, weighted in losses.VARIANTS[1:3]:
        for form in FORMS.values():
            losses.split_logits(ON_DEVICE["vulkan"], form, torch.float32, options, weighted)
        losses.split_head(ON_DEVICE["vulkan"], torch.float32, options, weighted)

    two_ranks_end_like_one(DistributedDataParallel)
    quantized = two_ranks_end_like_one(
        DistributedDataParallel, lambda model: hf.quantize(model, bits=4)
    )
    assert all(each.is_floating_point() for each in quantized.modules_buffers)
    two_ranks_end_like_one(sharded)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    two_ranks_end_like_one(lambda model: sharded(model, mp_policy=policy), tolerance=3e-3)

    assert _C.take_validation_messages() == []
    print(f"rank {dist.get_rank()} passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
