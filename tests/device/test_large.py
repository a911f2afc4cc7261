"""Tensors past 2^31 elements. Run with --large; needs about 20 GB of device memory."""

import torch

COUNT = 2**31 + 2**20


def test_fills_indices_and_reductions_reach_the_last_element():
    x = torch.zeros(COUNT, dtype=torch.uint8, device="vulkan")
    x[-5:].fill_(3)
    index = torch.tensor([COUNT - 9, 2**31, 7], device="vulkan")
    x[index] = torch.tensor([9, 1, 2], dtype=torch.uint8, device="vulkan")
    assert (x + 1)[index].tolist() == [10, 2, 3] and x.gather(0, index).tolist() == [9, 1, 2]
    assert x.argmax().item() == COUNT - 9 and x.sum().item() == 27
    rows = x.view(-1, 1024)
    last = torch.tensor([len(rows) - 1], device="vulkan")
    assert torch.equal(rows.index_select(0, last)[0], rows[-1]) and rows.t().clone()[-1, -1] == 3


def test_a_product_with_so_many_results():
    a = torch.ones(COUNT // 2**15, 16, dtype=torch.bfloat16, device="vulkan")
    a[-1] = 2
    result = a @ torch.ones(16, 2**15, dtype=torch.bfloat16, device="vulkan")
    assert result[-2:, -1].tolist() == [16, 32]


def test_generated_kernels_reach_the_last_element(compiler):
    x = torch.zeros(COUNT // 1024, 1024, dtype=torch.uint8, device="vulkan")
    x[-1, -3:], x[0, 1] = 3, 1

    def function(x):
        return x.flip(0) * 2 + 1, x.sum(), x.amax(1), x.sum(0, dtype=torch.int32)

    flipped, total, rows, columns = torch.compile(function, fullgraph=True)(x)
    assert flipped[0, -4:].tolist() == [1, 7, 7, 7] and flipped[-1, :3].tolist() == [1, 3, 1]
    assert total.item() == 10 and flipped.sum().item() == COUNT + 20
    assert rows[[0, 1, -1]].tolist() == [1, 0, 3] and columns[[0, 1, -1]].tolist() == [0, 1, 3]
