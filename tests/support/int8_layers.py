"""A small Int8Linear, and its float64 reading by the documented stored form."""

import torch
import torch._inductor.config
import torch.nn.functional as F
from placement import host, same_bits

import gpuops
from gpuops.nn import Int8Linear

ROWS, COLUMNS = 70, 48
PACKED = ["weight", "partial_sums", "scale", "offset"]


def quantized(device="cpu", dtype=None, bias=True, **options):
    linear = torch.nn.Linear(COLUMNS, ROWS, bias, dtype=dtype)  # the same weights on every device
    return Int8Linear.from_float(linear.to(device), **options)


def rotation_matrix(columns, block):
    """In float64, by doubling rather than by the library's formula."""
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < block:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]).double(), matrix) / 2**0.5
    return torch.block_diag(*[matrix] * (columns // len(matrix)))


def documented_weight(state):
    """The float64 weight before its rotation is undone, and the rotation, as the docs say."""
    state = {name: host(value) for name, value in state.items()}
    version, columns, block = state["format"].tolist()
    assert version == 1
    codes = (
        state["weight"].transpose(1, 2).flatten(2).flatten(0, 1)[: len(state["scale"]), :columns]
    )
    weight = codes.double() * state["scale"].double()[:, None] + state["offset"].double()[:, None]
    return weight, rotation_matrix(columns, block)


def assert_right_output(output, state, x):
    """Each input may be off by half a step of its row, and by a rounding to its type."""
    weight, rotation = documented_weight(state)
    rows = host(x).double() @ rotation
    expected = F.linear(rows, weight, host(state["bias"]).double() if "bias" in state else None)
    eps = torch.finfo(x.dtype).eps
    input_error = (rows.amax(-1, True) - rows.amin(-1, True)) / 510 + eps * rows.abs()
    bound = input_error @ weight.abs().t() + eps * expected.abs() + 1e-6
    assert output.dtype == x.dtype and output.shape == expected.shape
    assert ((host(output).double() - expected).abs() <= bound).all()


def assert_resident(layer):
    tensors = [getattr(layer, name) for name in [*PACKED, "bias"]]
    assert all(gpuops.is_resident(tensor) for tensor in tensors if tensor is not None)


def assert_same_state(state, expected):
    assert state.keys() == expected.keys()
    assert all(same_bits(state[name], expected[name]) for name in expected)


def snapshot(layer):
    return {name: host(value).clone() for name, value in layer.state_dict().items()}


def fixture_layer():
    """The float layer that the int8 layers in fixtures/ were made from."""
    linear = torch.nn.Linear(COLUMNS, 5)
    linear.weight.data = torch.arange(5 * COLUMNS).view(5, COLUMNS).double().square().sin().float()
    linear.bias.data = torch.arange(5.0)
    return linear
