"""The decoders whose attention is known to suit a resident cache in every call.

docs/development.md says how to add one.
"""

from typing import Any, NamedTuple


class Architecture(NamedTuple):
    """Names are those of transformers' classes.

    Attributes:
        decoder: The stack of layers.
        attention: It hands what the cache returns straight to the attention function, with no bias.
        base: The base model, if that is not the decoder but holds it.
        all_layers_slide: Whether the window is the config's, and not each attention module's own.
    """

    decoder: str
    attention: str
    base: str = ""
    all_layers_slide: bool = False


def usual(prefix: str, **differences: Any) -> Architecture:
    row = Architecture(f"{prefix}Model", f"{prefix}Attention")
    return row._replace(**differences)


ARCHITECTURES = (
    usual("Cohere"),
    usual("Gemma"),
    usual("Gemma2"),
    usual("Gemma3", decoder="Gemma3TextModel", base="Gemma3Model"),
    usual("Glm"),
    usual("Glm4"),
    usual("GPT2"),
    usual("GPTNeoX"),
    usual("Granite"),
    usual("Llama"),
    usual("Ministral"),
    usual("Mistral", all_layers_slide=True),
    usual("Mixtral", all_layers_slide=True),
    usual("Olmo2"),
    usual("OPT", decoder="OPTDecoder", base="OPTModel"),
    usual("Phi3", all_layers_slide=True),
    usual("Qwen2"),
    usual("Qwen2VL", decoder="Qwen2VLTextModel", base="Qwen2VLModel"),
    usual("Qwen3"),
    usual("Qwen3Moe"),
    usual("SmolLM3"),
)
BY_DECODER = {row.decoder: row for row in ARCHITECTURES}
# The base models that hold their decoder beside other parts.
BY_BASE = {row.base: row for row in ARCHITECTURES if row.base}


def forward_owner(kind: type) -> type:
    """The class whose forward instances of `kind` run."""
    return next((base for base in kind.__mro__ if "forward" in vars(base)), kind)


def stock_class_name(module: Any) -> str | None:
    """The transformers class whose forward the module runs, if there is one."""
    owner = forward_owner(type(module))
    return owner.__name__ if owner.__module__.startswith("transformers.models.") else None


def decoder_of(model: Any) -> Any:
    base = model.base_model
    if (row := BY_BASE.get(stock_class_name(base) or "")) is None:
        return base
    return next((each for each in base.children() if stock_class_name(each) == row.decoder), base)


def architecture_of(model: Any) -> Architecture | None:
    return BY_DECODER.get(stock_class_name(decoder_of(model)) or "")
