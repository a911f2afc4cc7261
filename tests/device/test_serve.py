"""A real `transformers serve` on loopback, against the same model on the CPU."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from commands import saved, serving
from hf_models import tiny_model
from paths import SUPPORT

from gpuops import hf

openai = pytest.importorskip("openai", reason="scripts/test-transformers installs it")
WATCHED = [SUPPORT / "watched_transformers.py"]


class Chat:
    def __init__(self, address, folder, reference):
        alone = {"Connection": "close"}  # the server ends a connection on which a request failed
        self.client = openai.OpenAI(
            base_url=address, api_key="none", max_retries=0, default_headers=alone
        )
        self.folder, self.reference = folder, reference
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def send(self, tokens, count, **options):
        messages = [{"role": "user", "content": " ".join(map(str, tokens))}]
        options = {"model": self.folder, "max_tokens": count, "temperature": 0} | options
        return self.client.chat.completions.create(messages=messages, **options)

    def answer(self, tokens, count, stream):
        if not stream:
            return self.send(tokens, count).choices[0].message.content
        chunks = self.send(tokens, count, stream=True)
        return "".join(each.delta.content or "" for chunk in chunks for each in chunk.choices)

    def expected(self, tokens, count):
        prompt = torch.tensor([tokens])
        options = {"attention_mask": torch.ones_like(prompt), "do_sample": False}
        text = self.reference.generate(prompt, max_new_tokens=count, **options)
        return self.tokenizer.decode(text[0, len(tokens) :], skip_special_tokens=True)


def test_a_quantized_checkpoint_is_served(tmp_path):
    model = hf.quantize(tiny_model(hidden_size=64, intermediate_size=64))
    folder, log = saved(model, tmp_path), tmp_path / "log"
    with serving(WATCHED, folder, log) as address:
        chat = Chat(address, folder, hf.dequantize(model))
        answers = [chat.answer([4, 9, 5, 7], 5, stream) for stream in (False, True)]
    assert set(re.findall(r"a layer ran on (cpu|cuda|vulkan)", log.read_text())) == {"vulkan"}
    assert answers == [chat.expected([4, 9, 5, 7], 5)] * 2 and answers[0]


def test_batched_requests_give_the_text_of_single_ones_whatever_the_others_do(tmp_path):
    model = tiny_model(max_position_embeddings=512).eval()
    # The server sets only those of a request's settings that the model has.
    model.generation_config.update(do_sample=True, temperature=0.7, top_k=20, top_p=0.9)
    folder, log = saved(model, tmp_path), tmp_path / "log"
    # Digits of the special tokens would split a longer number.
    prompts = [torch.randint(4, 10, (n,)).tolist() for n in (1, 300, 5, 40, 2, 17, 90, 3)]
    program = ["-c", "from transformers.cli.transformers import main; main()"]

    def abandon():
        with chat.send(prompts[0], 400, stream=True) as chunks:
            next(iter(chunks))

    def misbehave():
        huge = {"generation_config": json.dumps({"top_k": 2**40})}
        with pytest.raises(openai.BadRequestError):
            chat.send([5] * 600, 4)
        for settings in {"temperature": 1e-45}, {"temperature": 1, "extra_body": huge}:
            with pytest.raises(openai.APIStatusError):
                chat.send([5, 6], 4, **settings)

    with serving(program, folder, log, "--continuous-batching", "--device=vulkan") as address:
        chat = Chat(address, folder, model)
        for _ in range(2):
            with ThreadPoolExecutor(len(prompts) + 2) as pool:
                others = [pool.submit(abandon), pool.submit(misbehave)]
                answers = [pool.submit(chat.answer, p, 30, i % 2) for i, p in enumerate(prompts)]
            assert [each.result() for each in answers] == [chat.expected(p, 30) for p in prompts]
            assert [each.result() for each in others] == [None, None]
    assert "gpuops: " not in log.read_text()
