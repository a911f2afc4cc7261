"""Quantized layers under torch.jit.trace, and in the files that TorchScript saves."""

import pytest
import torch
import torchscript
from int8_layers import COLUMNS, ROWS, assert_right_output, fixture_layer, quantized
from module_copies import reloaded, scripted_and_reloaded
from paths import FIXTURES
from placement import same_bits

from gpuops._selfcheck.planes import drawn_fields
from gpuops.nn import Int4Linear
from gpuops.nn._quantized.foreign import PackedLinear

pytestmark = pytest.mark.filterwarnings("error::torch.jit.TracerWarning")


def traced(layer, x):
    # torch's own check compares in float64, which the device leaves to the CPU.
    return torchscript.trace(torch.nn.Sequential(layer), x, check_trace=x.device.type != "vulkan")


def traced_and_reloaded(layer, x):
    return reloaded(traced(layer, x), torchscript.save, torchscript.load)


any_trace = pytest.mark.parametrize("trace", [traced, traced_and_reloaded])
with_and_without_rotation = pytest.mark.parametrize("rotate", [False, True])


def load(model, layer):
    model.load_state_dict(torch.nn.Sequential(layer).state_dict())


@any_trace
@with_and_without_rotation
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_int8_layer_follows_its_tensors_on_any_input(place, trace, rotate, dtype):
    layer = quantized(place.device, dtype, rotate=rotate)
    model = trace(layer, place(torch.randn(4, COLUMNS, dtype=dtype)))
    for shape in [(4,), (2, 3), (700,)]:
        x = place(torch.randn(*shape, COLUMNS, dtype=dtype))
        assert_right_output(model(x), layer.state_dict(), x)
        layer = quantized(place.device, dtype, rotate=rotate)
        load(model, layer)


@any_trace
def test_an_int4_layer_follows_its_tensors(place, trace):
    first, second = (
        Int4Linear.from_float(torch.nn.Linear(COLUMNS, ROWS).to(place.device)) for _ in range(2)
    )
    x = place(torch.randn(4, COLUMNS))
    model = trace(first, x)
    assert same_bits(model(x), first(x))
    load(model, second)
    assert same_bits(model(x), second(x))


@pytest.mark.parametrize(
    "copy", [traced_and_reloaded, lambda layer, _: scripted_and_reloaded(layer)]
)
@pytest.mark.parametrize("reorders", [False, True])
def test_an_imported_layer_keeps_the_order_of_its_inputs(place, copy, reorders):
    order = torch.randperm(256) if reorders else None
    layer = PackedLinear.of("q4_k", drawn_fields("q4_k", 8, 256), 256, order).to(place.device)
    x = place(torch.randn(4, 256))
    assert same_bits(copy(layer, x)(x), layer(x))


# On the CPU only: a failed assertion on a CUDA device ends the process's use of it.
@any_trace
@with_and_without_rotation
def test_another_rotation_is_refused(trace, rotate):
    x = torch.randn(4, COLUMNS)
    model = trace(quantized(rotate=rotate), x)
    load(model, quantized(rotate=not rotate))
    for _ in range(3):  # TorchScript optimizes the graph after its first runs
        with pytest.raises(RuntimeError, match="Int8Linear: format names another rotation"):
            model(x)


def test_autocast_leaves_the_rotation_alone():
    x = torch.randn(4, COLUMNS)
    model = traced(quantized(rotate=True), x)
    expected = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert same_bits(model(x), expected)


def test_a_stored_trace_loads():
    layer, x = torchscript.load(FIXTURES / "int8_linear_v1_traced.jit"), torch.randn(5, COLUMNS)
    assert_right_output(layer(x), layer.state_dict(), x)
    assert (layer(x) - fixture_layer()(x)).norm() < 0.02 * fixture_layer()(x).norm()
