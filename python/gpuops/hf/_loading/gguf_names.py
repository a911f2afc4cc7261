"""Asks transformers, which has two ways to say it, where a GGUF tensor goes and how it changes."""

import re
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils as older
from transformers.integrations.gguf.gguf_conversion_mapping import GGUF_ARCHS

from gpuops.hf._loading.renamer import Renamer
from gpuops.hf._stand_in import StandIn

# Of Gemma 4's routers, which transformers does not map.
ROUTER_SCALES = {"scale": "ffn_gate_inp", "per_expert_scale": "ffn_down_exps"}


class ByTransforms(Renamer):
    def key_of(self, name: str) -> str | None:
        return self.find(name)[0]

    def converted(self, name: str, values: Tensor) -> Tensor:
        return applied(self.find(name)[1], values)

    def orders(self, name: str, rows: int, columns: int) -> tuple[Tensor, Tensor | None]:
        """The file's row for each of the model's, and the feature that each column multiplies."""
        operations = self.find(name)[1]
        on_inputs = [each for each in operations if hasattr(each, "input_permutation")]
        others = [each for each in operations if each not in on_inputs]
        row_order = applied(others, torch.arange(rows)[:, None]).flatten()
        return row_order, on_inputs[0].input_permutation if on_inputs else None


def applied(operations: list[Any], values: Tensor) -> Tensor:
    for operation in operations:
        (values,) = operation.convert({"": values}, [""], [""]).values()
    return values


class ByProcessor:
    def __init__(self, model: Any, architecture: str) -> None:
        kind = older.TENSOR_PROCESSORS.get(architecture, older.TensorProcessor)
        self.processor = kind(vars(model.config))
        self.keys: dict[str, str] = {}
        # It would build gguf's table anew for every module, though no deeper one adds a name.
        for name, part in [*model.named_children(), ("", model)]:
            self.keys |= older.get_gguf_hf_weights_map(
                StandIn(part, named_children=tuple),
                self.processor,
                architecture,
                model.config.num_hidden_layers,
                f"{name}.".lstrip("."),
            )
        for key in model.state_dict():
            if found := re.search(rf"(\d+)\.router\.({'|'.join(ROUTER_SCALES)})$", key):
                self.keys[f"blk.{found[1]}.{ROUTER_SCALES[found[2]]}.scale"] = key

    def key_of(self, name: str) -> str | None:
        return self.keys.get(name) or self.keys.get(name.removesuffix(".weight"))

    def processed(self, name: str, values: Any) -> Any:
        # No model changes its head, but GPT-2's processor puts it elsewhere.
        return values if name == "output.weight" else self.processor.process(values, name).weights

    def converted(self, name: str, values: Tensor) -> Tensor:
        return torch.from_numpy(numpy.array(self.processed(name, values.numpy())))

    def orders(self, name: str, rows: int, columns: int) -> tuple[Tensor, Tensor | None]:
        """It sends through a matrix that holds its rows' numbers."""
        numbers = numpy.broadcast_to(
            numpy.arange(rows, dtype=numpy.int32)[:, None], (rows, columns)
        )
        moved = self.processed(name, numbers)
        is_transposed = moved[0, 0] != moved[0, -1]
        return torch.tensor(moved[0] if is_transposed else moved[:, 0]).long(), None


def names_for(model: Any, architecture: str) -> ByTransforms | ByProcessor:
    if architecture in GGUF_ARCHS:
        return ByTransforms(model, GGUF_ARCHS[architecture](model.config))
    return ByProcessor(model, architecture)
