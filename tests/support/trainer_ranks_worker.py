"""Run by test_ranks.py under torchrun: two ranks of the Trainer, against one loop on the CPU."""

import sys

import accelerate
import torch
import torch.distributed as dist
import transformers
from hf_models import tiny_model
from torch.testing import assert_close

import gpuops.device  # noqa: F401
from gpuops import hf

TOKENS = torch.arange(8 * 7).view(8, 7) ** 2 % 60 + 3


def new_model():
    torch.manual_seed(0)
    return tiny_model()


def trained_alone():
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def trained_together(model, resume=None, **options):
    """A step takes all the rows, so their order does not matter."""
    arguments = transformers.TrainingArguments(
        sys.argv[1],
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=2,
        disable_tqdm=True,
        **options,
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train(resume)
    both = [None, None]
    dist.all_gather_object(both, {name: each.cpu() for name, each in model.state_dict().items()})
    assert_close(*both, rtol=0, atol=0)
    assert_close(both[0], trained_alone())
    loss = model(TOKENS.to(model.device), labels=TOKENS).loss.item()
    assert_close(trainer.evaluate()["eval_loss"], loss, rtol=1e-5, atol=0)
    assert model.device.index in (None, dist.get_rank())
    return model.device.type


def main():
    accelerator = accelerate.Accelerator()
    assert accelerator.device.type == "vulkan" and accelerator.num_processes == 2
    assert trained_together(new_model()) == "cpu"
    assert trained_together(new_model().to("vulkan:0")) == "vulkan"
    hf.use_vulkan()
    assert trained_together(hf.optimize(new_model())) == "vulkan"
    assert trained_together(new_model(), resume=f"{sys.argv[1]}/checkpoint-2") == "vulkan"
    assert trained_together(new_model(), use_cpu=True) == "cpu"
    print(f"rank {dist.get_rank()} passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
