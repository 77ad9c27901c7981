"""A file for each safetensors format, and what they share."""
