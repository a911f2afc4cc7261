"""Whole programs under `torch.compile`: models, optimizers, and the ops that stay as they are."""

import copy
import gc
import os

import perception_models
import pytest
import torch
import torch.nn.functional as F
from compiled import assert_compiles, count_generated, kernel_names
from placement import call_in_new_process
from same_as_cpu import channels_last
from tiny_models import batch, tiny
from torch.utils._pytree import tree_map_only

import gpuops
import gpuops.device
from gpuops import hf

pytestmark = pytest.mark.usefixtures("compiler")


def train(model, batches, device, optimizer=torch.optim.AdamW, **options):
    """The losses, the first step's gradients, and the buffers. With `options`, it is compiled."""
    model = copy.deepcopy(model).to(device)
    call = torch.compile(model, **options) if options else model
    optimizer = optimizer(model.parameters(), lr=1e-3)
    losses, gradients = [], None
    for inputs in batches:
        output = call(**tree_map_only(torch.Tensor, lambda t: t.to(device), inputs))
        loss = output.loss if "loss" in output else output.sample.square().mean()
        loss.backward()
        gradients = gradients or [
            p.grad.to("cpu", copy=True) for p in model.parameters() if p.grad is not None
        ]
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, gradients, [buffer.cpu() for buffer in model.buffers()]


def assert_trains_as_on_the_cpu(model, batches, optimizer=torch.optim.SGD, **options):
    with kernel_names() as names:
        found = train(model, batches, "vulkan", optimizer, **{"backend": "inductor"} | options)
    expected = train(model, batches, "cpu", optimizer)
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    torch.testing.assert_close(found[1:], expected[1:], rtol=1e-3, atol=1e-5)
    assert count_generated(names) > 0
    return names


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "gemma3"])
def test_a_language_model_trains_on_several_lengths(name):
    lengths = (8, 11, 16) if name == "llama" else (8, 8)
    names = assert_trains_as_on_the_cpu(tiny(name), [batch("cpu", n) for n in lengths])
    assert {"matmul", "cross_entropy"} <= set(names)
    assert any(each.startswith("attention") for each in names)


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_a_vision_model_trains(name):
    model, inputs = getattr(perception_models, name)()
    assert_trains_as_on_the_cpu(model.train(), [inputs] * 2)


def test_images_keep_their_channels_last_between_convolutions():
    def count_copies(depth):
        def convolve(x, weight):
            for _ in range(depth):
                x = F.conv2d(x.sin(), weight, padding=1).sin()
            return x

        given = [
            channels_last(each) for each in (torch.randn(2, 8, 6, 5), torch.randn(8, 8, 3, 3) / 8)
        ]
        compiled = torch.compile(convolve, dynamic=False)
        for _ in range(2):  # compiling runs kernels too
            names = assert_compiles(
                convolve, given[0].requires_grad_(), given[1], compiled=compiled
            )
        return len(names) - count_generated(names) - names.count("matmul")

    # Backward copies each weight.
    assert count_copies(4) - count_copies(2) <= 2


def test_a_model_trains_under_autocast():
    def losses(device, **options):
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            return train(tiny("llama"), [batch("cpu")] * 3, device, **options)[0]

    assert losses("vulkan", fullgraph=True) == pytest.approx(losses("cpu"), rel=1e-2)


def test_a_mixture_trains_in_bfloat16():
    model, batches = tiny("qwen3_moe"), [batch("cpu")] * 3
    expected = train(model, batches, "cpu")[0]
    found = train(model.bfloat16(), batches, "vulkan", backend="inductor")[0]
    assert found == pytest.approx(expected, rel=1e-2)


def test_an_optimized_model_generates_the_same_tokens():
    model, prompt = (
        hf.optimize(tiny("llama").to("vulkan")),
        batch("vulkan", padded=False)["input_ids"],
    )
    expected = model.generate(prompt, max_new_tokens=8)
    model.forward = torch.compile(model.forward)
    assert torch.equal(model.generate(prompt, max_new_tokens=8), expected)


