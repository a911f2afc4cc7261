"""Which thread gets the error of a bad index."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from graphs import captured


@pytest.fixture
def elsewhere():
    """Runs a function in one other thread, which lives on."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda work: pool.submit(work).result()


def embedded(index):
    return F.embedding(torch.tensor([index], device="vulkan"), torch.ones(10, 3, device="vulkan"))


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda _: torch.vulkan.synchronize()])
def test_a_thread_that_reads_something_else_does_not(elsewhere, read):
    unrelated = torch.ones(4, device="vulkan")
    bad = embedded(99)
    elsewhere(lambda: read(unrelated))
    assert elsewhere(lambda: embedded(1).tolist()) == [[1, 1, 1]]
    with pytest.raises(IndexError, match="99"):
        bad.cpu()


def test_each_of_two_gets_its_own(elsewhere):
    theirs, mine = elsewhere(lambda: embedded(77)), embedded(99)
    with pytest.raises(IndexError, match="99"):
        mine.cpu()
    with pytest.raises(IndexError, match="77"):
        elsewhere(theirs.cpu)


@pytest.mark.parametrize("read", [torch.Tensor.cpu, lambda x: (x * 2).sum().item()])
def test_a_thread_that_is_handed_the_result_does(elsewhere, read):
    with pytest.raises(IndexError, match="99"):
        read(elsewhere(lambda: embedded(99).exp()))


def test_it_follows_a_result_through_a_third_thread(elsewhere):
    bad = elsewhere(lambda: embedded(99))
    with ThreadPoolExecutor(1) as third, pytest.raises(IndexError, match="99"):
        third.submit(bad.exp).result().cpu()


def test_the_thread_that_replays_a_graph_does(elsewhere):
    index, table = torch.tensor([99], device="vulkan"), torch.ones(10, 3, device="vulkan")
    graph, rows = captured(lambda: F.embedding(index, table))
    with pytest.raises(IndexError, match="99"):
        elsewhere(lambda: graph.replay() or rows.cpu())
