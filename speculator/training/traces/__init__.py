"""Where hidden states come from: prefill, generation or replay."""
