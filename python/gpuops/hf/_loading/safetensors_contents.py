"""Says which of a model's parameters the tensors of a quantized checkpoint become."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from gpuops.hf._loading.layouts import LAYOUTS, Settings, Tensors, lacking, require
from gpuops.hf._loading.renamer import Renamer
from gpuops.hf._loading.weights import CheckpointError, Contents, Stored, Weight, check_complete
from gpuops.hf._quantization.experts import float_experts
from gpuops.nn._quantized.layer import FLOATS


def method_in(settings: Settings) -> str:
    """Raises if the settings alone show that the checkpoint cannot be read."""
    method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else None)
    if method not in LAYOUTS:
        raise lacking(f"that is quantized by {method}; it takes {', '.join(LAYOUTS)} and GGUF")
    if method == "bitsandbytes":
        require(settings, "load_in_4bit", True)
        require(settings, "bnb_4bit_quant_type", "nf4")
    if method == "compressed-tensors":
        require(settings, "format", "pack-quantized")
    return method


def weight_files(path_of: Callable[..., Any]) -> list[str]:
    if index := path_of(SAFE_WEIGHTS_INDEX_NAME, optional=True):
        names = json.loads(Path(index).read_bytes())["weight_map"].values()
        return [path_of(name) for name in sorted(set(names))]
    return [path_of(SAFE_WEIGHTS_NAME)]


def mapped_tensors(paths: list[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            with safetensors.safe_open(path, "pt") as file:
                names = file.keys()
                tensors |= {name: file.get_tensor(name) for name in names}
        except safetensors.SafetensorError as error:
            raise CheckpointError(
                f"{path} is cut short or damaged ({error}); download it again"
            ) from None
    return tensors


def safetensors_contents(settings: Settings, paths: list[str], blank: Any) -> Contents:
    method, left = method_in(settings), mapped_tensors(paths)
    (marker, describe), experts = LAYOUTS[method], float_experts(blank)
    names = Renamer(blank, get_model_conversion_mapping(blank))
    pieces: dict[str, dict[tuple[int, int], Stored]] = defaultdict(dict)
    for name in [key.removesuffix(marker) for key in left if key.endswith(marker)]:
        matrix = describe(settings, Tensors(name, left))
        key, operations, source = names.find(name if method == "mxfp4" else f"{name}.weight")
        if key not in names.state:
            continue  # of a part that this class lacks, such as a vision tower
        is_stacked = key in experts and all(
            isinstance(op, MergeModulelist | Concatenate) for op in operations
        )
        if operations and not is_stacked and method != "mxfp4":
            raise lacking(f"whose quantized {name} transformers would rearrange")
        expert = int(re.findall(r"\.(\d+)\.", name)[-1]) if is_stacked and operations else 0
        pieces[key][expert, source] = matrix
    floats = [checked_keys(*each, names, pieces) for each in left.items()]
    check_complete(blank, {*pieces, *(key for keys in floats for key in keys)})
    return Contents(
        {key: weights_of(own) for key, own in pieces.items()},
        {name: partial(left.pop, name) for name in left if not is_spare_bias(name, left, names)},
    )


def weights_of(pieces: dict[tuple[int, int], Stored]) -> list[Weight]:
    """A gate and an up stay apart if their columns are reordered, since each has its own order."""
    stay_apart = any(each.input_order is not None for each in pieces.values())
    parts: dict[int, list[Stored]] = defaultdict(list)
    for expert, source in sorted(pieces):
        parts[source if stay_apart else 0].append(pieces[expert, source])
    return [Weight(parts[source]) for source in sorted(parts)]


def checked_keys(name: str, tensor: Tensor, names: Renamer, packed: Container[str]) -> list[str]:
    """The model's names for a tensor that no layout has used."""
    key, operations, _ = names.find(name)
    wanted = names.state.get(key)
    if name.endswith((".act.scales", ".lora_A.weight", ".weight_global_scale")):
        raise lacking(f"that has {name}")
    if wanted is None or not wanted.is_floating_point():
        return [key]
    if key in packed or tensor.dtype not in (*FLOATS, torch.float64):
        raise lacking(
            f"whose {name} is {tensor.dtype}, and not in the format that its config names"
        )
    if not operations and tensor.shape != wanted.shape:
        raise CheckpointError(
            f"expected {name} to be {list(wanted.shape)}, got {list(tensor.shape)}; the checkpoint "
            "does not fit its config, so download it again"
        )
    return names.siblings(name)


def is_spare_bias(name: str, tensors: dict[str, Tensor], names: Renamer) -> bool:
    """AutoGPTQ gives every layer a bias."""
    if not name.endswith(".bias") or names.find(name)[0] in names.state:
        return False
    return not tensors[name].any()