def test_a_compiled_optimizer_step():
    def steps(device, wrap):
        torch.manual_seed(0)
        weights = [torch.randn(shape).to(device).requires_grad_() for shape in ((8, 9), (5,))]
        optimizer = torch.optim.AdamW(weights, lr=torch.tensor(0.1))
        step = wrap(optimizer.step)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn(weight.shape).to(device)
            step()
        return [weight.detach().cpu() for weight in weights]

    with kernel_names() as names:
        found = steps("vulkan", torch.compile)
    torch.testing.assert_close(found, steps("cpu", lambda step: step))
    assert count_generated(names) > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torchaos_8_bit_adamw(dtype):
    AdamW8bit = pytest.importorskip(
        "torchao.optim", reason="scripts/test-transformers installs it"
    ).AdamW8bit

    def steps(device):
        torch.manual_seed(0)
        start = torch.randn(64, 128).to(device, dtype)
        weight = start.clone().requires_grad_()
        optimizer = AdamW8bit([weight], lr=0.1)
        for _ in range(4):
            weight.grad = torch.randn(weight.shape).to(weight)
            optimizer.step()
        assert optimizer.state[weight]["exp_avg"].codes.dtype == torch.uint8
        return (weight.detach().float() - start.float()).cpu()

    with kernel_names() as names:
        found = steps("vulkan")
    with torch.compiler.set_stance("force_eager"):
        expected = steps("cpu")
    # A state that lies between two codes may take either.
    assert (found - expected).norm() < 0.01 * expected.norm()
    assert count_generated(names) > 0


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none", "label_smoothing": 0.1, "ignore_index": 3}],
    ids=["plain", "options"],
)
def test_cross_entropy_stays_the_fused_loss_and_needs_no_wider_logits(options):
    def loss(logits, target):
        return F.cross_entropy(logits.float().view(-1, 50), target, **options)

    logits = torch.randn(4, 6, 50, dtype=torch.bfloat16, requires_grad=True)
    names = assert_compiles(loss, logits, torch.randint(50, (24,)), dtype=torch.bfloat16)
    assert "cross_entropy" in names and count_generated(names) == 0


@pytest.mark.parametrize("diagonal", [0, 1, 16], ids=["causal", "another", "nothing hidden"])
def test_a_constant_mask_is_dropped_if_attention_needs_none(diagonal):
    def attend(x):
        mask = torch.ones(16, 16, dtype=torch.bool, device=x.device).tril(diagonal)
        return F.scaled_dot_product_attention(x, x * 2, x + 1, mask, scale=0.1)

    names = assert_compiles(attend, torch.randn(2, 3, 16, 8, requires_grad=True))
    assert ("attention_mask_ranges" in names) == (diagonal == 1)


def test_gpuops_own_ops_stay_kernels_between_generated_ones():
    def block(x, weight):
        return gpuops.rms_norm(x.sin(), weight, eps=1e-6).cos()

    names = assert_compiles(block, torch.randn(5, 64, requires_grad=True), torch.randn(64))
    assert "rms_norm" in names and count_generated(names) >= 2


LACKED = {
    "a scan and a sort": lambda x: (x + 1).cumsum(1).sort(0).values * 2,
    "a special function": lambda x: (x.abs() + 1).lgamma() * 2,
    "float64": lambda x: (
        (x.double().cumsum(0) + torch.tensor([0.5], dtype=torch.float64, device=x.device)).float()
        * 2
    ),
    "float64 slices": lambda x: x.double().slice_scatter(x[:1].double() * 2, 0, 0, 1).float() * 2,
    "complex numbers": lambda x: torch.fft.rfft(x * 2).abs() + 1,
    "a part on the CPU": lambda x: (x * 2).cpu().softmax(0).to(x.device) + torch.tensor(1.5).exp(),
    "a scatter": lambda x: (x * 2).index_add(0, torch.tensor([1, 1], device=x.device), x[:2]) + 1,
    "a branch": lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)) + 1,
}


