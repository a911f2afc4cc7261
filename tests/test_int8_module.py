"""nn.Int8Linear, and the files that gpuops.nn stores."""

import copy
import io
import pickle
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch._inductor.config
import torch.nn.functional as F
from int8_reference import check_packed
from placement import FLOATS, Counted, host, same_bits
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpuops
from gpuops.nn import Int8Linear

FIXTURES = Path(__file__).parent / "fixtures"
ROWS, COLUMNS = 70, 48
PACKED = ["weight", "partial_sums", "scale", "offset"]

with_and_without_rotation = pytest.mark.parametrize("rotate", [False, True])


def quantized(device="cpu", dtype=None, bias=True, **options):
    return Int8Linear.from_float(torch.nn.Linear(COLUMNS, ROWS, bias, device, dtype), **options)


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


def reloaded(value, save=torch.save, load=torch.load):
    stream = io.BytesIO()
    save(value, stream)
    stream.seek(0)
    return load(stream)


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


def test_the_weight_is_held_once_and_is_small():
    first, second = (
        Int8Linear.from_float(torch.nn.Linear(1024, 128, bias=False), rotate=True) for _ in range(2)
    )
    held = [value for value in tree_leaves(vars(first)) if isinstance(value, torch.Tensor)]
    own = [tensor for tensor in held if tensor is not second.hadamard]
    assert sum(tensor.untyped_storage().nbytes() for tensor in own) <= 0.57 * 2 * 1024 * 128


def test_a_call_stages_no_weight(device):
    layer = Int8Linear(512, 512, device=device)
    x = torch.randn(1, 512, device=device)
    with Counted() as counted:
        assert not layer(x).any()
    assert counted["bytes_staged"] < layer.weight.nbytes / 8


def loaded_into(empty, state, **options):
    empty.load_state_dict(state, **options)
    return empty


def like(layer, device=None):
    return Int8Linear(COLUMNS, ROWS, layer.bias is not None, device or layer.weight.device)


def through_safetensors(layer):
    return loaded_into(
        like(layer), safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    )


def through_meta(layer):
    with torch.device("meta"):
        empty = Int8Linear(COLUMNS, ROWS, layer.bias is not None)
    return loaded_into(empty.to_empty(device=layer.weight.device), layer.state_dict())


def in_inference_mode(layer):
    with torch.inference_mode():
        return copy.deepcopy(loaded_into(like(layer), reloaded(layer.state_dict()), assign=True))


COPIES = {
    "state_dict": lambda layer: loaded_into(like(layer), reloaded(layer.state_dict())),
    "assign": lambda layer: loaded_into(
        like(layer, "meta"), reloaded(layer.state_dict()), assign=True
    ),
    "safetensors": through_safetensors,
    "to_empty": through_meta,
    "inference_mode": in_inference_mode,
    "torch.load": reloaded,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "deepcopy": copy.deepcopy,
    "script": lambda layer: reloaded(torch.jit.script(layer), torch.jit.save, torch.jit.load),
}


@pytest.mark.parametrize("options", [{"rotate": True}, {"bias": False}], ids=str)
@pytest.mark.parametrize("route", COPIES)
def test_a_copy_is_resident_independent_and_trainable(device, route, options):
    layer, x = quantized(device, **options), torch.randn(3, COLUMNS, device=device)
    state, expected = snapshot(layer), layer(x)
    duplicate = COPIES[route](layer)
    layer.reset_parameters()
    assert_resident(duplicate)
    assert_same_state(duplicate.state_dict(), state)
    output = duplicate(x.requires_grad_())
    assert same_bits(output, expected)
    output.sum().backward()
    weight, rotation = documented_weight(state)
    assert_close(host(x.grad), (weight @ rotation).sum(0).float().expand(3, -1))
    if "bias" in state:
        assert (host(duplicate.bias.grad) == 3).all()


