"""The cases of `python -m gpuops`, on the device's tensors."""

import pytest

from gpuops._selfcheck import CASES


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.model_size])
def test_each_case_passes(name):
    assert [fault for each in CASES[name].run("vulkan")() for fault in each.faults()] == []
