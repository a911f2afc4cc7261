"""The stored form of `Int4Linear`, which docs/int8.md describes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpuops.nn._formats.format import Format, Layout
from gpuops.nn._residency import readable


class Int4Format(Format):
    """The setting is the group size."""

    layer, width, codes = "Int4Linear", "int4", "4-bit codes"

    def layout(self, rows: int, columns: int, setting: int) -> Layout:
        groups = -(-columns // setting)
        return {
            "weight": (torch.int8, [rows, groups, setting // 2]),
            "scale": (torch.bfloat16, [rows, groups]),
        }

    def decoded(self, packed: Sequence[Tensor], columns: int) -> Tensor:
        data, scale = packed[0].int(), packed[1].double()
        codes = torch.stack([data << 28 >> 28, data >> 4], -1).flatten(2)
        return (codes * (codes.abs() + 12) * scale[..., None]).flatten(1)[:, :columns]

    def setting_of_codes(self, codes: Tensor) -> int:
        return 2 * codes.size(-1)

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
