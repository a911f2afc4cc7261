"""An embedding whose table stays packed. It keeps its class's forward, which may scale the rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from gpuops._native import ops
from gpuops.hf._subclass import change, changes_of, stock_class
from gpuops.nn._quantized.matrix import PackedMatrix
from gpuops.nn._residency import readable


class PackedRows:
    """The embedding's `weight`, which `F.embedding` alone takes."""

    requires_grad, ndim = False, 2

    def __init__(self, table: PackedMatrix, dtype: torch.dtype) -> None:
        self.table, self.dtype, self.device = table, dtype, table.scale.device
        self.shape = torch.Size([table.out_features, table.in_features])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getitem__(self, index: Any) -> Any:
        raise RuntimeError(refusal("indexing its weight"))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(refusal(name))

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Tensor:
        if func is not F.embedding:
            raise RuntimeError(refusal(func.__name__))
        ids, self = args
        self.table._check_tensors()
        fields = [each.index_select(0, ids.flatten()) for each in self.table._packed()]
        rows = ops._dequantize.default(fields, self.table._format_name, self.shape[1], self.dtype)
        return readable(rows).view(*ids.shape, self.shape[1])


def refusal(use: str) -> str:
    return f"gpuops: this embedding is packed, so {use} is refused; call hf.dequantize(model) first"


def packed_embedding(stock: Any) -> dict[str, Any]:
    return {"weight": property(lambda self: PackedRows(self.table, self.like.dtype))}


def pack_embedding(embedding: Any, table: PackedMatrix, owns: bool) -> None:
    """A table that a head or another embedding owns is no submodule, so it is stored once."""
    weight = embedding._parameters.pop("weight")
    # It has no elements, but follows the model's casts.
    embedding.like = Parameter(weight.new_empty(0), requires_grad=False)
    (embedding._modules if owns else vars(embedding))["table"] = table
    change(embedding, packed_embedding)


def packed_embeddings(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if packed_embedding in changes_of(each)]


def restore_embedding(embedding: Any, weight: Parameter) -> None:
    del embedding.table, embedding.like
    embedding.__class__ = stock_class(embedding)
    embedding.weight = weight
