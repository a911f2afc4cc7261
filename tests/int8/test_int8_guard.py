"""What torch may and may not do with the tiles of an nn.Int8Linear."""

import copy
import operator

import pytest
import torch
import torch.nn.functional as F
from int8_layers import PACKED, assert_same_state, snapshot
from module_copies import reloaded
from placement import same_bits
from torch.nn import Parameter, init
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import gpuops
from gpuops.nn import Int8Linear


@pytest.fixture
def layer(device):
    """One whole tile, which broadcasts against the matrix that it stands for."""
    return Int8Linear.from_float(torch.nn.Linear(32, 64, device=device))


def ones(layer, *shape):
    return torch.ones(shape, device=layer.scale.device)


AS_A_MATRIX = {
    "linear": lambda m: F.linear(ones(m, 3, 32), m.weight),
    "cast, then matmul": lambda m: ones(m, 3, 32) @ m.weight.float().mT,
    "reshaped": lambda m: F.linear(ones(m, 64, 32), m.weight.view(64, 32).float()),
    "transposed": lambda m: m.weight.t(),
    "embedding": lambda m: F.embedding(ones(m, 2).long(), m.weight),
    "sum": lambda m: m.weight + ones(m, 64, 32),
    "merge": lambda m: operator.iadd(m.weight.data, ones(m, 64, 32).char()),
    "merge into a copy": lambda m: m.weight.data.clone().add_(ones(m, 64, 32).char()),
    "copy_": lambda m: m.weight.copy_(ones(m, 64, 32)),
    "copy_ of floats": lambda m: m.weight.copy_(m.weight.float() / 2),
    "copy_ from": lambda m: ones(m, 64, 32).copy_(m.weight),
    "scaling": lambda m: m.weight.detach().mul_(2),
    "out": lambda m: torch.neg(m.weight, out=m.weight),
    "a row": lambda m: operator.setitem(m.weight, 0, 0),
    "a row's view": lambda m: m.weight[0].zero_(),
    "data": lambda m: setattr(m.weight, "data", ones(m, 64, 32)),
    "tying": lambda m: setattr(m, "weight", Parameter(ones(m, 64, 32))),
    "zeros_": lambda m: init.zeros_(m.weight),
    "constant_": lambda m: init.constant_(m.weight, 1),
    "normal_": lambda m: init.normal_(m.weight),
    "xavier_uniform_": lambda m: init.xavier_uniform_(m.weight),
    "kaiming_uniform_": lambda m: init.kaiming_uniform_(m.weight),
    "prune": lambda m: prune.l1_unstructured(m, "weight", 0.5),
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "parametrize": lambda m: parametrize.register_parametrization(m, "weight", torch.nn.Identity()),
}


@pytest.mark.parametrize("use", AS_A_MATRIX)
def test_taking_the_tiles_for_a_matrix_is_refused_and_changes_nothing(layer, use):
    x = torch.randn_like(ones(layer, 3, 32))
    before, expected = snapshot(layer), layer(x)
    with pytest.raises(RuntimeError, match=r"Int8Linear: weight holds int8 tiles.*dequantize"):
        AS_A_MATRIX[use](layer)
    assert type(layer) is Int8Linear and same_bits(layer(x), expected)
    assert_same_state(layer.state_dict(), before)


@pytest.mark.parametrize(
    "train",
    [
        lambda m: m.weight.requires_grad_(),
        lambda m: setattr(m.weight, "requires_grad", True),
        lambda m: setattr(m, "scale", Parameter(m.scale)),
    ],
)
def test_training_the_weight_is_refused(layer, train):
    layer.requires_grad_(False).weight.requires_grad_(False)
    with pytest.raises(RuntimeError, match="Int8Linear: an int8 weight cannot be trained"):
        train(layer)
    assert not layer.bias.requires_grad
    layer.requires_grad_()
    assert layer.bias.requires_grad


def test_the_tiles_can_be_read_as_tiles(layer):
    weight, stored = layer.weight, layer.state_dict()["weight"]
    assert weight is layer.weight and weight.data_ptr() == next(layer.buffers()).data_ptr()
    assert (weight.dtype, weight.shape) == (torch.int8, (1, 1, 64, 32))
    assert torch.equal(weight, stored) and weight.float().abs().max() == 128
    assert weight.tolist() == weight.cpu().numpy().tolist() == stored.tolist()
    assert not weight.clone().zero_().any() and "int8" in repr(weight)
    for plain in (stored, reloaded(weight), copy.deepcopy(weight), *layer.buffers()):
        assert type(plain) is torch.Tensor
    codes = weight.float().permute(0, 2, 1, 3).reshape(64, 32)
    assert_close(codes * layer.scale[:, None] + layer.offset[:, None], layer.dequantize())
    packed = gpuops.PackedInt8(*(getattr(layer, name) for name in PACKED), 32)
    x = torch.randn_like(ones(layer, 3, 32))
    assert same_bits(gpuops.int8_linear(x, packed, layer.bias), layer(x))
