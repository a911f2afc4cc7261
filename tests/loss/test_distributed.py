"""process_group, DDP and FSDP2, on real processes that talk through gloo on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from paths import SUPPORT
from placement import PLACEMENTS, run_python

import gpuops


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize("ranks", [2, 3])
def test_under_torchrun(ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TEST_PLACEMENTS": ",".join(PLACEMENTS)}
    environment.pop("GPUOPS_DEVICE", None)
    worker = SUPPORT / "distributed_worker.py"
    result = subprocess.run(
        [*launcher, *address, worker], env=environment, capture_output=True, text=True, timeout=280
    )
    assert result.returncode == 0, result.stderr
    assert all(f"rank {rank} passed" in result.stdout for rank in range(ranks))


def test_local_rank_spreads_over_equal_devices(tmp_path):
    # A second manifest for the same driver makes the loader list its devices twice.
    environment = {"GPUOPS_DEVICE": None}
    for variable in ("VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES"):
        if Path(manifest := os.environ.get(variable, "")).is_file():
            (tmp_path / "twin.json").write_text(Path(manifest).read_text())
            environment[variable] = f"{manifest}:{tmp_path / 'twin.json'}"
    code = f"""
        import gpuops
        peers = [d.index for d in gpuops.devices() if d.kind == {gpuops.current_device().kind!r}]
        assert gpuops.current_device().index == peers[1 % len(peers)]
        print(len(peers))
    """
    result = run_python(code, LOCAL_RANK="1", **environment)
    assert result.returncode == 0, result.stderr
    # Lavapipe keeps no list of its devices, so the twin is sure to count.
    has_twin = len(environment) > 1 and gpuops.current_device().kind == "software"
    assert int(result.stdout) >= 1 + has_twin
