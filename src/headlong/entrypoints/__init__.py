"""Helpers for chats, where vLLM's programs look for them."""
