"""Lossless speculative decoding: draft a tree, verify it in one pass, keep the path that the model agrees with."""
