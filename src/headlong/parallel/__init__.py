"""Tensor and pipeline parallelism: the groups that share one model, and their collectives, such as all-reduce."""