class ResidentReads(TorchDispatchMode):
    """Names torch's ops that read a resident CPU tensor, which is very slow on a discrete GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        reads = op.namespace == "aten" and not op.is_view and name != "new_empty"
        sources = tree_leaves(args[1:] if name in ("copy_", "zero_") else args)
        if reads and any(torch.is_tensor(t) and gpuops.is_resident(t) for t in sources):
            self.names.append(name)
        return op(*args, **(kwargs or {}))


def test_torch_never_reads_the_resident_memory():
    layer = quantized(rotate=True)
    with ResidentReads() as reads:
        state = layer.state_dict()
        pickled = tree_leaves(layer.__getstate__())
        like(layer).load_state_dict(layer.state_dict(keep_vars=True))
        copy.deepcopy(layer).half().dequantize(torch.float16)
        layer(gpuops.resident(torch.randn(2, COLUMNS)))
    assert reads.names == []
    assert not any(gpuops.is_resident(t) for t in [*state.values(), *pickled] if torch.is_tensor(t))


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


def format_of(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": format_of(2, COLUMNS, 0, 7), "scale": None}, "format version 1, got 2"),
        ({"format": format_of(1, COLUMNS - 1, 0)}, "48 input features, got 47"),
        ({"format": format_of(1, COLUMNS, 64)}, "rotation .* got 64"),
        ({"format": format_of()}, r"format to be torch.int32 \[3\]"),
        ({"format": None}, "got no format"),
        ({"offset": None}, "got no offset"),
        ({"offset": [0.0]}, "offset to be a tensor"),
        ({"offset": torch.zeros(ROWS - 1)}, r"offset to be torch.float32 \[70\], got .*\[69\]"),
        ({"scale": torch.zeros(ROWS).half()}, "scale to be torch.float32"),
        ({"bias": torch.zeros(1)}, r"bias to be floating \[70\]"),
        ({"weight": torch.zeros(ROWS, COLUMNS), "format": None}, "load it into a float layer"),
    ],
)
def test_a_bad_state_dict_changes_nothing(changes, message, assign):
    model = torch.nn.Sequential(quantized())
    before = snapshot(model)
    state = quantized(rotate=True).state_dict() | changes
    state = {f"0.{name}": value for name, value in state.items() if value is not None}
    with pytest.raises(RuntimeError, match=f"Int8Linear 0: expected.*{message}"):
        model.load_state_dict(state, strict=False, assign=assign)
    assert_same_state(model.state_dict(), before)
    assert model[0].rotation == 0


def test_a_pickle_of_another_version_is_refused():
    layer = quantized()
    layer.format[0] = 2
    with pytest.raises(ValueError, match="Int8Linear: expected format version 1, got 2"):
        reloaded(layer)


def test_a_float_layer_refuses_the_stored_form():
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        torch.nn.Linear(COLUMNS, ROWS).load_state_dict(quantized().state_dict(), strict=False)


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


def fixture_layer():
    """The float layer that fixtures/int8_linear_v1.* were made from, with rotate=True."""
    linear = torch.nn.Linear(COLUMNS, 5)
    linear.weight.data = torch.arange(5 * COLUMNS).view(5, COLUMNS).double().square().sin().float()
    linear.bias.data = torch.arange(5.0)
    return linear


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_files_of_version_1_load(device, suffix):
    state = safetensors.torch.load_file(FIXTURES / "int8_linear_v1.safetensors")
    if suffix == "pt":
        layer = torch.load(FIXTURES / "int8_linear_v1.pt", map_location=device)
    else:
        layer = loaded_into(Int8Linear(COLUMNS, 5, device=device), state)
    assert_resident(layer)
    assert_same_state(layer.state_dict(), state)
    weight, rotation = documented_weight(state)
    error = (weight - fixture_layer().weight.double() @ rotation).abs()
    assert layer.rotation == 16 and (error <= 0.501 * state["scale"][:, None]).all()
    x = torch.randn(3, COLUMNS, device=device)
    assert_right_output(layer(x), state, x)


def test_packed_values_of_a_layer_load_with_weights_only():
    state = quantized().state_dict()
    packed = gpuops.PackedInt8(*(state[name] for name in PACKED), COLUMNS)
    loaded = reloaded(packed, load=lambda stream: torch.load(stream, weights_only=True))
    assert type(loaded) is gpuops.PackedInt8
    assert_close(gpuops.dequantize_int8(loaded), documented_weight(state)[0].float())


@pytest.mark.parametrize("make", [gpuops.nn.CrossEntropyLoss, lambda: quantized(rotate=True)])
def test_stored_modules_name_public_paths(make):
    module = make()
    name = type(module).__name__
    assert f"gpuops.nn\n{name}".encode() in pickle.dumps(module, protocol=2)
    scripted = torch.jit.script(module)._c.qualified_name
    assert re.sub(r"___torch_mangle_\d+\.", "", scripted) == f"__torch__.gpuops.nn.{name}"


@pytest.mark.parametrize(
    ("suffix", "load"),
    [("pt", lambda path: torch.load(path, weights_only=False)), ("jit", torch.jit.load)],
)
def test_released_cross_entropy_files_load(suffix, load):
    """The files were written when gpuops.nn was a single module."""
    logits, target = torch.randn(6, 4), torch.randint(4, (6,))
    loss, _ = load(FIXTURES / f"cross_entropy_loss.{suffix}")(logits, target)
    weight = torch.tensor([1.0, 2.0, 0.5, 1.5]).double()
    assert_close(
        loss, F.cross_entropy(logits.double(), target, weight, label_smoothing=0.1).float()
    )


@with_and_without_rotation
def test_a_lora_adapter_trains_over_frozen_layers(device, rotate):
    """The adapter is on the first layer, so its whole gradient comes through the second."""
    first = quantized(device, rotate=rotate).requires_grad_(False)
    second = torch.nn.Linear(ROWS - 6, 40, device=device)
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
