"""The frozen base model: loading and sharding it, its two paths, prefill and batched generation."""
