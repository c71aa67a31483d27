"""One step on one rank: slots, CUDA graphs and replay, sampling and verifying."""
