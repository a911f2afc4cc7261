"""Makes a model of a checkpoint's contents.

transformers loads the floats, and ties and checks them. It is given each packed weight as a view of
one element, and the packed layers then take those places.
"""

import copy
import warnings
from collections import Counter, defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import tqdm

from gpuops._native import ops
from gpuops.hf._fused_layers.packed_experts import INPUT_ORDERS
from gpuops.hf._loading.room import check_room, empty_weight, fits_one_allocation
from gpuops.hf._loading.weights import CheckpointError, Contents, Weight
from gpuops.hf._quantization.embedding import pack_embedding
from gpuops.hf._quantization.experts import by_rows, float_experts, install_experts
from gpuops.hf._quantization.obstacles import obstacle_to_quantizing
from gpuops.hf._quantization.swap_layers import install_layers, note_origin, record_in_config, untie
from gpuops.nn._formats.planes import PLANE_FORMATS
from gpuops.nn._quantized.foreign import IS_HEAD, PackedLinear
from gpuops.nn._quantized.matrix import PackedMatrix


def holders_of(model: Any) -> dict[Tensor, dict[str, Any]]:
    """For each parameter, the modules that share it, by name."""
    holders: dict[Tensor, dict[str, Any]] = defaultdict(dict)
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            holders[parameter][name] = module
    return holders


def takes_packed(model: Any, name: str, module: Any, weight: Weight) -> bool:
    if isinstance(module, torch.nn.Embedding):
        return module.max_norm is None and weight.first.input_order is None
    return isinstance(module, torch.nn.Linear | Conv1D) and not obstacle_to_quantizing(model, name)


def in_stored_order(module: Any, tensor: Tensor, is_experts: bool) -> Tensor:
    """Files give a row to each output. This also goes back."""
    if is_experts:
        return by_rows(module, tensor)
    return tensor.mT if isinstance(module, Conv1D) else tensor


def check_shape(key: str, wanted: Tensor, parts: list[Weight]) -> None:
    found = [sum(each.rows for each in parts), parts[0].first.columns]
    if found != (expected := [wanted.shape[:-1].numel(), wanted.size(-1)]):
        raise CheckpointError(
            f"expected {key} to be {expected}, but {parts[0].first.name} makes it {found}; the "
            "checkpoint does not fit its config, so download it again"
        )


def matrix_of(weight: Weight, device: torch.device, is_linear: bool) -> Any:
    first, orders = weight.first, weight.input_orders(device)
    arguments = first.format_name, weight.read_fields(device), first.columns
    if is_linear:
        return PackedLinear.of(*arguments, None if orders is None else orders[0])
    matrix = PackedMatrix._holding(*arguments)
    matrix.register_buffer(INPUT_ORDERS, orders)
    return matrix


def in_blocks(weight: Weight, like: Tensor, device: torch.device) -> Tensor:
    stored = weight.first
    is_in_order = weight.row_order is None or weight.row_order.equal(torch.arange(weight.rows))
    if (
        not is_in_order
        or stored.input_order is not None
        or like.shape != (stored.rows, stored.columns)
    ):
        raise CheckpointError(
            f"{stored.name} is larger than one allocation on {device}; use a smaller model"
        )
    blocks, first = empty_weight(like.shape, like.dtype, device), 0
    for codes, terms in stored.read(device):
        fields = list(PLANE_FORMATS[stored.format_name].packed(codes, terms))
        rows = ops._dequantize.default(fields, stored.format_name, stored.columns, like.dtype)
        blocks[first : first + len(rows)] = rows
        first += len(codes)
    return blocks


def expanded(weight: Weight, module: Any, like: Tensor, device: torch.device) -> Tensor:
    if not fits_one_allocation(like.nbytes, device):
        return in_blocks(weight, like, device)
    matrix = matrix_of(weight, device, True).dequantize(like.dtype)
    return in_stored_order(module, matrix, False).reshape(like.shape)


def sort_out(blank: Any, contents: Contents, device: torch.device) -> None:
    """Checks the packed weights' shapes, and moves those that must be float among the floats."""
    holders, experts = holders_of(blank), float_experts(blank)
    extra_bytes: dict[str, int] = {}
    oversized_bytes: dict[str, int] = {}
    for key, parts in list(contents.packed.items()):
        parameter, module = blank.get_parameter(key), blank.get_submodule(key.rpartition(".")[0])
        check_shape(key, in_stored_order(module, parameter, key in experts), parts)
        owners = holders[parameter].items()
        if key in experts:
            continue
        fits = fits_one_allocation(parts[0].empty_fields("meta")[0].nbytes, device)
        if not fits or not all(takes_packed(blank, *each, parts[0]) for each in owners):
            contents.floats[key] = partial(expanded, parts[0], module, parameter, device)
            extra = parameter.nbytes - contents.packed.pop(key)[0].count_bytes()
            (extra_bytes if fits else oversized_bytes)[key] = extra
    warn_of_expanding(extra_bytes, "the model does not use as plain layers")
    warn_of_expanding(oversized_bytes, "are larger than one allocation even when packed")


def warn_of_expanding(extra_bytes: dict[str, int], cause: str) -> None:
    if extra_bytes:
        warnings.warn(
            f"load: {len(extra_bytes)} weights that {cause}, such as {next(iter(extra_bytes))}, "
            f"are expanded to float. That takes {sum(extra_bytes.values()):,} more bytes",
            stacklevel=2,
        )


def assemble(blank: Any, contents: Contents, device: torch.device, options: dict[str, Any]) -> Any:
    """`blank` is the model on the meta device."""
    sort_out(blank, contents, device)
    sizes = {key: sum(map(Weight.count_bytes, parts)) for key, parts in contents.packed.items()}
    check_room(blank, sizes, device)
    state = {key: read() for key, read in tqdm(contents.floats.items(), desc="Reading floats")}
    # transformers keeps a tied pair apart if the checkpoint gives it unequal values.
    copies: Counter[Tensor] = Counter()
    for key in contents.packed:
        parameter = blank.get_parameter(key)
        value = torch.full((), copies[parameter], dtype=parameter.dtype, device=device)
        state[key] = value.expand(parameter.shape)
        copies[parameter] += 1
    model = type(blank).from_pretrained(
        None,
        config=copy.deepcopy(blank.config),
        state_dict=state,
        **options | {"device_map": {"": device}},
    )
    del state
    install_packed(model, contents.packed, device)
    return model


def install_packed(model: Any, packed: dict[str, list[Weight]], device: torch.device) -> None:
    holders, experts = holders_of(model), float_experts(model)
    owners = {key: holders[model.get_parameter(key)] for key in packed}
    layers = {}
    embeddings: list[str] = []
    for key, parts in tqdm(packed.items(), desc="Reading packed weights"):
        if key in experts:
            install_experts(model, key, [matrix_of(each, device, False) for each in parts])
            continue
        tables = {k: v for k, v in owners[key].items() if isinstance(v, torch.nn.Embedding)}
        heads = {name: each for name, each in owners[key].items() if name not in tables}
        matrix = matrix_of(parts[0], device, bool(heads)).eval()
        for index, (name, old) in enumerate(heads.items()):
            layers[name] = matrix if index == 0 else copy.deepcopy(matrix)
            layers[name].bias = old.bias
            note_origin(layers[name], old, [])
            if old is model.get_output_embeddings():
                vars(layers[name])[IS_HEAD] = True
        for index, table in enumerate(tables.values()):
            pack_embedding(table, matrix, owns=index == 0 and not heads)
        embeddings += tables
    untie(model, embeddings)
    install_layers(model, layers)
    record_in_config(model)
