"""Streams text from a pretrained model, through a resident cache and optionally int8 layers."""

import argparse
import inspect
import resource
import sys
import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import gpuops
import gpuops.hf

MIB = 2**20


class TimedStreamer(TextStreamer):
    """`times` has the moment that the prompt came, then that of each new token."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def encode(tokenizer: Any, arguments: argparse.Namespace) -> Any:
    if tokenizer.chat_template is None or arguments.raw:
        return tokenizer(arguments.prompt, return_tensors="pt")
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": arguments.prompt}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )


def load(arguments: argparse.Namespace) -> tuple[Any, Any, Tensor, Any]:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompt = encode(tokenizer, arguments)["input_ids"].to(arguments.device)
    if prompt.numel() == 0:
        raise ValueError("the prompt is empty")
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    positions = prompt.numel() + arguments.tokens
    longest = getattr(model.config, "max_position_embeddings", positions)
    if positions > longest:
        raise ValueError(f"the prompt and --tokens need {positions} positions, of {longest}")
    model.to(arguments.device)
    if arguments.int8:
        gpuops.hf.quantize(model, skip=())
    cache_dtype = torch.int8 if arguments.int8_cache else None
    return tokenizer, model, prompt, gpuops.hf.make_cache(model, 1, positions, dtype=cache_dtype)


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """Newer releases of transformers have renamed past_key_values."""
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache}


def report_speed(times: list[float], prompt_tokens: int) -> None:
    print(f"Prompt: {prompt_tokens} tokens in {times[1] - times[0]:.2f} s")
    # The first step after the prompt may compile kernels.
    steps = times[2:] if len(times) > 3 else times[1:]
    rate = f", {(len(steps) - 1) / (steps[-1] - steps[0]):.1f} a second" if len(steps) > 1 else ""
    print(f"Output: {len(times) - 1} tokens{rate}")


def report_memory(model: Any, cache: Any) -> None:
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    cached = sum(tensor.nbytes for layer in cache.layers for tensor in layer.store.buffers())
    vulkan = gpuops.stats()["peak_bytes_allocated"]
    unit = 1 if sys.platform == "darwin" else 1024
    process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"Memory: weights {weights / MIB:.2f} MiB, cache {cached / MIB:.2f} MiB; ", end="")
    print(f"at the peak, Vulkan {vulkan / MIB:.0f} MiB and the process {process / MIB:.0f} MiB")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", default="Explain in two sentences why the sky is blue.")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name, or a folder")
    add("--int8", action="store_true", help="quantize the linear layers, the head too")
    add("--int8-cache", action="store_true", help="quantize the keys and values")
    add("--tokens", type=int, default=100, help="the most tokens to generate (%(default)s)")
    add("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="torch's device")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    return parser


def main(command_line: list[str] | None = None) -> None:
    parser = make_parser()
    arguments = parser.parse_args(command_line)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --device cpu still runs the ops on your GPU")
    if arguments.tokens < 1 or not arguments.temperature >= 0:
        parser.error("--tokens must be 1 or more, and --temperature 0 or more")
    try:
        tokenizer, model, prompt, cache = load(arguments)
    except (OSError, ValueError, TypeError) as error:
        parser.error(str(error))

    kernels_on = gpuops.current_device().name
    print(f"{arguments.model}; {arguments.device} tensors; kernels on {kernels_on}\n")
    streamer = TimedStreamer(tokenizer)
    sampling = {"temperature": arguments.temperature} if arguments.temperature else {}
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=arguments.tokens,
        streamer=streamer,
        do_sample=bool(sampling),
        **sampling,
        **cache_argument(model, cache),
    )
    print()
    report_speed(streamer.times, prompt.numel())
    report_memory(model, cache)


if __name__ == "__main__":
    main()
