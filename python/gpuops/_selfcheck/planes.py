"""The formats that hold other libraries' weights, and packed experts."""

import torch
from torch import Tensor

from gpuops._selfcheck.case import BF16, F16, F32, Example, Op
from gpuops._selfcheck.comparison import Comparison
from gpuops.nn._formats import FORMATS
from gpuops.nn._formats.planes import PLANE_FORMATS

ops = torch.ops.gpuops


def drawn_fields(name: str, rows: int, columns: int, group: int = 64) -> list[Tensor]:
    """Any codes, and terms of moderate size. Half of the float16 ones are subnormal."""
    form = PLANE_FORMATS[name]
    codes = torch.randint(1 << form.low_bits + form.high_bits, (rows, columns), dtype=torch.uint8)
    terms = torch.randint(
        256, (rows, columns // (form.block or group), form.record_bytes), dtype=torch.uint8
    )
    if name == "mxfp4":
        terms = terms % 4 + 122
    elif form.block is None:
        terms[..., 3] = terms[..., 3] & 0x80 | 0x3B
        terms[..., 0] &= 15
    else:
        terms[..., 1 : 4 if form.record_bytes % 4 == 0 else 2 : 2] &= 0x87
    return form.packed(codes.masked_fill(codes % 128 == 127, 0) if name == "fp8" else codes, terms)


def product_of(title: str, found: Tensor, left: Tensor, right: Tensor, rounds: bool) -> Comparison:
    """Matrix units take a decoded weight in the input's type."""
    noise = 1e-6 + rounds * torch.finfo(left.dtype).eps / 2
    exact, terms = left.double() @ right, left.double().abs() @ right.abs()
    return Comparison(title, found, exact.view(found.shape), noise * terms.view(found.shape))


def decoder(format_name: str) -> Example:
    data, scale = drawn_fields(format_name, 9, 512)
    exact = FORMATS[format_name].decoded([data, scale], 512).float()
    return Example(
        {"data": data, "scale": scale},
        lambda data, scale: [ops._dequantize([data, scale], format_name, 512)],
        lambda result: [Comparison("the result", result, exact)],
    )


def linear(format_name: str, rows: int, dtype: torch.dtype) -> Example:
    (data, scale), x = drawn_fields(format_name, 72, 512), torch.randn(rows, 512).to(dtype)
    weight = FORMATS[format_name].decoded([data, scale], 512)
    return Example(
        {"x": x, "data": data, "scale": scale},
        lambda x, data, scale: [ops._packed_linear(x, [data, scale], format_name, 512)],
        lambda result: [product_of("the result", result, x, weight.t(), rows > 4)],
    )


def quantizing(format_name: str) -> Example:
    """Its input is whole steps of 1 up to 127, which quantizing leaves as they are."""
    (data, scale), x = drawn_fields(format_name, 72, 512), torch.randint(-127, 128, (130, 512))
    x = x.index_fill(1, torch.arange(0, 512, 16), 127).to(BF16)
    weight = FORMATS[format_name].decoded([data, scale], 512)
    return Example(
        {"x": x, "data": data, "scale": scale},
        lambda x, data, scale: [ops._packed_linear(x, [data, scale], format_name, 512, None, True)],
        lambda result: [product_of("the result", result, x, weight.t(), True)],
    )


def experts(format_name: str, rows: int, dtype: torch.dtype, backward: bool = False) -> Example:
    data, scale = drawn_fields(format_name, 3 * 72, 256)
    weights = FORMATS[format_name].decoded([data, scale], 256).view(3, 72, 256)
    x, index = torch.randn(rows, 72 if backward else 256).to(dtype), torch.arange(rows) * 3 // rows
    chosen = (weights if backward else weights.mT)[index]

    def call(x: Tensor, data: Tensor, scale: Tensor, ends: Tensor) -> list[Tensor]:
        return [ops._packed_experts(x, [data, scale], format_name, 256, 3, ends, not backward)]

    return Example(
        {"x": x, "data": data, "scale": scale, "ends": index.bincount().cumsum(0).int()},
        call,
        lambda result: [product_of("the result", result, x.unsqueeze(1), chosen, True)],
    )


Op("_dequantize", decoder).add(format_name=list(PLANE_FORMATS))
add = Op("_packed_linear", linear).add
add(format_name="q4_k", rows=[1, 6, 20, 130], dtype=[F32, F16])
add(format_name=list(PLANE_FORMATS), rows=[1, 130], dtype=BF16, model_size=True)
add = Op("_packed_linear with a quantized input", quantizing).add
add(format_name=["q4_k", "q6_k"])
add(format_name=["q4_0", "q8_0", "q2_k", "iq4_xs"], model_size=True)
add = Op("_packed_experts", experts).add
add(format_name="q5_k", rows=130, dtype=BF16, backward=[False, True])
