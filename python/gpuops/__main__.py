"""`python -m gpuops`: versions, devices, and a short check of each op."""

import platform
import sys
from collections.abc import Callable

import torch

import gpuops
from gpuops import _C


def check_loss(device: str) -> None:
    logits, target = torch.randn(16, 5003).double().requires_grad_(), torch.randint(5003, (16,))
    expected = torch.nn.functional.cross_entropy(logits, target)
    for loss_of in (gpuops.fused_cross_entropy, gpuops.fused_cross_entropy_):
        loss = loss_of(logits.to(device, torch.float32), target.to(device))
        torch.testing.assert_close(loss.cpu(), expected.float())
        torch.testing.assert_close(
            torch.autograd.grad(loss, logits),
            torch.autograd.grad(expected, logits, retain_graph=True),
            rtol=1e-4,
            atol=0,
        )


def check_cache(device: str) -> None:
    expected, value = torch.zeros(2, 8, 2, 64), torch.randn(2, 3, 2, 64)
    cache = gpuops.resident(expected.to(device))
    gpuops.kv_cache_update(cache, value.to(device), torch.tensor([4, -1], device=device))
    expected[0, 4:7] = value[0]
    torch.testing.assert_close(gpuops.to_host(cache), expected, rtol=0, atol=0)


def check_attention(device: str) -> None:
    query, key, value = (torch.randn(1, 70, 2, 64).half() for _ in range(3))
    q, k, v = (t.transpose(1, 2).float() for t in (query, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    k_cache, v_cache = (gpuops.resident(t.to(device)) for t in (key, value))
    for start in (0, 69):
        result = gpuops.cached_attention(query[:, start:].to(device), k_cache, v_cache, start)
        torch.testing.assert_close(
            result.cpu().float(), expected.transpose(1, 2)[:, start:], rtol=0, atol=5e-3
        )


def check_int8(device: str) -> None:
    x = torch.rand(70, 1000, device=device)
    restored = gpuops.dequantize_int8(gpuops.quantize_pack_int8(x))
    torch.testing.assert_close(restored, x, rtol=0, atol=0.501 / 255)


def check_int8_linear(device: str) -> None:
    weight = torch.randn(300, 1000)
    packed = gpuops.quantize_pack_int8(gpuops.resident(weight.to(device)))
    for rows in (1, 16, 130):
        x = torch.randn(rows, 1000)
        result, expected = gpuops.int8_linear(x.to(device), packed).cpu(), x @ weight.t()
        assert (result - expected).norm() < 0.02 * expected.norm(), f"wrong with {rows} rows"


CHECKS: dict[str, Callable[[str], None]] = {
    "fused_cross_entropy": check_loss,
    "kv_cache_update": check_cache,
    "cached_attention": check_attention,
    "quantize_pack_int8": check_int8,
    "int8_linear": check_int8_linear,
}


def print_devices() -> None:
    for device in gpuops.devices():
        print(f"device {device.index}: {device.name} ({device.kind})")
        print(f"  {device.driver}, Vulkan {device.api_version}, {device.memory_bytes >> 20} MiB")
        if device.usable:
            print(f"  subgroups of {device.subgroup_size}; {', '.join(device.features)}")
        else:
            print(f"  unusable: it lacks {', '.join(device.missing)}")


def passes(name: str, check: Callable[[str], None], device: str) -> bool:
    try:
        with gpuops.profile() as profile:
            check(device)
    except (RuntimeError, AssertionError) as error:
        print(f"  {name}: FAILED\n{error}")
        return False
    variants = dict.fromkeys(f"{k.name} x{k.threads}" for k in profile.kernels)
    print(f"  {name}: ok ({', '.join(variants)})")
    return True


def main() -> int:
    torch.manual_seed(0)
    print(f"gpuops {gpuops.__version__}, torch {torch.__version__}", end=", ")
    print(f"Python {platform.python_version()}, CUDA bridge {'' if _C.cuda_built else 'not '}built")
    try:
        print_devices()
        print(f"CPU tensors run on device {gpuops.current_device().index}")
    except RuntimeError as error:
        print(error, file=sys.stderr)
        return 1

    results = []
    for device in ["cpu", "cuda"] if torch.cuda.is_available() and torch.version.cuda else ["cpu"]:
        print(f"{device} tensors (kernel x threads):")
        results += [passes(name, check, device) for name, check in CHECKS.items()]
    if not all(results):
        print(
            "Update the GPU driver, choose another device with GPUOPS_DEVICE, or turn a feature "
            "off with GPUOPS_DISABLE. Include this output in a bug report.",
            file=sys.stderr,
        )
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
