"""Importing this gives torch a device named "vulkan", and the module `torch.vulkan`."""

from gpuops.device import _registration

_registration.register()
