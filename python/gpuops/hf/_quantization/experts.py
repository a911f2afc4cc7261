"""Packs the 3-D parameters of transformers' experts, and makes them float again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

import gpuops
from gpuops.hf._fused_layers.experts import MATRICES, has_interface, indexed_experts
from gpuops.hf._fused_layers.packed_experts import PackedExperts, part_name
from gpuops.hf._subclass import change
from gpuops.nn._quantized.layer import FLOATS
from gpuops.nn._quantized.matrix import PackedMatrix


def experts_in(model: Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if has_interface(module)}


def float_experts(model: Module) -> dict[str, Any]:
    """The modules that hold them, by the parameters' names."""
    return {
        f"{name}.{matrix}": module
        for name, module in experts_in(model).items()
        for matrix in MATRICES
        if is_plain(module._parameters.get(matrix))
    }


def is_plain(weights: Any) -> bool:
    return type(weights) is Parameter and weights.dim() == 3 and weights.dtype in FLOATS


def packed_experts(model: Module) -> dict[str, PackedExperts]:
    """By the names that they had as parameters."""
    return {
        f"{name}.{matrix}": packed
        for name, module in experts_in(model).items()
        for matrix in MATRICES
        if (packed := PackedExperts.of(module, matrix))
    }


def by_rows(module: Any, weights: Tensor) -> Tensor:
    """[experts, outputs, inputs], from the module's own order or back."""
    return weights.mT if module.is_transposed else weights


def quantized_experts(module: Any, weights: Tensor, group_size: int) -> PackedMatrix:
    """A `group_size` of 0 stands for int8."""
    matrix = by_rows(module, weights.detach()).flatten(0, 1)
    name = "int4" if group_size else "int8"
    if matrix.is_meta:
        return PackedMatrix(matrix.size(1), len(matrix), False, "meta", None, group_size, name)
    options = {"group_size": group_size} if group_size else {}
    packed = getattr(gpuops, f"quantize_pack_{name}")(matrix, **options)
    return PackedMatrix._holding(name, packed[:-1], matrix.size(1))


def install_experts(model: Module, key: str, parts: Sequence[PackedMatrix]) -> None:
    name, _, matrix = key.rpartition(".")
    module = model.get_submodule(name)
    delattr(module, matrix)
    for index, part in enumerate(parts):
        module.add_module(part_name(matrix, index), part)
    for each in module, *parts:
        vars(each)["_is_hf_initialized"] = True
    change(module, indexed_experts)


def dequantized_experts(packed: PackedExperts, dtype: torch.dtype) -> Parameter:
    with torch.inference_mode(False):
        return Parameter(by_rows(packed.module, packed.dequantize(dtype)).contiguous())


def restore_experts(packed: PackedExperts, weights: Parameter) -> None:
    for index in range(len(packed.parts)):
        delattr(packed.module, part_name(packed.matrix, index))
    packed.module.register_parameter(packed.matrix, weights)
