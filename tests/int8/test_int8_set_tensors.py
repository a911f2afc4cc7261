"""Every way to give an nn.Int8Linear other tensors: sound ones count, damaged ones are refused."""

import copy
import pickle

import accelerate
import pytest
import safetensors.torch
import torch
import torch._inductor.config
import torchscript
from int8_layers import COLUMNS, ROWS, assert_right_output, assert_same_state, quantized, snapshot
from module_copies import reloaded, scripted_and_reloaded
from placement import same_bits
from torch.utils._python_dispatch import TorchDispatchMode

from gpuops.nn import Int8Linear


def by_accelerate(layer, state, folder):
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    places = {"": layer.scale.device.index if layer.scale.is_cuda else "cpu"}
    accelerate.load_checkpoint_in_model(layer, str(folder / "model.safetensors"), places)


def by_assignment(layer, state, _):
    for name, value in state.items():
        value = value.to(layer.scale.device, copy=True)
        setattr(layer, name, torch.nn.Parameter(value) if name == "bias" else value)


@torch.no_grad()
def in_place(layer, state, _):
    for name, value in state.items():
        getattr(layer, name).copy_(value)


def by_data(layer, state, _):
    for name, value in state.items():
        getattr(layer, name).data = value.to(layer.scale.device, copy=True)


def by_loading(layer, state, _):
    layer.load_state_dict(state)


ROUTES = [by_accelerate, by_assignment, torch.inference_mode()(by_assignment), in_place, by_data]


def on(device, state):
    return {name: value.to(device) for name, value in state.items()}


@pytest.mark.parametrize("prepare", [by_loading, by_accelerate])
def test_a_state_dict_outlives_the_next_load(tmp_path, device, prepare):
    layer, x = quantized(device), torch.randn(3, COLUMNS, device=device)
    prepare(layer, snapshot(quantized(rotate=True)), tmp_path)
    expected, state = layer(x), layer.state_dict()
    layer.load_state_dict(quantized(device).state_dict())
    layer.load_state_dict(state)
    assert same_bits(layer(x), expected)


def test_an_assigned_state_dict_outlives_the_next_load():
    layer, state = quantized(), quantized(rotate=True).state_dict()
    before = copy.deepcopy(state)
    layer.load_state_dict(state, assign=True)
    layer.load_state_dict(quantized().state_dict())
    assert_same_state(state, before)


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_the_rotation_follows_the_tensors(tmp_path, device, route, rotate):
    source, x = quantized(device, rotate=rotate), torch.randn(3, COLUMNS, device=device)
    for then in (lambda m: m, copy.deepcopy, reloaded, lambda m: m.float(), torchscript.script):
        layer = quantized(device, rotate=not rotate)
        layer(x)
        route(layer, snapshot(source), tmp_path)
        assert layer.rotation == source.rotation
        with torch.no_grad():
            assert same_bits(then(layer)(x), source(x))
    assert same_bits(layer.dequantize(), source.dequantize())


def test_a_cpu_layer_sees_writes_that_move_no_version():
    layer, source, x = quantized(), quantized(rotate=True), torch.randn(3, COLUMNS)
    for name, value in source.state_dict().items():
        getattr(layer, name).data.copy_(value)
    assert same_bits(layer(x), source(x))


@pytest.mark.parametrize("rotate", [False, True])
def test_functional_call_uses_the_given_rotation(device, rotate):
    layer, source = quantized(device, rotate=not rotate), quantized(device, rotate=rotate)
    x = torch.randn(3, COLUMNS, device=device)
    own = layer(x)
    for _ in range(2):
        assert same_bits(torch.func.functional_call(layer, source.state_dict(), x), source(x))
        assert layer.rotation != source.rotation and same_bits(layer(x), own)


@pytest.mark.parametrize("route", [by_loading, by_assignment, in_place])
def test_a_scripted_layer_follows_its_tensors(tmp_path, device, route):
    layer = scripted_and_reloaded(quantized(device))
    x = torch.randn(3, COLUMNS, device=device)
    for rotate in (True, False):
        source = quantized(device, rotate=rotate)
        route(layer, snapshot(source), tmp_path)
        assert same_bits(layer(x), source(x)) and layer.rotation == source.rotation


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def test_compiling_reads_the_rotation_from_the_tensors(tmp_path, device):
    layer, x = quantized(device), torch.randn(3, COLUMNS, device=device)
    rotated, unrotated = snapshot(quantized(rotate=True)), snapshot(quantized())
    call = compiled(lambda state: torch.func.functional_call(layer, state, x))
    assert_right_output(call(on(device, rotated)), rotated, x)
    by_accelerate(layer, rotated, tmp_path)
    assert_right_output(compiled(layer)(x), rotated, x)
    call = compiled(layer)
    for state in (rotated, unrotated, rotated):
        layer.load_state_dict(state)
        assert_right_output(call(x), state, x)


