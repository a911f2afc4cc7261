"""A rank's script that knows nothing of gpuops, and starts children of its own."""

import os

import torch


def sum_on_the_accelerator(rows):
    total = torch.tensor(rows, device=torch.accelerator.current_accelerator()).sum()
    return str(total.device), total.item()


if __name__ == "__main__":
    rank = int(os.environ["LOCAL_RANK"])
    expected = f"vulkan:{rank}", 6
    assert sum_on_the_accelerator([1, 2, 3]) == expected
    workers = {"batch_size": 3, "num_workers": 1}
    spawned = torch.utils.data.DataLoader(
        [1, 2, 3], collate_fn=sum_on_the_accelerator, multiprocessing_context="spawn", **workers
    )
    assert [tuple(batch) for batch in spawned] == [expected]
    forked = torch.utils.data.DataLoader(
        [1, 2, 3], pin_memory=True, multiprocessing_context="fork", **workers
    )
    assert [batch.to("vulkan").sum().item() for batch in forked] == [6]
    print(f"rank {rank} passed")
