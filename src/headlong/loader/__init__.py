"""From the Hub, safetensors, GGUF, quantized formats and PEFT to a model's weights and settings."""
