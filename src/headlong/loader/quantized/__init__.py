"""Quantized weights in safetensors files: FP8, compressed-tensors, AWQ and GPTQ."""
