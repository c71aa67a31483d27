"""Paged attention with tree masks and windows, over keys and values or over latents.

An entry of one row is bound by reading its cache, so its pages are split between programs. An entry of several rows
is bound by arithmetic, so its rows are tiled, and its pages are split only if the tiles are too few to fill the card.
Either way the query heads of a group share one read of their keys.

Where the bits must be the same, nothing is split, both kinds of program take the same steps, and a draft's node is a
single row, which gathers its ancestors at the places that they would have if accepted.
"""

from headlong.kernels.cuda.attention.launch import attention

__all__ = ["attention"]
