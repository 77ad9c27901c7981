"""Checkpoints: their stored format, and writing them behind training."""
