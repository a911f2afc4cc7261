"""Opens a GGUF file, or all the parts of a split one, and reads its tensors a piece at a time."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import gguf
import numpy
import torch
from torch import Tensor

from gpuops.hf._loading.gguf_blocks import UNPACKERS, unpacked
from gpuops.hf._loading.room import empty_weight
from gpuops.hf._loading.weights import CheckpointError, Stored, row_chunks

ENDS_OF_TURNS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|call|>",
    "<|end|>",
    "<turn|>",
    "<|tool_response>",
}


def opened(path: str) -> gguf.GGUFReader:
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error):
            raise CheckpointError(
                f"{path} has a type that gguf lacks ({error}); upgrade gguf"
            ) from None
        raise CheckpointError(
            f"{path} is cut short, damaged or not a GGUF file ({error}); download it again"
        ) from None
    if reader.byte_order != "I":
        raise CheckpointError(f"{path} is big-endian; convert it with gguf-convert-endian")
    return reader


class GgufFile:
    def __init__(self, name: str, path_of: Callable[[str], str]) -> None:
        split = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)
        count = int(split[2]) if split else 1
        names = [
            f"{split[1]}-{i + 1:05}-of-{split[2]}.gguf" if split else name for i in range(count)
        ]
        self.name = names[0]
        readers = [opened(path_of(each)) for each in names]
        self.fields = readers[0].fields
        self.tensors = {each.name: each for reader in readers for each in reader.tensors}
        self.architecture = self.value("general.architecture")
        if (kind := self.value("general.type")) not in (None, "model"):
            raise CheckpointError(f"{name} holds no model but an {kind}; give the model's own file")
        if self.architecture is None or (self.value("split.count") or 1) != count:
            raise CheckpointError(f"{name} is only a part of a model; keep the parts' own names")

    def value(self, key: str) -> Any:
        return self.fields[key].contents() if key in self.fields else None

    def setting(self, key: str) -> Any:
        return self.value(f"{self.architecture}.{key}")

    def ends_of_text(self, known: int | list[int] | None) -> int | list[int] | None:
        """A file names one token, but llama.cpp also stops where a chat's turn ends."""
        ends = known if isinstance(known, list) else [known]
        ends = [*ends, *(self.value(f"tokenizer.ggml.{name}_token_id") for name in ("eot", "eom"))]
        tokens = self.value("tokenizer.ggml.tokens") or []
        # gpt-oss goes on to its answer after this one.
        marks = ENDS_OF_TURNS - ({"<|end|>"} if self.architecture == "gpt-oss" else set())
        ends += [index for index, token in enumerate(tokens) if token in marks]
        found = [each for each in dict.fromkeys(ends) if each is not None]
        return found if len(found) > 1 else next(iter(found), None)


def shape_of(tensor: Any) -> list[int]:
    return [int(size) for size in reversed(tensor.shape)]


def format_of(tensor: Any) -> str | None:
    name = tensor.tensor_type.name.lower()
    return name if name in UNPACKERS else None


def is_float(tensor: Any) -> bool:
    return tensor.tensor_type.name in ("F32", "F16", "BF16")


def values_of(tensor: Any, data: Any = None) -> Tensor:
    """Float32, of the whole tensor or of some rows of its data."""
    try:
        values = gguf.dequantize(tensor.data if data is None else data, tensor.tensor_type)
    except NotImplementedError:
        raise CheckpointError(
            f"{tensor.name} has the type {tensor.tensor_type.name}, which the gguf package cannot "
            "read; use another file of this model"
        ) from None
    return torch.from_numpy(numpy.array(values))


def chunks_of(tensor: Any) -> Iterator[tuple[slice, Any]]:
    rows = tensor.data.reshape(-1, tensor.data.shape[-1])
    return ((chunk, rows[chunk]) for chunk in row_chunks(len(rows), shape_of(tensor)[-1]))


def expanded(tensor: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    result = empty_weight(shape_of(tensor), dtype, device)
    for chunk, data in chunks_of(tensor):
        result.flatten(0, -2)[chunk] = values_of(tensor, data).to(dtype)
    return result


def stored(tensor: Any, input_order: Tensor | None = None) -> Stored:
    name, columns = tensor.tensor_type.name.lower(), shape_of(tensor)[-1]
    block, block_bytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type]

    def read(device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        for _, data in chunks_of(tensor):
            blocks = torch.from_numpy(numpy.array(data)).to(device)
            yield unpacked(name, blocks.unflatten(1, (-1, block_bytes)))

    return Stored(
        tensor.name, name, tensor.n_elements // columns, columns, block, read, input_order
    )
