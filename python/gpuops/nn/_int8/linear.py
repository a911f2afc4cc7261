"""A linear layer whose weight is packed int8 in resident memory."""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from gpuops.nn._int8.format import (
    PACKED_FIELDS,
    STORED_FIELDS,
    WEIGHT_FIELDS,
    check_stored,
    damage_in,
    described,
    format_tensor,
    packed_layout,
    rotation_of,
)
from gpuops.nn._int8.guard import Int8Tiles, guarded, not_a_matrix, not_trainable, unguarded
from gpuops.nn._int8.replaceable import obstacle_to_replacing
from gpuops.nn._int8.rotation import (
    block_size_for,
    block_size_of,
    hadamard_matrix,
    new_hadamard_matrix,
    rotated_exactly,
    rotated_input,
)
from gpuops.nn._int8.watch import (
    assert_rotation,
    checked_rotation,
    is_traced,
    rotation_when_compiled,
    script_stamp_of,
    stamp_of,
)
from gpuops.nn._residency import is_resident, kept, readable, resident, resident_copy, to_host
from gpuops.ops.int8 import PackedInt8, dequantize_int8, quantize_pack_int8

# The packed fields, then bias, format, hadamard, rotation and training.
ScriptState = tuple[list[Tensor], Tensor | None, Tensor, Tensor | None, int, bool]
# What a layer has worked out from its tensors, and a copy must work out again.
NOTHING_CHECKED = {"hadamard": None, "_stamp": None, "_stamped_format": None}


