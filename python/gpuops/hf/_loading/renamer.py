"""Applies a list of transformers' `WeightTransform`s to a checkpoint's names."""

from typing import Any

from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


class Renamer:
    def __init__(self, model: Any, transforms: list[Any]) -> None:
        self.renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self.converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self.prefix, self.state = model.base_model_prefix, model.state_dict()

    def find(self, name: str) -> tuple[str, list[Any], int]:
        """The model's name, the operations on the way, and which of their sources this is."""
        key, pattern = rename_source_key(
            name, self.renamings, self.converters, self.prefix, self.state
        )
        for converter in self.converters:
            if pattern in converter.source_patterns:
                return key, converter.operations, converter.source_patterns.index(pattern)
        return key, [], 0

    def siblings(self, name: str) -> list[str]:
        """All the parameters that a tensor becomes, as a joint q, k and v may be three."""
        key, operations, _ = self.find(name)
        for converter in self.converters:
            if converter.operations is operations:
                return [
                    key.replace(converter.target_patterns[0], each)
                    for each in converter.target_patterns
                ]
        return [key]
