"""What the fixtures of whole models and of the device hold. Run it to write a missing file."""

import importlib

import every_model
import safetensors.torch
import torch
from hf_models import CACHE, exact_copy, tiny_model
from paths import FIXTURES

from gpuops._selfcheck.planes import drawn_fields
from gpuops.hf import optimize, quantize
from gpuops.nn._formats.planes import PLANE_FORMATS
from gpuops.nn._quantized.foreign import PackedLinear

# Between them they have every kind of fused layer.
OPTIMIZED = ("llama", "gemma", "phi3", "gpt2")
PROMPT = torch.tensor([[5, 9, 33, 4, 60]])


def write_optimized(family, path):
    """After `generate`, with the cache that it returned, and the stock model's longer text."""
    model = tiny_model(family, **({"n_positions": 16} if family == "gpt2" else {})).eval()
    model.generation_config.eos_token_id = None
    text = exact_copy(model).generate(PROMPT, max_new_tokens=8)
    optimize(model).to("vulkan")
    output = model.generate(PROMPT.to("vulkan"), max_new_tokens=3, return_dict_in_generate=True)
    torch.save({"model": model, "cache": output[CACHE], "text": text}, path)


def write_mixed_widths(folder):
    model = quantize(tiny_model(hidden_size=32), bits=4, group_size=16, skip=("mlp", "lm_head"))
    quantize(model, bits=4, skip=("down_proj", "lm_head"))
    save_with_outputs(quantize(model, skip=()).eval(), folder)


def write_packed_experts(folder):
    model = every_model.tiny_model("mixtral")
    quantize(model, bits=4, group_size=16, skip=("layers.0", "lm_head"))
    save_with_outputs(quantize(model), folder)


def write_plane_formats(path):
    """A layer of each, with reordered columns, and the weight that it stands for."""
    layers = {
        name: PackedLinear.of(name, drawn_fields(name, 2, 256), 256, torch.randperm(256))
        for name in PLANE_FORMATS
    }
    torch.save({name: (layer, layer.dequantize()) for name, layer in layers.items()}, path)


def save_with_outputs(model, folder):
    model.save_pretrained(folder)
    outputs = {"input_ids": PROMPT, "logits": model(PROMPT).logits.detach().contiguous()}
    safetensors.torch.save_file(outputs, f"{folder}_outputs.safetensors")


def draws():
    ones = torch.ones(16, device="vulkan")
    drawn = torch.rand_like(ones), torch.randn_like(ones), torch.nn.functional.dropout(ones)
    return torch.stack(drawn).cpu()


def write_random_state(path):
    torch.manual_seed(2**40 + 7)
    draws()
    torch.save({"state": torch.vulkan.get_rng_state(), "draws": draws()}, path)


if __name__ == "__main__":
    importlib.import_module("gpuops.device")
    writers = {"mixed_llama_v1": write_mixed_widths, "device_random_state.pt": write_random_state}
    writers["packed_experts_v1"] = write_packed_experts
    writers["plane_formats_v1.pt"] = write_plane_formats
    for name in OPTIMIZED:
        writers[f"optimized_{name}.pt"] = lambda path, name=name: write_optimized(name, path)
    for name, write in writers.items():
        if not (FIXTURES / name).exists():
            torch.manual_seed(0)
            write(FIXTURES / name)
