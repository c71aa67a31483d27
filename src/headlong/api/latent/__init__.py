"""The engine's NUMA-sharded multi-head latent attention (MLA), as a standalone layer."""
