"""How other libraries lay out a quantized matrix in safetensors.

Each function takes the checkpoint's settings and a layer's tensors, which are mapped and not yet
read. It checks their shapes, and describes the matrix.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpuops.hf._loading.weights import CheckpointError, Stored, row_chunks
from gpuops.nn._formats.planes import NORMAL4, fields_in

AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of each of a word's columns
Settings = dict[str, Any]


class Tensors:
    """Those of one layer, by the ends of their names. The ones that are asked for are used up."""

    def __init__(self, name: str, left: dict[str, Tensor]) -> None:
        self.name, self.left = name, left

    def has(self, end: str) -> bool:
        return self.name + end in self.left

    def take(self, end: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A size of -1 is any, and so is no shape."""
        if not self.has(end):
            raise CheckpointError(f"the checkpoint lacks {self.name}{end}; download it again")
        tensor = self.left.pop(self.name + end)
        fits = len(shape) == tensor.dim() and all(
            a in (-1, b) for a, b in zip(shape, tensor.shape, strict=True)
        )
        if (shape and not fits) or dtype not in (None, tensor.dtype):
            raise CheckpointError(
                f"expected {self.name}{end} to be {dtype or tensor.dtype} {list(shape)}, got "
                f"{tensor.dtype} {list(tensor.shape)}; the checkpoint does not fit its settings"
            )
        return tensor


def require(settings: Settings, name: str, *allowed: Any) -> None:
    """The first is also the default."""
    value = settings.get(name, allowed[0])
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        raise lacking(f"whose {name} is {value!r}; it takes {' or '.join(map(repr, allowed))}")


def lacking(which: str) -> CheckpointError:
    return CheckpointError(
        f"gpuops cannot read a checkpoint {which}. Use another one of this model"
    )


def nibbles_of(words: Tensor) -> Tensor:
    return fields_in(words.contiguous().view(torch.uint8), 4)


