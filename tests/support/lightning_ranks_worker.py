"""A rank of a Lightning script that names no device. Each rank gets half of every batch."""

import lightning
import torch

ROWS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


class Squares(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, rows):
        return self.layer(rows).square().mean()

    def training_step(self, rows):
        assert rows.device == torch.device("vulkan", self.local_rank)
        loss = self(rows)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


expected = Squares()
expected(ROWS).backward()
expected.configure_optimizers().step()
loader = torch.utils.data.DataLoader(ROWS, batch_size=4)

fitted = Squares()
trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(fitted, loader)
torch.testing.assert_close(fitted.state_dict(), expected.state_dict())

fabric, module = lightning.Fabric(), Squares()
fabric.launch()
model, optimizer = fabric.setup(module, module.configure_optimizers())
[rows] = fabric.setup_dataloaders(loader)
assert rows.device == torch.device("vulkan", fabric.local_rank)
fabric.backward(model(rows))
optimizer.step()
torch.testing.assert_close(module.state_dict(), expected.state_dict(), check_device=False)
print(f"rank {fabric.global_rank} passed")
