"""The fallback: runs an architecture that has no family here, from transformers' own model code.

That code runs only at start-up, on tensors without values. `tracer` follows every element through it, and so either
proves that tokens meet only in attention, or refuses the model. What remains is a `graph` of ops on one row. `patterns`
and `rotation` find this engine's ops in it, and `program` runs it.
"""
