"""Others' commands, run with GPUOPS_AUTOLOAD=1 on a tiny saved model."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import tokenizers
import transformers
from hf_models import VOCABULARY
from torchrun import free_port


def autoloading():
    environment = os.environ | {"GPUOPS_AUTOLOAD": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("ACCELERATE_TORCH_DEVICE", None)
    return environment


def saved(model, folder):
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "3")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="0", bos_token="1", eos_token="2"
    )
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


@contextmanager
def serving(program, folder, log, *flags):
    """Gives the address of `transformers serve` on loopback. Its output goes to `log`."""
    port = free_port()
    command = [sys.executable, *program, "serve", folder, "--host=127.0.0.1", f"--port={port}"]
    with (
        log.open("w") as file,
        subprocess.Popen([*command, *flags], env=autoloading(), stdout=file, stderr=file) as server,
    ):
        try:
            while "Uvicorn running" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.send_signal(signal.SIGINT)
