"""A linear layer whose weight is packed in 4 bits in resident memory."""

from typing import Any, cast

import torch
from torch import Tensor

from gpuops.nn._formats.format import Layout, StoredForm
from gpuops.nn._quantized.layer import QuantizedLinear, bias_from_script, bias_to_script, is_traced
from gpuops.nn._residency import kept, readable
from gpuops.ops.int4 import PackedInt4, dequantize_int4, quantize_pack_int4

# The codes, the scales, bias, format and training.
ScriptState = tuple[Tensor, Tensor, Tensor | None, Tensor, bool]


class Int4Form(StoredForm):
    """The setting is the group size. docs/int4.md describes the form."""

    layer, width, codes = "Int4Linear", "int4", "4-bit codes"
    version = 1
    packed_fields = ("weight", "scale")

    def layout(self, rows: int, columns: int, setting: int) -> Layout:
        groups = -(-columns // setting)
        return {
            "weight": (torch.int8, [rows, groups, setting // 2]),
            "scale": (torch.bfloat16, [rows, groups]),
        }

    def check_setting(self, stored: int, columns: int, own: int) -> None:
        if stored != own:
            raise ValueError(
                f"expected a weight in groups of {own}, got {stored}; "
                "make the layer with the checkpoint's group_size"
            )

    def damage(self, packed: list[Tensor], columns: int) -> str:
        return damage_in(packed[0], packed[1])


def damage_in(codes: Tensor, scale: Tensor) -> str:
    """Quantizing gives a group that is not finite a scale of NaN, and codes of 0. TorchScript runs
    this too."""
    if scale.is_meta or codes.is_meta:
        return ""
    scale = readable(scale.detach())
    if bool(scale.isfinite().all()):
        return ""
    has_codes = readable(codes).ne(0).any(2).to(scale.device)
    damaged = (scale.isinf() | (scale.isnan() & has_codes)).nonzero()
    if damaged.numel() == 0:
        return ""
    return (
        f"expected scale to be finite, got NaN or infinity in row {int(damaged[0, 0])}; the weight "
        "is damaged, so restore it or quantize the float layer again"
    )


def check_group_size(caller: str, group_size: int) -> None:
    if type(group_size) is not int or group_size not in range(16, 1025, 16):
        raise ValueError(
            f"{caller}: expected group_size to be a multiple of 16 from 16 to 1024, "
            f"got {group_size!r}"
        )


class Int4Linear(QuantizedLinear):
    """`int4_linear` over a frozen, resident weight. The gradient reaches the input and the bias.

    `from_float` quantizes a layer. The constructor makes one of zeros to load a state dict into;
    its `dtype` is that of the bias.

    Attributes:
        weight: The codes, `PackedInt4.data`. `dequantize()` gives the matrix.
        group_size: The number of input columns that share a scale.
    """

    __jit_unused_properties__ = ("weight", "group_size")
    _form = Int4Form()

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
        return 2 * cast(Tensor, self._buffers["weight"]).size(-1)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            # Without Module.__getattr__, which is slow enough to show in decoding.
            buffers = self._buffers
            self._check_tensors()
            return torch.ops.gpuops.int4_linear.default(
                input,
                buffers["weight"],
                buffers["scale"],
                self.in_features,
                self._parameters["bias"],
            )
        else:
            return torch.ops.gpuops.int4_linear(
                input, self.weight, self.scale, self.in_features, self.bias
            )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The `[out_features, in_features]` weight that the layer stands for, in plain memory."""
        self._check_tensors()
        packed = PackedInt4(cast(Tensor, self._buffers["weight"]), self.scale, self.in_features)
        weight = readable(dequantize_int4(packed, torch.float32 if dtype.itemsize > 2 else dtype))
        return weight.to(dtype, copy=weight.is_cuda)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}"

    def _setting(self) -> int:
        return self.group_size

    def _check_tensors(self) -> None:
        if not is_traced(cast(Tensor, self._buffers["format"])) and not self._is_checked():
            self._trust(self._checked_setting())

    # pickle and TorchScript both call these two, and the annotations are for TorchScript.
    @torch.jit.export
    def __getstate__(self) -> ScriptState:
        if not torch.jit.is_scripting():
            return cast(ScriptState, self._pickled_state())
        else:
            codes, scale, bias = (
                readable(self.weight),
                readable(self.scale),
                bias_to_script(self.bias),
            )
            return codes, scale, bias, self.format, self.training

    @torch.jit.export
    def __setstate__(self, state: ScriptState) -> None:
        if not torch.jit.is_scripting():
            self._restore_pickled(cast(dict[str, Any], state))
        else:
            codes, scale, bias, self.format, self.training = state
            self._stamp, self._stamped_format = None, None
            damage = damage_in(codes, scale)
            if damage != "":
                raise ValueError("Int4Linear: " + damage)
            self.weight = kept(codes)  # type: ignore[misc]
            self.scale = kept(scale)
            # TorchScript decides this from the attribute's type, which is Tensor or None.
            if self.bias is None:
                self.bias = None
            else:
                self.bias = bias_from_script(bias)  # type: ignore[assignment]