# On the CPU only: a failed assertion on a CUDA device ends the process's use of it.
@pytest.mark.parametrize("tracer", ["aot_eager", "inductor", "export"])
def test_a_graph_refuses_a_rotation_that_changed_under_it(tracer):
    layer, x = quantized(), torch.randn(3, COLUMNS)
    torch.compiler.reset()
    if tracer == "export":
        traced = layer = torch.export.export(layer, (x,)).module()
    else:
        traced = torch.compile(layer, fullgraph=True, backend=tracer)
    with torch._inductor.config.patch({"fx_graph_cache": False, "cpp.vec_isa_ok": False}):
        traced(x)
        in_place(layer, snapshot(quantized(rotate=True)), None)
        with pytest.raises(RuntimeError, match="Int8Linear: format names another rotation"):
            traced(x)


def test_the_rotation_cannot_be_set_apart_from_the_weight():
    layer = quantized()
    with pytest.raises(AttributeError, match="pass rotate to from_float"):
        layer.rotation = 16
    assert layer.rotation == 0


def test_a_meta_layer_keeps_its_rotation(device):
    layer = quantized(rotate=True).to("meta")
    assert layer.rotation == pickle.loads(pickle.dumps(layer)).rotation == 16
    assert layer.to_empty(device=device).format.tolist() == [1, COLUMNS, 16]
    assert not layer(torch.randn(3, COLUMNS, device=device)).any()


class OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))


def test_tensors_are_checked_once_and_not_on_each_call(tmp_path, device):
    layer, x = quantized(device, rotate=True), torch.randn(3, COLUMNS, device=device)
    by_accelerate(layer, snapshot(quantized()), tmp_path)
    layer(x)
    with OpNames() as ops:
        layer(x)
    assert ops.names == ["gpuops::int8_linear"]


def pad(index):
    def damage(state):
        state["weight"][index] = 1
        state["partial_sums"] = state["weight"].sum(3).int().transpose(0, 1).flatten(1).contiguous()

    return damage


DAMAGE = {
    "zeroed sums": (lambda state: state["partial_sums"].zero_(), "partial_sums"),
    "one sum": (lambda state: state["partial_sums"][1, 69].add_(1), "partial_sums"),
    "zeroed codes": (lambda state: state["weight"].zero_(), "partial_sums"),
    "padding row": (pad((1, 0, 6, 0)), "padding"),
    "padding column": (pad((0, 1, 0, 16)), "padding"),
    "zeroed scales": (lambda state: state["scale"].zero_(), "codes of row 0, got 0"),
    "NaN scale": (lambda state: state["scale"][66].fill_(torch.nan), "row 66, got nan"),
    "infinite offset": (lambda state: state["offset"][3].fill_(torch.inf), "row 3, got .* inf"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_weight_is_refused_on_every_route(tmp_path, device, kind):
    damage, message = DAMAGE[kind]
    state, x = snapshot(quantized()), torch.randn(3, COLUMNS, device=device)
    damage(state)

    def refused():
        kinds = (ValueError, RuntimeError, torch.jit.Error)
        return pytest.raises(kinds, match=f"Int8Linear: expected .*{message}")

    layer = quantized(device)
    before = snapshot(layer)
    for assign in (False, True):
        with refused():
            layer.load_state_dict(state, assign=assign)
    with refused():
        torch.func.functional_call(layer, on(device, state), x)
    assert_same_state(layer.state_dict(), before)

    for route in ROUTES:
        layer = quantized(device)
        route(layer, state, tmp_path)
        for use in (lambda m: m(x), lambda m: copy.deepcopy(m).float()(x), Int8Linear.dequantize):
            with refused():
                use(layer)
    with refused():
        reloaded(layer)
    scripted = torchscript.script(quantized(device))
    scripted.load_state_dict(state)
    with refused():
        scripted(x)
    with refused():
        reloaded(scripted, torchscript.save, torchscript.load)


@pytest.mark.parametrize("symmetric", [False, True])
def test_all_that_quantizing_writes_loads(device, symmetric):
    linear = torch.nn.Linear(COLUMNS, ROWS, device=device).requires_grad_(False)
    linear.weight[0], linear.weight[1], linear.weight[2] = 0, 3, 1e-40
    linear.weight[3, 0], linear.weight[4, 0], linear.weight[5, 0] = torch.nan, torch.inf, 3e38
    layer = Int8Linear.from_float(linear, symmetric=symmetric)
    assert_same_state(reloaded(layer).state_dict(), layer.state_dict())
    for empty in (Int8Linear(0, 3, device=device), Int8Linear(3, 0, device=device)):
        assert reloaded(empty).weight.shape == empty.weight.shape
