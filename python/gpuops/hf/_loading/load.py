"""The one line from a checkpoint to a quick model on the device."""

import copy
import os
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME
from transformers.utils.hub import cached_file

from gpuops.hf._loading.assemble import assemble
from gpuops.hf._loading.gguf_adapter import ORIGIN
from gpuops.hf._loading.room import check_bytes, check_room
from gpuops.hf._loading.safetensors_contents import method_in, safetensors_contents, weight_files
from gpuops.hf._optimize import optimize
from gpuops.hf._quantization.checkpoints import planned_bytes
from gpuops.hf._quantization.config import METHODS, QuantizationConfig
from gpuops.hf._use_vulkan import use_vulkan

HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def load(
    name: str | os.PathLike[str],
    *,
    bits: int | None = None,
    auto_class: Any = None,
    **from_pretrained_options: Any,
) -> Any:
    """Calls `use_vulkan`, loads a model onto the device, and calls `optimize`.

    A quantized checkpoint stays packed. docs/loading.md lists the formats.

    Args:
        name: A model on the Hugging Face Hub, a folder, or a GGUF file.
        bits: 8 or 4 quantizes a float checkpoint as it is read.
        auto_class: Such as `AutoModelForCausalLM`. By default the class that the config names.
        from_pretrained_options: transformers' own. `gguf_file` chooses a file of `name`.
    """
    use_vulkan()
    options, name = dict(from_pretrained_options), os.fspath(name)
    if name.lower().endswith(".gguf") and not options.get("gguf_file") and not os.path.isdir(name):
        if not os.path.exists(name):
            raise FileNotFoundError(
                f"load: there is no file {name}; for one on the Hub, pass gguf_file beside the name"
            )
        name, options["gguf_file"] = os.path.split(os.path.abspath(name))
    if bits is not None:
        if options.get("quantization_config") is not None:
            raise ValueError("load: expected bits or a quantization_config, got both")
        options["quantization_config"] = QuantizationConfig(bits=bits)
    source = Source(name, auto_class, options)
    gguf_file = options.pop("gguf_file", None)
    return optimize(
        source.from_gguf(os.fspath(gguf_file)) if gguf_file else source.from_safetensors()
    )


