"""Small helpers, where vLLM's programs look for them."""

import secrets


def random_uuid() -> str:
    """For a `request_id`."""
    return secrets.token_hex(8)
