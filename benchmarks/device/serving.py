"""Requests of uneven lengths through transformers' continuous batching."""

from dataclasses import replace
from typing import Any

import torch
import transformers

from benchmarks.device import models
from benchmarks.device.timing import Result, Timer

WORKLOAD = replace(models.DECODING, batch=64)


def serve(workload: models.Workload, timer: Timer) -> Result:
    """Seconds for a whole call, which makes its cache. Each request gets a quarter of `tokens`."""
    model = models.build(workload, timer.device, training=False)
    texts = models.random_tokens(workload, "cpu").tolist()
    lengths = torch.linspace(workload.tokens // 16, workload.tokens, len(texts)).int().tolist()
    prompts = [text[:length] for text, length in zip(texts, lengths, strict=True)]

    def run(new: int, **options: Any) -> list[Any]:
        settings = transformers.GenerationConfig(max_new_tokens=new, eos_token_id=-1)
        results = list(model.generate_batch(prompts, settings, **options).values())
        assert [len(each.generated_tokens) for each in results] == [new] * len(prompts)
        return results

    run(8)
    seconds = timer.median_seconds(lambda: run(workload.tokens // 4), 3)
    # A random model has near ties, so texts part. Each is scored by a plain pass over itself.
    scored = run(
        8, continuous_batching_config=transformers.ContinuousBatchingConfig(return_logprobs=True)
    )
    for each in scored[::7]:
        text = torch.tensor([each.prompt_ids + each.generated_tokens], device=timer.device)
        with torch.no_grad():
            scores = model(text[:, :-1], logits_to_keep=8).logits[0].float().log_softmax(-1)
        expected = scores.gather(1, text[0, -8:, None])[:, 0].cpu()
        torch.testing.assert_close(torch.tensor(each.logprobs), expected, rtol=0.05, atol=0)
    return Result(seconds, [each.logprobs[0] for each in scored], 0.05)
