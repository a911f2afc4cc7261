"""What a graph joins to a product of a few rows, and to decoding's attention."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from graphs import captured, replayed_dispatches
from placement import FLOATS, Counted, same_bits

import gpuops
import gpuops.hf
from gpuops._selfcheck.decoding import llama_layer

norm, gated = gpuops.rms_norm, gpuops.gated_activation


def random(dtype, *shapes):
    return [torch.randn(shape).to("vulkan", dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("name", "dtype", "rows", "width"),
    [
        ("", torch.float32, 1, 384),
        ("", torch.bfloat16, 7, 1152),
        ("int8", torch.bfloat16, 1, 384),
        ("int8", torch.float32, 3, 640),
        ("int4", torch.float16, 2, 384),
        ("q4_k", torch.bfloat16, 1, 1280),
    ],
)
def test_a_llama_layer_is_five_dispatches_with_the_same_bits(name, dtype, rows, width, tune):
    tune(
        {
            "attention.splits": 3,
            "attention.extensions": 0,
            "linear_rows.most": 8,
            "submission_flops": 2**50,
        }
    )
    torch.manual_seed(0)
    layer = llama_layer(name, dtype, rows, width)
    torch.manual_seed(0)
    separate = llama_layer(name, dtype, rows, width)
    [x] = random(dtype, (rows, width))
    graph, results = captured(lambda: layer(x))
    for _ in range(3):
        x.normal_()
        with Counted() as counted:
            graph.replay()
        assert all(map(same_bits, results, separate(x)))
    # A float32 norm that is rotated stays a kernel of its own.
    assert counted["dispatches"] == 5 + ((name, dtype) == ("int8", torch.float32))


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_norms_of_heads_join_their_rotation(dtype, tune):
    tune({"attention.splits": 1})
    layer, [x] = llama_layer("", dtype, 2, 384, norms_heads=True), random(dtype, (2, 384))
    graph, results = captured(lambda: layer(x))
    with Counted() as counted:
        graph.replay()
    results = [each.clone() for each in results]
    for found, expected in zip(results, layer(x), strict=True):
        assert (found - expected).abs().max() <= 4 * torch.finfo(dtype).eps * expected.abs().max()
    assert counted["dispatches"] == 7


@pytest.mark.parametrize(
    ("work", "dispatches"),
    [
        (lambda x, w, g: [y := F.linear(norm(x, g), w, g), x + y], 1),
        (lambda x, w, g: [F.linear(x, w).add_(x)], 1),
        (lambda x, w, g: [F.linear(x, w[i:]) for i in range(6)], 2),
        (lambda x, w, g: [gated(*F.linear(norm(x, g), w).chunk(2, -1), "gelu_tanh")], 1),
        (lambda x, w, g: [gated(*[F.linear(x, w[:24]), F.linear(x, w[40:])][::-1])], 1),
        (lambda x, w, g: [F.linear(norm(x + norm(F.linear(x, w), g), g), w)], 3),
        # The norm's result is needed too.
        (lambda x, w, g: [n := norm(x, g), F.linear(n, w)], 2),
        (lambda x, w, g: [(n := norm(x, g)) + F.linear(n, w)], 2),
        (lambda x, w, g: [F.linear(n := norm(x, g), n)], 2),
        (lambda x, w, g: [F.linear(n := norm(x, g), w), n.sin()], 3),
        # Something changes what a joined kernel would read.
        (lambda x, w, g: [x.add_(F.linear(x, w))], 2),
        (lambda x, w, g: [F.linear([norm(x, g), x.neg_()][0], w)], 3),
        (lambda x, w, g: [F.linear([norm(x, g), g.neg_()][0], w)], 3),
        (lambda x, w, g: [x.add_(F.linear(norm(x, g), w))], 2),
        (lambda x, w, g: [F.linear(x, w), x.neg_(), F.linear(x, w)], 3),
        (lambda x, w, g: [y := F.linear(x, w), y + y], 2),
        (lambda x, w, g: [y := F.linear(x, w), gated(y, y)], 2),
        (lambda x, w, g: [gated(*F.linear(x, w).chunk(2, -1)[::-1])], 2),
        (lambda x, w, g: [F.linear(norm(x.view(-1, 32), g[:32]).view_as(x), w)], 2),
    ],
)
def test_joins_follow_the_data(work, dispatches):
    tensors = random(torch.bfloat16, (3, 64), (64, 64), 64)
    assert replayed_dispatches(work, *tensors) == dispatches


@pytest.mark.parametrize("seed", range(12))
def test_drawn_programs_keep_their_bits(seed):
    steps = [
        lambda a, b, w, g: F.linear(a, w),
        lambda a, b, w, g: F.linear(a, w, g),
        lambda a, b, w, g: norm(a, g),
        lambda a, b, w, g: F.linear(norm(a, g), w),
        lambda a, b, w, g: a + b,
        lambda a, b, w, g: a.add_(b),
        lambda a, b, w, g: gated(a, b),
        lambda a, b, w, g: a.tanh_(),
    ]
    program = torch.randint(120, (80, 4), generator=torch.manual_seed(seed)).tolist()

    def work(x, w, g):
        values = [x, x.neg(), x.sin()]
        for step, a, b, dropped in program:
            values.append(steps[step % 8](values[-1 - a % 2], values[b % 3], w, g))
            del values[dropped % 3]
        return values

    x, w, g = random(torch.float32, (2, 64), (64, 64), 64)
    assert replayed_dispatches(work, x, w / 16, g / 2) < 80


@pytest.mark.parametrize("ring", [False, True])
def test_a_joined_cache_write_skips_wraps_and_refuses_as_the_op_does(ring):
    x, w, cache = random(torch.float16, (3, 64), (64, 64), (3, 5, 2, 32))
    positions, expected = (
        torch.tensor([4, -1, 0], device="vulkan", dtype=torch.int32),
        cache.clone(),
    )

    def write(cache):
        gpuops.kv_cache_update(cache, F.linear(x, w).view(3, 1, 2, 32), positions, ring=ring)

    graph, _ = captured(lambda: write(cache))
    with Counted() as counted:
        graph.replay()
    write(expected)
    assert counted["dispatches"] == 1 and same_bits(cache, expected)
    positions[2] = 7
    graph.replay()
    if ring:
        write(expected)
    else:
        with pytest.raises((IndexError, RuntimeError), match="input_pos 7 does not fit"):
            torch.vulkan.synchronize()
    assert same_bits(cache, expected)


def test_a_result_has_values_even_if_its_kernel_would_write_a_cache():
    x, w, cache = random(torch.float32, (1, 64), (64, 64), (1, 5, 2, 32))
    position, before = torch.tensor([4], device="vulkan"), cache.clone()

    def work():
        gpuops.kv_cache_update(cache, (y := F.linear(x, w)).view(1, 1, 2, 32), position)
        return y

    _graph, result = captured(work)
    assert same_bits(result, F.linear(x, w)) and same_bits(cache, before)


def with_lora(model):
    config = peft.LoraConfig(r=8, target_modules="all-linear")
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


@pytest.mark.parametrize(
    ("kind", "change", "dispatches"),
    [
        ("llama", lambda model: model, 5),
        ("llama", gpuops.hf.quantize, 5),
        ("llama", lambda model: gpuops.hf.quantize(model, bits=4), 5),
        ("llama", with_lora, 9),
        ("qwen2", lambda model: model, 5),
        ("qwen3", lambda model: model, 7),
        ("gemma2", lambda model: model, 7),
        ("mixtral", lambda model: model, 7),
        ("qwen3_moe", lambda model: gpuops.hf.quantize(model, bits=4), 9),
    ],
)
def test_the_dispatches_of_a_generated_tokens_layer(kind, change, dispatches, tune):
    def of_a_token(layers):
        sizes = {"hidden_size": 192, "intermediate_size": 320, "moe_intermediate_size": 64}
        sizes |= {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 64}
        config = transformers.AutoConfig.for_model(
            kind, num_hidden_layers=layers, vocab_size=256, num_local_experts=8, **sizes
        )
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model, counts = gpuops.hf.optimize(change(model.to("vulkan")).eval()), []
        for new in (3, 3, 4):
            with Counted() as counted:
                model.generate(input_ids=prompt, max_new_tokens=new, min_new_tokens=new)
            counts.append(counted["dispatches"])
        return counts[2] - counts[1]

    tune({"attention.splits": 2, "submission_flops": 2**50})
    prompt = torch.ones(1, 5, dtype=torch.int64, device="vulkan")
    assert of_a_token(3) - of_a_token(2) == dispatches
