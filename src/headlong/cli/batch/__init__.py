"""`generate --input`: a file of prompts in, a file of results out."""
