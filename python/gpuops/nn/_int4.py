"""A linear layer whose weight is packed in 4 bits in resident memory."""

import torch
from torch import Tensor

from gpuops.nn._formats.int4 import check_group_size, damage_in
from gpuops.nn._quantized.layer import QuantizedLinear
from gpuops.ops.int4 import quantize_pack_int4


class Int4Linear(QuantizedLinear):
    """`int4_linear` over a frozen, resident weight. The gradient reaches the input and the bias.

    `from_float` quantizes a layer. The constructor makes one of zeros to load a state dict into;
    its `dtype` is that of the bias.

    Attributes:
        weight: The codes, `PackedInt4.data`. `dequantize()` gives the matrix.
        group_size: The number of input columns that share a scale.
    """

    __jit_unused_properties__ = ("weight", "_form", "group_size")
    _format_name = "int4"

    # TorchScript reads the annotations of this class alone.
    _stamp: list[int] | None
    _stamped_format: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        group_size: int = 32,
    ) -> None:
        check_group_size("Int4Linear", group_size)
        super().__init__(in_features, out_features, bias, device, dtype, group_size)

    @classmethod
    def from_float(cls, linear: torch.nn.Linear, *, group_size: int = 32) -> "Int4Linear":
        """A quantized copy of `linear`, on the same device. `linear` is left as it is."""
        weight = cls._weight_to_quantize(linear)
        rows, columns = weight.shape
        layer = cls(columns, rows, bias=False, device="meta", group_size=group_size)
        packed = quantize_pack_int4(weight, group_size=group_size)
        return layer._fill(linear, packed[:2], group_size)

    @property
    def group_size(self) -> int:
        return self._setting()

    def _product(self, x: Tensor) -> Tensor:
        data, scale = self._packed()
        if torch.jit.is_scripting():
            return torch.ops.gpuops.int4_linear(x, data, scale, self.in_features, self.bias)
        else:
            bias = self._parameters["bias"]
            return torch.ops.gpuops.int4_linear.default(x, data, scale, self.in_features, bias)

    def _check_loaded_script(self) -> None:
        damage = damage_in(self.weight, self.scale)
        if damage != "":
            raise ValueError("Int4Linear: " + damage)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}"
