"""The engine loop, the scheduler and the KV cache bookkeeping. Nothing here holds a tensor."""
