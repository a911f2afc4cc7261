"""The `transformers` command, which also prints where each linear layer runs.

`serve` spawns a process for the model, and that imports this file too.
"""

import torch
from transformers.cli.transformers import main


@torch.nn.modules.module.register_module_forward_hook
def report(module, inputs, result):
    if isinstance(module, torch.nn.Linear):
        print(f"a layer ran on {result.device.type}", flush=True)


if __name__ == "__main__":
    main()
