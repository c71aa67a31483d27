"""Launches the ranks for tensor and pipeline parallelism, and calls them through one generic RPC."""