def terms_of(scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    terms = scales.float().contiguous().unsqueeze(-1).view(torch.uint8)
    return terms if zeros is None else torch.cat([zeros.unsqueeze(-1), terms[..., 1:]], -1)


def grouped(
    name: str,
    columns: int,
    codes: Callable[[slice, torch.device], Tensor],
    scales: Tensor,
    zeros: Callable[[], Tensor] | None,
    groups: Tensor | None = None,
) -> Stored:
    """Four-bit integers. `scales` is [rows, groups], and `groups` has each column's."""
    rows, block, order = len(scales), columns // scales.size(1), None
    if zeros is not None and scales.element_size() > 2:
        raise lacking(f"that has zero points beside float32 scales, as in {name}")
    usual = torch.arange(columns) // max(block, 1)
    if groups is not None and not groups.long().equal(usual):
        order = groups.argsort(stable=True)
        if not groups[order].long().equal(usual):
            raise lacking(f"whose groups have several sizes, as in {name}")

    def read(device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        terms = terms_of(scales, zeros and zeros())
        for chunk in row_chunks(rows, columns):
            own = codes(chunk, device)
            yield own if order is None else own[:, order], terms[chunk].to(device)

    return Stored(name, "affine4" if zeros else "centered4", rows, columns, block, read, order)


def count_groups(name: str, columns: int, group_size: int | None) -> int:
    if (size := group_size or -1) > 0 and columns % size:
        raise lacking(f"whose last group is short, as in {name}")
    return columns // size if size > 0 else 1


def gptq(settings: Settings, tensors: Tensors) -> Stored:
    require(settings, "bits", 4)
    which = "checkpoint_format" if "checkpoint_format" in settings else "format"
    require(settings, which, "gptq", "gptq_v2")
    if settings.get("dynamic") and not all(key.startswith("-:") for key in settings["dynamic"]):
        raise lacking("whose layers have settings of their own, in 'dynamic'")
    words = tensors.take(".qweight", -1, -1, dtype=torch.int32)
    columns, rows = 8 * len(words), words.size(1)
    count = count_groups(tensors.name, columns, settings.get("group_size"))
    zeros = tensors.take(".qzeros", count, rows // 8, dtype=torch.int32)
    # The first version stores each word of zeros less 1 in every nibble.
    lift = 0 if settings.get(which) == "gptq_v2" else 0x11111111
    return grouped(
        tensors.name,
        columns,
        lambda chunk, device: nibbles_of(words[:, chunk].to(device).t()),
        tensors.take(".scales", count, rows).t(),
        lambda: nibbles_of(zeros + lift).t(),
        tensors.take(".g_idx", columns) if tensors.has(".g_idx") else None,
    )


def awq(settings: Settings, tensors: Tensors) -> Stored:
    require(settings, "bits", 4)
    require(settings, "version" if "version" in settings else "format", "gemm")
    words = tensors.take(".qweight", -1, -1, dtype=torch.int32)
    columns, rows = len(words), 8 * words.size(1)
    count = count_groups(tensors.name, columns, settings.get("group_size"))
    zeros = tensors.take(".qzeros", count, rows // 8, dtype=torch.int32)

    def by_row(words: Tensor) -> Tensor:
        return nibbles_of(words).unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1).t()

    def codes(chunk: slice, device: torch.device) -> Tensor:
        own = words[:, chunk.start // 8 : math.ceil(chunk.stop / 8)].to(device)
        return by_row(own)[chunk.start % 8 :][: chunk.stop - chunk.start]

    return grouped(
        tensors.name,
        columns,
        codes,
        tensors.take(".scales", count, rows).t(),
        lambda: by_row(zeros),
    )


def compressed_tensors(settings: Settings, tensors: Tensors) -> Stored:
    require(settings, "format", "pack-quantized")
    require(settings, "transform_config", None, {})
    for group in settings["config_groups"].values():
        require(group["weights"], "num_bits", 4)
        require(group["weights"], "type", "int")
        require(group["weights"], "strategy", "group", "channel")
    rows, columns = tensors.take(".weight_shape", 2).tolist()
    words = tensors.take(".weight_packed", rows, columns // 8, dtype=torch.int32)
    scales = tensors.take(".weight_scale", rows, -1)
    is_symmetric = all(
        each["weights"].get("symmetric", True) for each in settings["config_groups"].values()
    )
    zeros = None
    if not is_symmetric:
        zeros = tensors.take(
            ".weight_zero_point", math.ceil(rows / 8), scales.size(1), dtype=torch.int32
        )
    return grouped(
        tensors.name,
        columns,
        lambda chunk, device: nibbles_of(words[chunk].to(device)),
        scales,
        None if zeros is None else lambda: nibbles_of(zeros.t()).t()[:rows],
        tensors.take(".weight_g_idx", columns) if tensors.has(".weight_g_idx") else None,
    )


def nf4(settings: Settings, tensors: Tensors) -> Stored:
    state = json.loads(bytes(tensors.take(".weight.quant_state.bitsandbytes__nf4").tolist()))
    if len(state["shape"]) != 2 or tensors.take(".weight.quant_map").tolist() != NORMAL4:
        raise lacking(
            f"with another table or shape than a linear layer's NF4, as in {tensors.name}"
        )
    (rows, columns), size = state["shape"], state["blocksize"]
    tensors.left[f"{tensors.name}.weight"] = tensors.take(".weight").flatten().view(torch.uint8)
    data = tensors.take(".weight", math.ceil(rows * columns / 2))
    scales = tensors.take(".weight.absmax", math.ceil(rows * columns / size))
    if is_nested := "nested_blocksize" in state:
        table = tensors.take(".weight.nested_quant_map", 256)
        outer = tensors.take(
            ".weight.nested_absmax", math.ceil(len(scales) / state["nested_blocksize"])
        )
    block = math.gcd(size, columns)  # its own blocks run on from row to row

    def read(device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        wide = scales
        if is_nested:
            factors = outer.repeat_interleave(state["nested_blocksize"])[: len(scales)]
            wide = table[scales.long()] * factors + state["nested_offset"]
        terms = terms_of(
            wide.repeat_interleave(size // block)[: rows * columns // block].view(rows, -1)
        )
        for chunk in row_chunks(rows, columns):
            pairs = data.view(rows, -1)[chunk].to(device)
            yield torch.stack([pairs >> 4, pairs & 15], -1).flatten(1), terms[chunk].to(device)

    return Stored(tensors.name, "nf4", rows, columns, block, read)


def fp8(settings: Settings, tensors: Tensors) -> Stored:
    data = tensors.take(".weight", -1, -1, dtype=torch.float8_e4m3fn).view(torch.uint8)
    rows, columns = data.shape
    height, width = settings.get("weight_block_size") or data.shape
    shape = math.ceil(rows / height), math.ceil(columns / width)
    scales = tensors.take(".weight_scale_inv", *(shape if math.prod(shape) > 1 else ()))
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    block = math.gcd(width, columns)

    def read(device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        wide = scales.float().view(shape)[:, torch.arange(0, columns, block) // width]
        for chunk in row_chunks(rows, columns):
            terms = terms_of(wide[torch.arange(rows)[chunk] // height])
            yield data[chunk].to(device), terms.to(device)

    return Stored(tensors.name, "fp8", rows, columns, block, read)


def mxfp4(settings: Settings, tensors: Tensors) -> Stored:
    blocks = tensors.take("_blocks", -1, -1, -1, 16, dtype=torch.uint8)
    scales = tensors.take("_scales", *blocks.shape[:-1], dtype=torch.uint8).flatten(0, 1)
    rows, columns = len(scales), 32 * scales.size(1)

    def read(device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in row_chunks(rows, columns):
            codes = fields_in(blocks.view(rows, -1)[chunk].to(device), 4)
            yield codes, scales[chunk].unsqueeze(-1).to(device)

    return Stored(tensors.name, "mxfp4", rows, columns, 32, read)


# By `quant_method`: how the name of one of a quantized layer's tensors ends, and the layout.
LAYOUTS: dict[str, tuple[str, Callable[[Settings, Tensors], Stored]]] = {
    "awq": (".qweight", awq),
    "bitsandbytes": (".weight.quant_state.bitsandbytes__nf4", nf4),
    "compressed-tensors": (".weight_packed", compressed_tensors),
    "fp8": (".weight_scale_inv", fp8),
    "gptq": (".qweight", gptq),
    "mxfp4": ("_blocks", mxfp4),
}
