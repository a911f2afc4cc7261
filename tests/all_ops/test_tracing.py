"""The ops under TorchScript, torch.compile and torch.export."""

import pytest
import torch
import torch._inductor.config
from attention_reference import assert_attention, attention_reference
from int8_reference import assert_linear, check_packed
from linear_reference import assert_gradients, head, linear_reference
from loss_reference import FORMS, assert_gradient, assert_loss, problem, reference
from module_copies import reloaded, scripted_and_reloaded
from placement import host, same_bits

import gpuops

pytestmark = pytest.mark.filterwarnings("ignore:.*torch's own copy")

OPTIONS = {"label_smoothing": 0.1, "z_loss": 1e-3, "softcap": 8.0, "logit_scale": 0.5}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Cached graphs would not notice a rebuilt library, and probing the CPU takes half a minute.
    with torch._inductor.config.patch({"fx_graph_cache": False, "cpp.vec_isa_ok": False}):
        yield


def scripted(module, _):
    return scripted_and_reloaded(module)


def compiled(module, _):
    return torch.compile(module, fullgraph=True, dynamic=True)


def exported(module, example):
    shapes = [dict.fromkeys(range(t.dim()), torch.export.Dim.AUTO) for t in example]
    program = torch.export.export(module, example, dynamic_shapes=shapes)
    return reloaded(program, torch.export.save, torch.export.load).module()


def decomposed(module, example):
    return torch.export.export(module, example).run_decompositions().module()


def eager(module, _):
    return module


any_tracer = pytest.mark.parametrize("tracer", [eager, scripted, compiled, exported])


class Head(torch.nn.Module):
    def __init__(self, weight, inplace):
        super().__init__()
        self.loss = gpuops.nn.CrossEntropyLoss(weight, inplace=inplace, normalizer=3, **OPTIONS)

    def forward(self, hidden, target):
        return self.loss(hidden * 2, target)


@any_tracer
@pytest.mark.parametrize("inplace", [False, True])
def test_loss_trains(place, tracer, inplace):
    weight = torch.rand(33)
    example = tuple(t.to(place.device) for t in problem((4, 5, 33)))
    module = tracer(Head(weight, inplace).to(place.device), example)
    # TorchScript optimizes a graph after it has profiled a run or two.
    for shape in [(4, 5, 33), (3, 7, 33), (6, 2, 33)]:
        values, target = problem(shape)
        leaf = place(values / 2).requires_grad_()
        loss = module(leaf, place(target))
        expected = reference(values, target, weight, normalizer=3, **OPTIONS)
        assert_loss(loss, expected)
        assert_gradient(torch.autograd.grad(loss, leaf)[0] / 2, expected)
        assert same_bits(leaf, values / 2)


@pytest.mark.parametrize("tracer", [eager, scripted, compiled, decomposed])
def test_single_pass_without_grad_mutates_its_input(place, tracer):
    values, target = problem((6, 33))
    module = gpuops.nn.CrossEntropyLoss(inplace=True, return_stats=True)
    logits = place(values)
    loss, stats = tracer(module, (place(values), place(target)))(logits, place(target))
    expected = reference(values, target)
    assert_loss(loss, expected)
    assert_gradient(logits, expected)
    torch.testing.assert_close(host(stats.lse), expected.lse.float())


@pytest.mark.parametrize("form", FORMS)
def test_compiled_wrappers_leave_a_graph_input_intact(place, form):
    function = torch.compile(
        lambda x, t: FORMS[form](x, t, reduction="none", return_stats=True)[0].sum(),
        fullgraph=True,
        # The default runs the device's ops as they are, and so consumes logits as eager mode does.
        backend="aot_eager" if place.device == "vulkan" else "inductor",
    )
    values, target = problem((6, 33))
    leaf = values.clone().requires_grad_()
    logits = place(leaf)
    function(logits, place(target)).backward()
    assert_gradient(leaf.grad, reference(values, target, reduction="sum"))
    assert same_bits(logits, values)


class LinearHead(torch.nn.Module):
    def __init__(self, reduction):
        super().__init__()
        self.reduction = reduction

    def forward(self, x, weight, bias, target):
        return torch.ops.gpuops.linear_cross_entropy(
            x, weight, target, linear_bias=bias, reduction=self.reduction, chunk_rows=6
        )


