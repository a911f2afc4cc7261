"""Threads, worker processes, Ctrl-C and exit."""

import math
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from every_op import OPS, every_case
from placement import PLACEMENTS, Counted, call_in_new_process
from torch.utils.data import DataLoader

import gpuops
from gpuops import _C

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch's own copy|fork|worker processes)")
PLAIN = PLACEMENTS["plain"]
# The long calls make a submission for each row.
ROWS, WIDTH = 2**15, 32
ROW_BYTES = 4 * WIDTH


def test_eight_threads_call_every_op_at_once(place):
    cases = [every_case(9 + i % 2) for i in range(8)]
    together = threading.Barrier(8)

    def work(i):
        together.wait()
        for case in cases[i][i:] + cases[i][:i]:
            case.run(place)
            if i == 0:
                gpuops.empty_cache()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


class CheckedOps:
    """A data set whose item `i` runs and checks op `i`."""

    def __len__(self):
        return len(OPS)

    def __getitem__(self, index):
        list(OPS.values())[index]().run(PLAIN)
        return gpuops.resident(torch.full((100,), index))


def load_all(start_method, workers):
    options = {"num_workers": workers, "multiprocessing_context": start_method, "timeout": 200}
    items = list(DataLoader(CheckedOps(), batch_size=None, **options))
    assert torch.equal(torch.stack(items), torch.arange(len(OPS))[:, None].expand(-1, 100))


def test_spawned_workers_run_ops():
    gpuops.current_device()
    load_all("spawn", 1)


def test_workers_forked_after_first_use_are_told_to_spawn():
    gpuops.current_device()
    # No reference: after a backward on a machine with CUDA, torch refuses the child's own.
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 200}
    loader = DataLoader([torch.ones(2, 8)], None, collate_fn=gpuops.quantize_pack_int8, **options)
    with pytest.raises(RuntimeError, match=r"gpuops: Vulkan cannot be used.*'spawn'"):
        list(loader)
    OPS["fused_cross_entropy"]().run(PLAIN)


def fork_workers_and_exit_untidily(device):
    load_all("fork", 2)
    logits, target = torch.randn(64, 5000, device=device), torch.zeros(64, device=device).long()
    # Alive until the interpreter's last moment, with a graph that was never run.
    sys.kept = [gpuops.resident(logits).requires_grad_()]
    sys.kept += [gpuops.fused_cross_entropy(sys.kept[0] * 1, target), gpuops.profile()]
    sys.kept[-1].__enter__()
    call = long_single_pass(device, 2000)
    _C.set_tuning("submission_bytes", ROW_BYTES)
    before = gpuops.stats()["submissions"]
    threading.Thread(target=call, daemon=True).start()
    while gpuops.stats()["submissions"] < before + 2:
        os.sched_yield()


def test_workers_forked_before_first_use_then_exit_with_work_in_flight(device):
    # Otherwise asking for CUDA starts its driver, which does not survive a fork either.
    output = call_in_new_process(
        fork_workers_and_exit_untidily, device, PYTORCH_NVML_BASED_CUDA_CHECK="1"
    )
    assert "Traceback" not in output


def exit_while_daemon_threads_call_ops(device):
    def work(case):
        placed = case.placed(PLACEMENTS["plain" if device == "cpu" else device])
        while True:
            case.call(**placed)

    for case in every_case():
        threading.Thread(target=work, args=[case], daemon=True).start()
    while gpuops.stats()["submissions"] < 200:
        os.sched_yield()


def test_exit_is_clean_while_daemon_threads_call_ops(device):
    output = call_in_new_process(exit_while_daemon_threads_call_ops, device)
    assert "Traceback" not in output and "terminate" not in output


def long_single_pass(device, rows=ROWS):
    logits, target = (
        torch.zeros(rows, WIDTH, device=device),
        torch.zeros(rows, device=device).long(),
    )
    return lambda: gpuops.fused_cross_entropy_(logits, target)


def long_backward(device):
    logits = torch.zeros(ROWS, WIDTH, device=device, requires_grad=True)
    return gpuops.fused_cross_entropy(logits, torch.zeros(ROWS, device=device).long()).backward


def long_linear_loss(device):
    x, target = torch.zeros(ROWS, 8, device=device), torch.zeros(ROWS, device=device).long()
    return lambda: gpuops.linear_cross_entropy(x, x[:8], target, chunk_rows=1)


LONG_CALLS = {
    "fused_cross_entropy_": long_single_pass,
    "backward": long_backward,
    "linear_cross_entropy": long_linear_loss,
}


@contextmanager
def ctrl_c_during_a_call(handler):
    """Another Python thread sends it, which it can only while the call has released the GIL."""
    before = gpuops.stats()["submissions"]
    ended = threading.Event()

    def press():
        while not ended.wait(0.001):
            if gpuops.stats()["submissions"] > before + 2:
                return os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, handler)
    thread = threading.Thread(target=press)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_stops_a_long_call_between_submissions(name, tune):
    call = LONG_CALLS[name]("cpu")
    tune({"submission_bytes": ROW_BYTES})
    with (
        Counted() as grown,
        pytest.raises(KeyboardInterrupt),
        ctrl_c_during_a_call(signal.default_int_handler),
    ):
        call()
    assert 2 < grown["submissions"] < ROWS and grown["bytes_allocated"] <= 0
    OPS["fused_cross_entropy"]().run(PLAIN)


def test_a_custom_handler_runs_after_the_call_and_may_call_ops(tune):
    call, case, seen = long_single_pass("cpu", 4000), OPS["quantize_pack_int8"](), []
    tune({"submission_bytes": ROW_BYTES})

    def handler(*_):
        seen.append(gpuops.stats()["submissions"])
        case.run(PLAIN)

    with Counted() as grown, ctrl_c_during_a_call(handler):
        loss = call()
    assert len(seen) == 1 and seen[0] >= grown.before["submissions"] + 4000
    assert loss.item() == pytest.approx(math.log(WIDTH))
