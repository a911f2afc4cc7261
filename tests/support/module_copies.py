"""Copies modules through files, and watches who reads their resident memory."""

import io

import torch
import torch._inductor.config
import torchscript
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpuops


def reloaded(value, save=torch.save, load=torch.load):
    stream = io.BytesIO()
    save(value, stream)
    stream.seek(0)
    return load(stream)


class ResidentReads(TorchDispatchMode):
    """Names torch's ops that read a resident CPU tensor, which is very slow on a discrete GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        reads = op.namespace == "aten" and not op.is_view and name != "new_empty"
        sources = tree_leaves(args[1:] if name in ("copy_", "zero_") else args)
        if reads and any(torch.is_tensor(t) and gpuops.is_resident(t) for t in sources):
            self.names.append(name)
        return op(*args, **(kwargs or {}))


def scripted_and_reloaded(module):
    return reloaded(torchscript.script(module), torchscript.save, torchscript.load)
