"""Pretrained vision and speech models, which these tests download, against the CPU."""

import wave

import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from matplotlib import cbook, image
from paths import FIXTURES

# espeak-ng says "Hello, how are you today?", at 16 kHz.
SPEECH = FIXTURES / "synthetic_speech.wav"


def portrait(device):
    """Matplotlib's photograph of Grace Hopper, resized on the device, and its mirror image."""
    pixels = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    x = pixels.to(device).permute(2, 0, 1)[None] / 255
    x = F.interpolate(x, (224, 224), mode="bicubic", antialias=True)
    return (torch.cat([x, x.flip(-1)]) - 0.45) / 0.25


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
@torch.no_grad()
def test_a_classifier_gives_the_cpus_classes(name):
    model = tf.AutoModelForImageClassification.from_pretrained(name)
    expected = model(portrait("cpu")).logits
    found = model.to("vulkan")(portrait("vulkan")).logits.cpu()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-4)
    assert torch.equal(found.topk(5).indices, expected.topk(5).indices)
    with torch.autocast("vulkan", torch.bfloat16):
        assert torch.equal(model(portrait("vulkan")).logits.argmax(1).cpu(), expected.argmax(1))


def test_whisper_transcribes_as_on_the_cpu(recwarn):
    with wave.open(str(SPEECH)) as file:
        samples = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16)
    processor = tf.AutoProcessor.from_pretrained("openai/whisper-tiny")
    model = tf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    inputs = processor((samples / 2**15).numpy(), sampling_rate=16000, return_tensors="pt")
    texts = [
        processor.batch_decode(model.to(device).generate(**inputs.to(device), language="en"))[0]
        for device in ("cpu", "vulkan", "vulkan")
    ]
    assert len(set(texts)) == 1 and "how are you today" in texts[0]
