"""nn.Int8Linear."""

import copy

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
import torchscript
from int8_layers import (
    COLUMNS,
    PACKED,
    ROWS,
    assert_resident,
    assert_right_output,
    assert_same_state,
    documented_weight,
    quantized,
    rotation_matrix,
    snapshot,
)
from int8_reference import check_packed
from module_copies import reloaded
from placement import FLOATS, Counted, host, same_bits
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import gpuops
from gpuops.nn import Int8Linear
from gpuops.nn._int8.rotation import hadamard_matrix, rotated_input, shared_hadamard_matrix

with_and_without_rotation = pytest.mark.parametrize("rotate", [False, True])


@with_and_without_rotation
@pytest.mark.parametrize("dtype", FLOATS)
def test_forward(place, dtype, rotate):
    layer = quantized(place.device, dtype, rotate=rotate)
    x = place(torch.randn(2, 3, COLUMNS).to(dtype))
    output = layer(x)
    assert_resident(layer)
    assert layer.rotation == (16 if rotate else 0)
    assert gpuops.is_resident(output) == place.resident
    assert_right_output(output, layer.state_dict(), x)
    assert layer(x[:0]).shape == (0, 3, ROWS) and layer(x[0, 0]).shape == (ROWS,)


@pytest.mark.parametrize("block", [4, 16, 64, 256])
@pytest.mark.parametrize("rows", [3, 3000])
def test_few_and_many_rows_rotate_alike(block, rows):
    x, upstream = torch.randn(3 * block, rows).t().requires_grad_(), torch.randn(rows, 3 * block)
    result = rotated_input(x, hadamard_matrix(block, x.device))
    result.backward(upstream)
    matrix = rotation_matrix(3 * block, block)
    assert_close(result.double(), x.double() @ matrix, rtol=0, atol=1e-5)
    assert_close(x.grad.double(), upstream.double() @ matrix.t(), rtol=0, atol=1e-5)


@with_and_without_rotation
def test_forward_mode_raises(rotate):
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        quantized(rotate=rotate)(forward_ad.make_dual(*torch.randn(2, 3, COLUMNS)))


@pytest.mark.parametrize("symmetric", [False, True])
def test_from_float_stores_the_packed_weight_and_leaves_its_source(place, symmetric):
    linear = torch.nn.Linear(45, ROWS).eval().requires_grad_(False)
    linear.load_state_dict({k: place(v) for k, v in linear.state_dict().items()}, assign=True)
    before = snapshot(linear)
    layer = Int8Linear.from_float(linear, symmetric=symmetric)
    packed = gpuops.PackedInt8(*(getattr(layer, name) for name in PACKED), 45)
    check_packed(packed, before["weight"])
    assert bool(host(layer.offset).any()) != symmetric
    assert same_bits(layer.bias, linear.bias)
    assert not layer.training and not layer.bias.requires_grad
    layer.reset_parameters()
    assert not any(value.any() for name, value in layer.state_dict().items() if name != "format")
    assert_same_state(linear.state_dict(), before)


@with_and_without_rotation
def test_dequantize_gives_the_weight_back(device, rotate):
    linear = torch.nn.Linear(COLUMNS, ROWS, device=device)
    with torch.autocast(device, torch.bfloat16):
        layer = Int8Linear.from_float(linear, rotate=rotate)
        weight = layer.dequantize()
    stored, rotation = documented_weight(layer.state_dict())
    assert not gpuops.is_resident(weight)
    assert_close(host(weight).double(), stored @ rotation, rtol=0, atol=1e-6)
    error = (stored - host(linear.weight).double() @ rotation).abs()
    assert (error <= 0.501 * host(layer.scale)[:, None]).all()


def test_rotation_tames_an_outlier_column(device):
    linear = torch.nn.Linear(256, 64, bias=False, device=device)
    x = torch.randn(8, 256, device=device)
    x[:, 5] = 300

    def error_from_the_input(rotate):
        layer = Int8Linear.from_float(linear, rotate=rotate)
        return (layer(x) - x.double() @ layer.dequantize(torch.float64).t()).norm()

    assert error_from_the_input(rotate=True) < error_from_the_input(rotate=False) / 4


@with_and_without_rotation
def test_autocast_keeps_the_input_type(device, rotate):
    layer, x = quantized(device, rotate=rotate), torch.randn(3, COLUMNS, device=device)
    with torch.autocast(device, torch.bfloat16):
        output = layer(x)
    assert_right_output(output, layer.state_dict(), x)


