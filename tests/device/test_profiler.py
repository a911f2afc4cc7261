"""torch.profiler shows the device's kernels and memory."""

import gc
import itertools
import json
import threading

import pytest
import torch
from faulty_driver import FaultyDriver, faults
from placement import call_in_new_process
from torch.profiler import DeviceType, ProfilerActivity, profile, record_function, schedule

import gpuops

BOTH = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]
MIB = 2**20

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")


@pytest.fixture
def x():
    return torch.randn(256, 256).to("vulkan")


def kernels(profiler):
    found = [each for each in profiler.events() if each.device_type == DeviceType.PrivateUse1]
    return sorted(found, key=lambda each: each.time_range.start)


def kernel_names(profiler):
    return [each.name for each in kernels(profiler)]


def rows(profiler):
    return {row.key: row for row in profiler.key_averages()}


def trace_events(profiler, folder):
    profiler.export_chrome_trace(str(folder / "trace.json"))
    return json.loads((folder / "trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize("activities", [None, BOTH], ids=["default", "named"])
def test_each_op_has_the_time_of_its_kernels(x, activities):
    with (
        gpuops.profile() as own,
        profile(activities=activities) as profiler,
        record_function("both"),
    ):
        x.sin()
        x.sum()
    assert kernel_names(profiler) == [each.name for each in own.kernels]
    times = [each.gpu_us for each in own.kernels]
    assert min(times) > 0
    # torch keeps whole nanoseconds.
    assert [each.device_time for each in kernels(profiler)] == pytest.approx(times, abs=1e-3)
    found = rows(profiler)
    assert found["aten::sin"].device_time_total == pytest.approx(times[0], abs=1e-3)
    assert found["aten::sum"].device_time_total == pytest.approx(sum(times[1:]), abs=1e-2)
    assert found["both"].device_time_total == pytest.approx(own.gpu_us, abs=1e-2)
    assert found["both"].self_device_time_total == pytest.approx(0)


def test_the_table_has_the_devices_columns(x):
    with profile(activities=BOTH, profile_memory=True) as profiler:
        kept = x.sin()
    table = profiler.key_averages().table(sort_by="self_device_time_total")
    for text in "Self VULKAN time total", "VULKAN Mem", "aten::sin", "map_reals":
        assert text in table
    assert rows(profiler)["aten::sin"].device_memory_usage == kept.nbytes


def test_either_activity_alone(x):
    with profile(activities=[ProfilerActivity.CPU]) as host:
        x.sin()
    assert "aten::sin" in rows(host) and not kernels(host)
    with profile(activities=[ProfilerActivity.PrivateUse1]) as device:
        x.sin()
    assert "aten::sin" not in rows(device) and kernel_names(device) == ["map_reals"]


def test_the_trace_puts_each_kernel_between_its_launch_and_the_wait(x, tmp_path):
    with profile(activities=BOTH) as profiler:
        for _ in range(3):
            for _ in range(70):  # more than one submission
                x.sin()
            with record_function("wait"):
                torch.vulkan.synchronize()
    events = trace_events(profiler, tmp_path)

    def select(**fields):
        return [each for each in events if fields.items() <= each.items()]

    runs, launches = select(cat="kernel"), select(name="vkCmdDispatch")
    ops = {each["args"]["External id"]: each for each in select(name="aten::sin")}
    waits = select(name="wait")
    assert len(runs) == len(launches) == len(ops) == 210
    assert {each["args"]["External id"] for each in runs} == ops.keys()
    # torch estimates the system's clock from the processor's, and JSON rounds.
    estimate_us, rounding_us = 50, 0.01
    for index, (run, launch) in enumerate(zip(runs, launches, strict=True)):
        op, wait = ops[run["args"]["External id"]], waits[index // 70]
        assert (launch["pid"], launch["tid"]) == (op["pid"], op["tid"])
        assert op["ts"] <= launch["ts"] <= op["ts"] + op["dur"] + rounding_us
        assert launch["ts"] - estimate_us < run["ts"]
        assert run["ts"] + run["dur"] < wait["ts"] + wait["dur"] + estimate_us
        assert run["pid"] == 0 and run["args"]["threads"] * run["args"]["groups"] > 0
        arrow = select(cat="ac2g", id=run["args"]["correlation"])
        assert [(end["ph"], end["ts"]) for end in arrow] == [("s", launch["ts"]), ("f", run["ts"])]
    for first, second in itertools.pairwise(runs):
        assert first["ts"] + first["dur"] <= second["ts"] + rounding_us
    assert select(name="thread_name", pid=0)[0]["args"]["name"] == "vulkan queue"


def test_memory_is_reported_as_it_is_taken_and_freed(tmp_path):
    gc.collect()
    before = torch.vulkan.memory_allocated()
    with profile(activities=BOTH, profile_memory=True) as profiler:
        block = torch.empty(3 * MIB, dtype=torch.uint8, device="vulkan")
        address, reserved = block.data_ptr(), torch.vulkan.memory_reserved()
        torch.empty(0, device="vulkan")
        del block
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**50, dtype=torch.uint8, device="vulkan")
    events = trace_events(profiler, tmp_path)
    fields = "Addr", "Bytes", "Total Allocated", "Total Reserved", "Device Id"
    assert [
        [each["args"][field] for field in fields] for each in events if each["name"] == "[memory]"
    ] == [
        [address, 3 * MIB, before + 3 * MIB, reserved, 0],
        [address, -3 * MIB, before, reserved, 0],
    ]
    assert [each["args"]["Bytes"] for each in events if each["name"] == "[OutOfMemory]"] == [2**50]


def test_a_schedule_sees_its_active_steps_alone(x):
    cycles = []
    with profile(
        activities=BOTH,
        schedule=schedule(wait=1, warmup=1, active=2, repeat=2),
        on_trace_ready=lambda done: cycles.append((kernel_names(done), rows(done))),
    ) as profiler:
        for step in range(9):
            for _ in range(step):
                x.sin()
            profiler.step()
    assert [names for names, _ in cycles] == [["map_reals"] * (2 + 3), ["map_reals"] * (6 + 7)]
    for _, found in cycles:
        total = found["map_reals"].device_time_total
        assert found["ProfilerStep*"].device_time_total == pytest.approx(total)


def test_a_profile_may_stop_inside_an_annotation_and_leaves_nothing_to_the_next(x):
    first = profile(activities=BOTH)
    first.start()
    with record_function("open"):
        x.sin()
        first.stop()
    x.cos()
    with profile(activities=BOTH) as second:
        x.exp()
    assert kernel_names(first) == kernel_names(second) == ["map_reals"]
    assert rows(second)["aten::exp"].device_time_total == kernels(second)[0].device_time > 0


def test_gpuops_profile_may_lie_inside_or_around(x):
    with gpuops.profile() as outer:
        x.sin()
        with profile(activities=BOTH) as profiler:
            x.sin()
            with gpuops.profile() as inner:
                x.sin()
        x.sin()
    assert (len(outer.kernels), len(kernels(profiler)), len(inner.kernels)) == (4, 2, 1)


def test_backward(x):
    weight = torch.ones(256, device="vulkan", requires_grad=True)
    loss = gpuops.rms_norm(x @ x.requires_grad_(), weight).sum()
    with profile(activities=BOTH) as profiler:
        loss.backward()
    found = rows(profiler)
    assert found["MmBackward0"].device_time_total == found["aten::mm"].device_time_total > 0
    on_host = [row for row in found.values() if row.device_type == DeviceType.CPU]
    assert sum(row.self_device_time_total for row in on_host) == pytest.approx(
        sum(each.device_time for each in kernels(profiler))
    )


def test_a_replay_has_the_time_of_its_kernels(x):
    graph = torch.vulkan.Graph()
    with torch.vulkan.graph(graph):
        x.sin().cos()
    graph.replay()
    with profile(activities=BOTH) as profiler:
        graph.replay()
        graph.replay()
    assert kernel_names(profiler) == ["map_reals"] * 4
    found = rows(profiler)
    assert found["Graph.replay"].count == 2
    total = found["map_reals"].device_time_total
    assert found["Graph.replay"].self_device_time_total == pytest.approx(total) and total > 0


def test_generated_kernels(x, compiler):
    compiled = torch.compile(lambda x: x.sin() * 2)
    compiled(x)
    with profile(activities=BOTH) as profiler:
        compiled(x)
    [kernel] = kernels(profiler)
    assert kernel.name.startswith("generated_mul_sin_")
    assert rows(profiler)["gpuops::_run_generated"].device_time_total == kernel.device_time > 0


def test_another_threads_kernels_go_to_none_of_this_ones_ops(x):
    with profile(activities=BOTH) as profiler, record_function("waiting"):
        thread = threading.Thread(target=x.sin)
        thread.start()
        thread.join()
    assert kernel_names(profiler) == ["map_reals"]
    assert rows(profiler)["waiting"].device_time_total == 0


@pytest.mark.parametrize("use_kineto", [False, True])
def test_the_autograd_profiler(x, use_kineto, capfd):
    with torch.autograd.profiler.profile(use_device="vulkan", use_kineto=use_kineto) as profiler:
        x.sin()
    found = rows(profiler)
    assert found["aten::sin"].device_time_total == found["map_reals"].device_time_total > 0
    assert "not enabled" not in capfd.readouterr().err


def profile_without_timestamps():
    import gpuops.device  # noqa: F401

    with profile(activities=BOTH) as profiler:
        torch.ones(8, device="vulkan").sin()
    assert kernel_names(profiler)[-1] == "map_reals"
    assert {each.device_time for each in kernels(profiler)} == {0}


def test_a_device_without_timestamps_lists_its_kernels():
    call_in_new_process(profile_without_timestamps, GPUOPS_DISABLE="timestamps")


def profile_while_the_counter_steps_back():
    import gpuops.device

    x = torch.ones(256, 256, device="vulkan")
    emptied = []
    for reads in range(1, 7):
        with gpuops.profile() as own, profile(activities=BOTH) as profiler:
            faults(timestamps_until_step_back=reads)
            for _ in range(3):
                x.sin()
        times = [each.gpu_us for each in own.kernels]
        assert len(times) == 3 and min(times) >= 0
        emptied.append(times.count(0))
        for earlier, later in itertools.pairwise(kernels(profiler)):
            assert earlier.time_range.end <= later.time_range.start
    assert max(emptied) == 1


def test_no_time_is_negative_if_the_devices_counter_steps_back(tmp_path):
    FaultyDriver(tmp_path).run(profile_while_the_counter_steps_back)
