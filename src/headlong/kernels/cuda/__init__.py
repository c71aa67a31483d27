"""The GPU back end: Triton kernels, and cuBLAS for GEMMs. Under `TRITON_INTERPRET=1` it runs on CPU tensors."""

from headlong.kernels.cuda.ops import CudaKernels

__all__ = ["CudaKernels"]
