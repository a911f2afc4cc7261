"""Cases of quantizing, of going back, and of the int8 product."""

from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

import gpuops
from gpuops._selfcheck.case import FLOATS, Reference, cases
from gpuops._selfcheck.comparison import Comparison
from gpuops.nn._int8.rotation import hadamard_matrix


def unpacked(packed: gpuops.PackedInt8) -> tuple[Tensor, Tensor, Tensor]:
    """The codes with their padding, and the scales and offsets as columns, in float64."""
    data, scale, offset = (
        gpuops.to_host(field).double() for field in (packed.data, packed.scale, packed.offset)
    )
    return data.transpose(1, 2).flatten(2).flatten(0, 1), scale[:, None], offset[:, None]


def quantize(
    device: str,
    dtype: torch.dtype,
    shape: tuple[int, int],
    coop_k: int = 32,
    transposed: bool = False,
    layout: str = "rows",
) -> Reference:
    x = torch.randn(shape).to(dtype)
    placed = gpuops.resident(x.t().contiguous().to(device)).t() if transposed else x.to(device)
    if layout == "c4":
        placed = x.unflatten(1, (-1, 4)).transpose(0, 1).contiguous().to(device)
    packed = gpuops.quantize_pack_int8(placed, coop_k=coop_k, layout=layout)

    def reference() -> list[Comparison]:
        codes, scale, offset = unpacked(packed)
        low, high = x.double().aminmax(dim=1)
        step = (high - low) / 255
        padding = (0, codes.shape[1] - shape[1], 0, codes.shape[0] - shape[0])
        sums = codes.unflatten(1, (-1, coop_k)).sum(2).t()
        return [
            Comparison("the scales", packed.scale, step, 2e-7 * step),
            Comparison("the offsets", packed.offset, low + 128 * step, 2e-7 * (high - low)),
            Comparison("the codes", codes.char(), F.pad((x - offset) / scale, padding), 1e-4),
            Comparison("the sums", packed.partial_sums, sums),
        ]

    return reference


def dequantize(device: str, dtype: torch.dtype, shape: tuple[int, int]) -> Reference:
    packed = gpuops.quantize_pack_int8(torch.randn(shape).to(device))
    result = gpuops.dequantize_int8(packed, dtype)

    def reference() -> list[Comparison]:
        codes, scale, offset = unpacked(packed)
        scaled = codes[: shape[0], : shape[1]] * scale
        return [Comparison("the result", result, scaled + offset, 2e-7 * scaled.abs())]

    return reference


@lru_cache(maxsize=2)
def lossless(rows: int, columns: int) -> Tensor:
    """A matrix that every floating type holds, and that quantizing leaves as it is."""
    generator = torch.Generator().manual_seed(rows)
    steps = torch.randint(256, (rows, columns), generator=generator, dtype=torch.uint8)
    steps[:, 0], steps[:, 1] = 0, 255
    low = torch.randint(-160, -96, (rows, 1), generator=generator).float()
    return (steps + low).mul_(2.0 ** torch.randint(-8, -5, (rows, 1), generator=generator))


def linear(device: str, weight: tuple[int, int], dtype: torch.dtype, rows: int) -> Reference:
    w, x = lossless(*weight), lossless(rows, weight[1])
    bias = torch.randn(weight[0]).to(dtype)
    packed = gpuops.quantize_pack_int8(gpuops.resident(w.to(device)))
    result = gpuops.int8_linear(x.to(device, dtype), packed, bias.to(device))

    def reference() -> list[Comparison]:
        exact = F.linear(x.double(), w.double(), bias.double())
        terms = F.linear(x.abs(), w.abs(), bias.abs().float())
        return [Comparison("the result", result, exact, 1e-6 * terms)]

    return reference


def rotate(device: str, dtype: torch.dtype, block: int) -> Reference:
    x = torch.randn(37, 3 * block).to(dtype)
    result = torch.ops.gpuops._rotate_rows(x.to(device), block).cpu()

    def reference() -> list[Comparison]:
        exact = x.double().view(-1, block) @ hadamard_matrix(block, x.device).double()
        return [Comparison("the result", result, exact.view_as(x), 2e-6)]

    return reference


quantized = partial(cases, "quantize_pack_int8", quantize)
products = partial(cases, "int8_linear", linear)
# Llama 3 8B's keys, queries, and the two sides of its MLP.
MODEL_WEIGHTS = [(1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]
CASES = [
    *cases(
        "quantize_pack_int8",
        quantize,
        dtype=[torch.float32, torch.bfloat16],
        shape=(70, 4096),
        layout="c4",
    ),
    *quantized(dtype=FLOATS, shape=[(5, 100), (70, 4096)]),
    *quantized(dtype=torch.bfloat16, shape=(70, 14336)),
    *quantized(dtype=[torch.float32, torch.float16], shape=(70, 99), coop_k=12, transposed=True),
    *quantized(dtype=FLOATS, shape=[(16, 4096), (16, 14336), (128, 14336)], model_size=True),
    *quantized(dtype=FLOATS, shape=(4096, 4096), layout=["rows", "c4"], model_size=True),
    *cases("dequantize_int8", dequantize, dtype=FLOATS, shape=(70, 1001)),
    *cases("_rotate_rows", rotate, dtype=FLOATS, block=[64, 256]),
    *products(weight=(300, 1000), dtype=FLOATS, rows=[1, 16, 130]),
    *products(weight=(8192, 512), dtype=torch.bfloat16, rows=[1, 4, 16, 128]),
    *products(weight=MODEL_WEIGHTS, dtype=FLOATS[1:], rows=[1, 4, 16, 64, 256], model_size=True),
]
