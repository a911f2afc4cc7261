"""Stock transformers models with random weights that are the same on every device."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

import gpuops.hf
from benchmarks.device.timing import Result, Timer


def llama(width: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> Any:
    return transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )


def gpt2(**sizes: Any) -> Any:
    return transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes)


@dataclass(frozen=True)
class Workload:
    config: Any
    dtype: torch.dtype
    batch: int
    tokens: int
    lora_rank: int = 0
    lora_targets: Any = "all-linear"
    variant: str = ""  # a key of VARIANTS
    samples: bool = False


LLAMA_1B = llama(2048, 8192, 16, 32, 8, 128256)
LLAMA_8B = llama(4096, 14336, 32, 32, 8, 128256)
LLAMA_8B.tie_word_embeddings = False
HYBRID = transformers.Qwen3_5TextConfig(
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=24,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    vocab_size=248320,
    tie_word_embeddings=True,
)
GPT_OSS = transformers.GptOssConfig(num_hidden_layers=6, num_local_experts=32)
MIXTURE = transformers.Qwen3MoeConfig(num_hidden_layers=8, norm_topk_prob=True)
MIXTURE.head_dim = 128
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TRAINING = {
    "GPT-2": Workload(gpt2(), torch.float32, 8, 512),
    "small Llama": Workload(llama(576, 1536, 30, 9, 3, 49152), torch.bfloat16, 8, 1024),
    "1B LoRA": Workload(LLAMA_1B, torch.bfloat16, 4, 1024, lora_rank=16),
    "hybrid LoRA": Workload(HYBRID, torch.bfloat16, 2, 1024, lora_rank=16),
    "gpt-oss LoRA": Workload(GPT_OSS, torch.bfloat16, 2, 1024, 16, ATTENTION),
    "mixture LoRA": Workload(MIXTURE, torch.bfloat16, 4, 1024, 16, ATTENTION),
}
PROGRESS_TOLERANCE = 0.05
DECODING = Workload(LLAMA_1B, torch.bfloat16, 1, 512)
# Each with the number of tokens that are timed after the first. With 0, the prompt is timed.
GENERATION = {
    "decode 1B": (DECODING, 256),
    "prompt 1B": (DECODING, 0),
    "long prompt 1B": (replace(DECODING, tokens=4096), 0),
    "decode 1B sampled": (replace(DECODING, samples=True), 256),
    "decode 1B batch 32": (replace(DECODING, batch=32), 256),
    "decode 8B": (replace(DECODING, config=LLAMA_8B), 256),
    "decode mixture": (replace(DECODING, config=MIXTURE), 256),
    "decode hybrid": (replace(DECODING, config=HYBRID), 256),
    "decode gpt-oss": (replace(DECODING, config=GPT_OSS), 256),
}
EAGER_TOKENS = 16  # Python bounds such a step, so later ones take the same time


def shrunk(workload: Workload) -> Workload:
    """The same kind of work, small enough for a software driver."""
    small_gpt2 = gpt2(
        n_embd=64, n_layer=2, n_head=2, vocab_size=257, bos_token_id=0, eos_token_id=0
    )
    sizes: dict[str, Any] = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "head_dim": 16,
        "vocab_size": 256,
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    linear: dict[str, Any] = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    config = {
        "gpt2": small_gpt2,
        "llama": llama(64, 128, 2, 4, 2, 256),
        "qwen3_5_text": transformers.Qwen3_5TextConfig(num_hidden_layers=4, **sizes, **linear),
        "gpt_oss": transformers.GptOssConfig(num_hidden_layers=2, num_local_experts=8, **sizes),
        "qwen3_moe": transformers.Qwen3MoeConfig(
            num_hidden_layers=2, num_experts=8, moe_intermediate_size=32, **sizes
        ),
    }[workload.config.model_type]
    return replace(workload, config=config, batch=min(workload.batch, 2), tokens=32)


def with_liger(model: Any) -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)


def in_4_bits(model: Any) -> Any:
    """With the head in 8 bits, except in training, where the loss fuses a float one."""
    return gpuops.hf.quantize(model, bits=4, skip=None if model.training else ())


def in_8_bits(model: Any) -> Any:
    return gpuops.hf.quantize(model, skip=())


VARIANTS: dict[str, Callable[[Any], Any]] = {
    "": lambda model: None,
    "optimized": gpuops.hf.optimize,
    "optimized int8": lambda model: gpuops.hf.optimize(in_8_bits(model)),
    "optimized int4": lambda model: gpuops.hf.optimize(in_4_bits(model)),
    "optimized int4, float32 adapters": lambda model: gpuops.hf.optimize(in_4_bits(model)),
    # Quantizing changes a deep random model too much for the float one to check it.
    "rounded to int8": lambda model: gpuops.hf.dequantize(in_8_bits(model)),
    "rounded to int4": lambda model: gpuops.hf.dequantize(in_4_bits(model)),
    "Liger": with_liger,
    "compiled": torch.compile,
}


@torch.no_grad()
def fill(parameters: Iterable[tuple[str, Tensor]]) -> None:
    """Each device's generator draws its own numbers, so a block from the CPU is repeated."""
    block = torch.randn(1_000_003, generator=torch.manual_seed(0)) * 0.02
    for index, (name, parameter) in enumerate(parameters):
        if parameter.dim() == 1 or "lora_B" in name:
            parameter.fill_(parameter.dim() == 1 and name.endswith("weight"))
        else:
            block = block.to(parameter.device)
            values = block.roll(997 * index).repeat(parameter.numel() // len(block) + 1)
            parameter.copy_(values[: parameter.numel()].view_as(parameter))


def with_lora(model: Any, rank: int, targets: Any = "all-linear") -> Any:
    import peft

    adapters = peft.LoraConfig(r=rank, target_modules=targets)
    model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    fill((name, each) for name, each in model.named_parameters() if each.requires_grad)
    return model


def build(workload: Workload, device: str, training: bool) -> Any:
    with torch.device(device), no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(workload.config, dtype=workload.dtype)
    model.tie_weights()
    fill(model.named_parameters())
    is_compiled = workload.variant == "compiled"  # that must take in PEFT's model
    VARIANTS["" if is_compiled else workload.variant](model.train(training))
    if is_compiled and not training:
        model.generation_config.cache_implementation = "static"  # generate then compiles its step
        return model
    if workload.lora_rank:
        model = with_lora(model, workload.lora_rank, workload.lora_targets)
        dtype = torch.float32 if "float32 adapters" in workload.variant else workload.dtype
        for adapter in (each for each in model.parameters() if each.requires_grad):
            adapter.data = adapter.data.to(dtype)
    return VARIANTS["compiled"](model) if is_compiled else model


def random_tokens(workload: Workload, device: str) -> Tensor:
    shape = (workload.batch, workload.tokens)
    return torch.randint(workload.config.vocab_size, shape, generator=torch.manual_seed(1)).to(
        device
    )


def training_step(model: Any, tokens: Tensor, rate: float = 1e-4) -> Callable[..., Tensor]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=rate, fused=True)

    def step(tokens: Tensor = tokens) -> Tensor:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def train(workload: Workload, timer: Timer) -> Result:
    model = build(workload, timer.device, training=True)
    rate = 1e-3 if workload.lora_rank else 1e-4  # adapters hardly move the loss at less
    return measure_steps(training_step(model, random_tokens(workload, timer.device), rate), timer)


