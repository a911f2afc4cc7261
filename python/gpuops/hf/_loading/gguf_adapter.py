"""Writes LoRA adapters for the GGUF file that a model came from."""

import os
import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

ORIGIN = "_gpuops_gguf_origin"  # the file's architecture, and `GgufContents.origins`
# The others change the base weights too.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def save_gguf_adapter(model: torch.nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the active LoRA adapters as one file, for llama.cpp's `--lora` or Ollama's `ADAPTER`.

    If it raises, a file that was at `path` is unchanged.

    Args:
        model: A PEFT model of one that `load` has read from a GGUF file.
        path: The file to write.
    """
    import gguf

    architecture, origins = origin_of(model)
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        writer = gguf.GGUFWriter(Path(folder, "adapter.gguf"), architecture)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # no further scale
        for layer, (down, up) in factors_of(model, origins).items():
            name, row_order, input_order = origins[layer]
            down = down if input_order is None else down[:, input_order]
            writer.add_tensor(f"{name}.lora_a", down.contiguous().numpy())
            writer.add_tensor(f"{name}.lora_b", up[row_order.argsort()].numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        Path(folder, "adapter.gguf").replace(path)


def origin_of(model: Any) -> tuple[str, dict[str, Any]]:
    if not hasattr(model, "get_base_model") or not hasattr(model.get_base_model(), ORIGIN):
        raise TypeError(
            "save_gguf_adapter: expected a PEFT model of one that hf.load has read from a GGUF "
            f"file, with nothing merged into it, got another {type(model).__name__}; after "
            "training, pass trainer.model"
        )
    return getattr(model.get_base_model(), ORIGIN)


def refusal(what: str) -> ValueError:
    return ValueError(
        f"save_gguf_adapter: a GGUF adapter holds plain LoRA of the file's linear layers, and not "
        f"{what}. Call merge_and_unload() and save_pretrained(), and convert that checkpoint"
    )


def factors_of(model: Any, origins: dict[str, Any]) -> dict[str, tuple[Tensor, Tensor]]:
    """For each layer, two matrices whose product is all that the adapters add to its weight."""
    import peft

    downs, ups = defaultdict(list), defaultdict(list)
    for adapter in model.active_adapters:
        config = model.peft_config[adapter]
        if config.peft_type != "LORA" or config.init_lora_weights not in PLAIN_STARTS:
            raise refusal(f"{getattr(config, 'init_lora_weights', config.peft_type)}")
        state = peft.get_peft_model_state_dict(model, None, adapter, save_embedding_layers=False)
        for key, tensor in state.items():
            found = re.fullmatch(r"base_model\.model\.(.*)\.lora_([AB])\.weight", key)
            if not found or found[1] not in origins:
                raise refusal(key)
            layer = model.get_base_model().get_submodule(found[1])
            if adapter in layer.lora_variant:
                raise refusal(type(layer.lora_variant[adapter]).__name__)
            values = tensor.detach().cpu().float()
            if found[2] == "A":
                downs[found[1]].append(values)
            else:
                ups[found[1]].append(values * layer.scaling[adapter])
    return {name: (torch.cat(downs[name]), torch.cat(ups[name], 1)) for name in downs}
