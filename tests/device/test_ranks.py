"""Collectives, DDP, FSDP2, process_group and the Trainer on two ranks of device tensors."""

from torchrun import assert_every_rank_passes
from two_devices import environment_with_two_devices


def test_torch_distributed():
    assert_every_rank_passes("device_ranks_worker.py", 2)


def test_the_trainer_ends_as_one_rank_would_with_a_gpu_for_each(tmp_path):
    environment = environment_with_two_devices(tmp_path)
    assert_every_rank_passes("trainer_ranks_worker.py", 2, str(tmp_path), **environment)
