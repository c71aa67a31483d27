"""The loop, the scheduler and the page accounting. Nothing here holds a tensor."""
