"""`load`, and what it reads: GGUF files, and safetensors that other libraries have quantized."""
