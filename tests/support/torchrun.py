"""Starts real ranks that talk through gloo on loopback."""

import os
import socket
import subprocess
import sys

from paths import SUPPORT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def assert_every_rank_passes(worker, ranks, *arguments, **variables):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
    environment.pop("GPUOPS_DEVICE", None)
    environment.pop("ACCELERATE_TORCH_DEVICE", None)
    command = [*launcher, *address, SUPPORT / worker, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    assert all(f"rank {rank} passed" in result.stdout for rank in range(ranks))
