"""The rules that a quantized layer's stored tensors follow, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuops.nn._residency import readable

Layout = dict[str, tuple[torch.dtype, list[int]]]


class Format(ABC):
    """A weight is stored as `format` and the packed fields.

    `format` holds the version, the number of columns, and one `setting` of the format's own. The
    codes are stored as "weight", so that a float layer refuses the checkpoint for its shape instead
    of keeping random weights.
    """

    layer = "QuantizedLinear"  # the class that errors name
    width: str  # as in "an int8 weight"
    codes: str  # as in "weight holds int8 tiles"
    version = 1
    packed_fields: tuple[str, ...] = ("weight", "scale")

    def __init__(self) -> None:
        self.weight_fields = ("format", *self.packed_fields)  # these mean nothing apart
        self.stored_fields = (*self.weight_fields, "bias")

    @abstractmethod
    def layout(self, rows: int, columns: int, setting: int) -> Layout: ...

    @abstractmethod
    def decoded(self, packed: Sequence[Tensor], columns: int) -> Tensor:
        """The float64 matrix, as tensor expressions: the reference for the format's decoder."""

    def setting_of_codes(self, codes: Tensor) -> int:
        """The setting, as far as the codes' shape tells it."""
        return 0

    def check_setting(self, stored: int, columns: int, own: int) -> None:
        """Raises ValueError unless a layer whose setting is `own` can take this one."""
        if stored != own:
            raise ValueError(f"expected format to end in {own}, got {stored}")

    def damage(self, packed: list[Tensor], columns: int) -> str:
        """How packed fields of the right shapes contradict each other, or ""."""
        return ""

    def format_tensor(self, columns: int, setting: int, device: torch.device) -> Tensor:
        """A tensor, because safetensors drops a state dict's other values and its metadata."""
        return torch.tensor([self.version, columns, setting], dtype=torch.int32, device=device)

    def check(self, stored: Mapping[str, Any], rows: int, columns: int, setting: int) -> None:
        """Raises ValueError unless `stored` fits the layer. The bias may come alone, or not."""
        for name, value in stored.items():
            if not isinstance(value, Tensor):
                raise ValueError(f"expected {name} to be a tensor, got {type(value).__name__}")
        bias = stored.get("bias")
        if bias is not None and (not bias.is_floating_point() or list(bias.shape) != [rows]):
            raise ValueError(f"expected bias to be floating {[rows]}, got {described(bias)}")
        if not stored.keys() - {"bias"}:
            return
        if "weight" in stored and stored["weight"].is_floating_point() and "format" not in stored:
            raise ValueError(
                f"expected an {self.width} weight, got {described(stored['weight'])}; "
                "load it into a float layer, and quantize that"
            )
        # First, since another version may have other fields.
        if "format" in stored and not stored["format"].is_meta:
            self.check_format(stored["format"], columns, setting)
        if missing := [name for name in self.weight_fields if name not in stored]:
            raise ValueError(f"expected all the fields of the weight, got no {', '.join(missing)}")
        for name, (dtype, shape) in self.layout(rows, columns, setting).items():
            if stored[name].dtype != dtype or list(stored[name].shape) != shape:
                raise ValueError(
                    f"expected {name} to be {dtype} {shape}, got {described(stored[name])}"
                )
        if damage := self.damage([stored[name] for name in self.packed_fields], columns):
            raise ValueError(damage)

    def check_format(self, format_: Tensor, columns: int, setting: int) -> None:
        values = readable(format_).flatten().tolist()
        if values and values[0] != self.version:
            raise ValueError(
                f"expected format version {self.version}, got {values[0]}; "
                "a newer gpuops may read it"
            )
        if format_.dtype != torch.int32 or format_.shape != (3,):
            raise ValueError(f"expected format to be torch.int32 [3], got {described(format_)}")
        if values[1] != columns:
            raise ValueError(f"expected a weight with {columns} input features, got {values[1]}")
        self.check_setting(values[2], columns, setting)

    def checked_setting(self, buffers: Mapping[str, Any], rows: int, columns: int, own: int) -> int:
        """The setting of a layer's tensors. Raises ValueError if they are damaged."""
        stored = {
            name: buffers[name] for name in self.weight_fields if buffers.get(name) is not None
        }
        try:
            self.check(stored, rows, columns, own)
        except ValueError as error:
            raise ValueError(f"{self.layer}: {error}") from None
        return own if buffers["format"].is_meta else setting_of(buffers["format"])


def setting_of(format_: Tensor) -> int:
    return int(readable(format_)[2])


def described(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
