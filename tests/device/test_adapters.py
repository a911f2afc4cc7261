"""LoRA in the product, against PEFT's own code in float64."""

import copy
import pickle

import peft
import pytest
import torch
import torch.utils.flop_counter
from hf_models import FLOAT32, exact_copy, make_batch, tiny_model
from torch.testing import assert_close

import gpuops
from gpuops import hf

WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_hidden_layers": 2}


def with_lora(model, name="default", **options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
    else:
        model = peft.get_peft_model(model, config)
    for key, parameter in model.named_parameters():
        if f"lora_B.{name}" in key:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape))
    return model


def step(model, inputs):
    model.zero_grad()
    torch.manual_seed(5)
    with gpuops.profile() as profile:
        loss = model(**{name: each.to(model.device) for name, each in inputs.items()}).loss
        loss.backward()
    found = {
        name: each.grad.cpu().double()
        for name, each in model.named_parameters()
        if each.grad is not None
    }
    return {"loss": loss.detach().cpu().double(), **found}, [each.name for each in profile.kernels]


def distance(found, expected):
    assert found.keys() == expected.keys() and len(found) > 1
    ours, exact = (
        torch.cat([each[name].flatten() for name in found if name != "loss"])
        for each in (found, expected)
    )
    return ((ours - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("optimized_first", [False, True])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        (
            "llama",
            {"target_modules": ["q_proj", "v_proj", "down_proj"], "r": 19, "use_rslora": True},
        ),
        ("qwen2", {"bias": "all", "rank_pattern": {"k_proj": 1}, "alpha_pattern": {"up_proj": 1}}),
        ("phi3", {}),
    ],
    ids=str,
)
def test_training_is_pefts_in_fewer_kernels(family, options, optimized_first):
    torch.manual_seed(0)
    base, inputs = tiny_model(family, **WIDE), make_batch()
    reference = with_lora(copy.deepcopy(base), **options)
    model = with_lora(hf.optimize(base) if optimized_first else base, **options)
    model.load_state_dict(reference.state_dict())
    model = (model if optimized_first else hf.optimize(model)).to("vulkan")
    found, kernels = step(model, inputs)
    assert_close(found, step(exact_copy(reference), inputs)[0], **FLOAT32)
    assert "Fused adapters     yes" in hf.explain(model)
    with torch.utils.flop_counter.FlopCounterMode(display=False):  # it makes PEFT's code run
        assert len(kernels) < len(step(model, inputs)[1])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("bits", [None, 4, 8])
def test_float32_adapters_of_a_16_bit_model_are_as_close_as_pefts_under_autocast(bits, autocast):
    base, inputs = tiny_model(**WIDE).bfloat16(), make_batch()
    plain = with_lora(hf.quantize(base, bits=bits) if bits else base)
    model = hf.optimize(copy.deepcopy(plain)).to("vulkan")
    with torch.autocast("vulkan", torch.bfloat16, enabled=autocast):
        found = step(model, inputs)[0]
    assert {each.grad.dtype for each in model.parameters() if each.requires_grad} == {torch.float32}
    with torch.autocast("vulkan", torch.bfloat16):
        stock = step(plain.to("vulkan"), inputs)[0]
    exact = step(plain.float(), inputs)[0]
    assert distance(found, exact) < 1.5 * distance(stock, exact)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_dropout_draws_as_peft_does_and_checkpointing_repeats_it(reentrant):
    plain, inputs = with_lora(tiny_model(**WIDE), lora_dropout=0.3).train(), make_batch()
    model = hf.optimize(copy.deepcopy(plain)).to("vulkan")
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(step(model, inputs)[0], step(plain.to("vulkan"), inputs)[0], **FLOAT32)


def two_adapters(model):
    with_lora(model, "second").base_model.set_adapter(["default", "second"])


def hooked(part):
    def add_hook(model):
        layer = model.get_base_model().model.layers[0].self_attn.k_proj
        layer.get_submodule(part).register_forward_hook(lambda _, __, result: 3 * result)

    return add_hook


CHANGES = {
    "DoRA": ({"use_dora": True}, lambda model: None),
    "a bias": ({"lora_bias": True}, lambda model: None),
    "two adapters": ({}, two_adapters),
    "another adapter": ({}, lambda model: with_lora(model, "second", r=2).set_adapter("second")),
    "disabled": ({}, lambda model: model.base_model.disable_adapter_layers()),
    "merged": ({}, lambda model: model.merge_adapter()),
    **{f"a hook on {part!r}": ({}, hooked(part)) for part in ("", "base_layer", "lora_A.default")},
}


@pytest.mark.filterwarnings("ignore:.*bias")
@pytest.mark.parametrize("change", CHANGES)
def test_anything_but_plain_lora_keeps_its_meaning(change):
    options, apply = CHANGES[change]
    reference, ids = with_lora(tiny_model(**WIDE), **options), make_batch()["input_ids"]
    model = hf.optimize(copy.deepcopy(reference))
    for each in model, reference:
        torch.manual_seed(1)
        apply(each)
    assert_close(
        model.to("vulkan")(ids.to("vulkan")).logits.cpu(), reference(ids).logits, **FLOAT32
    )


def test_generating_pickling_and_unloading():
    reference, ids = with_lora(tiny_model(**WIDE)).eval(), make_batch()["input_ids"]
    model = pickle.loads(pickle.dumps(hf.optimize(copy.deepcopy(reference)))).to("vulkan")
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    expected = reference.generate(ids, **options).logits
    for each in model, model, copy.deepcopy(model).merge_and_unload():
        assert_close(
            each.generate(ids.to("vulkan"), **options).logits,
            expected,
            check_device=False,
            **FLOAT32,
        )


def test_float16_keeps_float32_adapters_wide_without_autocast():
    model = hf.optimize(with_lora(tiny_model(**WIDE).half())).to("vulkan")
    layer = model.get_base_model().model.layers[0].mlp.down_proj
    layer.lora_B.default.weight.data.fill_(1e-6)
    layer(torch.ones(20, 96, device="vulkan").half()).mul(1e-4).sum().backward()
    expected = torch.full((4, 96), 20 * 64 * 1e-10 * 1.5)
    assert_close(layer.lora_A.default.weight.grad.cpu(), expected, rtol=1e-3, atol=0)


def test_a_gate_in_the_epilogue_gives_the_bits_of_the_separate_op():
    mlp = hf.optimize(tiny_model(**WIDE).bfloat16()).to("vulkan").model.layers[0].mlp
    x = torch.randn(70, 64, device="vulkan").bfloat16()
    with gpuops.profile() as profile, torch.no_grad():
        joined = mlp(x)
    assert "gated_activation" not in {each.name for each in profile.kernels}
    assert joined.equal(mlp(x))


def test_an_input_of_the_wrong_width_gets_torchs_error():
    model = hf.optimize(with_lora(tiny_model(**WIDE))).to("vulkan")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.get_base_model().model.layers[0].mlp(torch.ones(20, 63, device="vulkan"))


def test_a_new_adapter_changes_no_bit(tune):
    tune({"matmul.splits": 1})
    model = hf.optimize(tiny_model("llama")).to("vulkan")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    tokens = torch.randint(10, (8, 10), device="vulkan")
    with torch.no_grad(), model.disable_adapter():
        expected = model(tokens).logits
    assert torch.equal(model(tokens).logits, expected)


@pytest.mark.parametrize("rank", [0, 16])
@pytest.mark.parametrize("columns", [96, 4200])
def test_layers_that_share_their_inputs_ranges_keep_every_rows_scale(rank, columns):
    x = torch.randn(40, columns) * torch.logspace(-15, 15, 40)[:, None]
    shapes = [(48, columns), (rank, columns), (48, rank)][: 3 if rank else 1]
    given = [each.bfloat16() for each in (x, *(torch.randn(shape) for shape in 3 * shapes))]
    upstream = (torch.randn(3, 40, 48) * torch.logspace(9, -9, 40)[:, None]).bfloat16()
    ours = [each.to("vulkan").requires_grad_() for each in given]
    counts = 3 * [1, 0, len(shapes) - 1]
    found = torch.stack(
        torch.ops.gpuops._joined_linear(ours[0], ours[1:], 3 * [""], counts, 3 * [1])
    )
    found.backward(upstream.to("vulkan"))

    x, *matrices = [each.double().requires_grad_() for each in given]
    layers = [matrices[i : i + len(shapes)] for i in range(0, len(matrices), len(shapes))]
    exact = torch.stack([x @ (w + own[1] @ own[0] if own else w).T for w, *own in layers])
    exact.backward(upstream.double())
    for result, expected in (found, exact), (ours[0].grad, x.grad):
        assert ((result.cpu() - expected).norm(dim=-1) < 2**-7 * expected.norm(dim=-1)).all()
