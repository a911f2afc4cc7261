"""Each weight format's decoder against its reference, through the ops that all formats have."""

import copy
from functools import partial

import pytest
import torch
from int4_reference import assert_product
from module_copies import reloaded, scripted_and_reloaded
from placement import FLOATS, host

import gpuops
from gpuops.nn._formats import FORMATS
from gpuops.nn._quantized.layer import QuantizedLinear

ops = torch.ops.gpuops
unpickled = partial(reloaded, load=partial(torch.load, weights_only=False))
# Of each format's quantizer: the usual, and those that give the shortest and the longest runs.
SETTINGS = {
    "int4": [{}, {"group_size": 16}, {"group_size": 48}, {"group_size": 1024}],
    "int8": [{}, {"coop_m": 3, "coop_k": 12}, {"coop_m": 16, "coop_k": 256}],
}
each_format = pytest.mark.parametrize("name", FORMATS)


def weight_of(name, rows, columns, **settings):
    packed = getattr(gpuops, f"quantize_pack_{name}")(torch.randn(rows, columns) + 0.3, **settings)
    return list(packed[:-1]), FORMATS[name].decoded(packed[:-1], columns)


def check_products(name, place, dtype, rows, outputs, columns, **settings):
    fields, exact = weight_of(name, outputs, columns, **settings)
    weight = [place(field) for field in fields], name, columns
    x, bias = torch.randn(rows, columns).to(dtype), torch.randn(outputs).to(dtype)
    leaf, upstream = place(x).requires_grad_(), torch.randn(rows, outputs).to(dtype)
    result = ops._packed_linear(leaf, *weight, place(bias))
    assert_product(result.detach(), x, exact.t(), bias)
    assert_product(torch.autograd.grad(result, leaf, place(upstream))[0], upstream, exact)
    torch.testing.assert_close(host(ops._dequantize(*weight)), exact.float(), rtol=2e-7, atol=3e-7)


@pytest.mark.kernel
@each_format
@pytest.mark.parametrize("matrices", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 64, 256), (5, 37, 203), (128, 128, 256), (70, 131, 75)])
def test_the_few_row_and_tile_kernels(name, place, tune, matrices, dtype, shape):
    tune({"matmul.extensions": matrices})
    check_products(name, place, dtype, *shape)


@pytest.mark.kernel
@each_format
@pytest.mark.parametrize("seed", range(8))
def test_drawn_sizes_and_settings(name, place, seed):
    torch.manual_seed(seed)
    rows, outputs, columns = (int(2 ** (most * torch.rand(()))) for most in (7, 8, 11))
    settings = SETTINGS[name][seed % len(SETTINGS[name])]
    check_products(name, place, FLOATS[seed % 3], rows, outputs, columns, **settings)


@pytest.mark.cpu_or_cuda
@each_format
def test_a_prompt_and_its_gradient_write_no_float_copy_of_the_weight(name):
    weight = getattr(gpuops, f"quantize_pack_{name}")(torch.randn(96, 128))
    x = torch.randn(200, 128, requires_grad=True)
    with gpuops.profile() as profile:
        getattr(gpuops, f"{name}_linear")(x, weight).sum().backward()
    names = {kernel.name for kernel in profile.kernels}
    assert "matmul" in names and "dequantize" not in names


def layer_without_a_class():
    (weight, scale), exact = weight_of("int4", 24, 80)
    layer = QuantizedLinear(80, 24, True, None, None, setting=32, format_name="int4")
    layer.load_state_dict(layer.state_dict() | {"weight": weight, "scale": scale})
    return layer, exact


@pytest.mark.parametrize("copied", [copy.deepcopy, unpickled, scripted_and_reloaded])
def test_a_format_needs_no_class_of_its_own(copied, device):
    layer, exact = layer_without_a_class()
    assert torch.equal(layer.dequantize().double(), exact)
    x = torch.randn(3, 80)
    assert_product(copied(layer.to(device))(x.to(device)).detach(), x, exact.t())


def test_an_unknown_format_is_refused():
    with pytest.raises(RuntimeError, match="no weight format named int3"):
        ops._dequantize(weight_of("int4", 2, 32)[0], "int3", 32)
