"""From a model's name to a loaded model: files, adapters, quantized checkpoints, the fingerprint."""