@pytest.mark.parametrize("rows", [1, 200], ids=["fast transform", "matrix product"])
@pytest.mark.parametrize("script", [False, True])
def test_rotating_large_float16_values_does_not_overflow(place, rows, script):
    layer = Int8Linear.from_float(torch.nn.Linear(256, ROWS).half().to(place.device), rotate=True)
    call = torchscript.script(layer) if script else layer
    x = place(torch.full([rows, 256], 5000.0).half()).requires_grad_()
    output = call(x)
    assert gpuops.is_resident(output) == place.resident
    assert_right_output(output, layer.state_dict(), x)
    output.sum().backward()
    assert_close(host(x.grad), host(layer.dequantize()).sum(0).half().expand(rows, -1))
    for each in (x, x.float()):
        with torch.autocast(place.device, torch.float16):
            output = call(each)
        assert_right_output(output, layer.state_dict(), each)


def test_no_eager_call_goes_through_an_overload_packet(place, monkeypatch):
    monkeypatch.setattr(torch._ops.OpOverloadPacket, "__call__", None)
    layer, x = quantized(place.device, rotate=True), place(torch.randn(3, COLUMNS))
    layer.load_state_dict(reloaded(copy.deepcopy(layer)).half().float().state_dict())
    assert_right_output(layer(x), layer.state_dict(), x)


def test_fake_layers_and_real_ones_share_no_rotation():
    shared_hadamard_matrix.cache_clear()
    for _ in range(2):
        with FakeTensorMode():
            fake = Int8Linear.from_float(torch.nn.Linear(COLUMNS, ROWS), rotate=True)
            assert fake(torch.randn(3, COLUMNS)).shape == (3, ROWS)
        layer, x = quantized(rotate=True), torch.randn(700, COLUMNS)
        assert_right_output(layer(x), layer.state_dict(), x)


def test_the_weight_is_held_once_and_is_small():
    first, second = (
        Int8Linear.from_float(torch.nn.Linear(1024, 128, bias=False), rotate=True) for _ in range(2)
    )
    held = [value for value in tree_leaves(vars(first)) if isinstance(value, torch.Tensor)]
    own = [tensor for tensor in held if tensor.data_ptr() != second.hadamard.data_ptr()]
    assert sum(tensor.untyped_storage().nbytes() for tensor in own) <= 0.57 * 2 * 1024 * 128


def test_a_call_stages_no_weight(device):
    layer = Int8Linear(512, 512, device=device)
    x = torch.randn(1, 512, device=device)
    with Counted() as counted:
        assert not layer(x).any()
    assert counted["bytes_staged"] < layer.weight.nbytes / 8


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_changes_only_the_bias(device, dtype):
    layer = quantized(device, rotate=True)
    state, bias, address = snapshot(layer), layer.bias, layer.weight.data_ptr()
    torch.nn.Sequential(layer).to(dtype).to(memory_format=torch.channels_last)
    assert_resident(layer)
    assert layer.bias is bias and layer.weight.data_ptr() == address
    assert_same_state(layer.state_dict(), state | {"bias": state["bias"].to(dtype)})
    x = torch.randn(3, COLUMNS, device=device, dtype=dtype)
    assert_right_output(layer(x), layer.state_dict(), x)
    assert layer.half().bias.dtype == torch.float16 and layer.scale.dtype == torch.float32


def test_moving_between_devices(device):
    layer, x = quantized(rotate=True), torch.randn(3, COLUMNS)
    state = snapshot(layer)
    for target in (device, "cpu"):
        assert_resident(layer.to(target))
        assert_same_state(layer.state_dict(), state)
        assert_right_output(layer(x.to(target)), state, x)
    assert layer.to("meta")(x.to("meta")).shape == (3, ROWS)


def test_meta_layers_allocate_nothing():
    with Counted() as counted:
        layer = Int8Linear.from_float(torch.nn.Linear(4096, 1 << 20, device="meta"), rotate=True)
    assert counted["bytes_allocated"] <= 0 and counted["dispatches"] == 0
    assert all(value.is_meta for value in layer.state_dict().values())