def measure_steps(step: Callable[[], Tensor], timer: Timer) -> Result:
    """The median of seven steps after three. How far each has lowered the loss is checked."""
    on_gpu = timer.device != "cpu"
    losses = [step() for _ in range(3 if on_gpu else 1)]
    if on_gpu:
        timer.module.reset_peak_memory_stats()
    seconds = timer.median_seconds(lambda: losses.append(step()), 7)
    peak = timer.module.max_memory_allocated() if on_gpu else None
    return Result(seconds, progress_of(losses), PROGRESS_TOLERANCE, peak, timer.kernels(step))


def progress_of(losses: Sequence[Any]) -> list[float]:
    """The losses themselves are mostly the first one, and would agree if nothing were learned."""
    return [float(losses[0]) - float(loss) for loss in losses[1:]]


@torch.no_grad()
def pin_routers(model: Any) -> None:
    """Random routers have near ties, where one rounding changes the logits by a third."""
    generator = torch.manual_seed(2)
    for name, router in model.named_modules():
        if name.endswith(("mlp.router", "mlp.gate")):
            router.weight.zero_()
        if name.endswith("mlp.router"):
            router.bias.copy_(torch.randperm(len(router.bias), generator=generator) / 4)


def checked_logits(model: Any, workload: Workload) -> list[float]:
    """Those after three forced tokens."""
    pin_routers(model)
    options = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    prompt = random_tokens(workload, model.device)
    output = model.generate(prompt, max_new_tokens=4, sequence_bias=[[[7], 1e4]], **options)
    return list(output.logits[-1][0].tolist())


def sampling_options(config: Any) -> dict[str, Any]:
    """As a chat has them, with a streamer that turns each token into text."""
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w0")
    tokenizer: Any = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words)
    )
    settings = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.05}
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    return settings | {"do_sample": True, "repetition_penalty": 1.1, "streamer": streamer}


def generate(workload: Workload, timer: Timer, count: int, model: Any = None) -> Result:
    """Seconds for each of `count` tokens after the first. With 0, up to the first."""
    if model is None and not workload.variant.startswith(("optimized", "compiled")):
        count = min(count, EAGER_TOKENS)
    model = model or build(workload, timer.device, training=False)
    prompt = random_tokens(workload, timer.device)
    # Each step looks for the end, but random weights must not come upon it.
    model.generation_config.eos_token_id = workload.config.vocab_size

    options = sampling_options(workload.config) if workload.samples else {}

    def run(new: int) -> Any:
        output = model.generate(prompt, max_new_tokens=new, pad_token_id=0, **options)
        assert output.size(1) == prompt.size(1) + new, "the text ended early"
        return output

    def seconds_for(new: int) -> float:
        timer.warm_up(lambda: run(new))
        return timer.median_seconds(lambda: run(new), 5)

    if count == 0:
        seconds, kernels = seconds_for(1), timer.kernels(lambda: run(1))
    else:
        seconds = (seconds_for(count + 1) - seconds_for(1)) / count
        short, long = (timer.kernels(partial(run, new)) for new in (2, 3))
        more = {k: (n - short[k][0], us - short[k][1]) for k, (n, us) in long.items()}
        kernels = {name: each for name, each in more.items() if each[0]}
    # Random weights magnify any rounding, and int8 layers round their inputs too.
    tolerance = 0.2 if "int8" in workload.variant else 0.1
    return Result(seconds, checked_logits(model, workload), tolerance, kernels=kernels)
