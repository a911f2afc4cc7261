"""`quantize`, and quantized models in transformers and PEFT."""
