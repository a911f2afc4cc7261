"""Says which of a model's parameters each tensor of a GGUF file becomes."""

import re
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from gpuops.hf._fused_layers.packed_experts import join_gate_and_up
from gpuops.hf._loading.assemble import in_stored_order, warn_of_expanding
from gpuops.hf._loading.gguf_config import ROTARY_TENSORS, check_frequencies
from gpuops.hf._loading.gguf_file import (
    GgufFile,
    expanded,
    format_of,
    is_float,
    shape_of,
    stored,
    values_of,
)
from gpuops.hf._loading.gguf_names import names_for
from gpuops.hf._loading.weights import CheckpointError, Contents, Weight, check_complete
from gpuops.hf._quantization.experts import by_rows, experts_in

EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(gate|up|gate_up|down)_exps\.(weight|bias)")
# The first T5s were saved with a bias that nothing reads.
NO_WEIGHTS = (*ROTARY_TENSORS, "dec.blk.0.cross_attn_rel_b.weight")


class GgufContents(Contents):
    """`origins` has, for each linear layer, its tensor's name and the orders of `gguf_names`."""

    def __init__(self, file: GgufFile, blank: Any, device: torch.device) -> None:
        super().__init__()
        check_frequencies(blank, file)
        self.blank, self.device, self.state = blank, device, blank.state_dict(keep_vars=True)
        self.names = names_for(blank, file.architecture)
        self.origins: dict[str, tuple[str, Tensor, Tensor | None]] = {}
        self.extra_bytes: dict[str, int] = {}
        experts: dict[str, list[Any]] = defaultdict(list)
        modules = {name.rpartition("layers.")[2].split(".")[0]: name for name in experts_in(blank)}
        for name, tensor in sorted(file.tensors.items()):  # a gate comes before its up
            found = EXPERTS.fullmatch(name)
            if found and found[1] in modules:
                matrix = "down_proj" if found[2] == "down" else "gate_up_proj"
                experts[f"{modules[found[1]]}.{matrix}{'_bias' * (found[3] == 'bias')}"].append(
                    tensor
                )
            elif (key := self.names.key_of(name) or "") in self.state:
                self.add(key, tensor)
            elif not is_unused(name, key, blank):
                raise unplaced(name, blank)
        for key, tensors in experts.items():
            self.add_experts(key, tensors)
        check_complete(blank, {*self.packed, *self.floats})
        warn_of_expanding(self.extra_bytes, "gpuops has no decoder for")

    def module_of(self, key: str) -> Any:
        return self.blank.get_submodule(key.rpartition(".")[0])

    def check_size(self, key: str, shape: list[int], tensor: Any) -> None:
        if shape != (wanted := list(self.state[key].shape)):
            raise CheckpointError(
                f"expected {key} to be {wanted}, but {tensor.name} makes it {shape}. If the file "
                "is sound, transformers misreads its settings; pass the model's config as config="
            )

    def note_expanded(self, tensor: Any, key: str) -> None:
        if not is_float(tensor):
            values_of(tensor, tensor.data.reshape(-1, tensor.data.shape[-1])[:1])  # it may raise
            size = tensor.n_elements * self.state[key].element_size()
            self.extra_bytes[f"{tensor.name} ({tensor.tensor_type.name})"] = size - tensor.n_bytes

    def add(self, key: str, tensor: Any) -> None:
        module, shape = self.module_of(key), shape_of(tensor)
        is_layer = isinstance(module, torch.nn.Linear | Conv1D | torch.nn.Embedding)
        if not is_layer or len(shape) != 2 or min(shape) == 1:
            values = self.names.converted(tensor.name, values_of(tensor))
            if values.squeeze().shape == self.state[key].squeeze().shape:  # converters differ
                values = values.reshape(self.state[key].shape)
            self.check_size(key, list(values.shape), tensor)
            self.floats[key] = lambda: values
            if tensor.name.endswith("ffn_gate_inp.weight"):  # PEFT adapts a router too
                self.origins[key.removesuffix(".weight")] = (
                    tensor.name,
                    torch.arange(shape[0]),
                    None,
                )
            return
        self.check_size(key, shape[::-1] if isinstance(module, Conv1D) else shape, tensor)
        row_order, input_order = self.names.orders(tensor.name, *shape)
        if not isinstance(module, torch.nn.Embedding):
            self.origins[key.removesuffix(".weight")] = tensor.name, row_order, input_order
        if format_of(tensor):
            self.packed[key] = [Weight([stored(tensor, input_order)], row_order)]
        else:
            self.note_expanded(tensor, key)
            self.floats[key] = partial(self.read_matrix, key, tensor, row_order, input_order)

    def read_matrix(self, key: str, tensor: Any, row_order: Tensor, input_order: Any) -> Tensor:
        matrix = expanded(tensor, self.device, self.state[key].dtype)
        if not row_order.equal(torch.arange(len(row_order))):
            matrix = matrix[row_order]
        if input_order is not None:
            matrix = matrix[:, input_order.argsort()]
        return in_stored_order(self.module_of(key), matrix, False).contiguous()

    def add_experts(self, key: str, tensors: list[Any]) -> None:
        if key not in self.state:
            raise unplaced(tensors[0].name, self.blank)
        module = self.module_of(key)
        for tensor in tensors:
            count, rows, *columns = shape_of(tensor)
            shape = [rows * len(tensors), *columns]
            self.check_size(key, [count, *(shape[::-1] if module.is_transposed else shape)], tensor)
        formats = set(map(format_of, tensors))
        if None in formats:
            for tensor in tensors:
                self.note_expanded(tensor, key)
            self.floats[key] = partial(self.read_experts, key, tensors)
        elif len(formats) == len(tensors):
            self.packed[key] = [Weight([stored(each)]) for each in tensors]
        else:
            numbers = list(torch.arange(2 * count * rows).view(2, count, rows))
            order = join_gate_and_up(module, numbers, 1).flatten()
            self.packed[key] = [Weight(list(map(stored, tensors)), order)]

    def read_experts(self, key: str, tensors: list[Any]) -> Tensor:
        module = self.module_of(key)
        parts = [expanded(each, self.device, self.state[key].dtype) for each in tensors]
        whole = join_gate_and_up(module, parts, 1) if len(parts) > 1 else parts[0]
        return by_rows(module, whole).contiguous() if whole.dim() == 3 else whole


def is_unused(name: str, key: str, model: Any) -> bool:
    """transformers has no layers that predict several tokens, and no keys where layers share."""
    shared = getattr(model.config, "num_kv_shared_layers", 0)
    if shared and (found := re.fullmatch(r"blk\.(\d+)\.attn_(k|v|k_norm)\.weight", name)):
        return bool(int(found[1]) >= model.config.num_hidden_layers - shared)
    is_spare_head = name == "output.weight" and model.get_output_embeddings() is None
    return name in NO_WEIGHTS or is_spare_head or key.startswith("mtp.")


def unplaced(name: str, model: Any) -> CheckpointError:
    return CheckpointError(
        f"transformers has no place for the file's {name} in a {type(model).__name__}; upgrade "
        "transformers, or use a safetensors checkpoint"
    )
