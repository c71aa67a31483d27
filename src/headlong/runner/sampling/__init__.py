"""From logits to committed tokens. Sampling also verifies drafts."""
