"""nn.Int4Linear and its stored form. The tests of Int8Linear cover more of what the two share."""

import copy
from functools import partial

import pytest
import safetensors.torch
import torch
import torchscript
from int4_reference import assert_product, check_packed, documented_weight, fixture_layer
from int8_layers import assert_same_state, snapshot
from module_copies import ResidentReads, reloaded, scripted_and_reloaded
from paths import FIXTURES
from placement import FLOATS, host, same_bits

import gpuops
from gpuops.nn import Int4Linear, Int8Linear


def quantized(device="cpu", dtype=None, bias=True):
    return Int4Linear.from_float(torch.nn.Linear(40, 9, bias).to(device, dtype), group_size=16)


def assert_resident(layer):
    assert all(gpuops.is_resident(each) for each in (layer.weight, layer.scale, layer.bias))


@pytest.mark.parametrize("dtype", FLOATS)
def test_from_float_and_forward(place, dtype):
    linear = torch.nn.Linear(40, 9).to(place.device, dtype).eval()
    layer, x = Int4Linear.from_float(linear), place(torch.randn(2, 3, 40).to(dtype))
    state = layer.state_dict()
    assert state["format"].tolist() == [1, 40, 32] and layer.group_size == 32 and not layer.training
    check_packed(gpuops.PackedInt4(state["weight"], state["scale"], 40), linear.weight)
    matrix = documented_weight(state["weight"], state["scale"], 40)
    assert torch.equal(host(layer.dequantize()).double(), matrix)
    assert_product(layer(x), x, matrix.t(), linear.bias)
    assert_resident(layer)


def assigned(layer):
    empty = Int4Linear(40, 9, device="meta", group_size=16)
    empty.load_state_dict(layer.state_dict(), assign=True)
    return empty


def materialized(layer):
    empty = Int4Linear(40, 9, device="meta", group_size=16).to_empty(device=layer.scale.device)
    assert not host(empty(layer.bias.new_ones(40))).any()
    empty.load_state_dict(safetensors.torch.load(safetensors.torch.save(snapshot(layer))))
    return empty


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, reloaded, assigned, materialized, scripted_and_reloaded]
)
def test_copies_are_resident_and_equal(device, duplicate):
    layer, x = quantized(device), torch.randn(3, 40, device=device)
    twin = duplicate(layer)
    assert_resident(twin)
    assert same_bits(twin(x), layer(x))


def test_a_layer_without_a_bias_is_scripted():
    layer, x = quantized(bias=False), torch.randn(3, 40)
    assert same_bits(scripted_and_reloaded(layer)(x), layer(x))


@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, x: partial(torch.compile, backend="aot_eager")(layer, fullgraph=True),
        lambda layer, x: torch.export.export(layer, (x,)).module(),
    ],
)
def test_tracing(trace):
    layer, x = quantized(), torch.randn(3, 40, requires_grad=True)
    results = trace(layer, x)(x), layer(x)
    assert same_bits(*results)
    assert same_bits(*(torch.autograd.grad(result.sum(), x)[0] for result in results))


def test_casting_changes_the_bias_alone_and_reads_no_resident_memory():
    layer = quantized()
    before = snapshot(layer)
    with ResidentReads() as reads:
        copy.deepcopy(layer.half()).dequantize()
    assert reads.names == []
    assert_same_state(layer.state_dict(), before | {"bias": before["bias"].half()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": torch.tensor([2, 40, 16]).int()}, "format version 1, got 2"),
        ({"format": torch.tensor([1, 41, 16]).int()}, "40 input features, got 41"),
        ({"format": torch.tensor([1, 40, 32]).int()}, "groups of 16, got 32.*group_size"),
        ({"scale": torch.zeros(9, 3)}, "scale to be torch.bfloat16"),
    ],
)
def test_a_weight_that_does_not_fit_is_refused_however_it_comes(change, message):
    layer = quantized()
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match=f"Int4Linear.*{message}"):
        layer.load_state_dict(snapshot(quantized()) | change)
    assert_same_state(layer.state_dict(), before)
    with pytest.raises(ValueError, match=f"Int4Linear.*{message}"):
        torch.func.functional_call(layer, change, torch.ones(40))


def test_other_kinds_of_layer_do_not_load_each_other():
    linear = torch.nn.Linear(40, 9)
    for other in (linear, Int8Linear.from_float(linear)):
        for into, source in [(quantized(), other), (other, quantized())]:
            with pytest.raises(RuntimeError):
                into.load_state_dict(source.state_dict(), strict=False)


def test_the_codes_are_not_taken_for_a_matrix():
    layer = quantized()
    before = snapshot(layer)
    for use in (torch.nn.init.normal_, lambda codes: codes.float() @ torch.ones(8, 2)):
        with pytest.raises(RuntimeError, match="Int4Linear: weight holds 4-bit codes"):
            use(layer.weight)
    with pytest.raises(RuntimeError, match="an int4 weight cannot be trained"):
        layer.weight.requires_grad_()
    with pytest.raises(TypeError, match=r"float torch\.nn\.Linear, got Int4Linear"):
        Int8Linear.from_float(layer)
    with pytest.raises(ValueError, match="group_size to be a multiple of 16"):
        Int4Linear(4, 4, group_size=0)
    assert_same_state(layer.state_dict(), before)


def from_safetensors(path):
    layer = Int4Linear(40, 5, group_size=16)
    layer.load_state_dict(safetensors.torch.load_file(path))
    return layer


@pytest.mark.parametrize(
    ("suffix", "load"),
    [("pt", torch.load), ("jit", torchscript.load), ("safetensors", from_safetensors)],
)
def test_files_of_format_version_1_load(suffix, load):
    layer, expected = load(FIXTURES / f"int4_linear_v1.{suffix}"), snapshot(fixture_layer())
    x = torch.randn(3, 40)
    matrix = documented_weight(expected["weight"], expected["scale"], 40)
    assert_product(layer(x), x, matrix.t(), expected["bias"])
    assert_resident(layer)


def test_a_stored_packed_weight_loads():
    packed = torch.load(FIXTURES / "packed_int4.pt")
    assert same_bits(gpuops.dequantize_int4(packed), fixture_layer().dequantize())
