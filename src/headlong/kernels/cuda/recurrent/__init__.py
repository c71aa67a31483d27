"""Recurrent layers."""

from headlong.kernels.cuda.recurrent import convolution, linear_attention, states

__all__ = ["convolution", "linear_attention", "states"]