@any_tracer
@pytest.mark.parametrize(("reduction", "dtype"), [("mean", torch.half), ("none", torch.float32)])
def test_linear_loss_trains(tracer, reduction, dtype):
    example = head((4, 5), 12, 33, dtype)
    module = tracer(LinearHead(reduction), (*example.tensors, example.target))
    for rows in [(4, 5), (3, 7), (6, 2)]:
        values = head(rows, 12, 33, dtype)
        expected, exact, terms = linear_reference(values, reduction=reduction, upstream=2.0)
        leaves = [t.requires_grad_() for t in values.tensors]
        loss = module(*leaves, values.target)
        assert_loss(loss, expected)
        assert_gradients(torch.autograd.grad(2 * loss.sum(), leaves), exact, terms, dtype)


def test_compiled_linear_loss_follows_autocast(place):
    values = head((9,), 12, 33)
    expected, exact, terms = linear_reference(values)
    x, w, b = leaves = [place(t).requires_grad_() for t in values.tensors]
    function = torch.compile(gpuops.linear_cross_entropy, fullgraph=True)
    with torch.autocast(place.device, torch.bfloat16):
        loss, _ = function(x, w, place(values.target), linear_bias=b, return_stats=True)
    gradients = torch.autograd.grad(loss, leaves)
    assert_loss(loss, expected)
    assert_gradients(gradients, exact, terms, torch.bfloat16)
    assert all(torch.equal(host(g), host(g).bfloat16().float()) for g in gradients)


class Int8Layer(torch.nn.Module):
    def forward(self, x, data, sums, scale, offset, bias):
        return torch.ops.gpuops.int8_linear(x, data, sums, scale, offset, x.size(-1), bias)


@any_tracer
def test_int8_linear_trains(place, tracer):
    weight = gpuops.quantize_pack_int8(place(torch.randn(133, 45)))
    bias = place(torch.randn(133)).requires_grad_()
    module = tracer(Int8Layer(), (place(torch.ones(2, 3, 45)), *weight[:4], bias))
    column_sums = host(gpuops.dequantize_int8(weight)).double().sum(0).float()
    for rows in [(2, 3), (5, 7), (3, 2)]:
        x = place(torch.randn(*rows, 45)).requires_grad_()
        result = module(x, *weight[:4], bias)
        assert_linear(result.detach(), gpuops.quantize_pack_int8(x), weight, bias)
        of_x, of_bias = torch.autograd.grad(result.sum(), [x, bias])
        torch.testing.assert_close(host(of_x), column_sums.expand_as(x), rtol=1e-5, atol=1e-4)
        assert (host(of_bias) == rows[0] * rows[1]).all()


def test_compiled_int8_linear_takes_one_row_and_packed_rows():
    weight, x = gpuops.quantize_pack_int8(torch.randn(13, 45)), torch.randn(1, 45)
    function = torch.compile(gpuops.int8_linear, fullgraph=True)
    for operand in (x, gpuops.quantize_pack_int8(x)):
        assert_linear(function(operand, weight), gpuops.quantize_pack_int8(x), weight)


class FourBitHead(torch.nn.Module):
    def forward(self, x, weight, target):
        ops = torch.ops.gpuops
        data, scale = ops.quantize_pack_int4(weight)
        hidden = ops.int4_linear(x, data, scale, x.size(-1))
        teacher = ops.dequantize_int4(data, scale, x.size(-1))
        log_probs, entropy, _, _, _ = ops.linear_log_probs(hidden, weight, target)
        rows = ops.linear_distillation_loss(hidden, weight, x, teacher, reduction="none")
        return log_probs + entropy + rows + ops.linear_distillation_loss(x, weight, x, -teacher)


@any_tracer
def test_int4_and_the_scores_train(device, tracer):
    def inputs(batch, length):
        x, weight = (torch.randn(shape, device=device) for shape in [(batch, length, 40), (40, 40)])
        target = torch.randint(40, (batch, length), device=device)
        return x.requires_grad_(), (weight / 8).requires_grad_(), target

    module = tracer(FourBitHead(), inputs(3, 5))
    for batch, length in [(3, 5), (4, 7)]:
        given = inputs(batch, length)
        results = module(*given), FourBitHead()(*given)
        gradients = [torch.autograd.grad(result.square().sum(), given[:2]) for result in results]
        torch.testing.assert_close(*zip(results, gradients, strict=True))


