"""Freeing memory between one engine and the next, where vLLM's programs look for it."""

import gc
import sys


def cleanup_dist_env_and_memory() -> None:
    """Closes the engines to which nothing refers any more, and gives their memory back."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()  # which does nothing until CUDA is in use
