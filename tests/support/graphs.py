"""Captures a function in a torch.vulkan.Graph."""

import torch


def captured(work):
    graph = torch.vulkan.Graph()
    with torch.vulkan.graph(graph):
        result = work()
    return graph, result