def test_token_scores_leave_a_compiled_function():
    values = head((4, 5), 12, 33)
    given = *values.tensors[:2], values.target
    compiled = torch.compile(gpuops.linear_log_probs, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(vars(compiled(*given)), vars(gpuops.linear_log_probs(*given)))


class Decoder(torch.nn.Module):
    def forward(self, both, value, starts):
        torch.ops.gpuops.kv_cache_update([both[0], both[1]], [value, -value], starts)
        torch.ops.gpuops.kv_cache_update(both[2], value, 7, ring=True)
        return torch.ops.gpuops.quantize_pack_int8(value, coop_m=4)


@any_tracer
def test_cache_and_int8(place, tracer):
    def inputs(batch, length):
        starts = torch.tensor([1] + [-1] * (batch - 1))
        return torch.zeros(3, 4, 8, 2, 36), torch.randn(batch, length, 2, 36), starts

    module = tracer(Decoder(), tuple(place(t) for t in inputs(2, 3)))
    for batch, length in [(2, 3), (3, 5)]:
        expected, value, starts = inputs(batch, length)
        both = place(expected)
        fields = module(both, place(value), place(starts))
        expected[0, 0, 1 : 1 + length], expected[1, 0, 1 : 1 + length] = value[0], -value[0]
        expected[2][:batch, (7 + torch.arange(length)) % 8] = value
        assert same_bits(both, expected)
        check_packed(gpuops.PackedInt8(*fields, 36), value, coop_m=4)


class Attention(torch.nn.Module):
    def forward(self, query, key, codes, v_codes, scales, v_scales, starts):
        ops = torch.ops.gpuops
        ops.kv_cache_update([codes, v_codes], [key, -key], 0, scales=[scales, v_scales])
        return ops.cached_attention(
            query, codes, v_codes, starts, key=key, value=key, k_scales=scales, v_scales=v_scales
        )


@any_tracer
def test_attention_over_an_int8_cache(place, tracer):
    def inputs(batch, length):
        codes, scales = torch.zeros(4, 12, 2, 16, dtype=torch.int8), torch.zeros(4, 12, 2)
        fresh = [torch.randn(batch, length, heads, 16) for heads in (6, 2)]
        tensors = *fresh, codes, codes, scales, scales, torch.full((batch,), length)
        return tuple(place(t) for t in tensors)

    module = tracer(Attention(), inputs(3, 5))
    for batch, length in [(3, 5), (2, 3)]:
        query, key, *stored, starts = inputs(batch, length)
        result = module(query, key, *stored, starts)
        k, v = (host(stored[i]) * host(stored[i + 2])[..., None] for i in range(2))
        twice = torch.cat([-host(key), host(key)], 1)
        torch.testing.assert_close(v[:batch, : 2 * length], twice, atol=0.02, rtol=0)
        assert_attention(result, attention_reference(host(query), k, v, length))


class Layers(torch.nn.Module):
    def forward(self, x, weight, angles):
        heads = torch.ops.gpuops.rms_norm(x, weight, weight_offset=1.0).transpose(1, 2)
        q, k = torch.ops.gpuops.rope(heads, heads * 2, angles, angles.flip(-1))
        return torch.ops.gpuops.gated_activation(q, k, "gelu_tanh")


@any_tracer
def test_fused_layers(device, tracer):
    def inputs(batch, length):
        shapes = (batch, length, 6, 16), (16,), (batch, length, 8)
        x, weight, angles = (torch.randn(shape, device=device) for shape in shapes)
        return x.requires_grad_(), weight.requires_grad_(), angles

    module = tracer(Layers(), inputs(3, 5))
    for batch, length in [(3, 5), (2, 7)]:
        given = inputs(batch, length)
        results = module(*given), Layers()(*given)
        gradients = [torch.autograd.grad(result.square().sum(), given[:2]) for result in results]
        torch.testing.assert_close(*zip(results, gradients, strict=True))


@pytest.mark.cpu_or_cuda
def test_compiled_decoding_neither_recompiles_nor_copies_the_cache(place):
    step = torch.compile(gpuops.cached_attention, fullgraph=True, dynamic=True)
    caches = [place(torch.zeros(3, 4096, 2, 8)) for _ in "kv"]
    fresh = place(torch.ones(3, 1, 2, 8))
    step(fresh, *caches, 2, key=fresh, value=fresh)
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        step(fresh, *caches, 5, key=fresh, value=fresh)
    assert host(caches[1]).sum((0, 2, 3)).nonzero().flatten().tolist() == [2, 5]
    assert not any("fused" in event.name or "clone" in event.name for event in profile.events())


def test_the_core_ops_run_from_torchscript_source(place):
    step = torch.jit.CompilationUnit("""
        def step(logits: Tensor, target: Tensor, cache: Tensor, value: Tensor):
            torch.ops.gpuops.kv_cache_update(cache, value, 1)
            packed = torch.ops.gpuops.quantize_pack_int8(value)
            return torch.ops.gpuops.fused_cross_entropy(logits, target), packed
    """).step
    for _ in range(3):
        (values, target), value = problem((6, 33)), torch.randn(2, 3, 2, 36)
        leaf, cache = place(values).requires_grad_(), place(torch.zeros(2, 4, 2, 36))
        loss, fields = step(leaf, place(target), cache, place(value))
        assert_loss(loss, expected := reference(values, target))
        assert_gradient(torch.autograd.grad(loss, leaf)[0], expected)
        assert same_bits(cache[:, 1:], value) and not host(cache)[:, 0].any()
        check_packed(gpuops.PackedInt8(*fields, 36), value)


def test_torchscript_orders_reads_around_a_list_update():
    growth = torch.jit.CompilationUnit("""
        def growth(cache: Tensor, value: Tensor):
            before = cache.sum()
            torch.ops.gpuops.kv_cache_update([cache], [value], 1)
            return cache.sum() - before
    """).growth
    assert [growth(torch.zeros(1, 4, 1, 3), torch.ones(1, 2, 1, 3)) for _ in range(4)] == [6] * 4


def test_one_element_position_keeps_its_meaning_through_the_overload_packet():
    cache = torch.zeros(1, 4, 1, 1)
    torch.ops.gpuops.kv_cache_update(cache, torch.ones(1, 1, 1, 1), torch.tensor([-1]))
    assert not cache.any()


@pytest.mark.cpu_or_cuda
def test_inductor_updates_a_view_in_place_without_recompiling(place):
    @torch.compile(fullgraph=True, dynamic=True)
    def step(caches, value, position):
        gpuops.kv_cache_update(caches[1].transpose(1, 2), value, position)

    caches, value = place(torch.zeros(2, 3, 4, 4096, 8)), place(torch.ones(3, 1, 4, 8))
    step(caches, value, 2)
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        step(caches, value, 5)
    assert host(caches)[1].sum((0, 1, 3)).nonzero().flatten().tolist() == [2, 5]
    assert not any("fused" in event.name or "clone" in event.name for event in profile.events())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inductor_takes_slices_of_one_cache_as_inputs_or_cuts_them_itself(mode):
    @torch.compile(fullgraph=True, dynamic=True)
    def step(own, shared, value):
        gpuops.kv_cache_update([own, shared[2]], [value, value], 0)

    with mode():
        layers, shared = torch.zeros(13, 2, 5, 3, 4), torch.zeros(6, 2, 5, 3, 4)
        for layer in layers:  # more than the recompilation limit
            step(layer, shared, torch.ones(2, 1, 3, 4))
    assert layers.sum((1, 2, 3, 4)).tolist() == [24] * 13
    assert shared.sum((1, 2, 3, 4)).tolist() == [0, 0, 24, 0, 0, 0]


def test_compiled_round_trip_through_int8_and_resident_memory():
    def round_trip(x):
        packed = gpuops.quantize_pack_int8(gpuops.resident(x))
        return gpuops.to_host(gpuops.dequantize_int8(packed, torch.half))

    function = torch.compile(round_trip, fullgraph=True, dynamic=True)
    for shape in [(5, 70), (130, 33)]:
        x = torch.randn(shape)
        assert same_bits(function(x), round_trip(x))


def test_the_import_hooks_nothing_in_torch():
    assert not torch.nn.modules.module._global_module_registration_hooks
    outer = torch.compile(
        lambda x: torch.compile(torch.nn.ReLU(), backend="eager")(x), backend="eager"
    )
    assert outer(torch.tensor([-1.0, 1.0])).tolist() == [0, 1]
