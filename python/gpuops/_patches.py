"""Every change that gpuops makes to another library, where that has no extension point.

A patch takes effect once its module is imported, and leaves others' models and devices alone.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from gpuops._after_import import after_import

# Lightning's Fabric and Trainer each come under two names.
FABRIC = "connector:_Connector", "strategies.ddp:DDPStrategy._determine_ddp_device_ids"
TRAINER = (
    "trainer.connectors.accelerator_connector:_AcceleratorConnector",
    "strategies.ddp:DDPStrategy.determine_ddp_device_ids",
)
LIGHTNING = {
    "lightning.fabric": FABRIC,
    "lightning_fabric": FABRIC,
    "lightning.pytorch": TRAINER,
    "pytorch_lightning": TRAINER,
}

# By "module:attribute", the reason.
PATCHES = {
    # Made by `import gpuops`.
    "peft.utils.other:ModulesToSaveWrapper.__init__": "It would copy codes, and train nothing.",
    "peft.tuners.lycoris_utils:LycorisLayer.__init__": "It would take codes for a matrix.",
    "peft.tuners.lora.dora:DoraLinearLayer.update_layer": "It would take codes for a matrix.",
    # Made by `import gpuops.device`.
    "torch._C:_conv_determine_backend_memory_format": "Tracing would lose an image's layout.",
    "torch._tensor_str:_tensor_str": "Its float64 ops would each warn of a fallback.",
    "torch._inductor.compile_fx:compile_fx": "A backend cannot choose its decompositions.",
    "torch.autograd:_engine_run_backward": "Its threads may have been made before the device.",
    "torch.autograd.graph:_engine_run_backward": "The same function.",
    "torch.amp:GradScaler.unscale_": "Its float64 would fall back, and wait, in every step.",
    "torch.amp:GradScaler._lazy_init_scale_growth_tracker": "A replay would reset the scale.",
    "torch.nn:DataParallel.scatter": "It scatters with CUDA, even to one device.",
    "accelerate.state:PartialState._prepare_backend": "It would let each rank train alone.",
    "accelerate.utils.modeling:get_max_memory": "It would count an integrated GPU's memory twice.",
    "accelerate.utils:get_max_memory": "The same function.",
    **{
        f"{package}.{target}": reason
        for package, (connector, device_numbers) in LIGHTNING.items()
        for target, reason in {
            f"{connector}._choose_auto_accelerator": "It passes over the registry.",
            f"{connector}._choose_gpu_accelerator_backend": "It passes over the registry.",
            f"{connector}._choose_strategy": "It would put an added accelerator on the CPU.",
            f"{connector}._check_and_init_precision": "It would autocast and scale for CUDA.",
            device_numbers: "Given any, DDP is set up in a CUDA stream.",
        }.items()
    },
    "lm_eval.models.huggingface:HFLM.__init__": "It forgets a device that it does not know.",
    "lm_eval.models.huggingface:HFLM._create_model": "It would load onto the CPU instead.",
    "safetensors:safe_open": "It refuses the device, which PEFT passes even for a CPU model.",
    "safetensors.torch:safe_open": "The same function.",
    "sentence_transformers.base.model:get_device_name": "Its list of GPUs is closed.",
    "transformers.cache_utils:Cache.update": "Offloading asks CUDA to order its copies.",
    "transformers.core_model_loading:_materialize_copy": "A table may exceed one allocation.",
    "transformers.generation.continuous_batching.continuous_api:"
    "ContinuousBatchingManager.__init__": "It knows neither the device's memory nor its attention.",
    "transformers.integrations.accelerate:accelerate_max_memory": "It is accelerate's, as above.",
    "transformers.integrations.hub_kernels:_kernels_kernelize": "It refuses the device's name.",
    "transformers.modeling_utils:_end_ptr": "It would flatten such a table, to save it.",
    "transformers.modeling_utils:caching_allocator_warmup": "It allocates a model as one tensor.",
    "transformers.pipelines.base:Pipeline.__init__": "It would move the model off the device.",
    "transformers.trainer:Trainer.__init__": "It would move the model off the device.",
    "transformers.trainer:Trainer._save_rng_state": "It knows no generator of the device's.",
    "transformers.trainer:Trainer._load_rng_state": "It knows no generator of the device's.",
    "transformers.training_args:TrainingArguments._setup_devices": "Inputs would stay on the CPU.",
    "transformers.utils.import_utils:is_cuda_stream_capturing": "Models read nothing in a capture.",
    # Made by `import gpuops.hf`.
    "peft.tuners.lora.model:LoraModel._replace_module": "A later adapter joins the product too.",
    "peft.tuners.tuners_utils:BaseTuner._unload_and_optionally_merge": "Merging needs floats.",
    "peft.tuners.tuners_utils:BaseTuner.merge_adapter": "Merging needs floats.",
    "peft.tuners.tuners_utils:BaseTuner.unmerge_adapter": "The quantized layers come back.",
    "peft.utils.transformers_weight_conversion:convert_peft_config_for_transformers": (
        "It would pass over packed experts that are to be adapted."
    ),
    "transformers:PreTrainedModel.hf_quantizer": "A model that was unpickled needs one too.",
    "transformers:PreTrainedModel.is_loaded_in_8bit": "PEFT knows a quantized model by it alone.",
    "transformers:PreTrainedModel.num_parameters": "It would leave out packed weights.",
    "transformers:PreTrainedModel.resize_token_embeddings": "It would take codes for a matrix.",
    "transformers.trainer:Trainer.prediction_step": "The model is not told if logits are needed.",
    "transformers.trainer:validate_quantization_for_training": "It asks a flag that bars casts.",
    "trl.trainer.utils:_ChunkedLogProbFunction": "It is slow, and would take codes for a matrix.",
    # Made by `hf.use_vulkan()` and GPUOPS_AUTOLOAD=1.
    "transformers.training_args:is_torch_bf16_gpu_available": "It would refuse bf16.",
}

Maker = TypeVar("Maker", bound=Callable[[Any], Any])


def replace(target: str, *, optional: bool = False) -> Callable[[Maker], Maker]:
    """Decorates a function that takes the library's value, and gives the one to put there."""

    def register(make: Maker) -> Maker:
        def apply(owner: Any, name: str) -> None:
            if not optional or getattr(owner, name, None) is not None:
                setattr(owner, name, make(getattr(owner, name)))

        once_there(target, apply)
        return make

    return register


def wrap(target: str, *, optional: bool = False) -> Callable[[Any], Any]:
    """Decorates a function that takes the library's own, and then its arguments."""

    def register(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        @replace(target, optional=optional)
        def wrapped(stock: Any) -> Any:
            @functools.wraps(stock, updated=())
            def call(*args: Any, **kwargs: Any) -> Any:
                return wrapper(stock, *args, **kwargs)

            return call

        return wrapper

    return register


def add(target: str, value: Any) -> None:
    once_there(target, lambda owner, name: setattr(owner, name, value))


def once_there(target: str, apply: Callable[[Any, str], None]) -> None:
    if target not in PATCHES:
        raise KeyError(f"{target} needs a row in PATCHES")
    module_name, path = target.split(":")
    *owners, name = path.split(".")

    def locate(module: ModuleType) -> None:
        apply(functools.reduce(getattr, owners, module), name)

    after_import(module_name, locate)
