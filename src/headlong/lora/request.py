"""Names an adapter's folder."""

from headlong.types.requests import LoRARequest

__all__ = ["LoRARequest"]
