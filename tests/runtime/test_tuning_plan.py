"""What gpuops trusts of each vendor's devices and drivers."""

import pytest
from described_devices import (
    AMD_WINDOWS,
    AMDVLK,
    DEVICES,
    INTEGRATED,
    MOLTENVK,
    NVIDIA,
    NVK,
    RADV,
    each_device,
)


@pytest.mark.parametrize(
    ("name", "changes", "used"),
    [
        ("hopper", {}, True),
        ("hopper", {"full_subgroups": 0}, False),
        ("rdna3", {}, True),
        ("rdna3", {"kind": INTEGRATED}, True),
        ("rdna3", {"driver_id": AMD_WINDOWS}, True),
        # RDNA2, for which AMD's own drivers list matrices that it lacks.
        ("rdna3", {"driver_id": AMD_WINDOWS, "mixed_sign_dot": 0}, False),
        ("rdna3", {"driver_id": AMDVLK, "mixed_sign_dot": 0}, False),
        ("rdna3", {"driver_id": AMD_WINDOWS, "kind": INTEGRATED}, False),
        ("arc", {}, False),
        ("lunar-lake", {}, True),
        ("lavapipe", {}, True),
        ("lavapipe", {"subgroup_size": 16}, False),
    ],
)
def test_listed_matrices_are_used_where_they_work(planner, name, changes, used):
    assert planner("traits", name, **changes).cooperative_matrix == used


@each_device
def test_quick_rounding_is_trusted_on_nvidia_s_own_driver_alone(planner, name):
    assert planner("traits", name).native_half == (DEVICES[name]["vendor"] == NVIDIA)


def test_mesa_on_an_nvidia_card_is_not_taken_for_nvidia_s_driver(planner):
    traits = planner("traits", "hopper", driver_id=NVK)
    assert traits.cooperative_matrix and not traits.cooperative_matrix2 and not traits.native_half


@pytest.mark.parametrize(("name", "lanes"), [("iris-xe", 8), ("lunar-lake", 16), ("rdna3", 64)])
def test_intel_takes_its_narrowest_subgroups(planner, name, lanes):
    assert planner("traits", name).subgroup_size == lanes


@pytest.mark.parametrize(
    ("name", "changes", "kept"),
    [
        ("rdna3", {"other_driver": AMDVLK}, "0,"),
        ("rdna3", {"driver_id": AMDVLK, "other_driver": RADV}, "1,"),
        ("rdna3", {"other_driver": AMDVLK, "other_uuid": 1}, "0,1,"),
        ("rdna3", {"other_driver": RADV}, "0,1,"),
        ("hopper", {"other_driver": NVK}, "0,"),
        ("lavapipe", {"other_driver": RADV}, "0,1,"),
    ],
)
def test_a_gpu_that_two_drivers_list_counts_once(planner, name, changes, kept):
    assert planner("distinct", name, **changes).kept == kept


def test_precise_is_costly_under_moltenvk_alone(planner):
    assert planner("traits", "m1", driver_id=MOLTENVK).costly_precise
    assert not planner("traits", "m1").costly_precise
