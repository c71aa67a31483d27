"""Quantized weights in safetensors files: FP8, MXFP4, NVFP4, compressed-tensors, AWQ and GPTQ."""
