"""A linear layer whose frozen weight is packed in resident memory."""

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import Self

from gpuops.nn._formats import FORMATS
from gpuops.nn._quantized.matrix import PackedMatrix
from gpuops.nn._quantized.replaceable import obstacle_to_replacing
from gpuops.nn._residency import resident_copy
from gpuops.ops.packed_head import PackedHead

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


# A Linear, so that PEFT and other libraries that look for one adapt it.
class QuantizedLinear(PackedMatrix, torch.nn.Linear):  # type: ignore[override]
    __constants__ = (*torch.nn.Linear.__constants__, "_format_name")  # type: ignore[assignment]

    # TorchScript reads the annotations of this class alone.
    _stamp: list[int] | None
    _stamped_format: Tensor | None

    @classmethod
    def _weight_to_quantize(cls, linear: torch.nn.Linear) -> Tensor:
        caller = f"{FORMATS[cls._format_name].layer}.from_float"
        if not isinstance(linear, torch.nn.Linear) or isinstance(linear, QuantizedLinear):
            raise TypeError(
                f"{caller}: expected linear to be a float torch.nn.Linear, "
                f"got {type(linear).__name__}"
            )
        if obstacle := obstacle_to_replacing(linear):
            raise TypeError(
                f"{caller}: cannot quantize this layer: {obstacle}; "
                "leave it in float, or pass a plain torch.nn.Linear that has its weight"
            )
        if linear.weight.dtype not in FLOATS:
            raise TypeError(
                f"{caller}: expected the weight to be float32, float16 or bfloat16, "
                f"got {linear.weight.dtype}"
            )
        return linear.weight.detach()

    def _fill(self, linear: torch.nn.Linear, packed: Sequence[Tensor], setting: int) -> Self:
        """Makes a meta layer with no bias the quantized copy of `linear`."""
        if linear.bias is not None:
            self.bias = resident_copy(linear.bias)
        return self._take(packed, setting).train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            self._check_tensors()
        return self._product(self._as_packed(input))

    def _as_packed(self, x: Tensor) -> Tensor:
        """The input that the packed matrix takes."""
        return x

    def _is_of_wrong_shape(self, x: Tensor) -> bool:
        """Such an input goes straight to the op, which explains it."""
        return not torch.jit.is_tracing() and (x.dim() == 0 or x.size(-1) != self.in_features)

    def _product(self, x: Tensor) -> Tensor:
        packed, name = self._packed(), self._format_name
        return torch.ops.gpuops._packed_linear(x, packed, name, self.in_features, self.bias)

    def _as_head(self) -> PackedHead:
        self._check_tensors()
        shape = self.out_features, self.in_features
        return PackedHead(self._packed(), self._format_name, shape, self._as_packed)
