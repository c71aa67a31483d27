"""The ops that models are written against, and their three back ends: reference, CPU and CUDA."""
