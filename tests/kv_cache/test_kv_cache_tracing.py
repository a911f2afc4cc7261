"""nn.KVCache in a graph: each tracer follows the position, or is refused."""

import pytest
import torch
import torch._inductor.config
import torchscript
from kv_caches import Tokens, assert_resident, assert_same_state, filled, make
from torch.fx.experimental.proxy_tensor import make_fx

TRACERS = {
    "compile": lambda cache, _: torch.compile(cache, fullgraph=True),
    "export": lambda cache, inputs: torch.export.export(cache, inputs).module(),
    "make_fx": lambda cache, inputs: make_fx(lambda q, k, v: cache(q, k, v))(*inputs),
}
CALLS = {
    "attend": lambda cache, q, k, v: cache.attend(q, k, v),
    "update": lambda cache, q, k, v: cache.update(k, v) or q,
    "length": lambda cache, q, k, v: q + cache.length,
    "crop": lambda cache, q, k, v: cache.crop(2) or q,
    "reorder": lambda cache, q, k, v: cache.reorder(torch.tensor([1, 0])) or q,
    "state_dict": lambda cache, q, k, v: cache.state_dict()["keys"],
}


class Calling(torch.nn.Module):
    def __init__(self, cache, call):
        super().__init__()
        self.cache, self.call = cache, CALLS[call]

    def forward(self, q, k, v):
        return self.call(self.cache, q, k, v)


@pytest.mark.parametrize(
    ("tracer", "kind"),
    [("compile", "ring"), ("export", "int8"), ("make_fx", "ring")]
    + [(tracer, "centered") for tracer in TRACERS],
)
def test_one_graph_serves_every_length(device, tracer, kind):
    cache = make(kind, device)
    tokens = Tokens(lambda tensor: tensor.to(device).clone(memory_format=torch.contiguous_format))
    torch.compiler.reset()
    traced = TRACERS[tracer](cache, tuple(tokens[5:6]))
    # Cached graphs would not notice a rebuilt library, and probing the CPU takes half a minute.
    settings = {"fx_graph_cache": False, "cpp.vec_isa_ok": False}
    with torch._inductor.config.patch(settings), torch._dynamo.config.patch(recompile_limit=1):
        for length in (14, 3):
            cache.reset()
            for position in range(length):
                tokens.check(cache, position, position + 1, attend=traced)
    assert_resident(cache)


@pytest.mark.parametrize("call", CALLS)
def test_jit_trace_is_refused_and_changes_nothing(call):
    cache, tokens = filled("float", "cpu")
    before = cache.state_dict()
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace would hold.*torch\.jit\.script"):
        torchscript.trace(Calling(cache, call), tuple(tokens[11:12]), check_trace=False)
    assert_same_state(cache.state_dict(), before)


def test_jit_trace_of_the_cache_itself_is_refused():
    cache, tokens = filled("float", "cpu")
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace would hold"):
        torchscript.trace(cache, tuple(tokens[11:12]), check_trace=False)


def test_a_traced_model_may_contain_a_scripted_cache(device):
    cache, tokens = make("centered", device), Tokens(lambda tensor: tensor.to(device))
    model = Calling(torchscript.script(cache), "attend")
    traced = torchscript.trace(model, tuple(tokens[:1]), check_trace=False)
    cache.reset()
    for position in range(6):
        tokens.check(cache, position, position + 1, attend=traced)


@pytest.mark.parametrize("call", ["length", "crop", "reorder", "state_dict"])
def test_make_fx_refuses_what_it_would_make_a_constant(call):
    cache, tokens = filled("float", "cpu")
    with pytest.raises(RuntimeError, match="outside the traced function"):
        make_fx(Calling(cache, call))(*tokens[11:12])
    assert cache.length == 11
