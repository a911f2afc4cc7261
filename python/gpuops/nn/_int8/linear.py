"""A linear layer whose weight is packed int8 in resident memory."""

from typing import Any, cast

import torch
from torch import Tensor

from gpuops.nn._formats.format import setting_of
from gpuops.nn._formats.int8 import damage_in
from gpuops.nn._int8.rotation import (
    block_size_for,
    block_size_of,
    hadamard_matrix,
    is_recorded,
    new_hadamard_matrix,
    rotated_exactly,
    rotated_input,
)
from gpuops.nn._int8.watch import assert_rotation, rotation_when_compiled, script_stamp_of
from gpuops.nn._quantized.layer import QuantizedLinear
from gpuops.nn._quantized.matrix import is_traced
from gpuops.nn._residency import is_resident, readable, resident
from gpuops.ops.int8 import quantize_pack_int8


class Int8Linear(QuantizedLinear):
    """`int8_linear` over a frozen, resident weight. The gradient reaches the input and the bias.

    `from_float` quantizes a layer. The constructor makes one of zeros to load a state dict into;
    its `dtype` is that of the bias.

    Attributes:
        weight: The int8 tiles, `PackedInt8.data`. `dequantize()` gives the matrix.
        rotation: The number of input columns that are rotated together, or 0.
    """

    __jit_unused_properties__ = ("weight", "_form", "rotation")
    _format_name = "int8"
    _derived = (*QuantizedLinear._derived, "hadamard")

    # TorchScript reads the annotations of this class alone.
    hadamard: Tensor | None
    _stamp: list[int] | None
    _stamped_format: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype, setting=0)

    @classmethod
    def from_float(
        cls, linear: torch.nn.Linear, *, symmetric: bool = False, rotate: bool = False
    ) -> "Int8Linear":
        """A quantized copy of `linear`, on the same device.

        Args:
            linear: Left as it is.
            symmetric: Gives the weight's rows no offset.
            rotate: Multiplies blocks of input columns by a Hadamard matrix, in the weight now and
                in the input on each call. Worth its cost where a few columns hold outliers.
        """
        weight = cls._weight_to_quantize(linear)
        rows, columns = weight.shape
        layer = cls(columns, rows, bias=False, device="meta")
        rotation = block_size_for(columns) if rotate else 0
        if rotate:
            if rotation == 0:
                raise ValueError(
                    "Int8Linear.from_float: rotate expects in_features to be a multiple of 4, "
                    f"got {columns}"
                )
            weight = rotated_exactly(readable(weight), rotation)
        packed = quantize_pack_int8(weight, symmetric=symmetric)
        return layer._fill(linear, packed[:4], rotation)

    @property
    def rotation(self) -> int:
        """`format` decides. The instance's own entry is for TorchScript and meta layers."""
        format_ = self.format
        if format_.is_meta or is_traced(format_) or self._is_checked():
            return block_size_of(self.hadamard)
        return setting_of(format_)

    def forward(self, input: Tensor) -> Tensor:
        hadamard = self._current_hadamard()
        if hadamard is None or self._is_of_wrong_shape(input):
            return self._product(input)
        # All of the device's tensors are resident already.
        is_elsewhere = input.is_cpu or input.is_cuda
        stays_resident = is_elsewhere and not is_recorded() and is_resident(input)
        x = readable(input) if stays_resident else input
        if x.dtype != torch.float16:
            x = rotated_input(x, hadamard)
            return self._product(resident(x) if stays_resident else x)
        # Rotating can make a value 16 times larger, which float16 may not hold.
        output = self._product(rotated_input(x.float(), hadamard)).half()
        return resident(output) if stays_resident else output

    def _as_packed(self, x: Tensor) -> Tensor:
        hadamard = self._current_hadamard()
        # Rotating can make a value 16 times larger, which float16 may not hold.
        wide = x.float() if x.dtype == torch.float16 else x
        return x if hadamard is None else rotated_input(wide, hadamard)

    def _current_hadamard(self) -> Tensor | None:
        """The matrix that `format` names now, however the tensors were set."""
        if not torch.jit.is_scripting():
            if is_traced(cast(Tensor, self._buffers["format"])):
                return self._traced_hadamard()
            self._check_tensors()
        else:
            packed = self._packed()
            stamp, last_stamp = script_stamp_of(self.format, packed), self._stamp
            if last_stamp is None or stamp != last_stamp or self._stamped_format is not self.format:
                damage = damage_in(packed, self.in_features)
                if damage != "":
                    raise ValueError("Int8Linear: " + damage)
                rotation = setting_of(self.format)
                self.rotation = rotation  # type: ignore[misc]
                if rotation == 0:
                    self.hadamard = None
                else:
                    self.hadamard = new_hadamard_matrix(rotation, self.format.device)
                self._stamp, self._stamped_format = stamp, self.format
        return self.hadamard

    def _traced_hadamard(self) -> Tensor | None:
        hadamard = self.hadamard
        if torch.compiler.is_dynamo_compiling() and not self.format.is_meta:
            fields = [self._buffers[name] for name in self._form.weight_fields]
            rotation = rotation_when_compiled(self.out_features, self.in_features, *fields)
            if rotation != block_size_of(hadamard):
                hadamard = new_hadamard_matrix(rotation, self.format.device) if rotation else None
        elif hadamard is not None and torch.jit.is_tracing():
            hadamard = hadamard.data  # a constant, since a trace cannot use an optional attribute
        assert_rotation(self.format, hadamard)
        return hadamard

    def _product(self, x: Tensor) -> Tensor:
        data, sums, scale, offset = self._packed()
        columns = self.in_features
        if torch.jit.is_scripting():
            return torch.ops.gpuops.int8_linear(x, data, sums, scale, offset, columns, self.bias)
        else:
            bias = self._parameters["bias"]
            return torch.ops.gpuops.int8_linear.default(x, data, sums, scale, offset, columns, bias)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The `[out_features, in_features]` weight that the layer stands for, in plain memory."""
        if (hadamard := self._current_hadamard()) is None:
            return super().dequantize(dtype)
        return rotated_exactly(super().dequantize(), hadamard.size(0)).to(dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rotation={self.rotation}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "rotation":
            super().__setattr__(name, value)
        elif value != self.rotation:
            raise AttributeError(
                "Int8Linear: rotation is part of the stored weight and cannot be set; "
                "pass rotate to from_float"
            )

    def _setting(self) -> int:
        return self.rotation

    def _trusted_setting(self) -> int:
        return self.__dict__["rotation"]

    def _trust(self, setting: int) -> None:
        self.__dict__["rotation"] = setting
        # Layers share the memory but not the tensor, which torch.jit.trace cannot meet twice.
        self.hadamard = hadamard_matrix(setting, self.scale.device).detach() if setting else None
        super()._trust(setting)

    def _check_loaded_script(self) -> None:
        self._current_hadamard()
