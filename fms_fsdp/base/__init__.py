"""The frozen base model: one interface, its backends, and batched generation."""
