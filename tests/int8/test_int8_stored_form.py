"""Copying and storing nn.Int8Linear, and the files that gpuops.nn has written."""

import copy
import pickle
import re

import pytest
import safetensors.torch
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
    fixture_layer,
    quantized,
    snapshot,
)
from module_copies import ResidentReads, reloaded, scripted_and_reloaded
from paths import FIXTURES
from placement import host, same_bits
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import gpuops
from gpuops.nn import Int8Linear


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
    "script": scripted_and_reloaded,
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
    scripted = torchscript.script(module)._c.qualified_name
    assert re.sub(r"___torch_mangle_\d+\.", "", scripted) == f"__torch__.gpuops.nn.{name}"


@pytest.mark.parametrize(
    ("suffix", "load"),
    [("pt", lambda path: torch.load(path, weights_only=False)), ("jit", torchscript.load)],
)
def test_released_cross_entropy_files_load(suffix, load):
    """The files were written when gpuops.nn was a single module."""
    logits, target = torch.randn(6, 4), torch.randint(4, (6,))
    loss, _ = load(FIXTURES / f"cross_entropy_loss.{suffix}")(logits, target)
    weight = torch.tensor([1.0, 2.0, 0.5, 1.5]).double()
    assert_close(
        loss, F.cross_entropy(logits.double(), target, weight, label_smoothing=0.1).float()
    )
