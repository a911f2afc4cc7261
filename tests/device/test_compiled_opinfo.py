"""torch's own samples through `torch.compile`. All of an op's go into one graph."""

import opinfo
import pytest
import torch
from compiled import count_generated, kernel_names
from torch.testing._internal.opinfo.core import SampleInput
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.usefixtures("compiler")

MOST = {torch.float32: 4, torch.bfloat16: 2}
# They run as their eager ops, or compute nothing.
NOT_GENERATED = {"linalg.solve_triangular", "equal", "nn.functional.cross_entropy"}


def samples_of(op, dtype):
    """Some that the CPU takes, of which every other one has gaps."""
    grad = dtype in opinfo.FLOATS and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = op.sample_inputs(
        "cpu", dtype, requires_grad=grad and op.supports_autograd, set_seed=False
    )
    taken = []
    for sample in samples:
        try:
            opinfo.run(op, sample, "cpu")
        except (RuntimeError, TypeError, ValueError, IndexError):
            continue
        taken.append(sample)
    chosen = torch.randperm(len(taken))[: MOST.get(dtype, 1)].tolist()
    return [taken[n].noncontiguous() if i % 2 else taken[n] for i, n in enumerate(chosen)]


@pytest.mark.parametrize("name", [name for name in opinfo.NAMES if name not in NOT_GENERATED])
def test_an_op_matches_the_cpu_in_each_dtype(name):
    op = opinfo.all_ops()[name]
    function = op.op
    # Its statistics are float32 for any input, as on CUDA and unlike on the CPU.
    dtypes = [torch.float32] if name == "native_layer_norm" else opinfo.DTYPES
    dtypes = [dtype for dtype in dtypes if dtype in op.supported_dtypes("cpu")]
    samples = {dtype: samples_of(op, dtype) for dtype in dtypes}
    calls = [[(s.input, s.args, s.kwargs) for s in own] for own in samples.values()]

    def call_all(calls):
        return [[function(x, *args, **kwargs) for x, args, kwargs in own] for own in calls]

    def run(function, device, widen=False):
        return opinfo.run(function, SampleInput(calls), device, widen)

    with kernel_names() as names:
        actual = run(torch.compile(call_all, dynamic=False), "vulkan")
    expected = run(call_all, "cpu")
    results = call_all(calls)
    sources = [d for d, own in zip(dtypes, results, strict=True) for _ in tree_leaves(own)]
    sources += [
        d
        for d, own in zip(dtypes, calls, strict=True)
        for t in tree_leaves(own)
        if opinfo.wants_grad(t)
    ]
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        # Where there is no gradient, a compiled graph may give zeros.
        theirs = (
            torch.zeros_like(ours, device="cpu") if theirs is None and ours is not None else theirs
        )
        widened = lambda i=i: [run(call_all, "cpu", True)[i]]  # noqa: E731
        opinfo.assert_matches(
            [ours], [theirs], widened, sources[i], f"{name}, {sources[i]}, number {i}"
        )
    assert count_generated(names) > 0
