"""The model runner: executes one step on one rank, with CUDA graphs or CPU recordings, sampling and verification."""