@with_and_without_rotation
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_tracing(device, tracer, rotate):
    layer = quantized(device, rotate=rotate)
    model = torch.nn.Sequential(layer)
    torch.compiler.reset()
    if tracer == "compile":
        traced = torch.compile(model, fullgraph=True, dynamic=True)
    else:
        example = (torch.randn(4, COLUMNS, device=device),)
        program = torch.export.export(model, example, dynamic_shapes=[{0: torch.export.Dim.AUTO}])
        assert gpuops.is_resident(program.module().get_buffer("0.weight"))
        traced = reloaded(program, torch.export.save, torch.export.load).module()
    # Cached graphs would not notice a rebuilt library, and probing the CPU takes half a minute.
    settings = {"fx_graph_cache": False, "cpp.vec_isa_ok": False}
    with torch._inductor.config.patch(settings), torch.no_grad():
        for rows in (3, 9):
            x = torch.randn(rows, COLUMNS, device=device)
            assert_right_output(traced(x), layer.state_dict(), x)
    assert_resident(layer)


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "__class__", Doubling), "Doubling, which has a forward of its own"),
        (lambda m: setattr(m, "forward", torch.neg), "forward is wrapped"),
        (lambda m: m.register_forward_hook(print), "hooks"),
        (lambda m: m.register_forward_pre_hook(print), "hooks"),
        (torch.nn.utils.parametrizations.weight_norm, "parametrizations"),
        (lambda m: m._parameters.update(weight=m.weight.as_subclass(Marked)), "weight is a Marked"),
        (lambda m: m._parameters.update(bias=m.bias.as_subclass(Marked)), "bias is a Marked"),
    ],
)
def test_from_float_refuses_a_layer_that_does_more_than_a_linear(change, message):
    linear = torch.nn.modules.linear.NonDynamicallyQuantizableLinear(COLUMNS, ROWS)
    assert Int8Linear.from_float(linear).out_features == ROWS
    change(linear)
    with pytest.raises(TypeError, match=f"from_float: cannot quantize .*{message}"):
        Int8Linear.from_float(linear)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"float torch\.nn\.Linear, got Int8Linear"):
        Int8Linear.from_float(quantized())
    with pytest.raises(TypeError, match=r"got torch\.float64"):
        quantized(dtype=torch.float64, rotate=True)
    with pytest.raises(ValueError, match="multiple of 4, got 7"):
        Int8Linear.from_float(torch.nn.Linear(7, 3), rotate=True)
    with pytest.raises(ValueError, match="0 or more, got -1"):
        Int8Linear(-1, 3)
    for x in (torch.randn(2, COLUMNS + 1), torch.randn(()), torch.ones(2, COLUMNS).long()):
        with pytest.raises((RuntimeError, TypeError, ValueError), match="int8_linear: expected"):
            quantized(rotate=True)(x)


@with_and_without_rotation
def test_a_lora_adapter_trains_over_frozen_layers(device, rotate):
    """The adapter is on the first layer, so its whole gradient comes through the second."""
    first = quantized(device, rotate=rotate).requires_grad_(False)
    second = torch.nn.Linear(ROWS - 6, 40).to(device)
    second = Int8Linear.from_float(second, rotate=rotate).requires_grad_(False)
    frozen = torch.nn.ModuleList([first, second])
    before = snapshot(frozen)

    def exact(layer):
        weight, rotation = documented_weight(layer.state_dict())
        return lambda x: F.linear(x @ rotation, weight, host(layer.bias).double())

    def predict(first, second, x, down, up):
        return second((first(x) + x @ down @ up)[:, :-6].tanh())

    def train(first, second, x, target, down):
        adapter = [down.clone().requires_grad_(), down.new_zeros(2, ROWS).requires_grad_()]
        optimizer, losses = torch.optim.Adam(adapter, lr=0.02), []
        for _ in range(80):
            optimizer.zero_grad()
            loss = F.mse_loss(predict(first, second, x, *adapter), target)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    x, down = torch.randn(64, COLUMNS).double(), torch.randn(COLUMNS, 2).double() / 7
    wanted = torch.randn(COLUMNS, 2).double() / 7, torch.randn(2, ROWS).double() / 2
    target = predict(exact(first), exact(second), x, *wanted)
    expected = train(exact(first), exact(second), x, target, down)
    losses = train(first, second, *(t.to(device, torch.float32) for t in (x, target, down)))
    assert losses[-1] < losses[0] / 20
    assert_close(losses, expected, rtol=0, atol=0.01 * expected[0].item())
    assert_same_state(frozen.state_dict(), before)
