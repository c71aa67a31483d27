"""Quantized weights on a GPU: how they are stored, and how a kernel reads them."""
