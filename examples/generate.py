"""Streams a pretrained model's replies, after gpuops.hf.optimize and optionally quantized."""

import argparse
import importlib
import inspect
import resource
import sys
import time
from collections.abc import Iterator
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


def encode(tokenizer: Any, messages: list[dict[str, str]], raw: bool) -> Tensor:
    if tokenizer.chat_template is None or raw:
        text = "".join(message["content"] for message in messages)
        return tokenizer(text, return_tensors="pt")["input_ids"]
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )["input_ids"]


def load(arguments: argparse.Namespace) -> Any:
    if arguments.device == "vulkan":
        importlib.import_module("gpuops.device")
    bits = 4 if arguments.int4 else 8 if arguments.int8 else None
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model,
        dtype=arguments.dtype,
        device_map=arguments.device,
        quantization_config=gpuops.hf.QuantizationConfig(bits=bits, skip=()) if bits else None,
    )
    return gpuops.hf.optimize(model)


def reply(model: Any, prompt: Tensor, streamer: Any, arguments: argparse.Namespace) -> Any:
    if prompt.numel() == 0:
        raise ValueError("the prompt is empty")
    positions = prompt.numel() + arguments.tokens
    longest = getattr(model.config, "max_position_embeddings", positions)
    if positions > longest:
        raise ValueError(f"the prompt and --tokens need {positions} positions, of {longest}")
    options: dict[str, Any] = {"do_sample": bool(arguments.temperature)}
    if arguments.temperature:
        options["temperature"] = arguments.temperature
    # On the device, generate makes a cache of the model's dtype by itself.
    if arguments.int8_cache or arguments.device != "vulkan":
        dtype = torch.int8 if arguments.int8_cache else None
        options[cache_name(model)] = gpuops.hf.make_cache(model, 1, positions, dtype=dtype)
    prompt = prompt.to(arguments.device)
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=arguments.tokens,
        streamer=streamer,
        return_dict_in_generate=True,
        **options,
    )


def cache_name(model: Any) -> str:
    """Newer releases of transformers have renamed past_key_values."""
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return "cache" if is_renamed else "past_key_values"


def questions(arguments: argparse.Namespace) -> Iterator[str]:
    yield arguments.prompt
    while arguments.chat:
        print("\n> ", end="", flush=True)
        if not (line := sys.stdin.readline().strip()):
            return
        yield line


def converse(arguments: argparse.Namespace) -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(arguments.model), load(arguments)
    kernels_on = gpuops.current_device().name
    print(f"{arguments.model}; {arguments.device} tensors; kernels on {kernels_on}\n")
    messages = []
    for question in questions(arguments):
        messages.append({"role": "user", "content": question})
        prompt, streamer = encode(tokenizer, messages, arguments.raw), TimedStreamer(tokenizer)
        output = reply(model, prompt, streamer, arguments)
        answer = tokenizer.decode(output.sequences[0, prompt.numel() :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": str(answer)})
    print()
    report_speed(streamer.times, prompt.numel())
    report_memory(model, output[cache_name(model)])


def report_speed(times: list[float], prompt_tokens: int) -> None:
    print(f"Prompt: {prompt_tokens} tokens in {times[1] - times[0]:.2f} s")
    # The first step after the prompt may compile kernels.
    steps = times[2:] if len(times) > 3 else times[1:]
    rate = f", {(len(steps) - 1) / (steps[-1] - steps[0]):.1f} a second" if len(steps) > 1 else ""
    print(f"Output: {len(times) - 1} tokens{rate}")


def tensors_of(layer: Any) -> Any:
    """A layer of `make_cache`'s has a store, and its keys and values are only copies."""
    return layer.store.buffers() if hasattr(layer, "store") else (layer.keys, layer.values)


def report_memory(model: Any, cache: Any) -> None:
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    cached = sum(tensor.nbytes for layer in cache.layers for tensor in tensors_of(layer))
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
    width = parser.add_mutually_exclusive_group().add_argument
    width("--int8", action="store_true", help="quantize the linear layers, the head too")
    width("--int4", action="store_true", help="the same in 4 bits, but with the head in 8")
    add("--int8-cache", action="store_true", help="quantize the keys and values")
    add("--tokens", type=int, default=100, help="the most tokens to generate (%(default)s)")
    add("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add(
        "--chat", action="store_true", help="go on with the lines that you type, until an empty one"
    )
    add("--device", choices=["vulkan", "cpu", "cuda"], default="vulkan", help="torch's device")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    return parser


def main(command_line: list[str] | None = None) -> None:
    parser = make_parser()
    arguments = parser.parse_args(command_line)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --device vulkan runs on any GPU")
    if arguments.tokens < 1 or not arguments.temperature >= 0:
        parser.error("--tokens must be 1 or more, and --temperature 0 or more")
    try:
        converse(arguments)
    except (OSError, ValueError, TypeError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
