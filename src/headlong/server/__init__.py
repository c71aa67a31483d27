"""The HTTP server. Its engine runs in another process, so nothing here may import torch."""