@pytest.mark.parametrize("name", LACKED)
def test_what_the_generator_lacks_runs_as_its_eager_op(name, fallback):
    assert count_generated(assert_compiles(LACKED[name], torch.randn(6, 8, requires_grad=True))) > 0


def test_python_numbers_may_change():
    def scale(x, factor, count):
        return x * factor + count / x.shape[0] + x.var(0)

    compiled = torch.compile(scale, dynamic=True)
    for rows, factor, count in (3, 0.5, 2), (40, 1.25, 7):
        assert_compiles(scale, torch.randn(rows, 8), factor, count, compiled=compiled)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_sizes_that_depend_on_the_data():
    def positives(x):
        return (x[x > 0] * 2).sum() + x.long().max().item()

    compiled = torch.compile(positives, fullgraph=True)
    for x in torch.randn(50), -torch.rand(50):
        assert_compiles(positives, x, compiled=compiled)


def test_a_cache_is_updated_in_place():
    @torch.compile
    def append(cache, position, token):
        cache.index_copy_(0, position, token * 2)

    cache = torch.zeros(4096, 64, device="vulkan")
    given = torch.tensor([7], device="vulkan"), torch.ones(1, 64, device="vulkan")
    torch.vulkan.reset_peak_memory_stats()
    before = torch.vulkan.memory_allocated()
    append(cache, *given)
    assert torch.vulkan.max_memory_allocated() - before < cache.nbytes / 4
    assert cache.sum(1).nonzero().tolist() == [[7]] and cache.sum() == 128


def count_compilations():
    """Prints how many graphs and kernels it compiles."""
    import subprocess

    calls, run = [], subprocess.run
    subprocess.run = lambda command, **options: (calls.append(command), run(command, **options))[1]
    names = assert_compiles(
        lambda x: F.layer_norm(x, [8]).sin(), torch.randn(4, 8, requires_grad=True)
    )
    assert count_generated(names) == 2
    graphs = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]
    print("compiled", graphs, sum("glslc" in str(command) for command in calls))


def test_a_second_process_compiles_nothing(tmp_path):
    for expected in "compiled 2 2", "compiled 0 0":
        output = call_in_new_process(count_compilations, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        assert expected in output


def test_without_glslc_the_model_runs_uncompiled(monkeypatch):
    monkeypatch.delenv("VULKAN_SDK", raising=False)
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.warns(UserWarning, match="uncompiled, as it needs glslc. Run `apt install glslc`"):
        assert count_generated(assert_compiles(torch.sin, torch.randn(5, requires_grad=True))) == 0


@pytest.mark.parametrize("part", ["backend.register", "kernel.Kernel.prepare_indexing"])
@torch.compiler.config.patch(force_disable_caches=True)
def test_if_inductor_has_changed_the_model_runs_uncompiled(part, monkeypatch):
    monkeypatch.setattr(f"gpuops.device._compiler.{part}", None)
    thresholds = gc.get_threshold()

    def step(x, count):
        count += 1
        return F.dropout(x.softmax(0), 1e-9) * count

    with pytest.warns(UserWarning, match="uncompiled, as it cannot generate kernels .*TypeError"):
        names = assert_compiles(step, torch.randn(5, requires_grad=True), torch.ones(5))
    assert count_generated(names) == 0
    assert gc.get_threshold() == thresholds


def test_a_result_with_other_strides_than_were_traced_is_laid_out_anew():
    @torch.library.custom_op("tests::by_columns", mutates_args=())
    def by_columns(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    by_columns.register_fake(torch.empty_like)
    assert_compiles(lambda x: by_columns(x + 1) * x, torch.randn(5, 7))
