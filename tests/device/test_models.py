"""Stock transformers models on the device, with no fallback, against the CPU."""

import gc

import pytest
import torch
from placement import Counted
from tiny_models import ALL, DECODERS, batch, tiny
from torch.utils.checkpoint import checkpoint

import gpuops


def train(model, device, steps=3):
    """The losses, and the first step's gradients."""
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    losses, gradients = [], None
    for step in range(steps):
        loss = model(**batch(device, padded=step != 1)).loss
        loss.backward()
        gradients = gradients or [
            p.grad.to("cpu", copy=True) for p in model.parameters() if p.grad is not None
        ]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, gradients


@pytest.mark.parametrize("name", ALL)
def test_a_model_trains_as_on_the_cpu(name):
    losses, gradients = train(tiny(name), "vulkan")
    expected_losses, expected_gradients = train(tiny(name), "cpu")
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-5)


def test_moving_a_model_keeps_its_parameters_and_their_ties():
    model = tiny("gpt2")
    before = list(model.parameters())
    for device in "vulkan", "cpu":
        model.to(device)
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
        assert model.lm_head.weight is model.transformer.wte.weight
        assert before[0].device.type == device


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt2"])
def test_a_model_trains_in_bfloat16(name):
    losses, _ = train(tiny(name).bfloat16(), "vulkan")
    assert losses == pytest.approx(train(tiny(name), "cpu")[0], rel=1e-2)


def generate(model, device, **options):
    inputs = batch(device)
    del inputs["labels"]
    return model.to(device).generate(**inputs, max_new_tokens=6, **options).cpu()


@pytest.mark.parametrize("name", [*DECODERS, "t5"])
def test_a_decoder_gives_the_cpus_tokens_and_samples_repeatably(name):
    model = tiny(name)
    for options in ({}, {"num_beams": 3}, {"repetition_penalty": 1.5}):
        assert torch.equal(generate(model, "vulkan", **options), generate(model, "cpu", **options))
    sampled = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        sampled.append(
            generate(model, "vulkan", do_sample=True, top_k=20, top_p=0.9, temperature=0.7)
        )
    assert torch.equal(sampled[0], sampled[1]) and not torch.equal(sampled[0], sampled[2])


def test_a_static_cache_gives_the_same_tokens():
    model = tiny("llama")
    options = {"cache_implementation": "static", "disable_compile": True}
    assert torch.equal(generate(model, "vulkan", **options), generate(tiny("llama"), "cpu"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_products_and_keeps_the_loss_in_float32(dtype):
    model = tiny("gpt2").to("vulkan")
    with torch.autocast("vulkan", dtype):
        output = model(**batch("vulkan"))
        assert output.logits.softmax(-1).dtype == output.logits.exp().dtype == torch.float32
    assert (output.logits.dtype, output.loss.dtype) == (dtype, torch.float32)
    output.loss.backward()
    assert all(p.grad.dtype == torch.float32 for p in model.parameters())
    assert output.loss.item() == pytest.approx(tiny("gpt2")(**batch("cpu")).loss.item(), rel=1e-2)


def test_a_grad_scaler_skips_steps_until_float16_stops_overflowing():
    model = tiny("llama").to("vulkan")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("vulkan", init_scale=2.0**30, backoff_factor=1 / 64)
    losses = []
    for _ in range(8):
        with torch.autocast("vulkan", torch.float16):
            loss = model(**batch("vulkan")).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[1] == losses[0] and losses[-1] < losses[0] - 0.2 and scaler.get_scale() < 2**30


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_equal_gradients_with_dropout_on(reentrant):
    model = tiny("gpt2").to("vulkan").train()
    embedded = torch.randn(2, 9, 32, device="vulkan", requires_grad=True)

    def gradients(call):
        torch.manual_seed(3)
        model.zero_grad()
        call(
            lambda x: model(inputs_embeds=x, use_cache=False).logits, embedded
        ).square().sum().backward()
        return [p.grad for p in model.parameters()]

    plain = gradients(lambda function, x: function(x))
    again = gradients(lambda function, x: checkpoint(function, x, use_reentrant=reentrant))
    torch.testing.assert_close(again, plain, rtol=0, atol=0)


@pytest.mark.timeout(3600)  # for the steps of --large on a software driver
def test_changing_lengths_grow_no_memory_and_compile_nothing(request):
    model = tiny("llama").to("vulkan").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def run(lengths):
        for length in lengths:
            model(**batch("vulkan", length)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        torch.vulkan.synchronize()
        return torch.vulkan.memory_allocated(), torch.vulkan.memory_reserved()

    before = run([64, 8, 23])
    steps = 10_000 if request.config.getoption("--large") else 60
    with Counted() as counted:
        assert run(6 + 7 * step % 58 for step in range(steps)) == before
    assert counted["pipelines"] == 0


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiling_is_right(backend):
    model = tiny("llama").to("vulkan")

    def gradients(function):
        return torch.autograd.grad(function(**batch("vulkan")).loss, list(model.parameters()))

    compiled = torch.compile(model, backend=backend)
    torch.testing.assert_close(gradients(compiled), gradients(model), rtol=1e-4, atol=1e-6)


def test_gpuops_own_patches_work_on_the_device():
    from gpuops import hf

    expected = train(tiny("llama"), "cpu")[0]
    assert train(hf.patch_loss(tiny("llama")), "vulkan")[0] == pytest.approx(expected, rel=1e-4)
    tokens = []
    for device in ("vulkan", "cpu"):
        model = hf.quantize(tiny("llama")).to(device)
        tokens.append(generate(model, device, past_key_values=hf.make_cache(model, 3, 32)))
    assert torch.equal(*tokens) and gpuops.is_resident(model.model.layers[0].mlp.up_proj.scale)
