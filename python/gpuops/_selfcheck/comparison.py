"""Whether a result is a float64 value, rounded to nearest."""

from dataclasses import dataclass

import torch
from torch import Tensor

import gpuops

# In units in the last place (ULP). Truncating gives -0.5.
MAX_BIAS = 0.15
EXP_NOISE = 2e-5  # Vulkan's exp2 may be off by 3 + 2|x| ULP


def spacing(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """The ULP of `dtype` at each magnitude."""
    if not dtype.is_floating_point:
        return torch.ones_like(magnitude)
    info = torch.finfo(dtype)
    return magnitude.clamp(min=info.tiny).log2().floor().exp2() * info.eps


@dataclass(frozen=True)
class Comparison:
    name: str
    result: Tensor
    exact: Tensor
    noise: Tensor | float = 0.0  # bounds the error before the last rounding

    @torch.no_grad()
    def faults(self) -> list[str]:
        dtype = self.result.dtype
        result, exact = gpuops.to_host(self.result.detach()).double(), self.exact.detach().double()
        if result.shape != exact.shape:
            return [f"{self.name} has shape {list(result.shape)}, not {list(exact.shape)}"]
        ulp = spacing(torch.minimum(result.abs(), exact.abs() + self.noise), dtype)
        found = []
        wrong = ~((result - exact).abs() <= ulp / 2 + self.noise)
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            found.append(
                f"{self.name} is wrong in {int(wrong.sum())} of {wrong.numel()} places: "
                f"{result[first]:.9g} for {exact[first]:.9g} at {list(first)}"
            )
        if dtype in (torch.float16, torch.bfloat16):
            # Noise can hide a wrong rounding in each element, but it averages out.
            errors = (result - exact.to(dtype).double()) * exact.sign() / ulp
            weights = (ulp / (ulp + self.noise)) ** 2 * (exact.abs() >= torch.finfo(dtype).tiny)
            bias = (errors * weights).sum() / weights.sum()
            if bias.abs() > MAX_BIAS:
                found.append(f"{self.name} has magnitudes biased by {bias:+.2f} ULP")
        return found
