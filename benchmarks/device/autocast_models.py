"""Training steps of image models and BERT under bfloat16 autocast, with the same weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from benchmarks.device.models import measure_steps
from benchmarks.device.timing import Result, Timer

# A model, a batch, and the loss of those once they are placed.
Workload = tuple[Any, Tensor, Callable[[Any, Tensor], Tensor]]


def classifier(config: Any, small: bool) -> Workload:
    config.num_labels = 1000
    model = transformers.AutoModelForImageClassification.from_config(config)
    images = torch.randn((4, 3, 32, 32) if small else (64, 3, 224, 224))
    return model, images, lambda f, x: f(x, labels=torch.arange(len(x), device=x.device)).loss


def resnet(small: bool) -> Workload:
    sizes: dict[str, Any] = {"embedding_size": 8, "hidden_sizes": [32, 64], "depths": [1, 1]}
    return classifier(transformers.ResNetConfig(**sizes if small else {}), small)


def vit(small: bool) -> Workload:
    sizes: dict[str, Any] = {"hidden_size": 96, "num_hidden_layers": 1, "image_size": 32}
    return classifier(transformers.ViTConfig(**sizes if small else {}), small)


def unet(small: bool) -> Workload:
    import diffusers

    kind: Any = diffusers.UNet2DModel
    model = kind(block_out_channels=(32,) * 4 if small else (128, 256, 384, 512))
    images = torch.randn((2, 3, 8, 8) if small else (16, 3, 64, 64))

    def loss_of(model: Any, x: Tensor) -> Tensor:
        return F.mse_loss(model(x, torch.arange(len(x), device=x.device) * 60).sample, x)

    return model, images, loss_of


def bert(small: bool) -> Workload:
    sizes: dict[str, Any] = {"hidden_size": 96, "num_hidden_layers": 1, "vocab_size": 256}
    config = transformers.BertConfig(**sizes if small else {})
    tokens = torch.randint(config.vocab_size, (2, 32) if small else (64, 256))
    return (
        transformers.BertForSequenceClassification(config),
        tokens,
        lambda f, x: f(x, labels=torch.zeros_like(x[:, 0])).loss,
    )


TRAINING = {
    "ResNet-50": (resnet, torch.contiguous_format),
    "ResNet-50, channels last": (resnet, torch.channels_last),
    "UNet": (unet, torch.contiguous_format),
    "ViT-B/16": (vit, torch.contiguous_format),
    "BERT-base": (bert, torch.contiguous_format),
}


def train(name: str, small: bool, compiled: bool, timer: Timer) -> Result:
    make, layout = TRAINING[name]
    torch.manual_seed(0)
    model, batch, loss_of = make(small)
    model.train().to(timer.device, memory_format=layout)
    batch = batch.to(timer.device, memory_format=layout)
    call = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> Tensor:
        with torch.autocast(timer.device, torch.bfloat16):
            loss: Any = loss_of(call, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return torch.detach(loss)

    return measure_steps(step, timer)
