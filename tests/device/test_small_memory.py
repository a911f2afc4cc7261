"""Devices with a small budget, or with small allocations."""

import copy
import io
from pathlib import Path

import pytest
import torch
from faulty_driver import FaultyDriver, faults
from hf_models import FLOAT32
from torch.testing import assert_close

MIB = 2**20


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return FaultyDriver(tmp_path_factory.mktemp("faulty_driver"))


def of_size(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="vulkan")


def stay_within_the_budget():
    switches = faults(budget_bytes=300 * MIB)
    import gpuops.device  # noqa: F401

    kept = torch.full((4,), 3, device="vulkan")
    assert 250 * MIB < torch.vulkan.mem_get_info()[0] < 300 * MIB
    for size in range(100, 280, 20):
        of_size(size)
        assert switches.bytes_allocated <= 300 * MIB
    torch.vulkan.empty_cache()
    faults(budget_bytes=100 * MIB)  # another program has started
    with pytest.raises(torch.OutOfMemoryError, match=r"budget leaves \d+ bytes, beside what other"):
        of_size(120)
    assert kept.tolist() == [3] * 4
    faults(budget_bytes=2**60)
    free, total = torch.vulkan.mem_get_info()
    assert free < total


def test_the_drivers_budget_is_kept(driver):
    driver.run(stay_within_the_budget, validated=False)


def test_growing_sizes_leave_little_behind():
    torch.vulkan.empty_cache()
    torch.vulkan.reset_peak_memory_stats()
    before = torch.vulkan.memory_reserved()
    for size in range(200, 401, 20):
        of_size(size)
    assert torch.vulkan.max_memory_reserved() - before <= 1.25 * 400 * MIB


def test_a_loop_soon_stops_allocating():
    def turn():
        for sizes in [120], [50, 50, 30], [125], [70, 60]:
            held = [of_size(each) for each in sizes]
            reserved.add(torch.vulkan.memory_reserved())
            del held

    torch.vulkan.empty_cache()
    torch.vulkan.reset_peak_memory_stats()
    reserved = set()
    for _ in range(10):
        turn()
    reserved = set()
    turn()
    assert len(reserved) == 1


def load_large_tables(folder, is_tied):
    faults(max_allocation_bytes=8 * MIB)
    import peft
    import transformers
    from hf_models import tiny_model

    import gpuops.device  # noqa: F401
    from gpuops import hf

    reference = tiny_model(vocab_size=150_001, tie_word_embeddings=is_tied).eval()
    reference.save_pretrained(folder)
    ids = torch.tensor([[5, 65535, 65536, 131072, 150_000]])
    stock, expected = transformers.AutoModelForCausalLM.from_pretrained, reference(ids, labels=ids)
    with pytest.raises(torch.OutOfMemoryError, match=r"promises only 8\.00 MiB in one allocation"):
        copy.deepcopy(reference).to("vulkan")
    for model in (
        stock(folder, device_map="vulkan"),
        stock(folder, device_map="auto"),
        hf.load(folder),
    ):
        placed = ids.to("vulkan")
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
        assert_close(model(placed).logits.cpu(), expected.logits, **FLOAT32)
        assert (
            model.generate(placed, max_new_tokens=3)
            .cpu()
            .equal(reference.generate(ids, max_new_tokens=3))
        )
    with pytest.raises(IndexError):
        model(placed + 1).logits.cpu()
    with pytest.raises(RuntimeError, match=r"cannot have a gradient\. Freeze it"):
        model(placed, labels=placed).loss.backward()

    model.save_pretrained(f"{folder}/again")
    torch.save(model.state_dict(), file := io.BytesIO())
    for state in stock(f"{folder}/again").state_dict(), torch.load(io.BytesIO(file.getvalue())):
        assert_close(state, reference.state_dict(), check_device=False, rtol=0, atol=0)
    model.load_state_dict(reference.state_dict())

    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"]))
    loss = adapted(placed, labels=placed).loss
    loss.backward()
    assert_close(loss.cpu(), expected.loss, **FLOAT32)
    assert any(each.grad.any() for each in adapted.parameters() if each.requires_grad)
    assert_close(adapted.unload().cpu()(ids).logits, expected.logits, **FLOAT32)


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_embedding_and_a_head_larger_than_an_allocation(driver, tmp_path, is_tied):
    driver.run(load_large_tables, str(tmp_path), is_tied, validated=False)


def load_a_large_packed_table(folder):
    faults(max_allocation_bytes=8 * MIB)
    import sys

    sys.path.append(str(Path(__file__).parents[2]))
    from gguf_models import packed_and_expanded, small_model
    from loading import load, logits_of

    from gpuops.hf._loading import weights

    weights.CHUNK_WEIGHTS = 2**18
    packed, expanded = packed_and_expanded(
        Path(folder), small_model("llama", vocab_size=33000), ["Q8_0"]
    )
    with pytest.warns(UserWarning, match="larger than one allocation even when packed"):
        model = load(packed)
    assert_close(logits_of(model), logits_of(load(expanded)), **FLOAT32)


def test_a_packed_table_larger_than_an_allocation_is_expanded(driver, tmp_path):
    driver.run(load_a_large_packed_table, str(tmp_path), validated=False)


def test_an_integrated_gpus_memory_is_counted_once(monkeypatch):
    import dataclasses

    import psutil
    from transformers.integrations.accelerate import get_max_memory

    shared = dataclasses.replace(torch.vulkan.get_device_properties(0), kind="integrated")
    monkeypatch.setattr(torch.vulkan, "get_device_properties", lambda _: shared)
    memory = psutil.virtual_memory()._replace(available=2**40)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    found = get_max_memory()
    assert found["cpu"] == 0.9 * (2**40 - found[0])


def test_a_stock_mixture_copies_no_experts_as_it_decodes():
    import every_model
    import transformers

    config = every_model.tiny_model("qwen3_moe").config
    config.hidden_size = config.moe_intermediate_size = 256
    reference, ids = (
        transformers.AutoModelForCausalLM.from_config(config),
        torch.arange(3, 19)[:, None],
    )
    model, options = (
        copy.deepcopy(reference.eval()).to("vulkan"),
        {"max_new_tokens": 3, "do_sample": False},
    )
    torch.vulkan.reset_peak_memory_stats()
    before = torch.vulkan.memory_allocated()
    assert (
        model.generate(ids.to("vulkan"), **options).cpu().equal(reference.generate(ids, **options))
    )
    assert (
        torch.vulkan.max_memory_allocated() - before
        < model.model.layers[0].mlp.experts.down_proj.nbytes
    )
