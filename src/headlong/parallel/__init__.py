"""The groups that share one model, and their collectives."""
