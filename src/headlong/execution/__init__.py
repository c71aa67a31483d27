"""Decoder state on the device, and the replay that keeps Python out of a step."""