# A Linear, so that PEFT and other libraries that look for one adapt it.
class Int8Linear(torch.nn.Linear):
    """`int8_linear` over a frozen, resident weight. The gradient reaches the input and the bias.

    `from_float` quantizes a layer. The constructor makes one of zeros to load a state dict into;
    its `dtype` is that of the bias.

    Attributes:
        weight: The int8 tiles, `PackedInt8.data`. `dequantize()` gives the matrix.
        rotation: The number of input columns that are rotated together, or 0.
    """

    __jit_unused_properties__ = ("weight", "rotation")

    partial_sums: Tensor
    scale: Tensor
    offset: Tensor
    format: Tensor
    hadamard: Tensor | None
    _stamp: list[int] | None
    # Held so that no later format can be given its address, and pass for it.
    _stamped_format: Tensor | None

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
        for name, (field_dtype, shape) in packed_layout(out_features, in_features).items():
            self.register_buffer(name, torch.zeros(shape, dtype=field_dtype, device=device))
        self.register_buffer("format", format_tensor(in_features, 0, self.scale.device))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", Parameter(zeros) if bias else None)
        self._settle(rotation=0)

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
        if obstacle := obstacle_to_replacing(linear):
            raise TypeError(
                f"Int8Linear.from_float: cannot quantize this layer: {obstacle}; "
                "leave it in float, or pass a plain torch.nn.Linear that has its weight"
            )
        weight = linear.weight.detach()
        if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(
                "Int8Linear.from_float: expected the weight to be float32, float16 or bfloat16, "
                f"got {weight.dtype}"
            )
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
        layer._buffers.update(zip(PACKED_FIELDS, packed[:4], strict=True))
        layer.format = format_tensor(columns, rotation, weight.device)
        if linear.bias is not None:
            layer.bias = resident_copy(linear.bias)
        layer._settle(rotation)
        return layer.train(linear.training)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if "weight" not in self._buffers:
            raise AttributeError("weight")
        return guarded(cast(Tensor, self._buffers["weight"]))

    @property
    def rotation(self) -> int:
        """`format` decides. The instance's own entry is for TorchScript and meta layers."""
        format_ = self.format
        if format_.is_meta or is_traced(format_) or self._is_checked():
            return block_size_of(self.hadamard)
        return rotation_of(format_)

    def forward(self, input: Tensor) -> Tensor:
        hadamard = self._current_hadamard()
        # An input of the wrong shape goes to the op, which explains it.
        if hadamard is None or input.dim() == 0 or input.size(-1) != self.in_features:
            return self._product(input)
        # All of the device's tensors are resident already.
        is_elsewhere = input.is_cpu or input.is_cuda
        stays_resident = is_elsewhere and not torch.compiler.is_compiling() and is_resident(input)
        x = readable(input) if stays_resident else input
        if x.dtype != torch.float16:
            x = rotated_input(x, hadamard)
            return self._product(resident(x) if stays_resident else x)
        # Rotating can make a value 16 times larger, which float16 may not hold.
        output = self._product(rotated_input(x.float(), hadamard)).half()
        return resident(output) if stays_resident else output

    def _current_hadamard(self) -> Tensor | None:
        """The matrix that `format` names now, however the tensors were set."""
        if not torch.jit.is_scripting():
            if is_traced(cast(Tensor, self._buffers["format"])):
                return self._traced_hadamard()
            if not self._is_checked():
                self._trust(self._checked_rotation())
        else:
            packed = [self.weight, self.partial_sums, self.scale, self.offset]
            stamp, last_stamp = script_stamp_of(self.format, packed), self._stamp
            if last_stamp is None or stamp != last_stamp or self._stamped_format is not self.format:
                damage = damage_in(packed, self.in_features)
                if damage != "":
                    raise ValueError("Int8Linear: " + damage)
                rotation = rotation_of(self.format)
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
            fields = [self._buffers[name] for name in WEIGHT_FIELDS]
            rotation = rotation_when_compiled(self.out_features, self.in_features, *fields)
            if rotation != block_size_of(hadamard):
                hadamard = new_hadamard_matrix(rotation, self.format.device) if rotation else None
        assert_rotation(self.format, hadamard)
        return hadamard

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
        hadamard = self._current_hadamard()
        packed = PackedInt8(
            self.weight, self.partial_sums, self.scale, self.offset, self.in_features
        )
        weight = readable(dequantize_int8(packed))
        if hadamard is not None:
            weight = rotated_exactly(weight, hadamard.size(0))
        return weight.to(dtype, copy=weight.is_cuda)

    def reset_parameters(self) -> None:
        """Zeroes the layer, as the constructor does."""
        for name in (*PACKED_FIELDS, "bias"):
            if (tensor := getattr(self, name)) is not None:
                torch.nn.init.zeros_(unguarded(tensor))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rotation={self.rotation}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in WEIGHT_FIELDS and isinstance(value, Tensor):
            value = unguarded(value)
            if name == "weight" and value.dtype != torch.int8:
                raise not_a_matrix(f"assigning {described(value)}")
            if value.requires_grad:
                raise not_trainable(f"a {name} that requires grad")
            if isinstance(value, Parameter):
                value = value.detach()  # it stays a buffer
        if name != "rotation":
            super().__setattr__(name, value)
        elif value != self.rotation:
            raise AttributeError(
                "Int8Linear: rotation is part of the stored weight and cannot be set; "
                "pass rotate to from_float"
            )

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if isinstance(param, Int8Tiles):
            raise not_a_matrix("pruning it")
        super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            raise not_a_matrix("removing or parametrizing it")
        super().__delattr__(name)

    def _is_checked(self) -> bool:
        return self._stamp is not None and stamp_of(self._buffers) == self._stamp

    def _checked_rotation(self) -> int:
        known = self.__dict__["rotation"]
        return checked_rotation(self._buffers, self.out_features, self.in_features, if_meta=known)

    def _trust(self, rotation: int) -> None:
        """Records that the tensors as they are now are sound, and that `format` has `rotation`."""
        if self.format.is_inference():  # it would have no version to watch
            with torch.inference_mode(False):
                self.format = self.format.clone()
        self.__dict__["rotation"] = rotation
        self.hadamard = hadamard_matrix(rotation, self.scale.device) if rotation else None
        self._stamped_format = self.format
        self._stamp = None if is_traced(self.format) else stamp_of(self._buffers)

    def _settle(self, rotation: int, checked: bool = True) -> None:
        """Makes every tensor resident. Unless they are `checked`, the next call checks them."""
        for name in PACKED_FIELDS:
            self._buffers[name] = kept(unguarded(self._buffers[name]))
        with torch.inference_mode(False):
            if self.bias is not None and (bias := kept(self.bias)) is not self.bias:
                self.bias = Parameter(bias, self.bias.requires_grad)
            self.format = readable(self.format).to(self.scale.device)
        self._trust(rotation)
        if not checked:
            self._stamp = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Int8Linear":
        def convert(tensor: Tensor) -> Tensor:
            # fn would round the scales and read video memory, so it is only asked for its target.
            target = fn(tensor.new_empty(0))
            is_buffer = any(tensor is buffer for buffer in self._buffers.values())
            dtype = tensor.dtype if is_buffer else target.dtype
            if tensor.is_meta and not target.is_meta:
                moved = fn(tensor).zero_()
            elif tensor.device == target.device and tensor.dtype == dtype:
                return tensor
            else:
                moved = readable(tensor).to(target.device, dtype)
            # Here rather than in _settle, so that the bias stays the one an optimizer holds.
            return kept(moved) if tensor is self.bias else moved

        rotation, checked, was_meta = self.rotation, self._is_checked(), self.format.is_meta
        super()._apply(convert, recurse)
        if was_meta:
            self.format = format_tensor(self.in_features, rotation, self.format.device)
        self._settle(rotation, checked)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for key in (prefix + name for name in STORED_FIELDS):
                # All are copies or none is, so that the entries always belong together.
                if key in destination and destination[key].is_cpu:
                    destination[key] = to_host(destination[key])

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
        keys = {name: prefix + name for name in STORED_FIELDS if prefix + name in state_dict}
        stored = {name: unguarded(state_dict[key]) for name, key in keys.items()}
        rotation, checked = self.rotation, "format" in stored or self._is_checked()
        try:
            check_stored(stored, self.out_features, self.in_features)
        except ValueError as error:
            error_msgs.append(f"Int8Linear {prefix[:-1]}".rstrip() + f": {error}")
            return
        if not local_metadata.get("assign_to_params_buffers", False):
            state_dict.update({prefix + name: readable(value) for name, value in stored.items()})
            # A state dict taken earlier holds a GPU layer's own memory, and must keep its values.
            for tensor in (getattr(self, name) for name in stored):
                if tensor is not None and not (tensor.is_cpu or tensor.is_meta):
                    tensor.data = resident_copy(tensor.detach())
        elif "format" in stored:
            # The other fields may be copied to make them resident, so this one must not be shared.
            state_dict[keys["format"]] = readable(stored["format"]).clone()
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._settle(rotation if self.format.is_meta else rotation_of(self.format), checked)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Int8Linear":
        """Copies on the GPU: through `__getstate__`, `memo` would hold two more copies."""
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        for name in (*PACKED_FIELDS, "bias"):
            tensor = unguarded(getattr(self, name))
            if tensor is not None and id(tensor) not in memo:
                memo[id(tensor)] = resident_copy(tensor)
        state = super().__getstate__() | NOTHING_CHECKED
        super(Int8Linear, duplicate).__setstate__(copy.deepcopy(state, memo))
        duplicate._settle(self.rotation, self._is_checked())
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
            fields, bias, self.format, self.hadamard, self.rotation, self.training = state  # type: ignore[misc]
            self._stamp, self._stamped_format = None, None
            self.weight = kept(fields[0])  # type: ignore[misc]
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
            self._current_hadamard()  # refuses a damaged file

    def _pickled_state(self) -> dict[str, Any]:
        state = super().__getstate__() | NOTHING_CHECKED
        state["_buffers"] = self._buffers | {
            name: readable(unguarded(self._buffers[name])) for name in PACKED_FIELDS
        }
        if self.bias is not None:
            bias = Parameter(readable(self.bias.detach()).clone(), self.bias.requires_grad)
            state["_parameters"] = self._parameters | {"bias": bias}
        return state

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._settle(self._checked_rotation())


# Stored files name the class by this path, so it must be the public one.
Int8Linear.__module__ = "gpuops.nn"
torch.serialization.add_safe_globals([Int8Linear])
