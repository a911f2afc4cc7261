"""Parts of torch that choose other ops on an accelerator than on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves


def assert_same_on_the_device(function, *inputs):
    expected = function(*inputs)
    actual = function(*(copy.deepcopy(each).to("vulkan") for each in inputs))
    assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell])
def test_recurrent_layers_train_and_infer(kind, bias):
    def run(layer, x):
        is_cell = isinstance(layer, nn.RNNCellBase)
        state = layer(x) if is_cell else layer(x)[1]
        results = tree_leaves(layer(x, state))
        loss = sum(each.square().sum() for each in results)
        with torch.inference_mode():
            inferred = layer(x)
        return results, torch.autograd.grad(loss, list(layer.parameters())), inferred

    assert_same_on_the_device(run, kind(4, 6, bias=bias), torch.randn(3, 4))


@torch.no_grad()
def test_an_encoder_infers_over_a_padded_batch():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    assert_same_on_the_device(
        lambda model, x, padding: model(x, src_key_padding_mask=padding)[~padding],
        *(encoder, torch.randn(2, 5, 16), padding),
    )


def test_attention_has_a_gradient_for_each_sample():
    def loss(q):
        return F.scaled_dot_product_attention(q, q, q, is_causal=True).square().mean()

    assert_same_on_the_device(torch.vmap(torch.func.grad(loss)), torch.randn(3, 1, 2, 5, 8))


def test_mode_falls_back_into_given_tensors(fallback):
    def mode(x, values, indices):
        torch.mode(x, 1, out=(values, indices))
        return values, indices

    x = torch.tensor([[1, 2, 2], [3, 3, 4]])
    assert_same_on_the_device(mode, x, x.new_empty(2), x.new_empty(2))


def test_data_parallel_trains_on_one_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # DataParallel would choose it
    x = torch.randn(5, 4)
    parallel = nn.DataParallel(nn.Linear(4, 3), device_ids=[0])
    expected = copy.deepcopy(parallel.module).cpu()
    for model in (parallel, expected):
        (model(x) * model(input=x)).sum().backward()
    assert_close(parallel.module.weight.grad.cpu(), expected.weight.grad)