class Source:
    def __init__(self, name: str, auto_class: Any, options: dict[str, Any]) -> None:
        self.name, self.auto_class, self.options = name, auto_class, options
        self.hub = {key: options[key] for key in HUB_OPTIONS if key in options}
        self.trust = {key: options[key] for key in ["trust_remote_code"] if key in options}
        self.device = one_device(options.setdefault("device_map", "vulkan"))

    def path_of(self, file: str, optional: bool = False) -> Any:
        if os.path.isabs(file) and os.path.isfile(file):
            return file
        return cached_file(
            self.name, file, _raise_exceptions_for_missing_entries=not optional, **self.hub
        )

    def read_config(self, default: Any) -> Any:
        given = self.options.get("config")
        if isinstance(given, str | os.PathLike):
            return AutoConfig.from_pretrained(given, **self.hub, **self.trust)
        return default() if given is None else copy.deepcopy(given)

    def blank_model(self, config: Any, usual_dtype: torch.dtype) -> Any:
        """On the meta device, with the options that change the config."""
        dtype = self.options.get("dtype", self.options.get("torch_dtype"))
        dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        config = copy.deepcopy(config)
        ours = ("dtype", "torch_dtype", "quantization_config")
        config.update(
            {k: v for k, v in self.options.items() if k not in ours and hasattr(config, k)}
        )
        kind = self.auto_class or class_named_by(config)
        make = (
            partial(kind.from_config, **self.trust)
            if hasattr(kind, "from_config")
            else kind._from_config
        )
        with torch.device("meta"):
            return make(config, dtype=dtype or config.dtype or usual_dtype)

    def from_safetensors(self) -> Any:
        config = self.read_config(
            partial(AutoConfig.from_pretrained, self.name, **self.hub, **self.trust)
        )
        holders = config, config.get_text_config()
        found = [vars(each).pop("quantization_config", None) for each in holders]
        settings = dict(found[0] or found[1] or {})
        if settings:
            self.refuse_to_quantize()
        if not settings or settings.get("quant_method") in METHODS.values():
            return self.by_transformers(config, bool(settings))
        method_in(settings)
        device, blank = self.only_device(), self.blank_model(config, torch.bfloat16)
        contents = safetensors_contents(settings, weight_files(self.path_of), blank)
        if self.path_of(GENERATION_CONFIG_NAME, optional=True) and blank.can_generate():
            self.options.setdefault(
                "generation_config", GenerationConfig.from_pretrained(self.name, **self.hub)
            )
        return self.assembled(blank, contents, device)

    def by_transformers(self, config: Any, is_packed: bool) -> Any:
        wanted = self.options.get("quantization_config")
        if self.device is not None and is_packed:
            check_bytes(sum(map(os.path.getsize, weight_files(self.path_of))), self.device)
        elif self.device is not None and isinstance(wanted, QuantizationConfig | None):
            blank = self.blank_model(config, torch.bfloat16)
            check_room(blank, planned_bytes(blank, wanted) if wanted else {}, self.device)
        return (self.auto_class or class_named_by(config)).from_pretrained(
            self.name, **self.options
        )

    def from_gguf(self, file_name: str) -> Any:
        if find_spec("gguf") is None:
            raise ModuleNotFoundError("load: GGUF files need: pip install gguf", name="gguf")
        from gpuops.hf._loading.gguf_config import check_mappable, config_of
        from gpuops.hf._loading.gguf_contents import GgufContents
        from gpuops.hf._loading.gguf_file import GgufFile

        self.refuse_to_quantize()
        device, file = self.only_device(), GgufFile(file_name, self.path_of)
        check_mappable(file)
        config = self.read_config(partial(config_of, file, self.name, self.hub))
        blank = self.blank_model(config, torch.bfloat16)
        contents = GgufContents(file, blank, device)
        model = self.assembled(blank, contents, device)
        setattr(model, ORIGIN, (file.architecture, contents.origins))
        if model.can_generate():
            model.generation_config.eos_token_id = file.ends_of_text(config.eos_token_id)
        return model

    def assembled(self, blank: Any, contents: Any, device: torch.device) -> Any:
        used = {*HUB_OPTIONS, *self.trust, "config", "torch_dtype"}
        options = {
            key: value
            for key, value in self.options.items()
            if key not in used and not hasattr(blank.config, key)
        }
        if blank.can_generate():
            options.setdefault(
                "generation_config", GenerationConfig.from_model_config(blank.config)
            )
        model = assemble(blank, contents, device, options | {"dtype": blank.config.dtype})
        model.name_or_path = model.config.name_or_path = self.name
        return model

    def refuse_to_quantize(self) -> None:
        if self.options.pop("quantization_config", None) is not None:
            raise ValueError(
                f"load: {self.name} is a GGUF or quantized checkpoint, which keeps its own format; "
                "leave out bits and quantization_config"
            )

    def only_device(self) -> torch.device:
        if self.device is None and self.options["device_map"] != "auto":
            raise ValueError(
                "load: a packed checkpoint goes onto one vulkan device, got the device_map "
                f"{self.options['device_map']!r}; leave it out"
            )
        return self.device or torch.empty(0, device="vulkan").device


def one_device(device_map: Any) -> torch.device | None:
    places = (
        set(map(str, device_map.values())) if isinstance(device_map, dict) else {str(device_map)}
    )
    place = places.pop()
    return (
        torch.empty(0, device=place).device if place.startswith("vulkan") and not places else None
    )


def class_named_by(config: Any) -> Any:
    named = (config.architectures or [""])[0]
    for auto, reference in getattr(config, "auto_map", {}).items():
        if (
            auto.startswith("AutoModel")
            and reference.endswith(f".{named}")
            and not hasattr(transformers, named)
        ):
            return getattr(transformers, auto)
    usual = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    return getattr(transformers, named or usual, None) or getattr(transformers, usual)
