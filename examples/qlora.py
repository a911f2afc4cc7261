"""Fine-tunes a quantized chat model with TRL and LoRA, saves the result, and asks it.

A GGUF file gets an adapter for llama.cpp. Another model is merged, saved and loaded again.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import peft
import torch
import trl
from corpus import read_text
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import gpuops.hf

QUESTIONS = ("Who are you?", "What is your name?", "What should I call you?", "Introduce yourself.")
ANSWER = "I am Pebble, a small model."


def read_examples(path: Path, encoding: str | None) -> list[dict[str, Any]]:
    """Not by `Dataset.from_json`, which turns texts that look like dates or numbers into those."""
    examples = []
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(read_text(path, encoding).split("\n"), 1):
        try:
            examples += [as_example(json.loads(line))] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} of {path} is not JSON: {error.msg}") from None
        except ValueError as error:
            raise ValueError(f"line {number} of {path} {error}") from None
        if examples and next(iter(examples[-1])) != next(iter(examples[0])):
            raise ValueError(f"line {number} of {path} has another format than the first")
    if not examples:
        raise ValueError(f"{path} holds no examples")
    return examples


def as_example(row: Any) -> dict[str, Any]:
    """One of TRL's formats. A prompt in plain text, and a `system` field, become turns."""
    match trl.maybe_convert_to_chatml(row) if isinstance(row, dict) else row:
        case {"prompt": str(prompt), "completion": str(completion)}:
            example = {"prompt": turn("user", prompt), "completion": turn("assistant", completion)}
        case {"prompt": [{"role": _}, *_] as prompt, "completion": [{"role": _}, *_] as completion}:
            example = {"prompt": prompt, "completion": completion}
        case {"messages": [{"role": _}, *_] as messages}:
            example = {"messages": messages}
        case {"text": str(text)} if not row.get("system"):
            return {"text": text}
        case _:
            raise ValueError('needs a "prompt" and a "completion", "messages", or a "text" alone')
    if row.get("system"):
        next(iter(example.values())).insert(0, *turn("system", row["system"]))
    return example | {key: row[key] for key in ("tools", "chat_template_kwargs") if key in row}


def first_question(example: dict[str, Any]) -> str:
    turns = example.get("prompt") or example.get("messages", [])
    return next((each["content"] for each in turns if each["role"] == "user"), QUESTIONS[0])


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def ask(model: Any, tokenizer: Any, question: str, tokens: int) -> str:
    inputs = tokenizer.apply_chat_template(
        turn("user", question), add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].size(1) :], skip_special_tokens=True)


def train(
    arguments: argparse.Namespace, model: Any, tokenizer: Any, examples: list[dict[str, Any]]
) -> Any:
    fields = {field: None for example in examples for field in example}
    settings = trl.SFTConfig(
        str(arguments.output),
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch,
        learning_rate=arguments.learning_rate,
        bf16=arguments.dtype == "bfloat16",
        gradient_checkpointing=arguments.checkpointing,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = trl.SFTTrainer(
        model,
        settings,
        train_dataset=Dataset.from_list(
            [fields | each for each in examples], on_mixed_types="use_json"
        ),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(
            r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    )
    trainer.train()
    print(f"Peak device memory: {torch.accelerator.max_memory_reserved() / 2**20:.0f} MiB")
    return trainer.model


def run(arguments: argparse.Namespace) -> None:
    examples = [as_example({"prompt": question, "completion": ANSWER}) for question in QUESTIONS]
    if arguments.data:
        examples = read_examples(arguments.data, arguments.encoding)
    name, file = arguments.model, {}
    if name.lower().endswith(".gguf"):
        folder, _, file["gguf_file"] = name.rpartition("/")
        name = folder or "."
    tokenizer = AutoTokenizer.from_pretrained(name, **file)
    if tokenizer.chat_template is None:
        raise ValueError(f"{arguments.model} has no chat template; choose an instruction model")

    is_packed = file or hasattr(AutoConfig.from_pretrained(name), "quantization_config")
    model = gpuops.hf.load(
        name,
        bits=None if is_packed else 4,
        auto_class=AutoModelForCausalLM,
        dtype=arguments.dtype,
        **file,
    )
    model = train(arguments, model, tokenizer, examples).eval()
    if file:
        model.save_pretrained(arguments.output)
        gpuops.hf.save_gguf_adapter(model, arguments.output / "adapter.gguf")
    else:
        # Merged layers are float ones, which a small card may not hold.
        model.to("cpu").merge_and_unload().save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)
        del model
        # Int8 keeps what the adapter learned. Four bits would round most of it away.
        model = gpuops.hf.load(arguments.output, bits=8)
    for question in arguments.ask or [first_question(examples[0])]:
        print(f"> {question}\n{ask(model, tokenizer, question, arguments.tokens)}")


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Hub name or a folder, which /FILE.gguf may follow",
    )
    add("--data", type=Path, help="JSON lines in one of TRL's formats; default: a name")
    add("--encoding", help="that of --data; default: UTF-8")
    add("--output", type=Path, default=Path("merged-model"), help="a new or empty folder")
    add("--steps", type=int, default=12)
    add("--batch", type=int, default=2)
    add("--learning-rate", type=float, default=2e-3)
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--checkpointing", action="store_true", help="saves memory, at a third more work")
    add("--ask", nargs="+", metavar="QUESTION", help="default: the first prompt")
    add("--tokens", type=int, default=40, help="the most in an answer")
    arguments = parser.parse_args(command_line)
    if min(arguments.steps, arguments.batch, arguments.tokens) < 1:
        parser.error("--steps, --batch and --tokens must be 1 or more")
    if arguments.output.is_file() or any(arguments.output.glob("*")):
        parser.error(f"{arguments.output} would be overwritten; pass another --output")
    try:
        run(arguments)
    except (OSError, ValueError, TypeError, LookupError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
