"""The choice of memory types on described devices."""

import pytest

LOCAL, VISIBLE, COHERENT, CACHED, AMD_UNCACHED = 1, 2, 4, 8, 0xC0
MAPPED = VISIBLE | COHERENT
MIB = 2**20


@pytest.fixture
def choose(planner):
    """Takes the heaps in MiB, and each type's flags and heap. Each choice is a list of types."""

    def plan(name, heaps, types):
        facts = {f"heap{i}": size for i, size in enumerate(heaps)}
        for i, (flags, heap) in enumerate(types):
            facts |= {f"flags{i}": flags, f"heap_of{i}": heap}
        chosen = planner("memory", name, **facts)
        for purpose in ("video", "resident", "host", "staging"):
            setattr(chosen, purpose, [int(i) for i in getattr(chosen, purpose).split(",")[:-1]])
        return chosen

    return plan


def test_with_resizable_bar_resident_tensors_are_in_video_memory(choose):
    types = [(LOCAL, 0), (MAPPED, 1), (LOCAL | MAPPED, 0), (MAPPED | CACHED, 1)]
    chosen = choose("rdna3", [24000, 16000], types)
    assert (chosen.video, chosen.resident, chosen.host, chosen.staging) == ([0], [2], [3], [3])
    assert chosen.mapped_video and not chosen.reads_resident_quickly
    assert chosen.memory_bytes == 24000 * MIB


def test_without_resizable_bar_the_small_window_is_left_alone(choose):
    types = [(LOCAL, 0), (MAPPED, 1), (LOCAL | MAPPED, 2), (MAPPED | CACHED, 1)]
    chosen = choose("rdna3", [7936, 16000, 256], types)
    assert (chosen.video, chosen.resident, chosen.host, chosen.staging) == ([0], [3], [3], [3])
    assert not chosen.mapped_video and chosen.memory_bytes == 7936 * MIB


def test_an_apu_is_not_held_to_its_carve_out(choose):
    types = [(LOCAL, 0), (MAPPED, 1), (LOCAL | MAPPED, 0), (MAPPED | CACHED, 1)]
    chosen = choose("renoir", [256, 5120], types)
    assert chosen.memory_bytes == (256 + 5120) * MIB
    assert [types[i][1] for i in chosen.video] == [0, 1]
    assert chosen.resident == [3, 2] and chosen.reads_resident_quickly


def test_without_a_cached_coherent_type_only_staging_is_incoherent(choose):
    types = [(LOCAL, 0), (LOCAL | MAPPED, 0), (LOCAL | VISIBLE | CACHED, 0)]
    chosen = choose("lunar-lake", [16000], types)
    assert (chosen.video, chosen.resident, chosen.host, chosen.staging) == ([0], [1], [1], [2])
    assert not chosen.reads_resident_quickly


def test_types_that_need_a_feature_are_passed_over(choose):
    types = [(MAPPED | CACHED | AMD_UNCACHED, 1), (LOCAL, 0), (MAPPED, 1)]
    chosen = choose("rdna3", [8000, 16000], types)
    assert chosen.host == chosen.staging == [2]
