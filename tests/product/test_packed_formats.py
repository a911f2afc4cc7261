"""Each weight format's decoder against its reference, through the ops that all formats have."""

import copy
from functools import partial

import pytest
import torch
from int4_reference import assert_product
from module_copies import reloaded, scripted_and_reloaded
from paths import FIXTURES
from placement import FLOATS, host

import gpuops
from gpuops._selfcheck.planes import drawn_fields
from gpuops.nn._formats import FORMATS
from gpuops.nn._formats.planes import PLANE_FORMATS
from gpuops.nn._quantized.layer import QuantizedLinear

ops = torch.ops.gpuops
unpickled = partial(reloaded, load=partial(torch.load, weights_only=False))
# Of each format's quantizer: the usual, and those that give the shortest and the longest runs.
SETTINGS = {
    "int4": [{}, {"group_size": 16}, {"group_size": 48}, {"group_size": 1024}],
    "int8": [{}, {"coop_m": 3, "coop_k": 12}, {"coop_m": 16, "coop_k": 256}],
}
each_format = pytest.mark.parametrize("name", SETTINGS)


def weight_of(name, rows, columns, **settings):
    if name in PLANE_FORMATS:
        fields = drawn_fields(name, rows, columns, **settings)
        return fields, FORMATS[name].decoded(fields, columns)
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


@pytest.mark.kernel
@pytest.mark.parametrize("name", PLANE_FORMATS)
def test_the_formats_of_other_libraries(name, place):
    """Only a GPU compiles quickly enough to give each format every kernel."""
    number, block = PLANE_FORMATS[name].number, PLANE_FORMATS[name].block
    settings = {} if block else {"group": 96}
    for turn in [number] if gpuops.current_device().kind == "software" else range(3):
        rows, dtype = [1, 70, 5][turn % 3], FLOATS[(turn + number // 3) % 3]
        check_products(name, place, dtype, rows, 37, 3 * (block or 96), **settings)


@pytest.mark.kernel
@pytest.mark.parametrize("name", ["int8", "int4", "q6_k"])
@pytest.mark.parametrize("counts", [[1, 0, 1, 1], [0, 150, 3, 40]], ids=str)
def test_each_row_meets_its_own_expert(name, counts, place):
    (fields, exact), counts = weight_of(name, 4 * 37, 256), torch.tensor(counts)
    index, weight = torch.arange(4).repeat_interleave(counts), ([*map(place, fields)], name, 256, 4)
    choice = place(counts.cumsum(0).int())
    for linear, matrices in (True, exact.view(4, 37, 256).mT), (False, exact.view(4, 37, 256)):
        x = torch.randn(len(index), matrices.size(1))
        found = host(ops._packed_experts(place(x), *weight, choice, linear))
        for expert in index.unique():
            assert_product(found[index == expert], x[index == expert], matrices[expert])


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


def test_stored_layers_of_other_libraries_formats_keep_their_values():
    stored = torch.load(FIXTURES / "plane_formats_v1.pt", weights_only=False)
    assert len(stored) == 17
    for layer, weight in stored.values():
        torch.testing.assert_close(layer.dequantize(), weight, rtol=2e-7, atol=0)
