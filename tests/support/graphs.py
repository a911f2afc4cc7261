"""Captures a function in a torch.vulkan.Graph."""

import torch
from placement import Counted, same_bits


def captured(work):
    graph = torch.vulkan.Graph()
    with torch.vulkan.graph(graph):
        result = work()
    return graph, result


def replayed_dispatches(work, *tensors):
    """It also checks that the replay has the bits of the separate ops."""
    graph, own = torch.vulkan.Graph(), [tensor.clone() for tensor in tensors]
    with torch.vulkan.graph(graph):
        results = work(*own)
    with Counted() as counted:
        graph.replay()
    assert all(map(same_bits, results, work(*tensors)))
    return counted["dispatches"]
