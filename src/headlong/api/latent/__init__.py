"""The engine's NUMA-sharded latent attention, for use on its own."""
