"""Has TRL's trainers take their per-token scores from `linear_log_probs`, on the vulkan device.

They all go through one autograd function, which `trl.trainer.utils` looks up on each call.
"""

import functools
import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import gpuops
from gpuops._patches import replace
from gpuops.hf._subclass import home_of
from gpuops.nn._quantized.guard import GuardedCodes

MODULE, FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"
OPTIONAL_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def fused_scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = OPTIONAL_OUTPUTS,
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Has the parameters and the results of TRL's function."""
    # Dividing capped logits by the temperature is dividing both the scale and the cap by it.
    softcap = None if final_logit_softcapping is None else final_logit_softcapping / temperature
    head: Any = weight._source() if isinstance(weight, GuardedCodes) else None
    is_cut = vocab_size is not None and vocab_size < (
        len(weight) if head is None else head.out_features
    )

    def score(hidden: Tensor, bias: Tensor | None) -> tuple[Tensor | None, ...]:
        matrix = as_matrix(weight, hidden)[:vocab_size] if is_cut else weight
        bias = None if bias is None else bias[:vocab_size]
        if not torch.is_autocast_enabled(hidden.device.type):
            matrix = matrix if isinstance(matrix, GuardedCodes) else matrix.to(hidden.dtype)
            bias = None if bias is None else bias.to(hidden.dtype)
        scores = gpuops.linear_log_probs(
            hidden,
            matrix,
            targets,
            linear_bias=bias,
            softcap=softcap,
            logit_scale=logit_scale / temperature,
        )
        found = vars(scores) | {"is_top1": scores.prediction == targets}
        wanted = (found[name] if name in outputs else None for name in OPTIONAL_OUTPUTS)
        return scores.log_probs, *wanted, None

    # So that a quantized head's float copy is not kept for backward.
    has_copy = head is not None and is_cut
    return checkpoint(score, hidden, bias, use_reentrant=False) if has_copy else score(hidden, bias)


@replace(f"{MODULE}:{FUNCTION}", optional=True)
class FusedScores:
    """Stands in for TRL's function."""

    def __init__(self, own: Any) -> None:
        self.own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # its self-check cannot be traced
    def apply(self, *arguments: Any, **keywords: Any) -> Any:
        hidden = arguments[0] if arguments else None
        weight = arguments[1] if len(arguments) > 1 else None
        if type(weight) is Tensor and weight.dtype == torch.int8:
            raise RuntimeError(
                "gpuops: under torch.compile, TRL would take a quantized head's codes for a "
                "matrix. Keep 'lm_head' in skip, or train without torch_compile"
            )
        on_device = isinstance(hidden, Tensor) and hidden.device.type == "vulkan"
        if on_device and not keywords and is_as_known(self.own) and can_fuse(arguments):
            return fused_scores(*arguments)
        return self.own.apply(*(as_matrix(each, hidden) for each in arguments), **keywords)


def can_fuse(arguments: tuple[Any, ...]) -> bool:
    given = inspect.signature(fused_scores).bind(*arguments).arguments
    names_tokens = given.get("support_ids") is not None or given.get("score_ids") is not None
    return not names_tokens and {*given.get("outputs", ())} <= {"log_probs", *OPTIONAL_OUTPUTS}


def as_matrix(argument: Any, hidden: Any) -> Any:
    """TRL's own code multiplies by a head's weight, which in a quantized one is codes."""
    head: Any = argument._source() if isinstance(argument, GuardedCodes) else None
    return argument if head is None else head.dequantize(hidden.dtype)


def parameters_of(function: Any) -> list[tuple[str, Any]]:
    return [(name, each.default) for name, each in inspect.signature(function).parameters.items()]


def results_on_a_sample(apply: Any, device: str) -> list[Tensor | None]:
    """With every option in play, and the gradients."""
    values = (torch.arange(7 * 12 + 16 * 13, dtype=torch.float32, device="cpu") ** 2 * 0.7).sin()
    parts = zip(values.split([7 * 12, 16 * 12, 16]), [(7, 12), (16, 12), (16,)], strict=True)
    leaves = [part.view(shape).to(device, copy=True).requires_grad_() for part, shape in parts]
    with torch.no_grad():
        best = torch.nn.functional.linear(*(leaf.cpu() for leaf in leaves)).argmax(1)
    targets = (best + torch.arange(7, device="cpu") % 2).remainder(16).to(device)
    results = apply(*leaves, targets, 0.7, 8, 3.0, 1.5, OPTIONAL_OUTPUTS, None, None)
    gradients = torch.autograd.grad((results[0] + results[1].square()).sum(), leaves)
    return [None if each is None else each.detach().cpu() for each in (*results, *gradients)]


@functools.cache
def is_as_known(own: Any) -> bool:
    """Whether TRL's function takes the same arguments as ours, and computes the same."""
    # TRL 1.20 lacks the last.
    if parameters_of(own.forward)[1:] not in (ours := parameters_of(fused_scores), ours[:-1]):
        warn_of_change("has other parameters")
        return False
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("vulkan", enabled=False):
        fused = results_on_a_sample(fused_scores, "vulkan")
        try:
            theirs = results_on_a_sample(own.apply, "cpu")
            torch.testing.assert_close(fused, theirs, rtol=1e-4, atol=1e-4)
        except Exception as error:  # a function that has changed may fail in any way
            warn_of_change(f"gives other results ({str(error).splitlines()[0]})")
            return False
    return True


def warn_of_change(change: str) -> None:
    warnings.warn(
        f"use_vulkan: in TRL {sys.modules['trl'].__version__}, {FUNCTION} {change}. TRL's own code "
        "computes the log-probabilities instead, more slowly. gpuops is tested with TRL 1.21.",
        stacklevel=2,
    )


def warn_unless_adapted(utils: Any) -> None:
    if not hasattr(utils, FUNCTION):
        warn_of_change("does not exist")


def gets_fused_scores(forward: Any, device: torch.device) -> bool:
    """Whether `forward` is the one that TRL gives a model, and will call `linear_log_probs`."""
    is_adapted = isinstance(getattr(sys.modules.get(MODULE), FUNCTION, None), FusedScores)
    return is_adapted and device.type == "vulkan" and home_of(forward) == MODULE
