"""A linear layer whose weight is packed int8 in resident memory."""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from gpuops._int8 import PackedInt8, dequantize_int8, quantize_pack_int8
from gpuops.nn._int8_format import (
    PACKED_FIELDS,
    check_stored,
    format_tensor,
    packed_layout,
    rotation_of,
)
from gpuops.nn._residency import kept, readable, resident_copy
from gpuops.nn._rotation import block_size_for, hadamard_matrix, rotated, rotated_input

STORED_FIELDS = ("format", *PACKED_FIELDS, "bias")
# The packed fields, then bias, format, hadamard, rotation and training.
ScriptState = tuple[list[Tensor], Tensor | None, Tensor, Tensor | None, int, bool]


# A Linear, so that PEFT and other libraries that look for one adapt it.
class Int8Linear(torch.nn.Linear):
    """`int8_linear` over a frozen, resident weight. The gradient reaches the input and the bias.

    `from_float` quantizes a layer. The constructor makes one of zeros to load a state dict into;
    its `dtype` is that of the bias.

    Attributes:
        weight: The int8 tiles, `PackedInt8.data`. `dequantize()` gives the matrix.
        rotation: The number of input columns that are rotated together, or 0.
    """

    partial_sums: Tensor
    scale: Tensor
    offset: Tensor
    format: Tensor
    hadamard: Tensor | None
    rotation: int

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if in_features < 0 or out_features < 0:
            raise ValueError(
                "Int8Linear: expected in_features and out_features of 0 or more, "
                f"got {in_features} and {out_features}"
            )
        torch.nn.Module.__init__(self)  # Linear's would allocate a float weight
        self.in_features = in_features
        self.out_features = out_features
        self.rotation = 0
        for name, (field_dtype, shape) in packed_layout(out_features, in_features).items():
            self.register_buffer(name, torch.zeros(shape, dtype=field_dtype, device=device))
        self.register_buffer("format", None)
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", Parameter(zeros) if bias else None)
        self._settle()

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
        if not isinstance(linear, torch.nn.Linear) or isinstance(linear, Int8Linear):
            raise TypeError(
                "Int8Linear.from_float: expected linear to be a float torch.nn.Linear, "
                f"got {type(linear).__name__}"
            )
        weight = linear.weight.detach()
        if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(
                "Int8Linear.from_float: expected the weight to be float32, float16 or bfloat16, "
                f"got {weight.dtype}"
            )
        rows, columns = weight.shape
        layer = cls(columns, rows, bias=False, device="meta")
        if rotate:
            layer.rotation = block_size_for(columns)
            if layer.rotation == 0:
                raise ValueError(
                    "Int8Linear.from_float: rotate expects in_features to be a multiple of 4, "
                    f"got {columns}"
                )
            weight = rotated_exactly(readable(weight), layer.rotation)
        packed = quantize_pack_int8(weight, symmetric=symmetric)
        layer._buffers.update(zip(PACKED_FIELDS, packed[:4], strict=True))
        if linear.bias is not None:
            layer.bias = resident_copy(linear.bias)
        layer._settle()
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        hadamard = self.hadamard
        # An input of the wrong shape goes to the op, which explains it.
        if hadamard is None or input.dim() == 0 or input.size(-1) != self.in_features:
            return self._product(input)
        if not torch.compiler.is_compiling() and torch.ops.gpuops.is_resident(input):
            x = rotated_input(readable(input), hadamard)
            return self._product(torch.ops.gpuops.resident(x))
        return self._product(rotated_input(input, hadamard))

    def _product(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            # The same call without Module.__getattr__, which is slow enough to show in decoding.
            buffers = self._buffers
            return torch.ops.gpuops.int8_linear.default(
                x,
                buffers["weight"],
                buffers["partial_sums"],
                buffers["scale"],
                buffers["offset"],
                self.in_features,
                self._parameters["bias"],
            )
        else:
            return torch.ops.gpuops.int8_linear(
                x,
                self.weight,
                self.partial_sums,
                self.scale,
                self.offset,
                self.in_features,
                self.bias,
            )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The `[out_features, in_features]` weight that the layer stands for, in plain memory."""
        packed = PackedInt8(
            self.weight, self.partial_sums, self.scale, self.offset, self.in_features
        )
        weight = readable(dequantize_int8(packed))
        if self.rotation:
            weight = rotated_exactly(weight, self.rotation)
        return weight.to(dtype, copy=weight.is_cuda)

    def reset_parameters(self) -> None:
        """Zeroes the layer, as the constructor does."""
        for name in (*PACKED_FIELDS, "bias"):
            if (tensor := getattr(self, name)) is not None:
                torch.nn.init.zeros_(tensor)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rotation={self.rotation}"

    def _settle(self) -> None:
        """Makes every tensor resident, and rebuilds what follows from `rotation` and the device."""
        for name in PACKED_FIELDS:
            self._buffers[name] = kept(getattr(self, name))
        with torch.inference_mode(False):
            if self.bias is not None and (bias := kept(self.bias)) is not self.bias:
                self.bias = Parameter(bias, self.bias.requires_grad)
            device = self.weight.device
            self.format = format_tensor(self.in_features, self.rotation, device)
        self.hadamard = hadamard_matrix(self.rotation, device) if self.rotation else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Int8Linear":
        def convert(tensor: Tensor) -> Tensor:
            # fn would round the scales and read video memory, so it is only asked for its target.
            target = fn(tensor.new_empty(0))
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            dtype = tensor.dtype if is_buffer else target.dtype
            if tensor.is_meta and not target.is_meta:
                moved = fn(tensor)
            elif tensor.device == target.device and tensor.dtype == dtype:
                return tensor
            else:
                moved = readable(tensor).to(target.device, dtype)
            # Here rather than in _settle, so that the bias stays the one an optimizer holds.
            return kept(moved) if tensor is self.bias else moved

        super()._apply(convert, recurse)
        self._settle()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for key in (prefix + name for name in STORED_FIELDS):
                if key in destination:
                    destination[key] = readable(destination[key])

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        stored = {
            name: state_dict[prefix + name] for name in STORED_FIELDS if prefix + name in state_dict
        }
        try:
            check_stored(stored, self.out_features, self.in_features)
        except ValueError as error:
            error_msgs.append(f"Int8Linear {prefix[:-1]}".rstrip() + f": {error}")
            return
        if not local_metadata.get("assign_to_params_buffers", False):
            state_dict.update({prefix + name: readable(value) for name, value in stored.items()})
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if not self.format.is_meta:
            self.rotation = rotation_of(self.format)
        self._settle()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Int8Linear":
        """Copies on the GPU: through `__getstate__`, `memo` would hold two more copies."""
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        for name in (*PACKED_FIELDS, "bias"):
            tensor = getattr(self, name)
            if tensor is not None and id(tensor) not in memo:
                memo[id(tensor)] = resident_copy(tensor)
        state = super().__getstate__() | {"hadamard": None}
        super(Int8Linear, duplicate).__setstate__(copy.deepcopy(state, memo))
        duplicate._settle()
        return duplicate

    # pickle and TorchScript both call these two, and the annotations are for TorchScript.
    @torch.jit.export
    def __getstate__(self) -> ScriptState:
        if not torch.jit.is_scripting():
            return cast(ScriptState, self._pickled_state())
        else:
            packed = [self.weight, self.partial_sums, self.scale, self.offset]
            bias: Tensor | None = self.bias
            if bias is not None:
                bias = readable(bias).detach().requires_grad_(bias.requires_grad)
            fields = [readable(field) for field in packed]
            return fields, bias, self.format, self.hadamard, self.rotation, self.training

    @torch.jit.export
    def __setstate__(self, state: ScriptState) -> None:
        if not torch.jit.is_scripting():
            self._restore_pickled(cast(dict[str, Any], state))
        else:
            fields, bias, self.format, self.hadamard, self.rotation, self.training = state
            self.weight = kept(fields[0])
            self.partial_sums = kept(fields[1])
            self.scale = kept(fields[2])
            self.offset = kept(fields[3])
            # TorchScript decides this from the attribute's type, which is Tensor or None.
            if self.bias is None:
                self.bias = None
            else:
                assert bias is not None
                bias = kept(bias).requires_grad_(bias.requires_grad)
                self.bias = bias  # type: ignore[assignment]

    def _pickled_state(self) -> dict[str, Any]:
        state = super().__getstate__() | {"hadamard": None}
        state["_buffers"] = self._buffers | {
            name: readable(getattr(self, name)) for name in PACKED_FIELDS
        }
        if self.bias is not None:
            bias = Parameter(readable(self.bias.detach()), self.bias.requires_grad)
            state["_parameters"] = self._parameters | {"bias": bias}
        return state

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        stored = {name: getattr(self, name, None) for name in STORED_FIELDS}
        present = {name: value for name, value in stored.items() if value is not None}
        try:
            check_stored(present, self.out_features, self.in_features)
        except ValueError as error:
            raise ValueError(f"Int8Linear: {error}") from None
        self._settle()


def rotated_exactly(weight: Tensor, block_size: int) -> Tensor:
    """In float32, whatever the weight's type and whether or not autocast is on."""
    with torch.autocast("cuda" if weight.is_cuda else "cpu", enabled=False):
        return rotated(weight.float(), hadamard_matrix(block_size, weight.device))


# Stored files name the class by this path, so it must be the public one.
Int8Linear.__module__ = "gpuops.nn"
torch.serialization.add_safe_globals([Int8Linear])
