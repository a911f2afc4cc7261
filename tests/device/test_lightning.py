"""Lightning's Trainer and Fabric on the device, under both of their names, against the CPU."""

import functools
import importlib
import pickle

import pytest
import torch
from torchrun import assert_every_rank_passes
from two_devices import environment_with_two_devices

pytest.importorskip("lightning", reason="scripts/test-transformers installs it")
TRAINERS = ["lightning.pytorch", "pytorch_lightning"]
FABRICS = ["lightning.fabric", "lightning_fabric"]
# The results' type, and how far the losses may be from those in float32.
PRECISIONS = {
    "32-true": (torch.float32, 1e-5),
    "bf16-mixed": (torch.bfloat16, 1e-2),
    "16-mixed": (torch.float16, 2e-3),
}


@pytest.fixture(autouse=True)
def not_the_default(monkeypatch):
    monkeypatch.delenv("ACCELERATE_TORCH_DEVICE", raising=False)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.GELU(), torch.nn.Linear(16, 3))


def batches():
    rows = torch.randn(12, 6, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader([(row, row[:3].argmax()) for row in rows], batch_size=4)


@functools.cache
def module_class(package):
    class Classifier(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.losses, self.seen = network(), [], set()

        def training_step(self, batch):
            logits = self.network(batch[0])
            loss = torch.nn.functional.cross_entropy(logits, batch[1])
            self.log("loss", loss, on_epoch=True)
            self.losses.append(loss.item())
            self.seen.add((logits.device.type, logits.dtype))
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=2e-2)

    return Classifier


def fit(package, folder, epochs=2, checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = importlib.import_module(package).Trainer(
        default_root_dir=folder, max_epochs=epochs, gradient_clip_val=0.5, **quiet, **options
    )
    module = module_class(package)()
    trainer.fit(module, batches(), ckpt_path=checkpoint)
    return trainer, module


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("package", TRAINERS)
def test_a_fit_follows_the_cpus_losses_and_resumes(package, precision, tmp_path):
    dtype, tolerance = PRECISIONS[precision]
    options = {"accelerator": "vulkan", "devices": 1, "precision": precision}
    _, expected = fit(package, tmp_path / "cpu", accelerator="cpu")
    trainer, unbroken = fit(package, tmp_path / "unbroken", **options)
    assert unbroken.seen == {("vulkan", dtype)} and expected.seen == {("cpu", torch.float32)}
    assert unbroken.losses == pytest.approx(expected.losses, rel=tolerance)
    if precision == "16-mixed":
        assert trainer.precision_plugin.scaler.state_dict()["_growth_tracker"] == 6

    saved = fit(package, tmp_path, 1, **options)[0].checkpoint_callback.best_model_path
    _, resumed = fit(package, tmp_path, checkpoint=saved, **options)
    assert resumed.losses == unbroken.losses[3:]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert module_class(package).load_from_checkpoint(saved).device.type == "vulkan"


def train_in_fabric(package, steps, load=None, save=None, **options):
    fabric, model = importlib.import_module(package).Fabric(**options), network()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=2e-2))
    state, losses, seen = {"model": model, "optimizer": optimizer}, [], set()
    model.module.register_forward_hook(lambda *call: seen.add((call[2].device.type, call[2].dtype)))
    if load:
        fabric.load(load, state)
    for inputs, targets in list(fabric.setup_dataloaders(batches()))[steps]:
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if save:
        fabric.save(save, state)
    return losses, seen


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("package", FABRICS)
def test_fabric_follows_the_cpus_losses_and_resumes(package, precision, tmp_path):
    dtype, tolerance = PRECISIONS[precision]
    options = {"accelerator": "vulkan", "devices": 1, "precision": precision}
    expected, _ = train_in_fabric(package, slice(3), accelerator="cpu")
    first, seen = train_in_fabric(package, slice(1), save=tmp_path / "state", **options)
    rest, _ = train_in_fabric(package, slice(1, 3), load=tmp_path / "state", **options)
    assert seen == {("vulkan", dtype)}
    assert first + rest == pytest.approx(expected, rel=tolerance)


def strategy_of(package, **options):
    module = importlib.import_module(package)
    return (module.Trainer if package in TRAINERS else module.Fabric)(**options).strategy


@pytest.mark.parametrize("package", TRAINERS + FABRICS)
def test_it_is_chosen_only_as_the_default_and_the_cpu_still_can_be(package, monkeypatch):
    assert strategy_of(package, devices=1).root_device.type != "vulkan"
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "vulkan")
    for accelerator, expected in ("auto", "vulkan"), ("gpu", "vulkan"), ("cpu", "cpu"):
        assert strategy_of(package, accelerator=accelerator, devices=1).root_device.type == expected
    accelerator = strategy_of(package, devices="0,").accelerator
    assert type(pickle.loads(pickle.dumps(accelerator))) is type(accelerator)


@pytest.mark.parametrize("devices", [99, [99], [0, 0], -2])
def test_devices_that_are_not_there_are_refused(devices):
    with pytest.raises(ValueError, match="does not fit the vulkan devices"):
        strategy_of("lightning.pytorch", accelerator="vulkan", devices=devices)


def test_two_ranks_end_with_the_weights_of_one_on_the_cpu(tmp_path):
    devices = environment_with_two_devices(tmp_path)
    assert_every_rank_passes("lightning_ranks_worker.py", 2, GPUOPS_AUTOLOAD="1", **devices)
