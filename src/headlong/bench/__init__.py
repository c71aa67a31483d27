"""Measures the whole engine: scheduling, the model, sampling and detokenizing."""
