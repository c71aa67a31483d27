"""llama.cpp's own routes, which editors use to complete code."""
