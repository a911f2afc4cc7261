"""A module that holds a frozen, packed matrix in resident memory.

accelerate and `functional_call` put tensors straight into a module's buffers, and anyone may write
to them in place. So the layer keeps a stamp of the tensors that it last checked. While that holds,
no call waits for a GPU tensor.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn import Parameter
from typing_extensions import Self

from gpuops.nn._formats import FORMATS
from gpuops.nn._formats.format import Format, described, setting_of
from gpuops.nn._quantized.guard import (
    GuardedCodes,
    guarded,
    not_a_matrix,
    not_trainable,
    unguarded,
)
from gpuops.nn._residency import kept, readable, resident_copy, to_host

# The packed fields with any `_more_tensors`, bias, format and training.
ScriptState = tuple[list[Tensor], Tensor | None, Tensor, bool]


class PackedMatrix(torch.nn.Module):
    """It takes any of `FORMATS`. A subclass may set `_format_name` for all its instances."""

    __jit_unused_properties__: ClassVar[tuple[str, ...]] = ("weight", "_form")
    # Notes that gpuops.hf leaves. A saved script that had them could not be loaded.
    __jit_ignored_attributes__: ClassVar[tuple[str, ...]] = (
        "_tied_in_float",
        "_was_conv1d",
        "_is_hf_initialized",
    )
    # What a layer has worked out from its tensors, and a copy must work out again.
    _derived: ClassVar[tuple[str, ...]] = ("_stamp", "_stamped_format")

    _format_name: str
    scale: Tensor
    format: Tensor
    bias: Parameter
    _stamp: list[int] | None
    # Held so that no later format can be given its address, and pass for it.
    _stamped_format: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        device: torch.device | str | int | None,
        dtype: torch.dtype | None,
        setting: int = 0,
        format_name: str | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # Linear's would allocate a float weight
        if format_name is not None:
            vars(self)["_format_name"] = format_name  # __setattr__ needs it
        form = self._form
        if in_features < 0 or out_features < 0:
            raise ValueError(
                f"{form.layer}: expected in_features and out_features of 0 or more, "
                f"got {in_features} and {out_features}"
            )
        self.in_features = in_features
        self.out_features = out_features
        for name, (field_dtype, shape) in form.layout(out_features, in_features, setting).items():
            self.register_buffer(name, torch.zeros(shape, dtype=field_dtype, device=device))
        self.register_buffer("format", form.format_tensor(in_features, setting, self.scale.device))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", Parameter(zeros) if bias else None)
        self._settle(setting)

    @classmethod
    def _holding(cls, format_name: str, fields: Sequence[Tensor], columns: int) -> Self:
        """It has no bias, and keeps the tensors themselves."""
        form = FORMATS[format_name]
        rows, setting = len(fields[-1]), form.setting_of_codes(fields[0])
        return cls(columns, rows, False, "meta", None, setting, format_name)._take(fields, setting)

    def _take(self, packed: Sequence[Tensor], setting: int) -> Self:
        self._buffers.update(zip(self._form.packed_fields, packed, strict=True))
        self.format = self._form.format_tensor(self.in_features, setting, self.scale.device)
        self._settle(setting)
        return self

    @property
    def weight(self) -> Tensor:
        if "weight" not in self._buffers:
            raise AttributeError("weight")
        return guarded(cast(Tensor, self._buffers["weight"]), self, self._form)

    @property
    def _form(self) -> Format:
        return FORMATS[self._format_name]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The `[out_features, in_features]` weight that the layer stands for, in plain memory."""
        self._check_tensors()
        packed = self._packed(), self._format_name, self.in_features
        weight = torch.ops.gpuops._dequantize(*packed, dtype if dtype.itemsize == 2 else None)
        return readable(weight).to(dtype, copy=weight.is_cuda)

    def _packed(self) -> list[Tensor]:
        if not torch.jit.is_scripting():
            # Without Module.__getattr__, which is slow enough to show in decoding.
            buffers: Any = self._buffers
            fields = [buffers[name] for name in self._form.packed_fields]
            if torch.jit.is_tracing():
                # The traced module's attribute is the guard. The buffer would become a constant.
                with torch._C.DisableTorchFunctionSubclass():
                    fields[0] = self.weight.detach()
            return fields
        # TorchScript must see each name.
        elif hasattr(self, "offset"):
            return [self.weight, self.partial_sums, self.scale, self.offset]
        else:
            return [self.weight, self.scale]

    def _setting(self) -> int:
        """The last number of `format`."""
        return self._form.setting_of_codes(cast(Tensor, self._buffers["weight"]))

    def reset_parameters(self) -> None:
        """Zeroes the layer, as the constructor does."""
        for name in (*self._form.packed_fields, "bias"):
            if (tensor := getattr(self, name)) is not None:
                torch.nn.init.zeros_(unguarded(tensor))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._form.weight_fields and isinstance(value, Tensor):
            value = unguarded(value)
            if name == "weight" and value.dtype != torch.int8:
                raise not_a_matrix(self._form, f"assigning {described(value)}")
            if value.requires_grad:
                raise not_trainable(self._form, f"a {name} that requires grad")
            if isinstance(value, Parameter):
                value = value.detach()  # it stays a buffer
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if isinstance(param, GuardedCodes):
            raise not_a_matrix(self._form, "pruning it")
        super().register_parameter(name, param)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            raise not_a_matrix(self._form, "removing or parametrizing it")
        super().__delattr__(name)

    def _new_stamp(self) -> list[int]:
        """Changes when one of the weight's tensors is replaced or written to."""
        buffers: Any = self._buffers
        # A write through `.data` moves no version, but on the CPU the values cost nothing to read.
        stamp = buffers["format"].tolist() if buffers["format"].is_cpu else []
        for name in self._form.weight_fields:
            tensor = buffers[name]
            stamp += [tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version]
        return stamp

    def _is_checked(self) -> bool:
        return self._stamp is not None and self._new_stamp() == self._stamp

    def _check_tensors(self) -> None:
        if not is_traced(cast(Tensor, self._buffers["format"])) and not self._is_checked():
            self._trust(self._checked_setting())

    def _checked_setting(self) -> int:
        shape = self.out_features, self.in_features
        return self._form.checked_setting(self._buffers, *shape, self._trusted_setting())

    def _trusted_setting(self) -> int:
        """The setting as of the last check."""
        return self._setting()

    def _trust(self, setting: int) -> None:
        """Records that the tensors as they are now are sound, and that `format` has `setting`."""
        if self.format.is_inference():  # it would have no version to watch
            with torch.inference_mode(False):
                self.format = self.format.clone()
        self._stamped_format = self.format
        self._stamp = None if is_traced(self.format) else self._new_stamp()

    def _settle(self, setting: int, checked: bool = True) -> None:
        """Makes every tensor resident. Unless they are `checked`, the next call checks them."""
        for name in self._form.packed_fields:
            self._buffers[name] = kept(unguarded(self._buffers[name]))
        with torch.inference_mode(False):
            if self.bias is not None and (bias := kept(self.bias)) is not self.bias:
                self.bias = Parameter(bias, self.bias.requires_grad)
            self.format = readable(self.format).to(self.scale.device)
        self._trust(setting)
        if not checked:
            self._stamp = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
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

        setting, checked, was_meta = self._setting(), self._is_checked(), self.format.is_meta
        super()._apply(convert, recurse)
        if was_meta:
            self.format = self._form.format_tensor(self.in_features, setting, self.format.device)
        self._settle(setting, checked)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for key in (prefix + name for name in self._form.stored_fields):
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
        keys = {
            name: prefix + name for name in self._form.stored_fields if prefix + name in state_dict
        }
        stored = {name: unguarded(state_dict[key]) for name, key in keys.items()}
        setting, checked = self._setting(), "format" in stored or self._is_checked()
        try:
            self._form.check(stored, self.out_features, self.in_features, setting)
        except ValueError as error:
            error_msgs.append(f"{self._form.layer} {prefix[:-1]}".rstrip() + f": {error}")
            return
        if not local_metadata.get("assign_to_params_buffers", False):
            state_dict.update({prefix + name: readable(value) for name, value in stored.items()})
            # An earlier state dict holds a CUDA layer's own memory, and must keep its values. A
            # graph holds a device layer's memory and its setting, and notices only a freed tensor.
            format_ = stored.get("format", self.format)
            is_other = not format_.is_meta and setting_of(format_) != setting
            for tensor in (getattr(self, name) for name in stored):
                if tensor is not None and (
                    tensor.is_cuda or (is_other and tensor.device.type == "vulkan")
                ):
                    tensor.data = resident_copy(tensor.detach())
        elif "format" in stored:
            # The other fields may be copied to make them resident, so this one must not be shared.
            state_dict[keys["format"]] = readable(stored["format"]).clone()
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._settle(setting if self.format.is_meta else setting_of(self.format), checked)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies on the GPU: through `__getstate__`, `memo` would hold two more copies."""
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        for name in (*self._form.packed_fields, "bias"):
            tensor = unguarded(getattr(self, name))
            if tensor is not None and id(tensor) not in memo:
                memo[id(tensor)] = resident_copy(tensor)
        state = super().__getstate__() | dict.fromkeys(self._derived)
        super(PackedMatrix, duplicate).__setstate__(copy.deepcopy(state, memo))
        duplicate._settle(self._setting(), self._is_checked())
        return duplicate

    # pickle and TorchScript both call these two, and the annotations are for TorchScript.
    @torch.jit.export
    def __getstate__(self) -> ScriptState:
        if not torch.jit.is_scripting():
            return cast(ScriptState, self._pickled_state())
        else:
            bias = self.bias
            if bias is not None:
                bias = readable(bias).detach().requires_grad_(bias.requires_grad)  # type: ignore[assignment]
            fields = [readable(field) for field in self._packed()] + self._more_tensors()
            return fields, bias, self.format, self.training

    @torch.jit.export
    def __setstate__(self, state: ScriptState) -> None:
        if not torch.jit.is_scripting():
            self._restore_pickled(cast(dict[str, Any], state))
        else:
            fields, bias, self.format, self.training = state
            self._stamp, self._stamped_format = None, None
            self._pop_more_tensors(fields)
            packed = [kept(field) for field in fields]
            if hasattr(self, "offset"):
                self.weight, self.partial_sums, self.scale, self.offset = packed  # type: ignore[misc]
            else:
                self.weight, self.scale = packed  # type: ignore[misc]
            # TorchScript decides this from the attribute's type, which is Tensor or None.
            if self.bias is None:
                self.bias = None
            else:
                assert bias is not None
                self.bias = kept(bias).requires_grad_(bias.requires_grad)  # type: ignore[assignment]
            self._check_loaded_script()

    def _more_tensors(self) -> list[Tensor]:
        """A subclass's own part of a saved script."""
        return []

    def _pop_more_tensors(self, fields: list[Tensor]) -> None:
        """Takes them back from the end of `fields`."""

    def _check_loaded_script(self) -> None:
        """Refuses a damaged file."""

    def _pickled_state(self) -> dict[str, Any]:
        state = super().__getstate__() | dict.fromkeys(self._derived)
        state["_buffers"] = self._buffers | {
            name: readable(unguarded(self._buffers[name])) for name in self._form.packed_fields
        }
        if self.bias is not None:
            bias = Parameter(readable(self.bias.detach()).clone(), self.bias.requires_grad)
            state["_parameters"] = self._parameters | {"bias": bias}
        return state

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._settle(self._checked_setting())


def is_traced(format_: Tensor) -> bool:
    """Whether a tracer or a function transform keeps Python from the tensors' values."""
    return (
        torch.compiler.is_compiling()
        or type(format_) is not Tensor
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )
