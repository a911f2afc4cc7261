"""Typed wrappers over `torch.ops.gpuops`, by family. `gpuops` itself has their public names."""
