"""The layers of a model whose weights another library has packed."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gpuops.nn._quantized.layer import QuantizedLinear

# A head has this attribute. Rounding its input to 8 bits would cost half as much as all other
# layers' do. Up to four rows keep 15 bits.
IS_HEAD = "_gpuops_is_head"


def may_quantize_input(layer: torch.nn.Module, x: Tensor) -> bool:
    """Training keeps floats in every pass, also in those that checkpointing runs without grad."""
    if layer.training or torch.is_grad_enabled():
        return False
    return IS_HEAD not in vars(layer) or x.shape[:-1].numel() <= 4


class PackedLinear(QuantizedLinear):
    """Column `i` of its packed weight multiplies feature `input_order[i]`, if it has that order."""

    __jit_ignored_attributes__ = (*QuantizedLinear.__jit_ignored_attributes__, IS_HEAD)

    if TYPE_CHECKING:  # a trace cannot use an optional attribute, so TorchScript must infer it
        input_order: Tensor | None
    # TorchScript reads the annotations of this class alone.
    _stamp: list[int] | None
    _stamped_format: Tensor | None

    @classmethod
    def of(
        cls, format_name: str, fields: list[Tensor], columns: int, input_order: Tensor | None = None
    ) -> "PackedLinear":
        layer = cls._holding(format_name, fields, columns)
        layer.register_buffer("input_order", input_order)
        return layer

    def _as_packed(self, x: Tensor) -> Tensor:
        order = self.input_order
        if order is None or self._is_of_wrong_shape(x):
            return x
        return x.index_select(-1, order)

    def _more_tensors(self) -> list[Tensor]:
        return [] if self.input_order is None else [self.input_order]

    def _pop_more_tensors(self, fields: list[Tensor]) -> None:
        self.input_order = None if self.input_order is None else fields.pop()

    def _product(self, x: Tensor) -> Tensor:
        may_quantize = False
        if not torch.jit.is_scripting():
            may_quantize = may_quantize_input(self, x)
        return torch.ops.gpuops._packed_linear(
            x, self._packed(), self._format_name, self.in_features, self.bias, may_quantize
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        matrix = super().dequantize(dtype)
        return matrix if self.input_order is None else matrix[:, self.input_order.argsort()]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self._format_name}"
