"""Writes a model as other libraries' quantizers do, with drawn codes.

Each layout takes a matrix's shape, and gives its tensors and the float32 values of those.
"""

import json
import re

import safetensors.torch
import torch

from gpuops.nn._formats.planes import FLOAT4, NORMAL4


def in_words(nibbles, places=range(8)):
    """Along the last dimension. The nibble `i` of a word is its element `places[i]`."""
    eights = nibbles.unflatten(-1, (-1, 8))[..., list(places)]
    return (eights << 4 * torch.arange(8)).sum(-1).int()


def drawn_groups(rows, columns, reordered=False, dtype=torch.float16):
    groups = torch.arange(columns) // 64
    groups = groups[torch.randperm(columns)] if reordered else groups
    codes, zeros = torch.randint(16, (rows, columns)), torch.randint(16, (rows, columns // 64))
    return codes, zeros, (0.002 + 0.004 * torch.rand(zeros.shape)).to(dtype), groups


def gptq(rows, columns, reordered=False, lift=0x11111111):
    codes, zeros, scales, groups = drawn_groups(rows, columns, reordered)
    tensors = {"qweight": in_words(codes).t(), "qzeros": in_words(zeros.t()) - lift}
    tensors |= {"scales": scales.t(), "g_idx": groups.int()}
    return tensors, (codes - zeros[:, groups]) * scales.float()[:, groups]


def awq(rows, columns):
    (codes, zeros, scales, groups), places = drawn_groups(rows, columns), [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": in_words(codes.t(), places), "qzeros": in_words(zeros.t(), places)}
    return tensors | {"scales": scales.t()}, (codes - zeros[:, groups]) * scales.float()[:, groups]


def compressed(rows, columns, symmetric=True):
    dtype = torch.float32 if symmetric else torch.bfloat16
    codes, zeros, scales, groups = drawn_groups(rows, columns, not symmetric, dtype)
    tensors = {"weight_packed": in_words(codes), "weight_scale": scales}
    tensors |= {"weight_shape": torch.tensor([rows, columns])}
    if not symmetric:
        tensors |= {"weight_zero_point": in_words(zeros.t()).t(), "weight_g_idx": groups.int()}
    return tensors, (codes - (8 if symmetric else zeros[:, groups])) * scales.float()[:, groups]


def nf4(rows, columns):
    codes, blocks = torch.randint(16, (rows * columns // 64, 64)), rows * columns // 64
    inner, table, outer = (
        torch.randint(256, (blocks,)),
        torch.linspace(-1, 1, 256) ** 3,
        torch.rand(-(-blocks // 256)) / 50,
    )
    state = {
        "shape": [rows, columns],
        "blocksize": 64,
        "nested_blocksize": 256,
        "nested_offset": 0.05,
    }
    tensors = {
        "weight": (codes.view(-1, 2) * torch.tensor([16, 1])).sum(1, keepdim=True).byte(),
        "weight.absmax": inner.byte(),
        "weight.quant_map": torch.tensor(NORMAL4),
        "weight.nested_absmax": outer,
        "weight.nested_quant_map": table,
        "weight.quant_state.bitsandbytes__nf4": torch.tensor([*json.dumps(state).encode()]).byte(),
    }
    scales = table[inner] * outer[torch.arange(blocks) // 256] + 0.05
    return tensors, (torch.tensor(NORMAL4)[codes] * scales[:, None]).view(rows, columns)


def fp8(rows, columns):
    data = (100 * torch.randn(rows, columns) ** 3).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = 1e-4 * (1 + torch.rand(-(-rows // 128), -(-columns // 128)))
    wide = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    return {"weight": data, "weight_scale_inv": scales}, data.float() * wide


def mxfp4(experts, columns, rows):
    codes = torch.randint(16, (experts, rows, columns // 32, 32))
    scales = torch.randint(118, 121, codes.shape[:-1])
    values = torch.tensor(FLOAT4)[codes] / 2 * 2.0 ** (scales[..., None] - 127)
    blocks = codes[..., ::2] + 16 * codes[..., 1::2]
    return {"blocks": blocks.byte(), "scales": scales.byte()}, values.flatten(2).mT


def compressed_settings(**weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "type": "int", "strategy": "group"} | weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
LAYOUTS = {
    "gptq": (GPTQ, gptq),
    "gptq, reordered": (GPTQ | {"desc_act": True}, lambda *shape: gptq(*shape, reordered=True)),
    "gptq 2": (GPTQ | {"checkpoint_format": "gptq_v2"}, lambda *shape: gptq(*shape, lift=0)),
    "awq": (GPTQ | {"quant_method": "awq", "version": "GEMM"}, awq),
    "compressed": (compressed_settings(), compressed),
    "compressed, reordered": (
        compressed_settings(symmetric=False),
        lambda *shape: compressed(*shape, False),
    ),
    "nf4": (
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        nf4,
    ),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8),
    "mxfp4": ({"quant_method": "mxfp4"}, mxfp4),
}


def write_pair(folder, model, settings, layout):
    """The folders of a packed checkpoint, and of a float one with the same values."""
    packed, expanded = folder / "packed", folder / "expanded"
    for each in packed, expanded:
        model.save_pretrained(each)
    floats = {
        k: v.clone() for k, v in safetensors.torch.load_file(expanded / "model.safetensors").items()
    }
    tensors, pattern = (
        dict(floats),
        r"experts\.\w+_proj$" if layout is mxfp4 else r"(_proj|\.w\d)\.weight$",
    )
    for name in filter(re.compile(pattern).search, floats):
        own, floats[name] = layout(*tensors.pop(name).shape)
        start = f"{name}_" if layout is mxfp4 else name.removesuffix("weight")
        tensors |= {start + end: tensor for end, tensor in own.items()}
    for each, content in (packed, tensors), (expanded, floats):
        content = {name: tensor.contiguous() for name, tensor in content.items()}
        safetensors.torch.save_file(content, each / "model.safetensors", {"format": "pt"})
    change_config(packed, quantization_config=settings)
    return packed, expanded


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
