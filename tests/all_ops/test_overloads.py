"""No eager call goes through an overload packet.

A packet tries its overloads in turn, and formats every tensor for each one that does not match.
"""

import copy
import traceback
from pathlib import Path

import pytest
import torch
from every_op import OPS
from hf_models import CACHE, make_batch, tiny_model
from module_copies import reloaded

import gpuops
import gpuops.hf


def copy_every_way(module):
    module.load_state_dict(copy.deepcopy(reloaded(module)).half().float().state_dict())


def use_ops(place):
    for make_case in OPS.values():
        case = make_case()
        case.call(**case.placed(place))


def use_memory(place):
    with gpuops.profile():
        gpuops.is_resident(gpuops.to_host(gpuops.resident(place(torch.ones(3)))))
    gpuops.empty_cache()


def use_losses(place):
    target = place(torch.arange(4))
    for stats in (False, True):
        for inplace in (False, True):
            loss = gpuops.nn.CrossEntropyLoss(inplace=inplace, return_stats=stats)
            loss(place(torch.randn(4, 9)), target)
        for loss in (gpuops.fused_cross_entropy, gpuops.fused_cross_entropy_):
            loss(place(torch.randn(4, 9)), target, return_stats=stats)
        x, weight = place(torch.randn(4, 8)), place(torch.randn(9, 8))
        gpuops.linear_cross_entropy(x, weight, target, return_stats=stats)


def use_caches(place):
    for options in ({"dtype": torch.float16}, {"dtype": torch.int8, "center_keys": True}):
        cache = gpuops.nn.KVCache(3, 4, 1, 8, window=4, device=place.device, **options)
        q, k, v = (place(torch.randn(2, 12, 1, 8)) for _ in "qkv")
        cache.attend(q, k, v, first_pos=1)
        cache.update(k, v)
        cache.reorder(torch.tensor([1, 0, 0]))
        cache.crop(23)
        copy_every_way(cache)
        cache.reset()


def use_int8_layers(place):
    for rotate in (False, True):
        linear = torch.nn.Linear(64, 32, device=place.device)
        layer = gpuops.nn.Int8Linear.from_float(linear, rotate=rotate)
        layer(place(torch.randn(3, 64)).requires_grad_()).sum().backward()
        copy_every_way(layer)


def use_transformers(place):
    model = gpuops.hf.patch_loss(gpuops.hf.quantize(tiny_model().to(place.device)))
    batch = make_batch(place.device)
    model(**batch).loss.backward()
    cache = gpuops.hf.make_cache(model.eval(), 6, 16, dtype=torch.int8)
    model.generate(batch["input_ids"], num_beams=2, max_new_tokens=4, **{CACHE: cache})
    assert cache.layers[0].keys.size(0) == 6


@pytest.mark.parametrize(
    "use", [use_ops, use_memory, use_losses, use_caches, use_int8_layers, use_transformers]
)
def test_no_public_call_uses_a_packet_or_formats_a_tensor(place, monkeypatch, use):
    def record(what):
        caller = traceback.extract_stack(limit=3)[0]
        found.add(f"{what} at {Path(caller.filename).name}:{caller.lineno}")

    def call_packet(packet, /, *args, **kwargs):
        if packet._qualified_op_name.startswith("gpuops::"):
            record(packet)
        return call(packet, *args, **kwargs)

    found, call = set(), torch._ops.OpOverloadPacket.__call__
    monkeypatch.setattr(torch._ops.OpOverloadPacket, "__call__", call_packet)
    monkeypatch.setattr(torch.Tensor, "__repr__", lambda _: record("repr") or "tensor")
    use(place)
    assert sorted(found) == []
