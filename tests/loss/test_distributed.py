"""process_group, DDP and FSDP2, on real processes that talk through gloo on loopback."""

import os
from pathlib import Path

import pytest
from placement import PLACEMENTS, run_python
from torchrun import assert_every_rank_passes

import gpuops


@pytest.mark.parametrize("ranks", [2, 3])
def test_under_torchrun(ranks):
    assert_every_rank_passes("distributed_worker.py", ranks, TEST_PLACEMENTS=",".join(PLACEMENTS))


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
