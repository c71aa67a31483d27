"""JSON schemas as real tools write them: enforced token by token as far as they can be, and then checked."""
