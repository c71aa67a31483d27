"""GGUF files, read as the Hugging Face folders that they were converted from."""
